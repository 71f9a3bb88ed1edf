"""The storage interface. Workloads know only this; each back end is one file behind it."""

import copy
import io
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from dlio_benchmark.activity import Activity
from dlio_benchmark.io.buffers import Buffer, Slots
from dlio_benchmark.measure.clock import ends_of


@dataclass(frozen=True)
class Traits:
    """What a back end can do, and the settings that suit it."""

    chunk_bytes: int
    least_threads: int  # calls to keep in flight, however few CPUs there are
    most_threads: int
    alignment: int = 1  # of offsets and buffer addresses
    least_alignment: int = 1  # that the mount takes, if more slowly
    keeps_data: bool = True
    client_cache: bool = True
    is_file_system: bool = False  # then `locate` gives paths, on which system calls work
    can_queue: bool = False  # then the kernel can keep many transfers in flight on a file's `fileno`
    is_remote: bool = False  # for one that is no file system: whether its data goes over the network
    least_part_bytes: int = 0  # above 0, a file is written as parts: in one size, by one rank, once
    most_parts: int = 2**62
    random_writes: bool = True  # if not, a file is written front to back, by one thread
    prefers_order: bool = False  # then a file is written that way unless the user says otherwise
    whole_files: bool = True  # if not, a crash can leave part of a file from `create_whole`
    # These two, where one large file does better with other values than many small ones:
    least_read_threads: int = 0
    least_write_threads: int = 0
    buffer_bytes: int = 2**62  # for all of a rank's threads, unless the user chooses the chunk
    reads_in_order: bool = False  # then one thread reads a file, unless the user chooses the threads

    @property
    def writes_in_order(self) -> bool:
        return self.prefers_order or not self.random_writes

    def for_writing(self) -> "Traits":
        if self.writes_in_order:
            return replace(self, least_threads=1, most_threads=1)
        return replace(self, least_threads=self.least_write_threads or self.least_threads)

    def for_reading(self) -> "Traits":
        return replace(self, least_threads=self.least_read_threads or self.least_threads)


@dataclass(frozen=True)
class MountAbilities:
    """What a mount was seen to do. `&` gives what two hosts' mounts can both do."""

    rename: bool = True
    random_writes: bool = True
    alignment: int = 1  # that O_DIRECT needs, if it was tried

    def __and__(self, other: "MountAbilities") -> "MountAbilities":
        return MountAbilities(
            self.rename and other.rename,
            self.random_writes and other.random_writes,
            max(self.alignment, other.alignment),
        )


class FileStatus(NamedTuple):
    size_bytes: int
    modified_ns: int  # by the storage's own clock
    changed_ns: int  # unlike the time of modification, a copy or a move cannot set this back
    is_file: bool = True
    is_folder: bool = False


class Eviction(NamedTuple):
    size_bytes: int
    cached_bytes: int | None  # that stayed in the cache; None if that cannot be told


class Space(NamedTuple):
    """What is free. None where there is no known limit."""

    size_bytes: int | None = None
    files: int | None = None
    block_bytes: int = 1
    file_system: object = None  # equal for folders that draw on the same space
    is_nominal: bool = False  # then it limits nothing


class Upload(NamedTuple):
    """An object that was begun in parts, and neither completed nor aborted."""

    key: str
    id: str
    started_ns: int | None  # some stores do not say


class UploadPart(NamedTuple):
    number: int  # from 1
    size_bytes: int
    md5: str


class Writer(Protocol):
    def write_at(self, offset: int, data: Buffer) -> None:
        """Write all of `data`. Several threads may call this at once."""

    def sync(self) -> None:
        """Make what was written so far durable, and stay open. Only a file can do that."""
        return

    def write_each(self, offsets: list[int], slots: Slots) -> list[float]:
        """Write slot i at offset i, one call after another. Returns the time at which each ended."""
        return ends_of(map(self.write_at, offsets, slots.pieces))

    def fileno(self) -> int:
        """Of a file from `update`, where the traits have `can_queue`."""
        raise io.UnsupportedOperation("fileno")

    def commit(self, durable: bool) -> None:
        """End the writing. With `durable`, return only once the data would survive a power cut."""

    def close(self) -> None:
        """Let go after `commit`. Errors count: some file systems report a failed write only here."""

    def abort(self) -> None:
        """Let go after a failure. Never raises."""


