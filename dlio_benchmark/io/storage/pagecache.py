"""Linux page-cache calls that Python's os module lacks. None of them needs root."""

import concurrent.futures
import ctypes
import errno
import mmap
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from dlio_benchmark.machine import proc_table
from dlio_benchmark.units import MIB

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]

_WRITE = 2
_WAIT_WRITE_WAIT = 7
_UNSUPPORTED = (errno.ENOSYS, errno.EINVAL, errno.ESPIPE, errno.EOPNOTSUPP)
_WINDOW_BYTES = 64 * MIB


def _range_call(name: str, *arguments: object) -> None:
    """Call libc. These calls only help, so a file system or system that lacks one is no error."""
    if hasattr(_libc, name) and getattr(_libc, name)(*arguments) and (code := ctypes.get_errno()) not in _UNSUPPORTED:
        raise OSError(code, os.strerror(code))


def write_back(fd: int, offset: int, size_bytes: int, wait: bool) -> None:
    """Start writing dirty pages. Waiting clears a pending write error, which fsync would then miss: raise it."""
    flags = _WAIT_WRITE_WAIT if wait else _WRITE
    _range_call("sync_file_range", fd, ctypes.c_int64(offset), ctypes.c_int64(size_bytes), flags)


def preallocate(fd: int, size_bytes: int) -> None:
    """Not os.posix_fallocate, which writes to every block where the file system has no fallocate."""
    _range_call("fallocate", fd, 0, ctypes.c_int64(0), ctypes.c_int64(size_bytes))


def sync_file_system(folder: str, alive: Callable[[], None]) -> None:
    def sync() -> None:
        fd = os.open(folder, os.O_RDONLY)
        try:
            _range_call("syncfs", fd)
        finally:
            os.close(fd)

    watch_flush(sync, alive)


def watch_flush(flush: Callable[[], None], alive: Callable[[], None]) -> None:
    """Make one call that can take minutes. It counts as moving for as long as the host's dirty pages change."""
    outcome = Future[None]()

    def run() -> None:
        try:
            flush()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    unwritten = None
    while concurrent.futures.wait([outcome], timeout=0.2).not_done:
        if unwritten != (unwritten := [proc_table("/proc/meminfo").get(name) for name in ("Dirty", "Writeback")]):
            alive()
    outcome.result()


def evict(fd: int, size_bytes: int, alive: Callable[[], None]) -> None:
    """Dirty pages cannot be dropped, so they are written first."""
    for offset in range(0, size_bytes, _WINDOW_BYTES):
        write_back(fd, offset, _WINDOW_BYTES, wait=True)
        os.posix_fadvise(fd, offset, _WINDOW_BYTES, os.POSIX_FADV_DONTNEED)
        alive()


def resident_bytes(fd: int, size_bytes: int, alive: Callable[[], None]) -> int | None:
    """Ask mincore how much of the file is in memory. None if the file cannot be mapped."""
    total = 0
    for offset in range(0, size_bytes, _WINDOW_BYTES):
        length = min(_WINDOW_BYTES, size_bytes - offset)
        pages = np.empty(-(-length // mmap.PAGESIZE), np.uint8)
        address = ctypes.c_void_p(_libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, fd, offset))
        if address.value == ctypes.c_void_p(-1).value:
            return None
        failed = _libc.mincore(address, ctypes.c_size_t(length), ctypes.c_void_p(pages.ctypes.data))
        _libc.munmap(address, ctypes.c_size_t(length))
        if failed:
            return None
        total += min(length, int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE)
        alive()
    return total
