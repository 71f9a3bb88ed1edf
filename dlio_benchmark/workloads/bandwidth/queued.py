"""The bandwidth probe's I/O loop at a queue depth, in which one thread keeps many direct transfers in flight."""

import errno
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import InputError
from dlio_benchmark.io import buffers
from dlio_benchmark.io.buffers import Buffer, round_up
from dlio_benchmark.io.payload import BLOCK_BYTES, Payload, sector_words_in
from dlio_benchmark.io.storage.base import Reader, Traits, Writer
from dlio_benchmark.io.storage.oserrors import explained, translate
from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.io.transfer_queue import ENGINES, Completions, refusal_of
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.notices import Notice
from dlio_benchmark.permutation import Indices
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.units import KIB, MIB, format_size
from dlio_benchmark.workloads.bandwidth.transfers import RankTransfers, TransferPlan, Transferrer, require_same
from dlio_benchmark.workloads.stonewall import WorkRange

_BATCH_BYTES = 2 * MIB
_MOST_BATCH = 128  # the work on more would outlast a full queue, and their slots would leave the CPU's cache
_SMALL_BYTES = 128 * KIB  # up to here, a call of Python's for each transfer would cost more than a copy of it
# Planning offsets and adding up times each delay a full queue. Done this seldom, they leave the p99 alone.
_PLANNED_BATCHES = 64
_PENDING_TRANSFERS = 16384
_PENDING_BATCHES = 256
_RETURN_SECONDS = 0.02  # so that errors, the watchdog and a cancellation stay sharp on slow storage


