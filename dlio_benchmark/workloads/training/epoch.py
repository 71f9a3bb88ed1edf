"""One pass over a split: an epoch, or an evaluation. Steps wait for a batch, compute, and meet at a barrier."""

import contextlib
import ctypes
import itertools
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import add

from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.measure.clock import clock, sleep
from dlio_benchmark.measure.histogram import Histogram
from dlio_benchmark.measure.statscounter import Meter, Stopwatch, Tally
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.runtime.cold import make_cold
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.runtime.timing import start_progress
from dlio_benchmark.trust.counters.observer import Observer
from dlio_benchmark.workloads.training.dataset.loader import Dataset, Loader, Share
from dlio_benchmark.workloads.training.schedule import Schedule

_PR_SET_TIMERSLACK = 29
_UNWATCHED_SECONDS = 0.05
_MOST_OWED_SECONDS = 0.005  # a longer delay is a hold-up of the host, which later steps must not make up
# Each rank evicts this many files before a pass; more would make start-up grow with the dataset. The loader evicts
# each later one as it opens it.
_EVICTED_FILES = 2048
_RECORDED_STEPS = 10_000
_BARRIER_SPIN_SECONDS = 200e-6


class Pacer:
    """It does not spin, which would take a CPU from the readers. What one sleep overshoots, the next makes up."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._owed_seconds = 0.0
        with contextlib.suppress(AttributeError):  # by default Linux lets a sleep run 50 microseconds over
            ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1), 0, 0, 0)

    def compute(self, seconds: float) -> float:
        """Returns the time that it really took."""
        if not seconds:
            return 0.0
        started = clock()
        end = started + seconds - self._owed_seconds
        if end - started > _UNWATCHED_SECONDS:
            self._group.sleep(end - started - _UNWATCHED_SECONDS)
        if (remaining := end - clock()) > 0:
            sleep(remaining)
        took = clock() - started
        self._owed_seconds = min(self._owed_seconds + took - seconds, _MOST_OWED_SECONDS)
        return took

    def reset(self) -> None:
        """Before the steps that count, so that they never come to less than their nominal time."""
        self._owed_seconds = 0.0


@dataclass
class OwnSteps:
    """This rank's pass and its first steps, for DLIO's per-rank files."""

    started_epoch_seconds: float = 0.0
    seconds: float = 0.0
    load_seconds: list[float] = field(default_factory=list)
    compute_seconds: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class PassTally:
    """One pass, for any set of ranks."""

    reads: Tally  # of the whole pass, checkpoints included: the readers go on during them
    ranks: int
    # Of the counted steps, summed over the ranks:
    step_seconds: Histogram
    utilisation: float
    compute_seconds: float
    stall_seconds: float
    barrier_seconds: float
    counted_samples_read: int  # while those steps ran, whichever step used them
    # The largest of any rank:
    seconds: float  # of the counted steps
    io_seconds: float  # that the readers need for one batch
    busiest_reader_seconds: float
    # The least of any rank:
    checkpoint_seconds: float

    def __add__(self, other: "PassTally") -> "PassTally":
        return PassTally(
            self.reads + other.reads,
            self.ranks + other.ranks,
            self.step_seconds + other.step_seconds,
            self.utilisation + other.utilisation,
            self.compute_seconds + other.compute_seconds,
            self.stall_seconds + other.stall_seconds,
            self.barrier_seconds + other.barrier_seconds,
            self.counted_samples_read + other.counted_samples_read,
            max(self.seconds, other.seconds),
            max(self.io_seconds, other.io_seconds),
            max(self.busiest_reader_seconds, other.busiest_reader_seconds),
            min(self.checkpoint_seconds, other.checkpoint_seconds),
        )


class Pass:
    def __init__(
        self,
        context: RunContext,
        label: str,
        schedule: Schedule,
        dataset: Dataset,
        share: Share,
        buffers: list[Buffer],
        observer: Observer,
    ) -> None:
        self.own_steps = OwnSteps()
        self._context, self._label, self._schedule = context, label, schedule
        self._dataset, self._share, self._threads = dataset, share, len(buffers)
        self._loader = Loader(dataset, share, context.settings.reader, schedule.batch, buffers, context.activity)
        self._observer = observer
        self._checkpoint_seconds = 0.0
        self._pacer, self._random = Pacer(context.group), random.Random()
        # These cover only the counted steps.
        self._step_meter = Meter(clock())
        self._stall_seconds = self._compute_seconds = self._barrier_seconds = self._counted_seconds = 0.0
        self._counted_samples_read = 0

    def run(self, checkpoint_if_due: Callable[[int], bool] | None) -> PassTally:
        """A collective. `checkpoint_if_due` is given the steps done. A checkpoint is no part of a step."""
        context, group = self._context, self._context.group
        cache_counts = self._evict_first_files()
        self._show_progress(0)
        self._observer.start()
        group.start_together()
        watch = Stopwatch(self._threads)
        self.own_steps.started_epoch_seconds = time.time()
        self._loader.start(watch.meters, _EVICTED_FILES)
        began = watch.started
        for step in range(self._schedule.steps):
            began = self._take_step(step, began)
            if checkpoint_if_due and checkpoint_if_due(step + 1):
                self._show_progress(step + 1)
                group.start_together()
                self._checkpoint_seconds += clock() - began
                began = clock()
        watch.stop()
        group.wait_for_own(self._loader.finished)
        self._observer.stop(watch)  # the last step's barrier shows that every rank has read its samples
        watch.most_distinct_bytes = sum(self._loader.distinct_bytes)
        context.recorder.progress.stop()
        watch.totals.update(cache_counts)
        return group.reduce(self._own_tally(watch), add)

    def _evict_first_files(self) -> Counter[str]:
        self._context.activity.enter(f"eviction before {self._label}")
        if not self._dataset.storage:
            return Counter()
        keys = (self._share.split.key(index) for index, _ in itertools.islice(self._share.files(), _EVICTED_FILES))
        return make_cold(self._context, self._dataset.storage, keys, self._dataset.ours)

    def _show_progress(self, steps_done: int) -> None:
        samples_left = (self._schedule.steps - steps_done) * self._schedule.batch * self._context.ranks
        self._context.activity.enter(self._label)
        start_progress(self._context, self._label, samples_left, "{:,.0f} samples".format)

    def _take_step(self, step: int, began: float) -> float:
        """Returns the time at which it ended."""
        group, schedule = self._context.group, self._schedule
        read_before = self._loader.samples_read if step > 0 else 0
        if step == schedule.counted_steps.start:
            self._pacer.reset()
        if not self._loader.take_batch(0):
            group.wait_for_own(self._loader.take_batch)
        waited = clock() - began
        computed = self._pacer.compute(schedule.compute.draw(self._random))
        self._context.activity.advance(schedule.batch)
        group.start_together(_BARRIER_SPIN_SECONDS)  # a real step ends with an all-reduce
        ended = clock()
        self.own_steps.seconds += ended - began
        if step < _RECORDED_STEPS:
            self.own_steps.load_seconds.append(waited)
            self.own_steps.compute_seconds.append(computed)
        if step in schedule.counted_steps:
            self._step_meter.record(began, ended, 0)
            self._stall_seconds += waited
            self._compute_seconds += computed
            self._barrier_seconds += ended - began - waited - computed
            self._counted_seconds += ended - began
            self._counted_samples_read += self._loader.samples_read - read_before
        return ended

    def _own_tally(self, watch: Stopwatch) -> PassTally:
        context = self._context
        self._step_meter.settle()
        return PassTally(
            reads=watch.tally(context.rank, context.place.host_index),
            step_seconds=self._step_meter.latency,
            ranks=1,
            utilisation=self._compute_seconds / self._counted_seconds,
            compute_seconds=self._compute_seconds,
            stall_seconds=self._stall_seconds,
            barrier_seconds=self._barrier_seconds,
            counted_samples_read=self._counted_samples_read,
            seconds=self._counted_seconds,
            checkpoint_seconds=self._checkpoint_seconds,
            busiest_reader_seconds=max(self._loader.busy_seconds),
            io_seconds=sum(self._loader.busy_seconds) / self._threads / self._schedule.steps,
        )
