"""One pass over a split: an epoch, or an evaluation. Steps wait for a batch, compute, and meet at a barrier."""

import itertools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import add

from dlio_benchmark.config.schema import Settings
from dlio_benchmark.config.training import Duration
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.statscounter import Meter, Stopwatch
from dlio_benchmark.runtime.eviction import make_cold
from dlio_benchmark.runtime.job import Job
from dlio_benchmark.units import counted
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.loader import Dataset, Loader, Share
from dlio_benchmark.workloads.training.figures import PassTally
from dlio_benchmark.workloads.training.pacer import Pacer

_EVICTED_FILES = 2048  # for each rank before a pass; more would make start-up grow with the dataset
_RECORDED_STEPS = 10_000
_BARRIER_SPIN_SECONDS = 200e-6


@dataclass(frozen=True)
class Schedule:
    """All ranks take the same steps. Samples that do not fill a step on every rank are dropped."""

    split: Split
    batch: int
    steps: int
    compute: Duration
    counted_steps: range

    @classmethod
    def of(cls, settings: Settings, name: str, ranks: int) -> "Schedule":
        split, reader, excluded = Split.of(name, settings.dataset), settings.reader, settings.output.metric
        if name == "train":
            batch, cap = reader.batch_size, settings.train.total_training_steps
            compute = settings.train.computation_time.with_spread(settings.train.computation_time_stdev)
        else:
            batch, cap = reader.batch_size_eval, None
            compute = settings.evaluation.eval_time.with_spread(settings.evaluation.eval_time_stdev)
        steps = split.samples // (batch * ranks)
        if not steps:
            files = -(-batch * ranks // settings.dataset.num_samples_per_file)
            raise InputError(
                f"too few steps: {counted(split.samples, 'sample')} cannot fill {ranks} x {batch}. "
                f"Set dataset.num_files_{'train' if name == 'train' else 'eval'} to {files:,} or more."
            )
        steps = min(steps, cap or steps)
        return cls(
            split,
            batch,
            steps,
            compute,
            range(excluded.exclude_start_steps, steps - excluded.exclude_end_steps) or range(steps),
        )


@dataclass
class OwnSteps:
    """This rank's first steps, for DLIO's per-rank files."""

    started_epoch_seconds: float = field(default_factory=time.time)
    seconds: float = 0.0
    load: list[float] = field(default_factory=list)
    compute: list[float] = field(default_factory=list)


def run_pass(
    job: Job,
    label: str,
    schedule: Schedule,
    dataset: Dataset,
    share: Share,
    buffers: list[Buffer],
    after_step: Callable[[int], bool],
) -> tuple[PassTally, OwnSteps]:
    """`after_step` may take a checkpoint, whose time is then left out, and says whether it did."""
    group, activity = job.group, job.group.activity
    activity.enter(f"eviction before {label}")
    first_keys = (share.split.key(index) for index, _ in itertools.islice(share.files(), _EVICTED_FILES))
    storage = dataset.storage
    cache_counts = make_cold(job, storage, first_keys) if storage else None

    def show_progress(steps_done: int) -> None:
        activity.enter(label)
        job.start_progress(label, (schedule.steps - steps_done) * schedule.batch * group.size, "{:,.0f} samples".format)

    loader, pacer, generator = (
        Loader(dataset, share, job.settings.reader, schedule.batch, buffers, activity),
        Pacer(group),
        random.Random(),
    )
    show_progress(0)
    group.start_together()
    watch, own = Stopwatch(len(buffers)), OwnSteps()
    step_meter, stall_seconds, compute_seconds, counted_seconds = Meter(watch.started), 0.0, 0.0, 0.0
    loader.start(watch.meters, _EVICTED_FILES)
    began = watch.started
    for step in range(schedule.steps):
        if not loader.take_batch(0):
            group.wait_for_own(loader.take_batch)
        waited = clock() - began
        computed = pacer.compute(schedule.compute.draw(generator))
        activity.advance(schedule.batch)
        group.start_together(_BARRIER_SPIN_SECONDS)
        ended = clock()
        own.seconds += ended - began
        if step < _RECORDED_STEPS:
            own.load.append(waited)
            own.compute.append(computed)
        if step in schedule.counted_steps:
            step_meter.record(began, ended, 0)
            stall_seconds, compute_seconds, counted_seconds = (
                stall_seconds + waited,
                compute_seconds + computed,
                counted_seconds + ended - began,
            )
        began = ended
        if after_step(step + 1):
            show_progress(step + 1)
            group.start_together()
            watch.started += clock() - began
            began = clock()
    watch.stop()
    group.wait_for_own(loader.finished)
    job.progress.stop()
    watch.totals.update(cache_counts)
    step_meter.settle()
    io_seconds = sum(loader.busy_seconds) / len(buffers) / schedule.steps
    tally = watch.tally(group.rank, job.cluster.host_index[group.rank])
    mine = PassTally(
        tally,
        step_meter.latency,
        1,
        compute_seconds / counted_seconds,
        compute_seconds,
        stall_seconds,
        counted_seconds,
        io_seconds,
    )
    return group.reduce(mine, add), own
