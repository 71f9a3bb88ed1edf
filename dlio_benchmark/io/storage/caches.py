"""Getting past this host's caches of data, names and attributes. None of it needs root.

A client of a shared file system remembers for up to a minute that a name does not exist, which file a name leads to,
and how long that file is. Another host's change shows only once the client is made to ask the server again.
"""

import concurrent.futures
import contextlib
import ctypes
import errno
import mmap
import os
import stat
import struct
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import PurePath
from typing import TypeVar

import numpy as np

from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.storage.base import FileStatus
from dlio_benchmark.machine import proc_table
from dlio_benchmark.units import MIB

T = TypeVar("T")

STALE_ERRORS = (errno.ENOENT, errno.ESTALE)  # what an outdated cache can wrongly answer

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]

_POPULATE_READ = 22
_WRITE = 2
_WAIT_WRITE_WAIT = 7
_UNSUPPORTED = (errno.ENOSYS, errno.EINVAL, errno.ESPIPE, errno.EOPNOTSUPP)
_WINDOW_BYTES = 64 * MIB

_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_AT_EMPTY_PATH = 0x1000
_AT_STATX_FORCE_SYNC = 0x2000
_STATX_TYPE_SIZE_AND_TIMES = 0x1 | 0x40 | 0x80 | 0x200
_STATX = struct.Struct("=28xH10xQ48xqI4xqI132x")  # mode, size, ctime and mtime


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


@contextlib.contextmanager
def faulted_in(pages: Buffer) -> Iterator[None]:
    """Pages of a mapped file, which afterwards no longer count as this process's memory.

    A plain touch would answer an I/O error with SIGBUS. Before Linux 5.14 there is no other way.
    """
    extent = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(len(pages))
    try:
        _range_call("madvise", *extent, _POPULATE_READ)
    except OSError as error:
        raise OSError(errno.EIO, os.strerror(errno.EIO)) if error.errno == errno.EFAULT else error from None
    yield
    _range_call("madvise", *extent, mmap.MADV_DONTNEED)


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


def refresh(path: str) -> None:
    """Have every name on the way to `path`, and the names in it if it is a folder, looked up anew."""
    for spelling in dict.fromkeys((path, os.path.realpath(path))):
        for step in (*map(str, reversed(PurePath(spelling).parents)), spelling):
            _forget(step)
            reopen_folder(step)


def refresh_step(path: str, is_fuse: bool) -> bool:
    """Refresh only the last name of a path, and the names in it. False unless it is a folder, and no link to one."""
    if is_fuse:
        _forget(path)
    return reopen_folder(path, os.O_NOFOLLOW)


def reopen_folder(path: str, flags: int = 0) -> bool:
    """NFS checks a directory with the server when it is opened, and drops its names if it has changed."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECTORY | flags))
    except OSError:
        return False
    return True


def _forget(path: str) -> None:
    """FUSE looks a name up anew only to create it. A hard link to a directory gets that far, and always fails."""
    with contextlib.suppress(OSError):
        os.link("/", path)


def forget_file(path: str) -> None:
    """Also in the FUSE client's own cache. GlusterFS's learns that a file was replaced only from a call that fails."""
    with contextlib.suppress(OSError):
        os.getxattr(path, "user.dlio_benchmark.absent", follow_symlinks=False)
    _forget(path)


def retrying(path: str, call: Callable[[], T]) -> T:
    """Make a call on a path that should exist. If the cache says otherwise, ask the server."""
    try:
        return call()
    except OSError as error:
        if error.errno not in STALE_ERRORS:
            raise
    refresh(path)
    return call()


def local_status(file: str | int, follow_links: bool = True) -> FileStatus:
    """Of a path, or of an open descriptor."""
    found = os.stat(file, follow_symlinks=follow_links)
    return _status(found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def server_status(file: str | int, follow_links: bool = True) -> FileStatus:
    """Unlike stat, statx can insist on the server's answer. That also renews the cached attributes."""
    if not hasattr(_libc, "statx"):
        return local_status(file, follow_links)
    answer = ctypes.create_string_buffer(_STATX.size)
    flags = _AT_STATX_FORCE_SYNC | (0 if follow_links else _AT_SYMLINK_NOFOLLOW)
    place = (file, b"", flags | _AT_EMPTY_PATH) if isinstance(file, int) else (_AT_FDCWD, os.fsencode(file), flags)
    if _libc.statx(*place, _STATX_TYPE_SIZE_AND_TIMES, answer):
        code = ctypes.get_errno()
        if code in (errno.ENOSYS, errno.EPERM):  # an old kernel, or an old container's system-call filter
            return local_status(file, follow_links)
        raise OSError(code, os.strerror(code))
    mode, size_bytes, changed, changed_ns, modified, modified_ns = _STATX.unpack(answer.raw)
    return _status(mode, size_bytes, modified * 10**9 + modified_ns, changed * 10**9 + changed_ns)


def _status(mode: int, size_bytes: int, modified_ns: int, changed_ns: int) -> FileStatus:
    return FileStatus(size_bytes, modified_ns, max(modified_ns, changed_ns), stat.S_ISREG(mode), stat.S_ISDIR(mode))
