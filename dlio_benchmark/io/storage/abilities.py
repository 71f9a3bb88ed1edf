"""Finding out what a mount can do, by trying it on a small file before the run."""

import contextlib
import errno
import mmap
import os
import re
import secrets
from collections.abc import Callable

from dlio_benchmark.errors import StorageError
from dlio_benchmark.io.buffers import MOST_ALIGNMENT, allocate
from dlio_benchmark.io.payload import Payload, Recipe
from dlio_benchmark.io.storage.base import MountAbilities
from dlio_benchmark.io.storage.oserrors import NO_ROOM, explained

# Less works on many mounts, but most then take a slow path. So it is used only for a transfer size that needs it.
LEAST_ALIGNMENT = max(4096, mmap.PAGESIZE)

TRIAL_NAME = re.compile(r"\.dlio-trial-[0-9a-f]{32}(-renamed)?")


def try_mount(folder: str, direct: bool) -> MountAbilities:
    """`direct` also tries O_DIRECT. Only one file exists at a time, as the disk may be all but full."""
    random_writes = _try_random_writes(_new_path(folder))
    os.makedirs(folder, exist_ok=True)  # on a bucket, a folder goes with its last file
    path = _new_path(folder)
    with explained("write", path):
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        with explained("write", path):
            try:
                os.write(fd, bytes(1))
            finally:
                os.close(fd)
        if rename := _works(lambda: os.rename(path, f"{path}-renamed")):
            path += "-renamed"
    finally:
        _remove(path)
    return MountAbilities(rename, random_writes, _try_direct_writes(folder) if direct else 1)


def refusal_of_direct_io(path: str) -> StorageError:
    return StorageError(
        "this file system refuses O_DIRECT. Use storage.storage_type=local_fs, or another folder.", path
    )


def find_alignment(path: str, flags: int) -> int:
    """The smallest transfer that O_DIRECT takes on this file, which the flags open for reading or for writing."""
    (block,) = allocate(1, 2 * MOST_ALIGNMENT)
    call = os.pwritev if flags & os.O_WRONLY else os.preadv
    with explained("O_DIRECT", path):
        try:
            fd = os.open(path, flags | os.O_DIRECT, 0o666)
        except OSError as error:
            if error.errno == errno.EINVAL:
                raise refusal_of_direct_io(path) from error
            raise
        try:
            alignment = 1
            while alignment <= MOST_ALIGNMENT:
                try:
                    call(fd, [block[alignment : 2 * alignment].data], 0)  # its address is no better aligned
                    return alignment
                except OSError as error:
                    if error.errno != errno.EINVAL:
                        raise
                alignment *= 2
        finally:
            os.close(fd)
    raise refusal_of_direct_io(path)


def new_trial_name() -> str:
    return f".dlio-trial-{secrets.token_hex(16)}"


def trial_payload(name: str) -> Payload:
    """A trial file holds zeros or this, so one that a killed job left can be shown to be ours."""
    return Payload(Recipe(name), "")


def _new_path(folder: str) -> str:
    return f"{folder}/{new_trial_name()}"


def _works(call: Callable[[], object]) -> bool:
    """Mounts refuse what they lack with all kinds of error. Only a full disk says nothing about the mount."""
    try:
        call()
    except OSError as error:
        return error.errno in NO_ROOM
    return True


def _try_random_writes(path: str) -> bool:
    def write_backwards() -> None:
        try:
            os.pwritev(fd, [bytes(1)], 1)
            os.pwritev(fd, [bytes(1)], 0)
        finally:
            os.close(fd)

    with explained("write", path):
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        return _works(write_backwards)
    finally:
        _remove(path)


def _try_direct_writes(folder: str) -> int:
    os.makedirs(folder, exist_ok=True)
    path = _new_path(folder)
    try:
        return find_alignment(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    finally:
        _remove(path)


def _remove(path: str) -> None:
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise StorageError(
                f"this mount cannot remove files ({error.strerror}), which the benchmark needs for its lease and "
                "manifests. Allow that; Mountpoint for S3 calls it --allow-delete.",
                path,
            ) from error
