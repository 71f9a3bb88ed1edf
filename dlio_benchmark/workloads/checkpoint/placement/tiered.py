"""Checkpoints go to scratch, and a drain copies them to their folder. In async mode training waits only for scratch."""

import queue
import threading
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from operator import add
from statistics import fmean

from dlio_benchmark.config.schema import StorageSettings, TieringSettings
from dlio_benchmark.errors import BenchmarkError, Cancelled, InputError
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.storage import open_storage
from dlio_benchmark.io.storage.base import Storage, true_location, worker_only
from dlio_benchmark.machine import same_file_system
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.statscounter import Stopwatch, Tally
from dlio_benchmark.mpi.background import BackgroundBarrier
from dlio_benchmark.notices import Notice
from dlio_benchmark.ownership.claim import Claim
from dlio_benchmark.results.schema.checkpointing import CheckpointSection, TieringFigures
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.runtime.timing import PAUSE, start_progress, tally_of
from dlio_benchmark.trust.counters.observer import Observer
from dlio_benchmark.units import GIB, counted, format_seconds, format_size
from dlio_benchmark.workloads.checkpoint.encoding import Tier
from dlio_benchmark.workloads.checkpoint.folder import CheckpointFolder
from dlio_benchmark.workloads.checkpoint.placement import Placement
from dlio_benchmark.workloads.checkpoint.plan import Names, Plan

_POLL_SECONDS = 0.05
_SCRATCH_SHARE = 0.25  # of streaming.memory_limit; local calls need smaller buffers than remote ones


@dataclass(frozen=True)
class _DrainOrder:
    number: int
    sizes: dict[str, int]  # of this rank's files, by key
    asked_at: float


@dataclass(frozen=True)
class _Drained:
    watch: Stopwatch  # from when the checkpoint was asked for, until this rank's copy was durable
    copy_started: float
    committed_at: float


@dataclass(frozen=True)
class _Undrained:
    """A checkpoint that is whole in scratch, with what it met on its way there."""

    written: Tally
    blocked_seconds: float
    wait_seconds: float  # before the write could start
    drain_wait_seconds: float  # the part of that spent waiting for the drain
    backlog_checkpoints: int
    backlog_bytes: int


