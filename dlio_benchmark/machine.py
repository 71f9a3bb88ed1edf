"""Facts about this host and its file systems, read from the kernel. A fact that is not there is left out."""

import contextlib
import math
import os
import pwd
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dlio_benchmark.units import KIB

_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "weka", "panfs", "fuse", "9p")
_BUCKET_CLIENTS = ("blobfuse", "s3fs", "gcsfuse", "mountpoint-s3", "goofys", "geesefs", "rclone", "ossfs", "cosfs")
_IN_MEMORY = ("tmpfs", "ramfs")
_LOCAL_FILE_SYSTEMS = (*_IN_MEMORY, "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay")
_CGROUPS = Path("/sys/fs/cgroup")


def _text(path: str | Path) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def proc_table(path: str) -> dict[str, str]:
    """The `name: value` lines of a /proc file, up to its first blank line."""
    pairs = (line.partition(":") for line in _text(path).split("\n\n")[0].splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}


def boot_id() -> str:
    return _text("/proc/sys/kernel/random/boot_id").strip()


def node_name() -> str | None:
    """None outside a pod. Empty if the pod was not told its node's name, which Kubernetes gives only on request."""
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return os.environ.get("NODE_NAME", "")
    return os.environ.get("NODE_NAME") or None if "WORLD_SIZE" in os.environ else None  # Jenkins sets it too


def host_name() -> str:
    """As results and manifests give it."""
    return node_name() or os.uname().nodename


def pid_space() -> str:
    """The same for all processes that can see each other's ids. Copies of a virtual machine share a boot id."""
    return f"{os.uname().nodename}/{boot_id()}/{os.stat('/proc/self/ns/pid').st_ino}"


def user() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # as in many containers
        return str(os.geteuid())


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory_limit_bytes() -> int:
    """What this process may use: the host's memory, or its container's limit if that is lower."""
    return min([memory_bytes(), *(limit_bytes for _, limit_bytes in _memory_limits())])


def container_room_bytes() -> int | None:
    """What is left under a container's memory limit, with caches counted as free. None without a limit."""
    rooms = []
    for folder, limit_bytes in _memory_limits():
        used = dict(line.split() for line in _text(folder / "memory.stat").splitlines())
        names = ("anon", "shmem") if "anon" in used else ("total_rss", "total_shmem")  # cgroup v2, or v1
        rooms.append(max(0, limit_bytes - sum(int(used.get(name, 0)) for name in names)))
    return min(rooms, default=None)


def _memory_limits() -> Iterator[tuple[Path, int]]:
    """Each control group, from this process's own upward, that allows less than the host has."""
    for root, controller, name in (
        (_CGROUPS, "", "memory.max"),
        (_CGROUPS / "memory", "memory", "memory.limit_in_bytes"),
    ):
        for folder in _own_cgroups(root, controller):
            if (limit := _text(folder / name).strip()).isdigit() and int(limit) < memory_bytes():
                yield folder, int(limit)


def _own_cgroups(root: Path, controller: str) -> list[Path]:
    """This process's control group and those above it. In cgroup v2 the controller has no name."""
    for line in _text("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = root / path.lstrip("/")
            return [folder for folder in (own, *own.parents) if folder.is_relative_to(root)]
    return [root]


def peak_rss_bytes() -> int:
    # Not getrusage: its maximum survives exec, so it can be the launcher's.
    return int(proc_table("/proc/self/status").get("VmHWM", "0").split()[0]) * KIB


def reset_peak_rss() -> None:
    """From now on the peak is counted from what the process holds."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def usable_cpus() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def cpu_quota() -> float:
    """How many CPUs' worth of time the control group allows; infinite without a limit."""
    limits = [_text(folder / "cpu.max").split() for folder in _own_cgroups(_CGROUPS, "")]
    for folder in _own_cgroups(_CGROUPS / "cpu", "cpu"):
        limits.append((_text(folder / "cpu.cfs_quota_us") + _text(folder / "cpu.cfs_period_us")).split())
    return min((int(limit[0]) / int(limit[1]) for limit in limits if limit and limit[0].isdigit()), default=math.inf)


def nearest_existing(path: str) -> str:
    path = os.path.realpath(path)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def same_file_system(first: str, second: str) -> bool:
    """Neither need exist yet. A URL is on none."""
    paths = (first, second)
    return all(map(os.path.isabs, paths)) and len({os.stat(nearest_existing(path)).st_dev for path in paths}) == 1


@dataclass(frozen=True)
class Mount:
    point: str = ""
    type: str = "unknown"
    options: str = ""
    source: str = ""

    @property
    def is_network(self) -> bool:
        return self.type.startswith(_NETWORK_FILE_SYSTEMS)

    @property
    def is_local(self) -> bool:
        """Known to be this host's alone. A kind that is not known is neither this nor a network's."""
        return self.type in _LOCAL_FILE_SYSTEMS

    @property
    def is_memory(self) -> bool:
        return self.type in _IN_MEMORY

    @property
    def is_fuse(self) -> bool:
        return self.type.startswith(("fuse", "virtiofs"))

    @property
    def is_bucket(self) -> bool:
        """Some clients give their name as the mount's type, and others as its source."""
        names = (self.type.removeprefix("fuse."), self.source)
        return self.is_fuse and any(name.startswith(_BUCKET_CLIENTS) for name in names)


def mount_of(path: str) -> Mount:
    target, found = Path(nearest_existing(path)), Mount()
    for line in _text("/proc/self/mounts").splitlines():
        source, point, kind, options, *_ = line.split(" ")
        point = unescaped(point)
        if target.is_relative_to(point) and len(point) >= len(found.point):
            found = Mount(point, kind, options, unescaped(source))
    return found


def unescaped(path: str) -> str:
    """The kernel's lists of mounts give a space as \\040."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def striping_of(path: str) -> str | None:
    """A folder's default striping, on the file systems that show it as an extended attribute."""
    folder = nearest_existing(path)
    with contextlib.suppress(OSError, AttributeError, struct.error):
        return describe_lustre_layout(os.getxattr(folder, "lustre.lov"))
    with contextlib.suppress(OSError, AttributeError):
        return os.getxattr(folder, "ceph.dir.layout").decode(errors="replace")
    return None


def describe_lustre_layout(layout: bytes) -> str:
    magic, stripe_size, stripe_count = struct.unpack_from("<I20xIh", layout)
    if magic in (0x0BD10BD0, 0x0BD30BD0):  # struct lov_user_md, versions 1 and 3
        return f"stripe_count={stripe_count} stripe_size={stripe_size}"
    return "composite layout"
