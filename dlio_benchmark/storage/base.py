"""The storage interface. Workloads know only this; each back end is one file behind it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from dlio_benchmark.buffers import Buffer, Slots
from dlio_benchmark.clock import ends_of


@dataclass(frozen=True)
class Traits:
    """What a back end can do, and the settings that suit it."""

    chunk_bytes: int
    least_threads: int  # calls to keep in flight, however few CPUs there are
    most_threads: int
    alignment: int = 1  # of offsets and buffer addresses
    keeps_data: bool = True
    client_cache: bool = True
    least_part_bytes: int = 0  # above 0, a file is written as parts: in one size, by one rank, once
    most_parts: int = 2**62


class Writer(Protocol):
    def write_at(self, offset: int, data: Buffer) -> None:
        """Write all of `data`. Several threads may call this at once."""

    def write_each(self, offsets: list[int], slots: Slots) -> list[float]:
        """Write slot i at offset i, one call after another. Returns the time at which each ended."""
        return ends_of(map(self.write_at, offsets, slots.pieces))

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

    def close(self) -> None: ...


class Storage(Protocol):
    """A folder, or its like. Keys are relative to it, with `/` between their parts."""

    traits: Traits

    def locate(self, key: str = "") -> str:
        """The key as a user would name it."""

    def create(self, key: str, size_bytes: int, chunk_bytes: int) -> Writer:
        """Start a new file, which will come in chunks of that size. It is an error if the key exists."""

    def create_whole(self, key: str, chunk_bytes: int) -> Writer:
        """Start a file of unknown length, written front to back. It appears under its key only when closed."""

    def settle(self) -> None:
        """Wait until what was written without a sync is on the storage."""

    def update(self, key: str, chunk_bytes: int) -> Writer:
        """Open a file, or make it, for writes at any offset and from any rank, as far as the traits allow."""

    def open(self, key: str, size_bytes: int | None = None, cold: bool = False) -> Reader:
        """Open for reading. It is an error if `size_bytes` is given and the file has another length.

        `cold` first drops the file from this host's cache.
        """

    def size(self, key: str) -> int | None:
        """None if there is no such file."""

    def list(self, folder: str = "") -> Iterator[str]:
        """The names directly in a folder; none if it does not exist."""

    def remove(self, key: str) -> None:
        """Remove a file if it is there."""

    def make_folder(self, folder: str = "") -> bool:
        """Make a folder and its parents. Returns whether it is new."""

    def remove_folder(self, folder: str = "") -> None:
        """Remove a folder if it is there and empty."""

    def put(self, key: str, content: bytes, durable: bool) -> None:
        """Store a small file whole or not at all, replacing any other."""

    def get(self, key: str, limit_bytes: int) -> bytes | None:
        """A small file's content, up to the limit. None if there is no such file."""

    def lock(self, key: str, content: bytes) -> None:
        """Store `content` under the key, unless a living process is known to hold it."""

    def unlock(self, key: str) -> None:
        """Give up a key that `lock` may have taken, without removing it."""

    def evict(self, key: str) -> int | None:
        """Drop a file from this host's cache. Returns the bytes still cached, or None if it cannot tell."""

    def free_bytes(self) -> int | None:
        """None where there is no known limit."""

    def describe(self) -> dict[str, str | None]:
        """Facts for the result's environment."""


def true_location(storage: Storage) -> str:
    """The same however the folder was spelt."""
    return os.path.realpath(where) if os.path.isabs(where := storage.locate()) else where
