"""Which counters the bytes pass on their way between this host and a storage.

Only a mount's own block device, and NFS's and Lustre's own counts, are known to count its bytes. Any other counter is
a candidate, and is evidence only once `observer.py` has shown that it does.
"""

import contextlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from dlio_benchmark import machine
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.machine import Mount, unescaped
from dlio_benchmark.trust.counters import Counters, CounterTotals, disks, proc_path, sys_path, text_of
from dlio_benchmark.trust.counters.links import Links, find_links

# Places in the `bytes:` line, as the kernel's linux/nfs_iostat.h orders them. The first four count the cache too.
_SERVER_READ_BYTES, _SERVER_WRITTEN_BYTES = 4, 5
# For these the host's disks are the storage. For any other kind, such as GPFS, a disk may be a cache.
_ON_LOCAL_DISKS = ("ecryptfs", "fuse.mergerfs", "fuse.fuse-overlayfs", "fuse.unionfs", "fuse.encfs")
_NOT_SHOWN = "no counter of this host was seen to count this storage's bytes"


@dataclass
class Route:
    counters: Counters | None = None  # known or shown to count
    candidates: list[Counters] = field(default_factory=list)  # the likeliest first
    links: Links | None = None  # if the bytes may go over the network
    is_memory: bool = False
    unavailable_reason: str = _NOT_SHOWN  # why a shortfall would prove nothing
    has_client_cache: bool = True
    # From the trial:
    counts_reads: bool = True
    copies: float = 1
    lag_seconds: float = 0

    @property
    def scope(self) -> str:
        """Equal on two containers that read the very same counters."""
        every = [self.counters] if self.counters else self.candidates
        namespace = None
        if self.links and self.links.counters in every:
            with contextlib.suppress(OSError):
                namespace = proc_path("self/ns/net").stat().st_ino
        devices = [(sorted(counters.read()), counters.device_number) for counters in every]
        return repr((machine.boot_id(), namespace, devices))


def route_to(storage: Storage) -> Route:
    if storage.traits.is_file_system:
        return route_to_folder(storage.locate())
    route = over_network() if storage.traits.is_remote else Route()
    route.has_client_cache = storage.traits.client_cache
    return route


def route_to_folder(path: str, above: frozenset[str] = frozenset()) -> Route:
    """`above` holds the paths that led here, through mounts and loop devices."""
    if path in above:
        return Route()
    mount, above = machine.mount_of(path), above | {path}
    if mount.is_memory:
        return Route(is_memory=True)
    if mount.type.startswith("nfs"):
        return over_network(nfs_counters(mount, device_number(path)))
    if mount.type == "lustre":
        return over_network(lustre_counters(mount))
    if re.search(r"\bdax(,|$|=always)", mount.options):  # its data goes past the device's queue
        return Route()
    if devices := _devices_under(path, mount):
        return _over_devices(devices, above)
    if lower := _folder_under(mount):
        return route_to_folder(lower, above)
    if mount.is_local or mount.type in _ON_LOCAL_DISKS:
        return _over_any_disk()
    return over_network()


def over_network(own_counters: Counters | None = None) -> Route:
    links = find_links()
    if own_counters:
        return Route(own_counters, links=links, unavailable_reason="")
    return Route(candidates=[links.counters], links=links)


def lowest_folder(path: str) -> str:
    """Where the files really lie, under any mounts that only pass them on."""
    seen = set()
    while path not in seen and (lower := _folder_under(machine.mount_of(path))):
        seen.add(path)
        path = lower
    return path


def device_number(path: str) -> int:
    return os.stat(machine.nearest_existing(path)).st_dev


def _devices_under(path: str, mount: machine.Mount) -> list[Path]:
    if mount.type == "btrfs":
        return disks.btrfs_devices(mount.source)
    device = disks.device_numbered(device_number(path))
    return [device] if device else []


def _folder_under(mount: machine.Mount) -> str | None:
    """Where a mount keeps its files, if it only passes them on to another folder."""
    upper = re.search(r"\bupperdir=([^,]+)", mount.options)
    folder = machine.unescaped(upper[1]) if upper else mount.source
    return folder if os.path.isabs(folder) and folder != mount.point and os.path.isdir(folder) else None


def _over_devices(devices: list[Path], above: frozenset[str]) -> Route:
    if all(map(disks.is_memory, devices)):
        return Route(is_memory=True)
    if files := [path for device in devices for path in disks.backing_files(device)]:
        return route_to_folder(files[0], above) if len(files) == 1 and os.path.exists(files[0]) else Route()
    if not all(map(disks.keeps_count, devices)):
        return _over_any_disk()
    return Route(disks.disk_counters(devices), unavailable_reason="")


def _over_any_disk() -> Route:
    """Older kernels count a multipath NVMe drive's bytes only on its hidden paths."""
    return Route(candidates=[disks.disk_counters(disks.all_disks(hidden)) for hidden in (False, True)])


def nfs_counters(mount: Mount, device_number: int) -> Counters | None:
    def read() -> dict[str, CounterTotals]:
        if not (line := re.search(r"\bbytes:(.*)", entry := _nfs_statistics(mount))):
            return {}
        counts = list(map(int, line[1].split()))
        requests = sum(map(int, re.findall(r"\bREAD(?:_PLUS)?: (\d+)", entry)))
        return {"nfs": CounterTotals(counts[_SERVER_READ_BYTES], counts[_SERVER_WRITTEN_BYTES], requests)}

    return Counters(read, counts_requests=True, device_number=device_number) if read() else None


def nfs_times(mount: Mount) -> dict[str, tuple[int, float, float]]:
    """For each operation so far: its count, and the seconds in the client's queue and from sending to the reply."""
    rows = re.findall(r"(?m)^\s*([A-Z_]+): (\d+)(?: \d+){4} (\d+) (\d+) \d+", _nfs_statistics(mount))
    return {name: (int(count), int(queue_ms) / 1000, int(reply_ms) / 1000) for name, count, queue_ms, reply_ms in rows}


def _nfs_statistics(mount: Mount) -> str:
    for entry in reversed(text_of(proc_path("self/mountstats")).split("device ")):  # the last mount hides the others
        point = re.match(r"\S+ mounted on (\S+) with fstype nfs", entry)
        if point and unescaped(point[1]) == mount.point:
            return entry
    return ""


def lustre_counters(mount: Mount) -> Counters | None:
    """Those of the RPCs to each target. The ones under `llite` count system calls, and so the cache too.

    A line reads `NAME COUNT samples [bytes] MIN MAX SUM`. Newer clients keep the files where only root can read them.
    """
    name = mount.source.rpartition(":/")[2].partition("/")[0]
    for top in (proc_path("fs/lustre"), sys_path("kernel/debug/lustre")):
        try:
            files = [*top.glob(f"osc/{name}-OST*/stats"), *top.glob(f"mdc/{name}-MDT*/stats")]
        except OSError:
            continue
        if any("osc" in file.parts and text_of(file) for file in files):
            break
    else:
        return None

    def read() -> dict[str, CounterTotals]:
        text = "\n".join(map(text_of, files))
        reads = re.findall(r"(?m)^read_bytes +(\d+) samples \S+ \d+ \d+ (\d+)", text)
        writes = re.findall(r"(?m)^write_bytes +\d+ samples \S+ \d+ \d+ (\d+)", text)
        read_bytes, requests = sum(int(total) for _, total in reads), sum(int(count) for count, _ in reads)
        return {"lustre": CounterTotals(read_bytes, sum(map(int, writes)), requests)}

    return Counters(read, counts_requests=True)
