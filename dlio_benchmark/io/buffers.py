"""A fixed set of aligned I/O buffers, allocated and touched before any clock starts."""

import contextlib
import ctypes
import gc
import mmap

import numpy as np
from numpy.typing import NDArray

from dlio_benchmark import machine
from dlio_benchmark.errors import InputError
from dlio_benchmark.units import KIB, MIB, format_size

Buffer = NDArray[np.uint8]

MOST_ALIGNMENT = max(64 * KIB, mmap.PAGESIZE)  # the largest block and page sizes that Linux has

_HUGE_PAGE_BYTES = 2 * MIB


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def allocate(count: int, size_bytes: int) -> list[Buffer]:
    """Buffers in one mapping, aligned for O_DIRECT on any file system.

    Huge pages matter for O_DIRECT: the kernel pins, and the device is handed, one segment for each
    2 MiB where it would otherwise take 512.
    """
    stride = round_up(size_bytes, MOST_ALIGNMENT)
    try:
        region = mmap.mmap(-1, round_up(count * stride, _HUGE_PAGE_BYTES) + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise InputError(
            f"{format_size(count * stride)} of buffers cannot be had. Use smaller or fewer ones."
        ) from None
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(region, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE_BYTES
    pool = memory[start : start + count * stride]
    pool.fill(0)
    return [pool[index * stride :][:size_bytes] for index in range(count)]


class Slots:
    """A buffer cut into equal pieces. The views are made once, as that costs more than a 4 KiB read."""

    def __init__(self, buffer: Buffer, piece_bytes: int) -> None:
        self.buffer = buffer
        self.pieces = buffer.reshape(-1, piece_bytes)
        self.views = [piece.data for piece in self.pieces]
        self.vectors = [(view,) for view in self.views]


def release_freed_memory() -> None:
    """Give the kernel the pages that glibc keeps for later use. Other C libraries have no such call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def forget_earlier_runs() -> None:
    """Free what they left, so that the peak RSS of the next is its own."""
    gc.collect()
    release_freed_memory()
    machine.reset_peak_rss()
