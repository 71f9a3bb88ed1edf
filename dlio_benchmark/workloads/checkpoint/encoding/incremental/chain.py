"""A chain of `.delta` files: saving one version of a state, and rebuilding any version as a stream."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from dlio_benchmark.errors import CorruptError, MissingError
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.payload import BLOCK_BYTES, Fill
from dlio_benchmark.io.storage.base import Reader, Storage
from dlio_benchmark.io.streaming import DataCheck, Streamer, wrong_data
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.statscounter import Meter, Stopwatch
from dlio_benchmark.permutation import Indices
from dlio_benchmark.units import KIB, MIB
from dlio_benchmark.workloads.checkpoint.encoding.incremental.delta import (
    DIGEST,
    Delta,
    Digests,
    History,
    Identity,
    decode,
    encode,
    places,
    runs_of,
    spread,
    versions_and_chunks,
)
from dlio_benchmark.workloads.checkpoint.encoding.incremental.state import State

_GAP_BYTES = 256 * KIB  # reading across a shorter gap is cheaper than another call
_SCAN_BYTES = MIB  # what is made must still be in the CPU's cache when it is hashed
_SCAN_CHUNKS = 1024  # each has a view, made once
_FILE_SPAN = 2**52  # the chain as one address space: the file of version v starts at v times this
_MOST_HOPS = 40  # within one version, each hop leads to a smaller node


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


def restart(
    storage: Storage,
    keys: Sequence[str],
    target: Identity,
    streamer: Streamer,
    check: DataCheck | None,
    watch: Stopwatch,
) -> None:
    """`keys` run from the full checkpoint to the target. `check` sees every piece of the state."""
    with ExitStack() as files:
        chain = _Chain(storage, keys, target, streamer)
        with watch.part("open_seconds"):
            chain.open(files)
        addresses = chain.addresses(watch.meters[0])

        def rebuild(buffer: Buffer, meter: Meter, offset: int) -> int:
            out, alignment = buffer[: target.state_bytes - offset], storage.traits.alignment
            with streamer.spare() as spare:
                gather(out, offset, addresses, target.chunk_bytes, partial(chain.read, meter), spare, alignment)
            began = clock()
            if check and (wrong := check(out, offset)) is not None:
                chunk, within = divmod(wrong, target.chunk_bytes)
                version, stored_at = divmod(int(addresses[chunk]) + within, _FILE_SPAN)
                raise wrong_data(chain.paths[version], stored_at, out[wrong - offset :])
            meter.fill_seconds += clock() - began
            return len(out)

        streamer.sweep(
            range(0, target.state_bytes, streamer.tuning.chunk_bytes), lambda *own: partial(rebuild, *own), watch
        )


class _Chain:
    def __init__(self, storage: Storage, keys: Sequence[str], target: Identity, streamer: Streamer) -> None:
        self.paths = [storage.locate(key) for key in keys]
        self._storage, self._keys, self._target, self._streamer = storage, keys, target, streamer
        self._readers: list[Reader] = []

    def open(self, files: ExitStack) -> None:
        for key, path in zip(self._keys, self.paths, strict=True):
            self._streamer.activity.file = path
            try:
                self._readers.append(files.enter_context(closing(self._storage.open(key))))
            except MissingError:
                message = "this file of the chain is missing. Restore it, or write the checkpoints again."
                raise CorruptError(message, path) from None
            self._streamer.activity.advance()

    def read(self, meter: Meter, out: Buffer, address: int) -> None:
        version, offset = divmod(address, _FILE_SPAN)
        self._streamer.activity.file = self.paths[version]
        began = clock()
        self._readers[version].read_into(offset, out)
        meter.record(began, clock(), len(out))
        self._streamer.activity.advance()

    def addresses(self, meter: Meter) -> Indices:
        """Where each chunk is stored. From the target back, a chunk is found, redirected, or sought one earlier."""
        target = self._target
        chunks = np.arange(target.chunk_count)
        sought, addresses = places(target.version, chunks), np.empty_like(chunks)
        for version in range(target.version, -1, -1):
            delta, leads_to = self._delta(version, meter), places(version - 1, chunks)
            starts, lengths = runs_of(delta.shifted, len(chunks))
            leads_to[spread(starts, lengths)] = spread(delta.sources, lengths)
            stored, slots = delta.stored_chunks, np.full_like(chunks, -1)
            slots[stored] = np.arange(len(stored))
            for _ in range(_MOST_HOPS):
                if not len(pending := np.flatnonzero(sought >= version << 32)):
                    break
                at = versions_and_chunks(sought[pending])[1]
                addresses[pending] = version * _FILE_SPAN + slots[at] * target.chunk_bytes
                sought[pending] = np.where(slots[at] < 0, leads_to[at], -1)
                if not version and (leads_to[at[slots[at] < 0]] < 0).any():
                    raise self._damaged(version, "it should hold the whole state, and does not")
            else:
                raise self._damaged(version, "its entries refer to each other in a circle")
        return addresses

    def _delta(self, version: int, meter: Meter) -> Delta:
        def read(offset: int, size_bytes: int) -> bytes:
            skip, content = offset % self._storage.traits.alignment, bytearray()
            with self._streamer.spare() as spare:
                step = len(spare) // BLOCK_BYTES * BLOCK_BYTES
                for start in range(offset - skip, offset + size_bytes, step):
                    self.read(
                        meter, piece := spare[: min(step, offset + size_bytes - start)], version * _FILE_SPAN + start
                    )
                    content += piece.data
            return bytes(content[skip:])

        identity = self._target._replace(version=version, number=self._target.number - self._target.version + version)
        try:
            return decode(read, self._readers[version].size_bytes, identity)
        except ValueError as error:
            raise self._damaged(version, str(error)) from None

    def _damaged(self, version: int, reason: str) -> CorruptError:
        message = f"this file of the chain is damaged: {reason}. Restore it, or write the checkpoints again."
        return CorruptError(message, self.paths[version])


def gather(
    out: Buffer, offset: int, addresses: Indices, chunk_bytes: int, read: Fill, spare: Buffer, alignment: int = 1
) -> None:
    """Set `out` to the bytes, from `offset` on, of a stream whose chunk i is at `addresses[i]` in the source.

    `spare` is longer than `out` by at least the alignment.
    """
    unit = math.gcd(chunk_bytes, offset)  # so no piece of this size straddles two chunks
    chunks, within = np.divmod(np.arange(offset, offset + len(out), unit), chunk_bytes)
    wanted, whole = addresses[chunks] + within, len(out) // unit

    def staged(start: int, size_bytes: int) -> Buffer:
        skip = start % alignment
        read(spare[: skip + size_bytes], start - skip)
        return spare[skip : skip + size_bytes]

    pieces, order = out[: whole * unit].reshape(whole, unit), np.argsort(wanted[:whole], kind="stable")
    for span in _spans(wanted[order], unit, len(spare) - alignment):
        targets = order[span]
        start, at = int(wanted[targets[0]]), int(targets[0]) * unit
        sources = (wanted[targets] - start) // unit
        size_bytes = (int(sources[-1]) + 1) * unit
        in_place = size_bytes == len(targets) * unit and np.array_equal(targets - targets[0], sources)
        if in_place and not (start | at) % alignment:
            read(out[at : at + size_bytes], start)
        else:
            _copy_rows(pieces, targets, staged(start, size_bytes).reshape(-1, unit), sources)
    if rest := len(out) - whole * unit:
        out[-rest:] = staged(int(wanted[-1]), rest)


def _spans(starts: Indices, unit: int, most_bytes: int) -> Iterator[slice]:
    """Groups of sorted pieces, each of which one read covers."""
    first = 0
    for stop in [*(np.flatnonzero(np.diff(starts) > unit + _GAP_BYTES) + 1).tolist(), len(starts)]:
        while first < stop:
            end = min(stop, int(starts.searchsorted(starts[first] + most_bytes - unit, "right")))
            yield slice(first, end)
            first = end


def _copy_rows(out: Buffer, targets: Indices, rows: Buffer, sources: Indices) -> None:
    if out.shape[1] < BLOCK_BYTES:
        out[targets] = rows[sources]
    else:  # that would copy them twice
        for target, source in zip(targets.tolist(), sources.tolist(), strict=True):
            out[target] = rows[source]
