"""Which counters the bytes pass on their way between this host and a storage."""

import contextlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from dlio_benchmark import machine
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.trust.counters import disks
from dlio_benchmark.trust.counters.base import Counters, proc_path
from dlio_benchmark.trust.counters.clients import lustre_counters, nfs_counters
from dlio_benchmark.trust.counters.links import Links, find_links

# These drive the network card themselves, or reach the storage through memory shared with a hypervisor.
_BYPASSING = ("wekafs", "virtiofs", "fuse.virtiofs", "9p", "vboxsf", "fuse.vmhgfs", "prl_fs", "fuse.daos", "fakeowner")
# These may lie on any of the host's disks, or on the network.
_ON_ANYTHING = ("gpfs", "overlay", "ecryptfs", "fuse.mergerfs", "fuse.fuse-overlayfs", "fuse.unionfs", "fuse.encfs")
_MOST_LAYERS = 4


@dataclass
class Route:
    counters: list[Counters] = field(default_factory=list)  # their bytes add up to what crossed
    links: Links | None = None  # if the bytes go over the network
    is_memory: bool = False
    unavailable_reason: str = ""  # why a shortfall would prove nothing

    @property
    def has_own_counters(self) -> bool:
        """Whether the links only show the load, as there are counters that know this storage's bytes."""
        return bool(self.links and self.links.counters not in self.counters)

    @property
    def lag_seconds(self) -> float:
        return self.links.lag_seconds if self.links and not self.has_own_counters else 0.0

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal on two containers that read the very same counters."""
        devices = sorted(name for counters in self.counters for name in counters.read())
        namespace = None
        if self.links and not self.has_own_counters:
            with contextlib.suppress(OSError):
                namespace = proc_path("self/ns/net").stat().st_ino
        return machine.boot_id(), namespace, *devices, *(counters.device_number for counters in self.counters)


def route_to(storage: Storage) -> Route:
    if storage.traits.is_file_system:
        return route_to_folder(storage.locate())
    if storage.traits.is_remote:
        return over_network()
    return Route(unavailable_reason="this back end passes no counter")


def route_to_folder(path: str, layers_left: int = _MOST_LAYERS) -> Route:
    mount = machine.mount_of(path)
    if mount.is_memory:
        return Route(is_memory=True)
    if mount.type.startswith(_BYPASSING) or re.search(r"\bdax(,|$|=always)", mount.options):
        route = _over_anything()
        route.unavailable_reason = f"{mount.type} can move data past the kernel's counters"
        return route
    if mount.type.startswith("nfs"):
        return over_network(nfs_counters(mount, _device_number(path)))
    if mount.type == "lustre":
        return over_network(lustre_counters(mount))
    if devices := _devices_under(path, mount):
        return _over_devices(devices, layers_left)
    if layers_left and (lower := _folder_under(mount)):
        return route_to_folder(lower, layers_left - 1)
    if mount.type == "zfs":  # only its own tools know a pool's devices
        return Route([disks.disk_counters(disks.all_disks())])
    if mount.is_network and mount.type not in _ON_ANYTHING:
        return over_network()
    route = _over_anything()
    if mount.type != "gpfs":
        route.unavailable_reason = f"it is not known what lies under this {mount.type} mount"
    return route


def _device_number(path: str) -> int:
    return os.stat(machine.nearest_existing(path)).st_dev


def _devices_under(path: str, mount: machine.Mount) -> list[Path]:
    if mount.type == "btrfs":
        return disks.btrfs_devices(mount.source)
    device = disks.device_numbered(_device_number(path))
    return [device] if device else []


def _folder_under(mount: machine.Mount) -> str | None:
    """Where a mount keeps its files, if it only passes them on to another folder."""
    upper = re.search(r"\bupperdir=([^,]+)", mount.options)
    folder = machine.unescaped(upper[1]) if upper else mount.source
    return folder if os.path.isabs(folder) and folder != mount.point and os.path.isdir(folder) else None


def _over_devices(devices: list[Path], layers_left: int) -> Route:
    if all(map(disks.is_memory, devices)):
        return Route(is_memory=True)
    if files := [path for device in devices for path in disks.backing_files(device)]:
        if layers_left and len(files) == 1 and os.path.exists(files[0]):
            return route_to_folder(files[0], layers_left - 1)
        return Route(unavailable_reason="the file under its loop device cannot be found")
    if idle := [device.name for device in devices if not disks.keeps_count(device)]:
        return Route(unavailable_reason=f"the kernel keeps no count for {idle[0]}")
    return Route([disks.disk_counters(devices)])


def over_network(own_counters: Counters | None = None) -> Route:
    links = find_links()
    route = Route([own_counters or links.counters], links)
    if not own_counters and links.uncounted:
        route.unavailable_reason = f"the adapter {links.uncounted[0]} shows no count"
    elif not route.counters[0].read():
        route.unavailable_reason = "the network's counters cannot be read"
    return route


def _over_anything() -> Route:
    route = over_network()
    route.counters.append(disks.disk_counters(disks.all_disks()))
    return route
