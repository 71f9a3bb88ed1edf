"""Recognising a `.delta` file as the one that a manifest describes."""

import contextlib
from functools import cached_property

import numpy as np

from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.storage.base import FileStatus, Storage
from dlio_benchmark.permutation import Indices
from dlio_benchmark.runtime.ownership.content import LEAST_PROOF_BYTES, KnownBytes
from dlio_benchmark.workloads.checkpoint.encoding.incremental.delta import decode
from dlio_benchmark.workloads.checkpoint.encoding.incremental.gather import gather
from dlio_benchmark.workloads.checkpoint.encoding.incremental.save import identity_of
from dlio_benchmark.workloads.checkpoint.encoding.incremental.state import State


class DeltaContent:
    """`version` is the file's place in its chain, and `number` its place in the run."""

    def __init__(self, state: State, version: int, number: int, cut_off: bool) -> None:
        self._state, self._version, self._number, self._cut_off = state, version, number, cut_off

    def fill(self, out: Buffer, offset: int) -> None:
        """The chunks that changed, which is what every method stores unless chunks repeat. Then zeros."""
        data = out[: max(0, self._data_bytes - offset)]
        out[len(data) :] = 0
        if len(data):
            chunk_bytes = self._state.chunk_bytes
            gather(
                data,
                offset,
                self._changed * chunk_bytes,
                chunk_bytes,
                self._state.fill,
                np.empty(len(data) + 1, np.uint8),
            )

    def is_in(self, storage: Storage, key: str, status: FileStatus, thorough: bool) -> bool:
        """A whole file ends in a header that names the run. One that was cut off has only its data to show."""

        def read(offset: int, size_bytes: int) -> bytes:
            return b"".join(storage.read_pieces(key, [range(offset, offset + size_bytes)]))

        with contextlib.suppress(ValueError):
            decode(read, status.size_bytes, identity_of(self._state, self._version, self._number))
            return True
        if not self._cut_off or not status.size_bytes:
            return self._cut_off
        if status.size_bytes < LEAST_PROOF_BYTES:
            return False
        self.fill(start := np.empty(LEAST_PROOF_BYTES, np.uint8), 0)
        if start.any() and read(0, LEAST_PROOF_BYTES) == start.tobytes():
            return True
        # Its start may be a hole. The entries that follow the data cannot be made again, so they are left out.
        data = status._replace(size_bytes=min(status.size_bytes, self._data_bytes or status.size_bytes))
        return KnownBytes(self.fill, self._data_bytes, cut_off=True).is_in(storage, key, data, thorough)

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