class Tiered(Placement):
    def __init__(self, context: RunContext, plan: Plan, names: Names) -> None:
        super().__init__(context, plan, names)
        self._settings = context.settings.tiering
        self._is_sync = self._settings.mode == "sync"
        self._backlog: list[_Undrained] = []  # oldest first
        self._submitted_bytes = 0  # by this rank
        # When the last save let training go on, and when the pause after it ended. Rank 0's clock decides.
        self._released_at = 0.0
        self._due_at: float | None = None

    @property
    def name(self) -> str:
        return f"tiered {self._settings.mode}"

    def prepare(self) -> None:
        context = self._context
        persistent = context.open_storage(context.settings.checkpoint.checkpoint_folder)
        scratch = context.run(partial(self._open_scratch, persistent))
        claim = self._open_persistent(persistent, 1 - _SCRATCH_SHARE)
        self.scratch, scratch_claim = self._open_tier(scratch, _SCRATCH_SHARE)
        if claim and scratch_claim:
            self._prepare_saves(claim, self.scratch)
            self._prepare_scratch(scratch, scratch_claim)
            self._start_drain(scratch, claim)

    def clear_earlier(self) -> None:
        self._scratch_folder.clear_earlier()
        super().clear_earlier()

    def pause(self, seconds: float) -> None:
        """Scratch is cleared within the pause. If that takes longer, the rest counts as time blocked."""
        if self._is_sync or not self._saved:
            super().pause(seconds)
            return
        group, self._due_at = self._context.group, self._released_at + seconds
        self._clear_scratch()
        while (left := group.broadcast(self._due_at - clock())) > 0:
            group.activity.enter(PAUSE)
            group.sleep(min(left, _POLL_SECONDS) if self._backlog else left)
            self._catch_up()

    def save(self) -> None:
        """The times of one checkpoint:

        asked for        write starts         whole in scratch           durable
            |----- wait -----|------- write -------|------- drain ----------|
            |--------------- blocked --------------|
        """
        context, number = self._context, self._saved
        began = clock()
        step = self._next_step()
        # A real state changes by itself, so the time that ours took to change does not count as waiting.
        state_change_seconds = clock() - began
        asked_at = (self._due_at or began) + state_change_seconds
        self._due_at = None
        self._catch_up()
        backlog_checkpoints, backlog_bytes = len(self._backlog), sum(each.written.size_bytes for each in self._backlog)
        drain_wait_seconds = self._wait_until_drained(number + 1 - self._settings.scratch_versions)
        self._clear_scratch()
        watch, written = self._timed_write(self._scratch_folder, step, observer=None)
        wait_seconds = context.group.broadcast(0.0 if self._is_sync else max(0.0, watch.started - asked_at))
        self._scratch_folder.commit(number)
        self._submit(number, watch, watch.started - wait_seconds)
        self._released_at = clock()
        blocked_seconds = wait_seconds + max(written.seconds, self._released_at - watch.started)
        self._backlog.append(
            _Undrained(written, blocked_seconds, wait_seconds, drain_wait_seconds, backlog_checkpoints, backlog_bytes)
        )
        if self._is_sync:
            self._wait_until_durable()
        else:
            context.say(f"{self._label(number)}: in scratch, blocked for {format_seconds(blocked_seconds)}")

    def finish(self) -> None:
        self._wait_until_durable()
        super().finish()

    def _wait_until_durable(self) -> None:
        self._wait_until_drained(self._saved)
        group, background = self._context.group, self._drain.activity
        with background.awaited():
            group.wait_for_own(self._drain.wait_until_idle)
        group.barrier()
        group.activity.retries += background.retries
        background.retries = 0

    def add_figures(self, section: CheckpointSection) -> list[Notice]:
        section.tiering = _tiering_figures(self._settings, section)
        return list(_tiering_notices(section))

    def _open_scratch(self, persistent: Storage) -> Storage:
        context, write_behind = self._context, self._context.settings.streaming.write_behind
        scratch = open_storage(StorageSettings(), self._settings.scratch_folder, context.activity, 0, write_behind)
        if true_location(scratch) == true_location(persistent):
            message = "tiering.scratch_folder is the checkpoint folder. Choose one on faster storage."
            raise InputError(message, scratch.locate())
        if context.is_root and same_file_system(scratch.locate(), persistent.locate()):
            context.warn("scratch_not_apart", "Scratch is on the checkpoint folder's own file system.")
        return worker_only(scratch)

    def _prepare_scratch(self, scratch: Storage, claim: Claim) -> None:
        context = self._context
        target = context.run(partial(true_location, self.persistent.storage))
        self._scratch_folder = CheckpointFolder(context, scratch, claim, self.plan, self.names, drains_to=target)
        self._scratch_folder.prepare(
            self.versions.most_in_scratch, self.versions.scratch_bytes, "lower tiering.scratch_versions"
        )

    def _start_drain(self, scratch: Storage, claim: Claim) -> None:
        context, barrier = self._context, self._context.group.open_background_barrier()
        # Opened again, so that the signs of life within its calls go to the drain's account.
        storage = context.open_storage(context.settings.checkpoint.checkpoint_folder, activity=barrier.activity)
        storage.adapt(claim.abilities)
        persistent = Tier(storage, self.persistent.streamer)
        self._drain = _Drain(barrier, scratch, persistent, self.folder, self.is_durable, self._observer)
        context.group.defer(self._drain.close)

    @property
    def _drained(self) -> int:
        return self._saved - len(self._backlog)

    def _submit(self, number: int, watch: Stopwatch, asked_at: float) -> None:
        written_bytes = watch.settled_bytes()
        sizes = self.encoding.file_sizes(self.plan, self._context.rank, written_bytes)
        sizes_by_key = {f"{self.names[number]}/{file}": size_bytes for file, size_bytes in sizes.items()}
        self._drain.submit(_DrainOrder(number, sizes_by_key, asked_at))
        self._submitted_bytes += written_bytes

    def _clear_scratch(self) -> None:
        """Make room for the next checkpoint. What is not yet drained stays."""
        upcoming = min(self._saved, len(self.names) - 1)
        self._scratch_folder.keep_from(min(upcoming + 1 - self._settings.scratch_versions, self._drained))

    def _catch_up(self) -> None:
        """Record the drains that every rank has finished, without waiting for any."""
        finished = self._context.group.combine(self._drain.finished_count, min) if self._backlog else 0
        while self._drained < finished:
            self._record_oldest()

    def _wait_until_drained(self, count: int) -> float:
        """Returns the time spent waiting."""
        context, group, drain, seconds = self._context, self._context.group, self._drain, 0.0
        while self._drained < count:
            began = clock()
            context.activity.enter(label := f"the drain of {self._label(self._drained)}")
            start_progress(context, label, group.combine(self._submitted_bytes - drain.activity.done, add), format_size)
            with drain.activity.awaited():
                group.wait_for_own(partial(drain.wait_for, self._drained + 1))
            group.barrier()
            context.recorder.progress.stop()
            seconds += clock() - began
            self._record_oldest()
        return seconds

    def _record_oldest(self) -> None:
        number = self._drained
        drained, oldest = self._drain.finished.pop(number), self._backlog.pop(0)
        durable = tally_of(self._context, drained.watch).lasting(drained.committed_at - drained.watch.started)
        copied = tally_of(self._context, drained.watch.since(drained.copy_started))
        if self._context.is_root:
            span = self._new_span(number, durable, oldest.written)
            span.blocked_seconds = durable.seconds if self._is_sync else oldest.blocked_seconds
            span.wait_seconds, span.drain_wait_seconds = oldest.wait_seconds, oldest.drain_wait_seconds
            span.backlog_checkpoints, span.backlog_bytes = oldest.backlog_checkpoints, oldest.backlog_bytes
            span.drain_seconds = copied.seconds
            self.record.add(f"{self._label(number)}, until durable", span, drained.watch, durable)
        self._clear_scratch()