class Reader(Protocol):
    size_bytes: int

    def read_into(self, offset: int, out: Buffer) -> None:
        """Fill all of `out`, or raise. Several threads may call this at once."""

    def read_each(self, offsets: list[int], slots: Slots) -> list[float]:
        """Fill slot i from offset i, one call after another. Returns the time at which each ended."""
        return ends_of(map(self.read_into, offsets, slots.pieces))

    def fileno(self) -> int:
        """Where the traits have `can_queue`."""
        raise io.UnsupportedOperation("fileno")

    def mapped(self) -> "Reader":
        """The same file through a mapping, where it is read through the page cache. Both must be closed."""
        raise io.UnsupportedOperation("mmap")

    def for_thread(self) -> "Reader":
        """The same file for one more thread, to be closed by it. Read-ahead follows each descriptor apart."""
        return self

    def close(self) -> None: ...


class OptionalOperations:
    """What only some back ends can do, or need to. Each default is right for one that cannot."""

    # Mounts that can do less

    def try_abilities(self) -> MountAbilities:
        """Try what the folder can do, on files that are gone afterwards."""
        return MountAbilities()

    def adapt(self, abilities: MountAbilities) -> None:
        """Keep to these from now on. It may change the traits."""

    def try_reading(self, key: str) -> None:
        """For a job that may not write: adapt to what reading this file needs."""

    def use_least_alignment(self) -> None:
        """From now on, pass smaller transfers to the mount as they are."""

    def free_space(self) -> Space:
        return Space()

    # Folders

    def make_folder(self, folder: str = "") -> bool:
        """Make a folder and its parents. Returns whether it is new."""
        return False

    def remove_folder(self, folder: str = "") -> None:
        """Remove a folder if it is there and empty."""

    def is_folder(self, folder: str = "") -> bool:
        """Whether files can be put there with no `make_folder`."""
        return True

    # Sparse files

    def skip_hole(self, key: str, offset: int, size_bytes: int) -> int:
        """The first offset from that one on at which the file may hold data, or its size if there is none."""
        return offset

    def hole_bytes(self, key: str) -> int:
        """How much of a file was never written, as far as that is known."""
        return 0

    # A cache on this host

    def refresh(self, key: str = "") -> None:
        """Forget what this host has cached about a path, and about the names in it."""

    def refresh_length(self, key: str) -> None:
        """Of a file that this host has written, and that others went on writing after it."""

    def read_ahead(self, key: str, size_bytes: int) -> None:
        """Start to fetch the first bytes of a file that may be there, and do not wait for them."""

    def sync_all(self) -> None:
        """Wait until what was written without a sync is on the storage."""

    def evict(self, key: str) -> Eviction:
        """Drop a file from this host's cache."""
        return Eviction(0, 0)

    # Uploads in parts

    def open_uploads(self) -> Sequence[Upload]:
        return ()

    def parts_of(self, upload: Upload) -> Sequence[UploadPart]:
        return ()

    def abort_upload(self, upload: Upload) -> None:
        """Drop its parts."""


