"""How many steps a pass has, and which samples each rank takes."""

from dataclasses import dataclass

from dlio_benchmark.config.schema import Settings
from dlio_benchmark.config.training import Duration
from dlio_benchmark.errors import InputError
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.units import counted
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.loader import Share


@dataclass(frozen=True)
class Schedule:
    """All ranks take the same steps. Samples that do not fill a step on every rank are dropped."""

    split: Split
    batch: int
    steps: int
    compute: Duration
    counted_steps: range


def schedules_of(settings: Settings, ranks: int) -> dict[str, Schedule]:
    """By the name of the split."""
    names = ("train", "valid") if settings.workflow.evaluation else ("train",)
    return {name: _schedule(settings, name, ranks) for name in names}


def share_of(context: RunContext, split: Split, schedule: Schedule, epoch: int) -> Share:
    train, reader = context.settings.train, context.settings.reader
    seeds = {
        "off": None,
        "seed": f"{train.seed}/{epoch if train.seed_change_epoch else 1}",
        "random": f"{context.run_id}/{epoch}",
    }
    file_seed, sample_seed = seeds[reader.file_shuffle], seeds[reader.sample_shuffle]
    if split.settings.num_samples_per_file == 1:  # then to shuffle the samples is to shuffle the files
        file_seed = file_seed or sample_seed
    count = schedule.steps * schedule.batch
    return Share(split, range(context.rank * count, (context.rank + 1) * count), file_seed, sample_seed)


def _schedule(settings: Settings, name: str, ranks: int) -> Schedule:
    split, reader, excluded = Split.of(name, settings.dataset), settings.reader, settings.output.metric
    if name == "train":
        batch, most_steps = reader.batch_size, settings.train.total_training_steps
        compute = settings.train.computation_time.with_spread(settings.train.computation_time_stdev)
    else:
        batch, most_steps = reader.batch_size_eval, None
        compute = settings.evaluation.eval_time.with_spread(settings.evaluation.eval_time_stdev)
    steps = split.samples // (batch * ranks)
    if not steps:
        files = -(-batch * ranks // settings.dataset.num_samples_per_file)
        raise InputError(
            f"too few steps: {counted(split.samples, 'sample')} cannot fill {ranks} x {batch}. "
            f"Set dataset.num_files_{'train' if name == 'train' else 'eval'} to {files:,} or more."
        )
    steps = min(steps, most_steps or steps)
    counted_steps = range(excluded.exclude_start_steps, steps - excluded.exclude_end_steps)
    return Schedule(split, batch, steps, compute, counted_steps or range(steps))
