"""Getting past what this host has cached about names and attributes on a shared file system.

A client remembers for up to a minute that a name does not exist, which file a name leads to, and how long
that file is. Another host's change shows only once the client is made to ask the server again.
"""

import contextlib
import ctypes
import errno
import os
import stat
import struct
from collections.abc import Callable
from pathlib import PurePath
from typing import TypeVar

from dlio_benchmark.io.storage.base import FileStatus

T = TypeVar("T")

STALE_ERRORS = (errno.ENOENT, errno.ESTALE)  # what an outdated cache can wrongly answer

_libc = ctypes.CDLL(None, use_errno=True)

_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_AT_STATX_FORCE_SYNC = 0x2000
_STATX_TYPE_SIZE_AND_TIMES = 0x1 | 0x40 | 0x80 | 0x200
_STATX = struct.Struct("=28xH10xQ48xqI4xqI132x")  # mode, size, ctime and mtime


def refresh(path: str) -> None:
    """Have every name on the way to `path`, and the names in it if it is a folder, looked up anew."""
    for spelling in dict.fromkeys((path, os.path.realpath(path))):
        for step in (*map(str, reversed(PurePath(spelling).parents)), spelling):
            forget(step)
            # NFS checks a directory with the server when it is opened, and drops its names if it has changed.
            with contextlib.suppress(OSError):
                os.close(os.open(step, os.O_RDONLY | os.O_DIRECTORY))


def forget(path: str) -> None:
    """FUSE looks a name up anew only to create it. A hard link to a directory gets that far, and always fails."""
    with contextlib.suppress(OSError):
        os.link("/", path)


def forget_file(path: str) -> None:
    """Also in the FUSE client's own cache. GlusterFS's learns that a file was replaced only from a call that fails."""
    with contextlib.suppress(OSError):
        os.getxattr(path, "user.dlio_benchmark.absent", follow_symlinks=False)
    forget(path)


def retrying(path: str, call: Callable[[], T]) -> T:
    """Make a call on a path that should exist. If the cache says otherwise, ask the server."""
    try:
        return call()
    except OSError as error:
        if error.errno not in STALE_ERRORS:
            raise
    refresh(path)
    return call()


def local_status(path: str, follow_links: bool) -> FileStatus:
    found = os.stat(path, follow_symlinks=follow_links)
    return _status(found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def server_status(path: str, follow_links: bool) -> FileStatus:
    """Unlike stat, statx can insist on the server's answer. That also renews the cached attributes."""
    if not hasattr(_libc, "statx"):
        return local_status(path, follow_links)
    answer = ctypes.create_string_buffer(_STATX.size)
    flags = _AT_STATX_FORCE_SYNC | (0 if follow_links else _AT_SYMLINK_NOFOLLOW)
    if _libc.statx(_AT_FDCWD, os.fsencode(path), flags, _STATX_TYPE_SIZE_AND_TIMES, answer):
        code = ctypes.get_errno()
        if code in (errno.ENOSYS, errno.EPERM):  # an old kernel, or an old container's system-call filter
            return local_status(path, follow_links)
        raise OSError(code, os.strerror(code))
    mode, size_bytes, changed, changed_ns, modified, modified_ns = _STATX.unpack(answer.raw)
    return _status(mode, size_bytes, modified * 10**9 + modified_ns, changed * 10**9 + changed_ns)


def _status(mode: int, size_bytes: int, modified_ns: int, changed_ns: int) -> FileStatus:
    return FileStatus(size_bytes, modified_ns, max(modified_ns, changed_ns), stat.S_ISREG(mode), stat.S_ISDIR(mode))