class Storage(OptionalOperations, ABC):
    """A folder, or its like. Keys are relative to it, with `/` between their parts.

    `size`, `list` and `get` always see what another host has finished. The other calls are made for millions of
    files, or while a clock runs, so they rely on a `refresh` of their folder after another host has changed it.
    """

    traits: Traits
    _activity: Activity

    @abstractmethod
    def locate(self, key: str = "") -> str:
        """The key as a user would name it."""

    @abstractmethod
    def describe(self) -> dict[str, str | bool | None]:
        """Facts for the result's environment: at least `location` and `io_mode`."""

    @abstractmethod
    def create(self, key: str, size_bytes: int, chunk_bytes: int) -> Writer:
        """Start a new file, which will come in chunks of that size. It is an error if the key exists."""

    @abstractmethod
    def create_whole(self, key: str, chunk_bytes: int) -> Writer:
        """Start a file of unknown length, written front to back. It appears under its key only when closed."""

    @abstractmethod
    def open(self, key: str, size_bytes: int | None = None, cold: bool = False) -> Reader:
        """Open for reading. It is an error if `size_bytes` is given and the file has another length.

        `cold` first drops the file from this host's cache.
        """

    @abstractmethod
    def status(self, key: str) -> FileStatus | None:
        """Of whatever has that name: a link is not followed. None if there is nothing."""

    @abstractmethod
    def list(self, folder: str = "", prefix: str = "") -> Iterator[str]:
        """The names directly in a folder that start so; none if it does not exist."""

    @abstractmethod
    def remove(self, key: str) -> None:
        """Remove a file if it is there."""

    @abstractmethod
    def put(self, key: str, content: bytes, durable: bool) -> None:
        """Store a small file, replacing any other. After a crash, either it or its `draft_of` is whole."""

    @abstractmethod
    def get(self, key: str, limit_bytes: int) -> bytes | None:
        """A small file's content, up to the limit. None if there is no such file."""

    # The rest are built from the calls above. A back end may have a better way.

    def update(self, key: str, chunk_bytes: int) -> Writer:
        """Open a file, or make it, for writes at any offset and from any rank, as far as the traits allow."""
        return self.create_whole(key, chunk_bytes)

    def size(self, key: str) -> int | None:
        """None if there is no such file."""
        status = self.status(key)
        return status.size_bytes if status else None

    def read_pieces(self, key: str, pieces: Iterable[range]) -> Sequence[bytes]:
        """A look at parts of a file, at any offsets."""
        contents = []
        with closing(self.open(key)) as reader:
            for piece in pieces:
                reader.read_into(piece.start, content := np.empty(len(piece), np.uint8))
                contents.append(content.tobytes())
        return contents

    def add(self, key: str, content: bytes) -> None:
        """Store a small file under a new name, for any user to read."""
        self.put(key, content, durable=False)

    def reporting_to(self, activity: Activity) -> "Storage":
        """The same folder, for a thread whose progress is not the job's."""
        other = copy.copy(self)
        other._activity = activity
        return other


def draft_of(key: str) -> str:
    """Where `put` may keep a small file's new content until that is whole."""
    return f"{key}.draft"


def true_location(storage: Storage) -> str:
    """The same however the folder was spelt. It is UTF-8, as a manifest's text must be."""
    where = os.path.realpath(where) if os.path.isabs(where := storage.locate()) else where
    return os.fsencode(where).decode(errors="backslashreplace")


# A storage handle that refuses the main thread.
#
# The main thread must stay free to notice a stall or a signal, and any call to storage may hang.

_WITHOUT_IO = ("traits", "locate", "adapt", "reporting_to")


def worker_only(storage: Storage) -> Storage:
    return cast(Storage, _WorkerOnly(storage))


class _WorkerOnly:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._storage, name)
        if name not in _WITHOUT_IO:
            found = _refusing_main_thread(name, found)
        if callable(found):
            setattr(self, name, found)  # so that later calls skip this look-up
        return found


def _refusing_main_thread(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    main_thread = threading.main_thread().ident

    def checked(*arguments: Any, **options: Any) -> Any:
        if threading.get_ident() == main_thread:
            raise RuntimeError(f"Storage.{name} was called on the main thread. Call it within RunContext.run.")
        return method(*arguments, **options)

    return checked
