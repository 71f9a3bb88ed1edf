"""Writing results and other small output, also on a bucket's mount, which can neither rename nor append.

It lies outside `storage/`, which needs numpy. The functions raise OSError.
"""

import contextlib
import errno
import os
from pathlib import Path

_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EEXIST, errno.EINVAL)


def try_rename(source: str | Path, target: str | Path) -> bool:
    """False if the mount has no rename."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old content or the new. Without rename it may also see no file, for a moment."""
    draft = path.with_name(f".{path.name:.50}.{os.urandom(8).hex()}.draft")  # a name that no user's file has
    _create(draft, content)
    try:
        move(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def move(source: Path, target: Path) -> None:
    if try_rename(source, target):
        return
    content = source.read_bytes()
    try:
        target.unlink(missing_ok=True)
        _create(target, content)  # a bucket's mount shows a file only once it is closed
        source.unlink()
    except PermissionError as error:
        reason = "files can be neither renamed nor removed here (Mountpoint for S3 needs --allow-delete)"
        raise OSError(error.errno, reason, str(target)) from None


def append(path: Path, content: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        write_atomically(path, (path.read_bytes() if path.exists() else b"") + content)


def _create(path: Path, content: bytes) -> None:
    """A file that cannot be finished is removed."""
    file = path.open("xb")
    try:
        with file:
            file.write(content)
    except OSError:
        with contextlib.suppress(OSError):
            path.unlink()
        raise
