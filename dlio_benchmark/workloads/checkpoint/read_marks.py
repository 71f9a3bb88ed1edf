"""The mark on a checkpoint that has been read, so that a later job does not take its own read for the first."""

import contextlib
import socket
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import BenchmarkError, StorageError
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.storage.posix import PosixStorage
from dlio_benchmark.ownership.proof import KnownBytes, ListedFile
from dlio_benchmark.workloads.checkpoint.manifests import Manifest, key_in, load

_NAME = ".dlio-read"
_CONTENT = b'{"format":"dlio_benchmark read mark","version":1}\n'


def mark_as_read(storage: Storage, found: Iterable[Manifest], is_inside: bool = False) -> set[str]:
    """Returns the first checkpoint of each chain that had no mark. `is_inside` if the storage is one checkpoint.

    Only a shared checkpoint of several hosts can be read on another. Before version 3, readers left no mark.
    """
    unread = set()
    for name in {each.chain[0] for each in found if len(each.hosts) > 1 and each.series and not each.local_ranks}:
        key = _NAME if is_inside else key_in(name, _NAME)
        with contextlib.suppress(StorageError):  # on read-only storage, nothing is known of earlier reads
            storage.refresh(key)
            if not storage.status(key):
                storage.add(key, _CONTENT)
                unread.add(name)
    return unread


def mark_files_as_read(paths: Iterable[Path]) -> None:
    """For a tool that reads any files on this host. Only a checkpoint that this host helped to write gets a mark."""
    for folder in {path.parent for path in paths}:
        storage = PosixStorage(str(folder), Activity())
        with contextlib.suppress(BenchmarkError):
            if (found := load(storage, "")) and socket.gethostname() in found.hosts:
                mark_as_read(storage, [found], is_inside=True)


def read_mark_in(folder: str) -> ListedFile:
    def fill(out: Buffer, offset: int) -> None:
        out[:] = np.frombuffer(_CONTENT, np.uint8)[offset:][: len(out)]

    return ListedFile(key_in(folder, _NAME), lambda: KnownBytes(fill, len(_CONTENT), cut_off=True))
