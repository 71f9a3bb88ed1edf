"""What `dlio stall` says of cost: the cost model, fed with times that were given or measured."""

from dlio_benchmark.analysis.run import Run
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.schema.checkpointing import CheckpointSection
from dlio_benchmark.results.schema.phases import Record
from dlio_benchmark.waiting_cost import IntervalModel, StallModel


class StepCost(Record, kw_only=True):
    """What a training step loses by waiting for its data."""

    compute_seconds: float
    io_seconds: float
    sequential_step_seconds: float
    sequential_stall_fraction: float
    overlapped_step_seconds: float
    overlapped_stall_fraction: float
    measured_stall_fraction: float | None = None
    speedup: float
    relative_throughput: float
    plateau: float | None


class IntervalCost(Record, kw_only=True):
    """What checkpoints at one interval cost."""

    write_seconds: float
    mtbf_seconds: float
    best_interval_seconds: float
    interval_seconds: float
    lost_fraction: float
    model_holds: bool


def step_cost(
    runs: list[Run], compute_seconds: float | None, io_seconds: float | None, speedup: float
) -> StepCost | None:
    """A time that is not given is that of the newest training run. None if there is neither."""
    measured_stall_fraction = None
    if trained := [(run, run.summary.training) for run in runs if run.summary.training]:
        newest, section = trained[-1]
        if measured := section.train.stall_model:
            compute_seconds = measured.compute_seconds if compute_seconds is None else compute_seconds
            io_seconds = measured.io_seconds if io_seconds is None else io_seconds
        elif compute_seconds is None or io_seconds is None:
            raise InputError("this run did not record its I/O time. Give --compute and --io.", str(newest.path))
        if au := newest.series.get("training.au"):
            measured_stall_fraction = 1 - au.mean / 100
    if compute_seconds is None and io_seconds is None:
        return None
    if compute_seconds is None or io_seconds is None:
        raise InputError("--compute and --io go together. Give both.")
    model = StallModel(compute_seconds, io_seconds)
    return StepCost(
        compute_seconds=compute_seconds,
        io_seconds=io_seconds,
        sequential_step_seconds=model.step_seconds(overlapped=False),
        sequential_stall_fraction=model.stall_fraction(overlapped=False),
        overlapped_step_seconds=model.step_seconds(overlapped=True),
        overlapped_stall_fraction=model.stall_fraction(overlapped=True),
        measured_stall_fraction=measured_stall_fraction,
        speedup=speedup,
        relative_throughput=model.relative_throughput(speedup),
        plateau=model.plateau,
    )


def interval_cost(
    runs: list[Run], write_seconds: float | None, mtbf_seconds: float, interval_seconds: float | None
) -> IntervalCost:
    """By default the write time is that of the newest run, and the interval is the best."""
    model = IntervalModel(_measured_write_seconds(runs) if write_seconds is None else write_seconds, mtbf_seconds)
    interval_seconds = interval_seconds or model.best_interval_seconds
    return IntervalCost(
        write_seconds=model.write_seconds,
        mtbf_seconds=mtbf_seconds,
        best_interval_seconds=model.best_interval_seconds,
        interval_seconds=interval_seconds,
        lost_fraction=model.lost_fraction(interval_seconds),
        model_holds=model.holds,
    )


def _measured_write_seconds(runs: list[Run]) -> float:
    for run, section in _newest_first(runs):
        if section.save:
            if section.mode != "full" or not run.stores_data or section.save.timing == "rank0":
                message = "a scaled, subset, discarded or rank-0-timed run has no true write time. Give --write."
                raise InputError(message)
            return section.save.blocked_mean_seconds
    raise InputError("--mtbf needs a checkpoint's write time. Give --write, or a run that wrote checkpoints.")


def _newest_first(runs: list[Run]) -> list[tuple[Run, CheckpointSection]]:
    return [(run, run.summary.checkpointing) for run in reversed(runs) if run.summary.checkpointing]
