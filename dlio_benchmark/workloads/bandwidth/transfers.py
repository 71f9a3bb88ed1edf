"""The bandwidth probe's plain I/O loop, in which each thread makes one call after another.

Small transfers go in batches, so that Python's own cost is shared. A large one goes alone, without that bookkeeping.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import InputError
from dlio_benchmark.io import buffers
from dlio_benchmark.io.buffers import Buffer, Slots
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


def thread_tuning(threads: int, transfer_bytes: int, limit_bytes: int, traits: Traits) -> Tuning:
    if (threads > 1 or traits.least_part_bytes) and threads * transfer_bytes > limit_bytes:
        raise InputError(f"streaming.memory_limit cannot hold {counted(threads, 'transfer')}. Raise it.")
    slots = min(max(1, min(_BATCH_BYTES, limit_bytes // threads) // transfer_bytes), _MOST_SLOTS)
    return Tuning(slots * transfer_bytes, threads, max(limit_bytes, transfer_bytes))


class TransferPlan(NamedTuple):
    """Each array has an entry for each transfer, from number `first` on."""

    first: int
    offsets: Indices
    stream_offsets: Indices  # of its content, in the payload


@dataclass(frozen=True)
class RankTransfers:
    """One rank's transfers, as it or a stand-in will make them."""

    pattern: Pattern
    rank: int
    count: int
    payload: Payload | None = None  # for a read, None means that nothing is checked
    written_as: Pattern | None = None
    every_byte: bool = False

    @property
    def is_scattered(self) -> bool:
        """Whether transfers that follow each other hold pieces of the payload that do not."""
        source = self.written_as or self.pattern
        return bool(self.payload) and source != self.pattern and (self.pattern.random or source.random)

    def plans(self, work: WorkRange, most: int) -> Iterator[TransferPlan]:
        """For up to so many transfers each."""
        pattern, numbers = self.pattern, range(self.count)[work.first : work.end]
        for first in numbers[::most]:
            end = min(first + most, numbers.stop)
            positions = pattern.positions(self.rank, first, end)
            if self.is_scattered:
                stream = (self.written_as or pattern).stream_offsets(self.rank, positions)
            else:
                stream = np.arange(first, end) * pattern.transfer_bytes
            yield TransferPlan(first, pattern.offsets(self.rank, positions), stream)

    def sector_words(self, stream_offsets: Indices) -> NDArray[np.uint64]:
        """For each transfer of whole blocks, a row of the words that its sectors must start with."""
        assert self.payload
        blocks = stream_offsets[:, None] + np.arange(0, self.pattern.transfer_bytes, BLOCK_BYTES)
        return self.payload.sector_words(blocks.reshape(-1)).reshape(len(stream_offsets), -1)


class Transferrer(Protocol):
    """One rank's buffers, and its way to keep transfers in flight. Only the worker thread may use it.

    `write` and `read` are each a stonewall's task.
    """

    def write(self, writer: Writer, path: str, transfers: RankTransfers, work: WorkRange, watch: Stopwatch) -> int: ...

    def read(self, reader: Reader, path: str, transfers: RankTransfers, work: WorkRange, watch: Stopwatch) -> int: ...

    def clear(self) -> None:
        """Before a span of reads, so that what was left in the buffers cannot pass for what is read."""

    def close(self) -> None: ...


class SyncingWriter(Writer):
    """Follows each write with an fsync, which counts in its latency."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def write_at(self, offset: int, data: Buffer) -> None:
        self._writer.write_at(offset, data)
        self._writer.sync()

    def commit(self, durable: bool) -> None:
        self._writer.commit(durable)

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        self._writer.abort()


def require_same(payload: Payload, found: Buffer, stream_offset: int, path: str, offset: int) -> None:
    """Check every byte of one transfer."""
    if (wrong := payload.first_difference(found, stream_offset)) is not None:
        raise wrong_data(path, offset + wrong - stream_offset, found[wrong - stream_offset :])


class _Batch(NamedTuple):
    offsets: list[int]
    stream_start: int | None  # if the batch's content is one run of the payload
    stream_offsets: Indices | None = None
    sector_words: bytes | None = None


class ThreadedTransferrer(Transferrer):
    def __init__(self, tuning: Tuning, transfer_bytes: int, activity: Activity) -> None:
        self._transfer_bytes, self._activity = transfer_bytes, activity
        self._slots = [Slots(buffer, transfer_bytes) for buffer in buffers.allocate(tuning.threads, tuning.chunk_bytes)]
        self._pool = ThreadPool(tuning.threads)
        self._dealt = 0  # the number of the next transfer

    def write(self, writer: Writer, path: str, transfers: RankTransfers, work: WorkRange, watch: Stopwatch) -> int:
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

    def clear(self) -> None:
        for slots in self._slots:
            slots.buffer.fill(0)

    def close(self) -> None:
        self._pool.close()

    def _batches(self, transfers: RankTransfers, size: BatchSize, work: WorkRange) -> Iterator[_Batch]:
        step, is_scattered, self._dealt = self._transfer_bytes, transfers.is_scattered, work.first
        with_words = is_scattered and not transfers.every_byte and step % BLOCK_BYTES == 0
        most = max(1, _PLANNED_TRANSFERS * BLOCK_BYTES // step) if with_words else _PLANNED_TRANSFERS
        for first, planned, stream in transfers.plans(work, most):
            words = transfers.sector_words(stream) if with_words else None
            offsets, done = planned.tolist(), 0
            while done < len(offsets):
                if clock() >= work.stop_at and first + done:
                    return
                part = slice(done, min(done + size.count, len(offsets)))
                self._dealt = first + part.stop
                if is_scattered:
                    yield _Batch(offsets[part], None, stream[part], None if words is None else words[part].tobytes())
                else:
                    yield _Batch(offsets[part], (first + done) * step)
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
            require_same(payload, piece, start, path, offset)
