"""The kernel's counters of bytes on their way to a storage. None of them needs root."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")  # of /sys and /proc


class CounterTotals(NamedTuple):
    """Totals since some time in the past, from the host's point of view."""

    read_bytes: int
    written_bytes: int
    read_requests: int = 0

    def moved_bytes(self, writes: bool) -> int:
        return self.written_bytes if writes else self.read_bytes


@dataclass(frozen=True)
class Counters:
    """One kind of counter, such as those of all network interfaces."""

    read: Callable[[], dict[str, CounterTotals]]  # by device. One that cannot be read just now is left out
    counts_requests: bool = False
    is_disk: bool = False
    device_number: int | None = None  # of the mount, if each mount has counters of its own


def text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def number_in(path: Path) -> int | None:
    text = text_of(path)
    return int(text) if text.isdigit() else None


def sys_path(path: str) -> Path:
    return ROOT / "sys" / path


def proc_path(path: str) -> Path:
    return ROOT / "proc" / path
