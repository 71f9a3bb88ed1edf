"""The bandwidth probe's I/O loop. Small transfers go in batches, so that Python's own cost is shared.

A large one goes alone, without the batches' bookkeeping.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import BandwidthSettings, StreamingSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.io import buffers
from dlio_benchmark.io.buffers import Slots
from dlio_benchmark.io.payload import BLOCK_BYTES, SECTOR_BYTES, Payload, sector_words_in
from dlio_benchmark.io.storage.base import Reader, Traits, Writer
from dlio_benchmark.io.streaming import Tuning, wrong_data
from dlio_benchmark.io.thread_pool import ThreadPool
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.permutation import Indices
from dlio_benchmark.units import KIB, counted
from dlio_benchmark.workloads.bandwidth.pattern import Pattern
from dlio_benchmark.workloads.stonewall import BatchSize, WorkRange

_BATCH_BYTES = 512 * KIB
_MOST_SLOTS = 512
_PLANNED_TRANSFERS = 16384


def batch_bytes(transfer_bytes: int) -> int:
    return transfer_bytes * min(max(1, _BATCH_BYTES // transfer_bytes), _MOST_SLOTS)


def make_tuning(options: BandwidthSettings, streaming: StreamingSettings, traits: Traits) -> Tuning:
    """As in IOR, a rank has one thread unless it is told otherwise."""
    if options.transfer_size % traits.alignment:
        raise InputError(f"O_DIRECT needs a transfer size that is a multiple of {traits.alignment}. Change it.")
    threads, chunk_bytes = streaming.threads or 1, batch_bytes(options.transfer_size)
    if (threads > 1 or traits.least_part_bytes) and threads * chunk_bytes > streaming.memory_limit:
        raise InputError(f"streaming.memory_limit cannot hold {counted(threads, 'transfer')}. Raise it.")
    return Tuning(chunk_bytes, threads, max(streaming.memory_limit, chunk_bytes))


@dataclass(frozen=True)
class RankTransfers:
    """One rank's transfers, as it or a stand-in will make them."""

    pattern: Pattern
    rank: int
    count: int
    payload: Payload | None = None  # for a read, None means that nothing is checked
    written_as: Pattern | None = None
    every_byte: bool = False

    def numbers_in(self, work: WorkRange) -> range:
        return range(self.count)[work.first : work.end]


class _Batch(NamedTuple):
    offsets: list[int]
    stream_start: int | None  # if the batch's content is one run of the payload
    stream_offsets: Indices | None = None
    sector_words: bytes | None = None


class Transferrer:
    def __init__(self, tuning: Tuning, transfer_bytes: int, activity: Activity) -> None:
        self._transfer_bytes, self._activity = transfer_bytes, activity
        self._slots = [Slots(buffer, transfer_bytes) for buffer in buffers.allocate(tuning.threads, tuning.chunk_bytes)]
        self._pool = ThreadPool(tuning.threads)

    def write(self, writer: Writer, transfers: RankTransfers, work: WorkRange, watch: Stopwatch) -> int:
        assert transfers.payload
        size, fill = BatchSize(len(self._slots[0].views)), transfers.payload.fill
        batches = self._pool.share(self._batches(transfers, size, work))

        def fill_and_write(member: int) -> None:
            slots, meter = self._slots[member], watch.meters[member]
            for batch in batches():
                size_bytes, began = len(batch.offsets) * self._transfer_bytes, clock()
                fill(slots.buffer[:size_bytes], batch.stream_start or 0)
                filled = clock()
                if len(slots.views) == 1:
                    writer.write_at(batch.offsets[0], slots.buffer)
                    meter.record(filled, clock(), size_bytes)
                else:
                    ends = writer.write_each(batch.offsets, slots)
                    meter.record_each(filled, ends, self._transfer_bytes)
                    size.took(ends[-1] - began)
                meter.fill_seconds += filled - began
                self._activity.advance(size_bytes)

        self._pool.run(fill_and_write)
        return self._dealt

    def read(self, reader: Reader, path: str, transfers: RankTransfers, work: WorkRange, watch: Stopwatch) -> int:
        size = BatchSize(len(self._slots[0].views))
        batches = self._pool.share(self._batches(transfers, size, work))

        def read_and_check(member: int) -> None:
            slots, meter = self._slots[member], watch.meters[member]
            slots.pieces[:, ::SECTOR_BYTES] ^= 0xFF  # so that what was left here cannot pass for what is read
            for batch in batches():
                began = clock()
                if len(slots.views) == 1:
                    reader.read_into(batch.offsets[0], slots.buffer)
                    meter.record(began, arrived := clock(), self._transfer_bytes)
                else:
                    ends = reader.read_each(batch.offsets, slots)
                    meter.record_each(began, ends, self._transfer_bytes)
                    size.took((arrived := ends[-1]) - began)
                if transfers.payload:
                    self._check(transfers, transfers.payload, batch, slots, path)
                    meter.fill_seconds += clock() - arrived
                self._activity.advance(len(batch.offsets) * self._transfer_bytes)

        self._pool.run(read_and_check)
        return self._dealt

    def close(self) -> None:
        self._pool.close()

    def _batches(self, transfers: RankTransfers, size: BatchSize, work: WorkRange) -> Iterator[_Batch]:
        """In order, and never after the deadline: so what was done is always the first so many."""
        pattern, step = transfers.pattern, self._transfer_bytes
        source = transfers.written_as or pattern
        scattered = bool(transfers.payload) and source != pattern and (pattern.random or source.random)
        quick = scattered and not transfers.every_byte and step % BLOCK_BYTES == 0
        window = max(1, _PLANNED_TRANSFERS * BLOCK_BYTES // step) if quick else _PLANNED_TRANSFERS
        numbers, self._dealt = transfers.numbers_in(work), work.first
        for first in numbers[::window]:
            positions = pattern.positions(transfers.rank, first, min(first + window, numbers.stop))
            offsets, stream, words = pattern.offsets(transfers.rank, positions).tolist(), None, None
            if scattered and transfers.payload:
                stream = source.stream_offsets(transfers.rank, positions)
                if quick:
                    blocks = stream[:, None] + np.arange(0, step, BLOCK_BYTES)
                    words = transfers.payload.sector_words(blocks.reshape(-1)).reshape(len(stream), -1)
            done = 0
            while done < len(offsets):
                if clock() >= work.stop_at and first + done:
                    return
                part = slice(done, done + size.count)
                self._dealt = first + min(part.stop, len(offsets))
                if stream is None:
                    yield _Batch(offsets[part], (first + done) * step)
                else:
                    yield _Batch(offsets[part], None, stream[part], None if words is None else words[part].tobytes())
                done = part.stop

    def _check(self, transfers: RankTransfers, payload: Payload, batch: _Batch, slots: Slots, path: str) -> None:
        count, step = len(batch.offsets), self._transfer_bytes
        found = slots.buffer[: count * step]
        if batch.stream_start is not None:
            every_byte = transfers.every_byte or step % SECTOR_BYTES  # a part of a sector may hold no sampled word
            check = payload.first_difference if every_byte else payload.first_sampled_difference
            if check(found, batch.stream_start) is None:
                return
        elif batch.sector_words and sector_words_in(found).tobytes() == batch.sector_words:
            return
        starts = (
            (batch.stream_start or 0) + step * np.arange(count)
            if batch.stream_offsets is None
            else batch.stream_offsets
        )
        for piece, offset, start in zip(slots.pieces, batch.offsets, starts.tolist(), strict=False):
            if (wrong := payload.first_difference(piece, start)) is not None:
                raise wrong_data(path, offset + wrong - start, piece[wrong - start :])