def _tiering_figures(settings: TieringSettings, section: CheckpointSection) -> TieringFigures:
    figures = TieringFigures(mode=settings.mode, scratch_versions=settings.scratch_versions)
    if saves := section.saves:
        drain_seconds = sum(save.drain_seconds or 0 for save in saves)
        figures.drain_gib_per_second = sum(save.bytes for save in saves) / GIB / drain_seconds
        figures.drain_wait_seconds = sum(save.drain_wait_seconds or 0.0 for save in saves)
        figures.peak_backlog_checkpoints = max(save.backlog_checkpoints or 0 for save in saves)
        figures.peak_backlog_bytes = max(save.backlog_bytes or 0 for save in saves)
    if loads := section.loads:
        figures.restart_mean_seconds = {
            source: fmean(load.duration_seconds for load in loads if load.source == source)
            for source in sorted({load.source for load in loads if load.source})
        }
    return figures


def _tiering_notices(section: CheckpointSection) -> Iterator[Notice]:
    if section.saves:
        yield Notice("tiered", "The write rate counts the time in scratch, and any wait, as well as the drain.")
    if waits := [save.drain_wait_seconds for save in section.saves if save.drain_wait_seconds]:
        waited = f"{counted(len(waits), 'checkpoint')} waited {format_seconds(sum(waits))} in all for room in scratch"
        yield Notice("drain_behind", f"The drain could not keep up: {waited}.")


class _Drain:
    """The background copy from scratch to the checkpoint folder: one checkpoint at a time, with all ranks in step.

    It does all of the work in that folder, manifests and removals too, so training never waits on the slow tier.
    Its failure is raised on the main thread.
    """

    def __init__(
        self,
        barrier: BackgroundBarrier,
        scratch: Storage,
        persistent: Tier,
        folder: CheckpointFolder,
        durable: bool,
        observer: Observer,
    ) -> None:
        self.activity = barrier.activity
        self.finished: dict[int, _Drained] = {}  # by number, until the caller takes them
        self.finished_count = self._submitted_count = 0
        self._barrier, self._scratch, self._durable = barrier, scratch, durable
        self._observer = observer
        self._folder = folder.worked_by(barrier, persistent.storage)
        self._storage, self._streamer = persistent.storage, persistent.streamer.reporting_to(barrier.activity)
        self._orders: queue.SimpleQueue[_DrainOrder | None] = queue.SimpleQueue()
        self._progress = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, order: _DrainOrder) -> None:
        with self._progress:
            self._submitted_count += 1
            self._barrier.is_busy = True
        self._orders.put(order)

    def wait_for(self, count: int, timeout: float) -> bool:
        with self._progress:
            return self._progress.wait_for(lambda: self.finished_count >= count, timeout)

    def wait_until_idle(self, timeout: float) -> bool:
        with self._progress:
            return self._progress.wait_for(lambda: not self._barrier.is_busy, timeout)

    def close(self) -> None:
        self._orders.put(None)

    def _work(self) -> None:
        while order := self._orders.get():
            try:
                self._drain(order)
                self._settle(order.number)
            except Cancelled:
                return
            except Exception as error:
                self.activity.fail(self._explained(error, order))
                return

    def _drain(self, order: _DrainOrder) -> None:
        self.activity.enter(f"the drain of {self._folder.manifest(order.number).name}")
        self._observer.start()  # before the barrier in `announce`, so that no rank has begun
        self._folder.announce(order.number)
        watch, copy_started = Stopwatch(self._streamer.tuning.threads, order.asked_at), clock()
        for key, size_bytes in order.sizes.items():
            self._copy(key, size_bytes, watch)
        watch.stop()
        self._barrier.barrier()
        self._observer.stop(watch)
        self._folder.commit(order.number)
        with self._progress:
            self.finished[order.number] = _Drained(watch, copy_started, clock())
            self.finished_count += 1
            self._progress.notify()

    def _settle(self, number: int) -> None:
        self._folder.apply_keep_limit(number)
        if number == self._folder.versions.count - 1:  # no sooner, or it would hold up the next drain
            for each in range(self._folder.versions.count):
                self._folder.evict(each)
        with self._progress:
            self._barrier.is_busy = self.finished_count < self._submitted_count
            self._progress.notify()

    def _copy(self, key: str, size_bytes: int, watch: Stopwatch) -> None:
        source, target = self._scratch.locate(key), self._storage.locate(key)

        def fill(out: Buffer, offset: int) -> None:
            self.activity.file = source
            reader.read_into(offset, out)
            self.activity.file = target

        self.activity.file = source
        with closing(self._scratch.open(key, size_bytes)) as reader:
            self._streamer.write(self._storage, key, size_bytes, fill, self._durable, watch)

    def _explained(self, error: Exception, order: _DrainOrder) -> Exception:
        if not isinstance(error, BenchmarkError):
            return error
        return BenchmarkError(
            f"the drain of {self._folder.manifest(order.number).name} failed: {error.message}", error.file
        )
