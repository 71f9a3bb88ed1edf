"""Replacing a small file on a mounted file system, so that a crash leaves its old content or its new."""

import contextlib
import errno
import os

from dlio_benchmark.io.output_files import try_rename
from dlio_benchmark.io.storage import caches
from dlio_benchmark.io.storage.base import draft_of
from dlio_benchmark.io.storage.oserrors import NO_ROOM


def open_new(path: str, flags: int) -> int:
    """The folder is known to have been made. A host that cannot see it yet makes it too, which asks the server."""
    try:
        return os.open(path, flags | os.O_CREAT, 0o666)
    except OSError as error:
        # MooseFS says "exists" even without O_EXCL, if another host made the file between the look-up and the create.
        lost_a_race = error.errno == errno.EEXIST and not flags & os.O_EXCL
        if error.errno not in caches.STALE_ERRORS and not lost_a_race:
            raise
    caches.refresh(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return os.open(path, flags | os.O_CREAT, 0o666)


def write_new(path: str, content: bytes, durable: bool) -> None:
    """It is an error if the file exists. A file that cannot be finished is removed."""
    fd = open_new(path, os.O_WRONLY | os.O_EXCL)
    try:
        _write_and_close(fd, content, durable)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise


def replace(path: str, content: bytes, durable: bool) -> None:
    draft = draft_of(path)
    _remove(draft)
    try:
        write_new(draft, content, durable)
    except OSError as error:
        if error.errno not in NO_ROOM or not os.path.isfile(path):
            raise
        # A full disk must not stop the removals that will free it, and those begin with a new manifest.
        _write_and_close(os.open(path, os.O_WRONLY | os.O_NOFOLLOW), content, durable)
        return
    if not try_rename(draft, path):
        _remove(path)  # readers take the draft while the file is missing
        write_new(path, content, durable)
        _remove(draft)
    if durable:
        _sync_folder(os.path.dirname(path))
        _sync_folder(os.path.dirname(os.path.dirname(path)))


def _write_and_close(fd: int, content: bytes, durable: bool) -> None:
    with open(fd, "wb") as file:
        is_longer = os.fstat(fd).st_size > len(content)
        file.write(content)
        file.flush()
        if is_longer:
            file.truncate()
        if durable:
            os.fsync(fd)


def _remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError as error:
        if error.errno not in caches.STALE_ERRORS:
            raise


def _sync_folder(path: str) -> None:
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
