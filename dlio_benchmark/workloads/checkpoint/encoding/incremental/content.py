"""Recognising a `.delta` file as the one that a manifest describes."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from dlio_benchmark.io.buffers import MOST_ALIGNMENT, Buffer
from dlio_benchmark.io.storage.base import FileStatus, Storage
from dlio_benchmark.ownership.proof import LEAST_PROOF_BYTES, KnownBytes
from dlio_benchmark.permutation import Indices
from dlio_benchmark.workloads.checkpoint.encoding.incremental.delta import HEADER_BYTES, MAGIC, Delta, decode
from dlio_benchmark.workloads.checkpoint.encoding.incremental.gather import gather
from dlio_benchmark.workloads.checkpoint.encoding.incremental.save import identity_of
from dlio_benchmark.workloads.checkpoint.encoding.incremental.state import State

_MOST_ENTRY_BYTES = 8  # for a chunk, or for a version that is referred to
_QUICK_NUMBERS = 64  # making the data again replays the run, so late in a soak it is done only where there is doubt


class DeltaContent:
    """`version` is the file's place in its chain, and `number` its place in the run."""

    size_bytes = 0

    def __init__(self, state: State, version: int, number: int, cut_off: bool) -> None:
        self._state, self._version, self._number, self._cut_off = state, version, number, cut_off

    def fill(self, out: Buffer, offset: int) -> None:
        """The chunks that changed, which is what every method stores unless chunks repeat. Then zeros."""
        self._fill_with(self._changed, self._data_bytes, out, offset)

    def is_in(self, storage: Storage, key: str, status: FileStatus, thorough: bool) -> bool:
        """A whole file ends in a header that names the run. One that was cut off has only its data to show."""

        def read(offset: int, size_bytes: int) -> bytes:
            return b"".join(storage.read_pieces(key, [range(offset, offset + size_bytes)]))

        try:
            delta = decode(read, status.size_bytes, identity_of(self._state, self._version, self._number))
        except ValueError:
            pass
        else:
            needs_data = thorough or self._cut_off or self._number < _QUICK_NUMBERS
            return not needs_data or self._holds_data(storage, key, status, delta, thorough)
        if not self._cut_off or not status.size_bytes:
            return self._cut_off
        if status.size_bytes < LEAST_PROOF_BYTES:
            return False
        if self._goes_past_its_end(read, status.size_bytes):
            return False
        if self._state.may_repeat:  # then which chunks follow the first is in the entries, which were not written
            self.fill(start := np.empty(LEAST_PROOF_BYTES, np.uint8), 0)
            if start.any() and read(0, LEAST_PROOF_BYTES) == start.tobytes():
                return True
        # The entries that follow the data cannot be made again, so they are left out.
        data = status._replace(size_bytes=min(status.size_bytes, self._data_bytes or status.size_bytes))
        return KnownBytes(self.fill, self._data_bytes, cut_off=True).is_in(storage, key, data, thorough)

    def _goes_past_its_end(self, read: Callable[[int, int], bytes], size_bytes: int) -> bool:
        """Whether something was added after the header, or after where the header would be at the latest."""
        most_bytes = _MOST_ENTRY_BYTES * (self._state.chunk_count + self._version + 1) + HEADER_BYTES + MOST_ALIGNMENT
        if (rest_bytes := size_bytes - self._data_bytes) > most_bytes:
            return True
        _, _, after_magic = read(self._data_bytes, rest_bytes).partition(MAGIC) if rest_bytes > 0 else (b"",) * 3
        return any(after_magic[HEADER_BYTES - len(MAGIC) :])

    def _holds_data(self, storage: Storage, key: str, status: FileStatus, delta: Delta, thorough: bool) -> bool:
        self._state.evolve_to(self._number)
        size_bytes = delta.stored_bytes(self._state.chunk_bytes, self._state.size_bytes)
        data = KnownBytes(partial(self._fill_with, delta.stored_chunks, size_bytes), size_bytes, self._cut_off)
        return data.is_in(storage, key, status._replace(size_bytes=size_bytes), thorough)

    def _fill_with(self, chunks: Indices, size_bytes: int, out: Buffer, offset: int) -> None:
        data, chunk_bytes = out[: max(0, size_bytes - offset)], self._state.chunk_bytes
        out[len(data) :] = 0
        if len(data):
            gather(data, offset, chunks * chunk_bytes, chunk_bytes, self._state.fill, np.empty(len(data) + 1, np.uint8))

    @cached_property
    def _changed(self) -> Indices:
        if self._version:
            return self._state.evolve_and_list_changes(self._number)
        self._state.evolve_to(self._number)
        return np.arange(self._state.chunk_count)

    @cached_property
    def _data_bytes(self) -> int:
        state = self._state
        has_tail = state.chunk_count - 1 in self._changed[-1:]
        return len(self._changed) * state.chunk_bytes - (-state.size_bytes % state.chunk_bytes if has_tail else 0)
