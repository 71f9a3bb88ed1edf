"""Replacing a small file so that a crash leaves its old content or its new: results, metrics and manifests alike.

It also works on a bucket's mount, which can neither rename nor append. It lies outside `storage/`, which needs numpy.
The functions raise OSError.
"""

import contextlib
import errno
import os
from collections.abc import Callable
from pathlib import Path

Opener = Callable[[str, int], int]  # as for the built-in `open`

_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EEXIST, errno.EINVAL)


def write_atomically(
    path: Path, content: bytes, durable: bool = False, draft: Path | None = None, opener: Opener | None = None
) -> None:
    """A reader sees the old content or the new. Without rename it may also see no file, for a moment.

    A caller that names the `draft` can read that in such a moment, so it is left in place after a failure.
    """
    source = draft or path.with_name(f".{path.name:.50}.{os.urandom(8).hex()}.draft")  # a name that no user's file has
    write_new(source, content, durable, opener)
    try:
        if not _try_rename(source, path):
            _rewrite(source, path, content, durable, opener)
    except OSError:
        if not draft:
            with contextlib.suppress(OSError):
                os.unlink(source)
        raise
    if durable:
        _sync_folder(path.parent)
        _sync_folder(path.parent.parent)


def move(source: Path, target: Path) -> None:
    if not _try_rename(source, target):
        _rewrite(source, target, source.read_bytes())


def append(path: Path, content: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        write_atomically(path, (path.read_bytes() if path.exists() else b"") + content)


def write_new(path: Path, content: bytes, durable: bool = False, opener: Opener | None = None) -> None:
    """It is an error if the file exists. A file that cannot be finished is removed."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    fd = opener(str(path), flags) if opener else os.open(path, flags, 0o666)
    try:
        _write_and_close(fd, content, durable)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise


def overwrite(path: Path, content: bytes, durable: bool) -> None:
    """In place, so it is not atomic. It is for a disk that has no room for a draft."""
    _write_and_close(os.open(path, os.O_WRONLY | os.O_NOFOLLOW), content, durable)


def remove_if_there(path: Path) -> None:
    """A stale handle means that another host has removed the file."""
    try:
        os.unlink(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise


def _try_rename(source: Path, target: Path) -> bool:
    """False if the mount has no rename."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def _rewrite(source: Path, target: Path, content: bytes, durable: bool = False, opener: Opener | None = None) -> None:
    """In place of a rename. At every moment one of the two files is whole."""
    try:
        remove_if_there(target)
        write_new(target, content, durable, opener)  # a bucket's mount shows a file only once it is closed
        remove_if_there(source)
    except PermissionError as error:
        reason = "files can be neither renamed nor removed here (Mountpoint for S3 needs --allow-delete)"
        raise OSError(error.errno, reason, str(target)) from None


def _write_and_close(fd: int, content: bytes, durable: bool) -> None:
    with open(fd, "wb") as file:
        is_longer = os.fstat(fd).st_size > len(content)
        file.write(content)
        file.flush()
        if is_longer:
            file.truncate()
        if durable:
            os.fsync(fd)


def _sync_folder(path: Path) -> None:
    """Make the folder's names durable, where the user and the file system are able to."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
    finally:
        os.close(fd)
