"""Block devices. The format of `stat` is in the kernel's Documentation/block/stat.rst."""

import os
from collections.abc import Sequence
from pathlib import Path

from dlio_benchmark.trust.counters import Counters, CounterTotals, sys_path, text_of

_SECTOR_BYTES = 512  # whatever the device's own block size
_IN_MEMORY = ("zram", "ram")


def device_numbered(number: int) -> Path | None:
    """Its folder in sysfs. Network and FUSE mounts have numbers that belong to no device."""
    folder = sys_path(f"dev/block/{os.major(number)}:{os.minor(number)}")
    return folder.resolve() if folder.exists() else None


def btrfs_devices(source: str) -> list[Path]:
    """All the devices of the file system that was mounted from this one."""
    name = os.path.basename(os.path.realpath(source))
    for member in sys_path("fs/btrfs").glob(f"*/devices/{name}"):
        return [device.resolve() for device in member.parent.iterdir()]
    return []


def all_disks(hidden: bool) -> list[Path]:
    """Without those that stand on others. The `hidden` ones are the paths of multipath NVMe drives."""
    return [
        disk.resolve()
        for disk in sorted(sys_path("block").glob("*"))
        if not disk.name.startswith(("loop", *_IN_MEMORY))
        and not _below(disk)
        and (text_of(disk / "hidden") == "1") == hidden
    ]


def is_memory(device: Path) -> bool:
    return all(_whole(leaf).name.startswith(_IN_MEMORY) for leaf in _leaves(device))


def backing_files(device: Path) -> list[str]:
    """Of the loop devices at the bottom of a stack. Such a file has a cache of its own."""
    return [path for leaf in _leaves(device) if (path := text_of(_whole(leaf) / "loop/backing_file"))]


def keeps_count(device: Path) -> bool:
    """Counting can be off. A device that holds a mounted file system has been read at least once."""
    reading = _read(device)
    return bool(reading and reading.read_bytes) and not _is_accounting_off(device)


def disk_counters(devices: Sequence[Path]) -> Counters:
    """Give only the top of a stack, such as a RAID set, so that no byte is counted twice."""

    def read() -> dict[str, CounterTotals]:
        return {device.name: found for device in devices if (found := _read(device))}

    return Counters(read, counts_requests=True, is_disk=True)


def _read(device: Path) -> CounterTotals | None:
    fields = text_of(device / "stat").split()
    if len(fields) < 7:
        return None
    reads, merged_reads, read_sectors, _, _, _, written_sectors = map(int, fields[:7])
    return CounterTotals(read_sectors * _SECTOR_BYTES, written_sectors * _SECTOR_BYTES, reads + merged_reads)


def _is_accounting_off(device: Path) -> bool:
    """Stacked devices count by other means, and may show the switch as off all the same."""
    return not _below(device) and text_of(_whole(device) / "queue/iostats") == "0"


def _whole(device: Path) -> Path:
    return device.parent if (device / "partition").exists() else device


def _below(device: Path) -> list[Path]:
    return [lower.resolve() for lower in (_whole(device) / "slaves").glob("*")]


def _leaves(device: Path) -> list[Path]:
    return [leaf for lower in _below(device) for leaf in _leaves(lower)] or [device]
