"""A fixed set of aligned I/O buffers, allocated and touched before any clock starts."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

from dlio_benchmark.units import MIB

Buffer = NDArray[np.uint8]

_HUGE_PAGE_BYTES = 2 * MIB


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def allocate(count: int, size_bytes: int) -> list[Buffer]:
    """Page-aligned buffers in one mapping.

    Huge pages matter for O_DIRECT: the kernel pins, and the device is handed, one segment for each
    2 MiB where it would otherwise take 512.
    """
    stride = round_up(size_bytes, mmap.PAGESIZE)
    region = mmap.mmap(-1, round_up(count * stride, _HUGE_PAGE_BYTES) + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(region, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE_BYTES
    pool = memory[start : start + count * stride]
    pool.fill(0)
    return [pool[index * stride :][:size_bytes] for index in range(count)]
