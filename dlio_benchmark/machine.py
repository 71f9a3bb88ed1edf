"""Facts about this host and its file systems, read from the kernel. A fact that is not there is left out."""

import contextlib
import math
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from dlio_benchmark.units import KIB

_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "weka", "panfs", "fuse", "9p")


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


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def peak_rss_bytes() -> int:
    # Not getrusage: its maximum survives exec, so it can be the launcher's.
    return int(proc_table("/proc/self/status").get("VmHWM", "0").split()[0]) * KIB


def usable_cpus() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def cpu_quota() -> float:
    """How many CPUs' worth of time the control group allows; infinite without a limit."""
    root = Path("/sys/fs/cgroup")
    own = root / _text("/proc/self/cgroup").rpartition("0::")[2].strip().lstrip("/")
    limits = [_text(folder / "cpu.max").split() for folder in (own, *own.parents)]
    limits.append((_text(root / "cpu/cpu.cfs_quota_us") + _text(root / "cpu/cpu.cfs_period_us")).split())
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

    @property
    def is_network(self) -> bool:
        return self.type.startswith(_NETWORK_FILE_SYSTEMS)


def mount_of(path: str) -> Mount:
    target, found = Path(nearest_existing(path)), Mount()
    for line in _text("/proc/self/mounts").splitlines():
        _, escaped, kind, options, *_ = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped)
        if target.is_relative_to(point) and len(point) >= len(found.point):
            found = Mount(point, kind, options)
    return found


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
