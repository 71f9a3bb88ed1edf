"""Saving one version of a state: hash all of it, then write the chunks that the method must store."""

from collections.abc import Callable

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.streaming import Streamer
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.statscounter import Meter, Stopwatch
from dlio_benchmark.units import MIB
from dlio_benchmark.workloads.checkpoint.encoding.incremental.delta import Identity, encode
from dlio_benchmark.workloads.checkpoint.encoding.incremental.gather import gather
from dlio_benchmark.workloads.checkpoint.encoding.incremental.methods import DIGEST, Digests, History
from dlio_benchmark.workloads.checkpoint.encoding.incremental.state import State

_SCAN_BYTES = MIB  # what is made must still be in the CPU's cache when it is hashed
_SCAN_CHUNKS = 1024  # each has a view, made once


def identity_of(state: State, version: int, number: int) -> Identity:
    return Identity(state.name, state.size_bytes, state.chunk_bytes, version, number)


def scan(state: State, streamer: Streamer, watch: Stopwatch) -> Digests:
    """The digest of every chunk. Nothing but `fill` is asked of the state, so it cannot tell what changed."""
    chunk_bytes, size_bytes = state.chunk_bytes, state.size_bytes
    window_bytes = min(streamer.tuning.chunk_bytes, _SCAN_BYTES, _SCAN_CHUNKS * chunk_bytes)
    step_bytes = max(1, window_bytes // chunk_bytes) * chunk_bytes
    leaves = bytearray(state.chunk_count * DIGEST.itemsize)

    def hasher_for(buffer: Buffer, meter: Meter) -> Callable[[int], int]:
        window = buffer[: min(step_bytes, window_bytes)]
        chunks = [window.data[at : at + chunk_bytes] for at in range(0, len(window), chunk_bytes)]

        def hash_step(start: int) -> int:
            began, end = clock(), min(start + step_bytes, size_bytes)
            if end - start == step_bytes == len(window):
                state.fill(window, start)
                digests = b"".join(map(xxh3_128_digest, chunks))
            else:  # the state's end, or a chunk that is longer than the window
                starts = range(start, end, chunk_bytes)
                digests = b"".join(_digest(state, at, min(at + chunk_bytes, end), window) for at in starts)
            at = start // chunk_bytes * DIGEST.itemsize
            leaves[at : at + len(digests)] = digests
            meter.fill_seconds += clock() - began
            return end - start

        return hash_step

    streamer.sweep(range(0, size_bytes, step_bytes), hasher_for, watch)
    return np.frombuffer(leaves, DIGEST)


def _digest(state: State, start: int, end: int, window: Buffer) -> bytes:
    hasher = xxh3_128()
    for offset in range(start, end, len(window)):
        state.fill(piece := window[: end - offset], offset)
        hasher.update(piece.data)
    return hasher.digest()


class Increments:
    """Saves a state's versions, in order. Between two of them it holds only digests."""

    def __init__(self, state: State, method: str, storage: Storage, streamer: Streamer, durable: bool) -> None:
        self.state = state
        self._method, self._storage, self._streamer, self._durable = method, storage, streamer, durable
        self._history = History(method)

    def save(self, key: str, version: int, watch: Stopwatch) -> None:
        """Version 0 starts a new chain."""
        state = self.state
        if not version:
            self._history = History(self._method)
        with watch.part("hash_seconds"):
            delta = self._history.add(scan(state, self._streamer, watch))
        addresses = delta.stored_chunks * state.chunk_bytes
        data_bytes = delta.stored_bytes(state.chunk_bytes, state.size_bytes)
        metadata = np.frombuffer(encode(delta, identity_of(state, version, state.number)), np.uint8)

        def fill(out: Buffer, offset: int) -> None:
            data, rest = out[: max(0, data_bytes - offset)], out[max(0, data_bytes - offset) :]
            if len(data) and data_bytes == state.size_bytes:
                state.fill(data, offset)
            elif len(data):
                with self._streamer.spare() as spare:
                    gather(data, offset, addresses, state.chunk_bytes, state.fill, spare)
            rest[:] = metadata[max(0, offset - data_bytes) :][: len(rest)]

        self._streamer.write(self._storage, key, data_bytes + len(metadata), fill, self._durable, watch)
        watch.totals.update(metadata_bytes=len(metadata))
