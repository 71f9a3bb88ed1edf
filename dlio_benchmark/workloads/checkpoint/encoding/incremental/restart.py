"""Rebuilding one version of a state from its chain of files, as a stream."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from dlio_benchmark.errors import CorruptError, MissingError
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.payload import BLOCK_BYTES
from dlio_benchmark.io.storage.base import Reader, Storage
from dlio_benchmark.io.streaming import DataCheck, Streamer, wrong_data
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.statscounter import Meter, Stopwatch
from dlio_benchmark.permutation import Indices
from dlio_benchmark.workloads.checkpoint.encoding.incremental.delta import (
    Delta,
    Identity,
    decode,
    places,
    runs_of,
    spread,
    versions_and_chunks,
)
from dlio_benchmark.workloads.checkpoint.encoding.incremental.gather import gather

_FILE_SPAN = 2**52  # the chain as one address space: the file of version v starts at v times this
_MOST_HOPS = 40  # within one version, each hop leads to a smaller node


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