@dataclass(frozen=True)
class QueueShape:
    transfer_bytes: int
    depth: int
    group: int | None  # to submit at a time

    @property
    def batch(self) -> int:
        """The transfers that are made ready together, while a full queue keeps the storage busy."""
        return round_up(min(max(1, _BATCH_BYTES // self.transfer_bytes), _MOST_BATCH), self.group or 1)

    @property
    def slots(self) -> int:
        return self.depth + 2 * self.batch

    @property
    def is_small(self) -> bool:
        return self.transfer_bytes <= _SMALL_BYTES

    def tuning(self, limit_bytes: int) -> Tuning:
        return Tuning(self.slots * self.transfer_bytes, 1, limit_bytes, spares=self.is_small)

    def require_room(self, limit_bytes: int) -> None:
        if (needed_bytes := self.tuning(limit_bytes).thread_bytes) > limit_bytes:
            raise InputError(
                f"a queue of {self.depth} transfers of {format_size(self.transfer_bytes)} needs "
                f"{format_size(needed_bytes)} of buffers. Raise streaming.memory_limit, or lower bandwidth.queue_depth."
            )


class QueuedTransferrer(Transferrer):
    """A slot is used again as soon as its own transfer is done, so a slow one holds up no other."""

    def __init__(self, engine: str, shape: QueueShape, activity: Activity) -> None:
        self._shape, self._activity, self._transfer_bytes = shape, activity, shape.transfer_bytes
        memory = buffers.allocate(2 if shape.is_small else 1, shape.slots * shape.transfer_bytes)
        self._slots = memory[0].reshape(shape.slots, -1)
        self._spare = memory[-1].reshape(shape.slots, -1)  # only for small transfers
        self._offsets, self._stream_offsets = np.zeros((2, shape.slots), np.int64)  # by slot
        try:
            self._queue = ENGINES[engine](self._slots, shape.depth, shape.group)
        except OSError as error:
            raise InputError(
                f"{engine} has no room for this rank's queue: {error.strerror}. Lower bandwidth.queue_depth, "
                "or raise the limit: fs.aio-max-nr for aio, and ulimit -l for io_uring."
            ) from error

    def write(self, writer: Writer, path: str, transfers: RankTransfers, work: WorkRange, watch: Stopwatch) -> int:
        payload = transfers.payload
        assert payload

        def fill(slots: Indices, batch: TransferPlan) -> None:
            if self._shape.is_small:
                payload.fill(self._spare[: len(slots)].reshape(-1), int(batch.stream_offsets[0]))
                self._slots[slots] = self._spare[: len(slots)]
            else:
                for slot, start in zip(slots.tolist(), batch.stream_offsets.tolist(), strict=True):
                    payload.fill(self._slots[slot], start)

        def finish(done: Completions) -> None:
            self._finish_short(done, "write", path, writer.write_at)

        with explained("write", path), self._queue.on_file(writer.fileno(), writes=True):
            return self._run(self._batches(transfers, work), fill, finish, work, watch)

    def read(self, reader: Reader, path: str, transfers: RankTransfers, work: WorkRange, watch: Stopwatch) -> int:
        payload, is_small, step = transfers.payload, self._shape.is_small, self._transfer_bytes
        every_byte = transfers.every_byte or step % BLOCK_BYTES != 0  # the sampled words are known by whole blocks
        by_words = bool(payload) and not every_byte and (is_small or transfers.is_scattered)
        by_copy = bool(payload) and every_byte and is_small and not transfers.is_scattered
        found = sector_words_in(self._slots.reshape(-1)).reshape(len(self._slots), -1) if by_words else self._slots
        wanted = np.empty(found.shape, np.uint64) if by_words else self._spare

        def expect(slots: Indices, batch: TransferPlan) -> None:
            if by_words:
                wanted[slots] = transfers.sector_words(batch.stream_offsets)
            elif payload and by_copy:
                content = np.empty(len(slots) * self._transfer_bytes, np.uint8)
                payload.fill(content, int(batch.stream_offsets[0]))
                self._spare[slots] = content.reshape(len(slots), -1)

        def finish(done: Completions) -> None:
            self._finish_short(done, "read", path, reader.read_into)
            if (by_words or by_copy) and found[done.slots].tobytes() == wanted.take(done.slots, 0).tobytes():
                return
            if payload:
                self._check_each(done.slots, payload, path, every_byte or by_words)

        with explained("read", path), self._queue.on_file(reader.fileno(), writes=False):
            return self._run(self._batches(transfers, work), expect, finish, work, watch)

    def clear(self) -> None:
        self._slots.fill(0)

    def close(self) -> None:
        self._queue.close()

    def _batches(self, transfers: RankTransfers, work: WorkRange) -> Iterator[TransferPlan]:
        size = self._shape.batch
        for first, offsets, stream in transfers.plans(work, _PLANNED_BATCHES * size):
            for start in range(0, len(offsets), size):
                yield TransferPlan(first + start, offsets[start : start + size], stream[start : start + size])

    def _run(
        self,
        batches: Iterator[TransferPlan],
        prepare: Callable[[Indices, TransferPlan], None],
        finish: Callable[[Completions], None],
        work: WorkRange,
        watch: Stopwatch,
    ) -> int:
        """The work on each batch is cut into short steps, and the queue is filled up between each two.

        So the storage is seldom idle, and a transfer that has finished is soon seen.
        """
        queue, meter, log = self._queue, watch.meters[0], _TransferLog(watch, self._transfer_bytes)
        free, count, began, waited = np.arange(self._shape.slots), work.first, clock(), 0.0

        def prepare_next() -> tuple[Indices, Indices] | None:
            nonlocal free
            if not (batch := next(batches, None)):
                return None
            slots, free = free[: len(batch.offsets)], free[len(batch.offsets) :]
            self._offsets[slots], self._stream_offsets[slots] = batch.offsets, batch.stream_offsets
            prepare(slots, batch)
            return slots, batch.offsets

        def exchange(call: Callable[..., None], *arguments: float) -> None:
            nonlocal waited
            entered, before = clock(), (queue.waiting, queue.in_flight)
            call(*arguments)
            waited += clock() - entered
            if (queue.waiting, queue.in_flight) != before:
                self._activity.advance()

        def fill_up(enough: int = self._shape.batch // 4) -> None:
            exchange(queue.submit, enough, clock() + _RETURN_SECONDS, work.stop_at)

        def retire(done: Completions) -> None:
            nonlocal free, count
            finish(done)
            free, count = np.concatenate((done.slots, free)), count + len(done.slots)
            log.add(done)
            self._activity.advance(len(done.slots) * self._transfer_bytes)

        ready, must_start = prepare_next(), not work.first
        while ready and (must_start or clock() < work.stop_at):
            queue.add(*ready)
            while must_start and queue.waiting == len(ready[0]):  # whatever the deadline, as nothing has no rate
                exchange(queue.submit, 0, 0, math.inf)
            must_start = False
            fill_up()
            retire(queue.collect())
            fill_up()
            ready = prepare_next()
            fill_up(queue.waiting)
            while queue.waiting and clock() < work.stop_at:  # the storage is slow
                retire(queue.collect())
                fill_up(queue.waiting)
        while queue.in_flight:
            exchange(queue.wait)
        retire(queue.collect())
        log.settle()
        meter.io_seconds += waited
        meter.fill_seconds += clock() - began - waited
        return count

    def _finish_short(self, done: Completions, verb: str, path: str, call: Callable[[int, Buffer], None]) -> None:
        """One that was short or interrupted is made again with a plain call, which counts in its time."""
        if done.results.tolist().count(self._transfer_bytes) == len(done.results):  # quicker than numpy's first call
            return
        for index in np.flatnonzero(done.results != self._transfer_bytes).tolist():
            slot, code = done.slots[index], -int(done.results[index])
            offset = int(self._offsets[slot])
            if code > 0 and code not in (errno.EINTR, errno.EAGAIN):
                raise translate(OSError(code, os.strerror(code)), f"{verb} at offset {offset}", path)
            call(offset, self._slots[slot])
            done.ended[index] = clock()
            self._activity.advance()

    def _check_each(self, slots: Indices, payload: Payload, path: str, every_byte: bool) -> None:
        for slot in slots.tolist():
            found, start = self._slots[slot], int(self._stream_offsets[slot])
            if every_byte or payload.first_sampled_difference(found, start) is not None:
                require_same(payload, found, start, path, int(self._offsets[slot]))


class _TransferLog:
    """Adds transfers that overlap to a meter, many at a time. Their times add up to more than the thread's."""

    def __init__(self, watch: Stopwatch, transfer_bytes: int) -> None:
        self._watch, self._transfer_bytes = watch, transfer_bytes
        self._pending: list[Completions] = []
        self._count = 0

    def add(self, done: Completions) -> None:
        self._pending.append(done)
        self._count += len(done.slots)
        if self._count >= _PENDING_TRANSFERS or len(self._pending) >= _PENDING_BATCHES:
            self.settle()

    def settle(self) -> None:
        if self._count:
            watch, meter = self._watch, self._watch.meters[0]
            ended = np.concatenate([done.ended for done in self._pending])
            seconds = ended - np.concatenate([done.started for done in self._pending])
            meter.size_bytes += self._count * self._transfer_bytes
            meter.latency.add(seconds)
            meter.timeline.add(ended - watch.started, np.full(self._count, float(self._transfer_bytes)))
            watch.totals["queued_nanoseconds"] += round(1e9 * seconds.sum())
        self._pending, self._count = [], 0


THREADS = "threads"


def choose_engine(context: RunContext, shape: QueueShape, traits: Traits, name: str) -> str:
    """A collective. The best that every rank is allowed. Where there is none, threads serve, with a warning."""
    if traits.can_queue:
        reasons = []
        for engine in ENGINES:
            refusal = context.run(partial(refusal_of, engine, shape.slots, shape.depth))
            if not (refusal := context.group.combine(refusal and f"{refusal}, on {context.group.host}", max)):
                return engine
            reasons.append(f"{engine}: {refusal}")
        reason = f"the kernel gave no queue ({'; '.join(reasons)})"
        remedy = "Allow io_uring or Linux AIO, as in the container's seccomp profile."
    else:
        reason = "only direct I/O on a file system can be queued"
        remedy = "Set bandwidth.direct=true." if traits.is_file_system else "Use more ranks if the client is the limit."
    finding = f"In {name}, threads kept the {shape.depth} transfers in flight, at a higher cost in CPU time: {reason}."
    context.warn_of([Notice("queue_by_threads", finding, remedy)])
    return THREADS
