"""What `dlio stall` and `dlio plan` say of cost: the cost model, fed with times that were given or measured."""

from dataclasses import dataclass, field

from dlio_benchmark.analysis.run import Run
from dlio_benchmark.errors import InputError
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.schema.checkpointing import CheckpointSection
from dlio_benchmark.results.schema.phases import Record
from dlio_benchmark.units import GIB, counted, format_size
from dlio_benchmark.waiting_cost import IntervalModel, StallModel, longest_write_seconds

_FULL_SIZE_SHARE = 0.95  # a measured checkpoint that is smaller says little about the planned one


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


class PlannedCost(Record, kw_only=True):
    """What a model's checkpoints would cost. A figure is null if what it needs was not given."""

    lose_fraction: float
    write_seconds: float | None
    durable_seconds: float | None
    read_seconds: float | None
    best_interval_seconds: float | None
    lost_fraction: float | None
    lost_accelerator_hours_per_day: float | None
    needed_gib_per_second: float | None


@dataclass(frozen=True)
class Speeds:
    """Bytes of state a second."""

    blocking: float  # while training waits
    durable: float
    restore: float | None
    notices: list[Notice] = field(default_factory=list)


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


def planned_cost(
    size_bytes: int, ranks: int, speeds: Speeds | None, mtbf_seconds: float | None, lose_fraction: float
) -> PlannedCost:
    write = durable = read = model = needed = None
    if speeds:
        write, durable = size_bytes / speeds.blocking, size_bytes / speeds.durable
        read = size_bytes / speeds.restore if speeds.restore else None
    if mtbf_seconds:
        model = IntervalModel(write, mtbf_seconds, read or 0, durable or 0) if write else None
        restart_ratio = model.restart_seconds / model.write_seconds if model else 1
        needed = size_bytes / GIB / longest_write_seconds(mtbf_seconds, restart_ratio, lose_fraction)
    return PlannedCost(
        lose_fraction=lose_fraction,
        write_seconds=write,
        durable_seconds=durable,
        read_seconds=read,
        best_interval_seconds=model.best_interval_seconds if model else None,
        lost_fraction=model.least_lost_fraction if model else None,
        lost_accelerator_hours_per_day=model.lost_hours_per_day(ranks) if model else None,
        needed_gib_per_second=needed,
    )


def measured_speeds(runs: list[Run], size_bytes: int, hosts: int | None, ranks: int) -> Speeds:
    """Of the newest run that wrote checkpoints, and the newest that read them. The other arguments are the plan's."""
    stored = [(run, section) for run, section in _newest_first(runs) if run.stores_data]
    writers = [(run, section, section.save) for run, section in stored if section.save]
    if not writers:
        raise InputError("--measured holds no run that stored checkpoints. Give one, or give --bandwidth.")
    writer, section, save = writers[0]
    notices = []
    if len(writers) > 1 or section.variant:
        way = f"run.engine={writer.settings.get('run.engine') or 'stream'}"
        way = way if writer.series["checkpoint.write"].is_storage_rate else "increments or tiers"
        finding = f"The rates are those of {writer.path}, the newest run that wrote checkpoints. It used {way}."
        notices.append(Notice("extrapolated", finding, "Give --measured another run's folder to use that one."))
    if section.size_bytes < _FULL_SIZE_SHARE * size_bytes:
        sizes = f"{format_size(section.size_bytes)}, and this model's are {format_size(size_bytes)}"
        notices.append(Notice("extrapolated", f"The measured checkpoints were {sizes}. The same rate is assumed."))
    if writer.hosts < (hosts or 0) or writer.ranks < ranks:
        job = f"{counted(writer.ranks, 'rank')} on {counted(writer.hosts, 'host')}"
        finding = f"The measured run had only {job}. More are assumed to get the same total rate."
        notices.append(Notice("extrapolated", finding))
    refuted = [series.trust for series in writer.series.values() if series.trust.level == "refuted"]
    if (codes := {code for trust in refuted for code in trust.reasons}) or save.timing == "rank0":
        reason = ", ".join(sorted(codes)) or "only rank 0 was timed"
        notices.append(Notice("doubtful_measurement", f"The measured rate is not the storage's ({reason})."))
    return Speeds(
        blocking=section.size_bytes / save.blocked_mean_seconds,
        durable=section.size_bytes / save.mean_seconds,
        restore=next((each.size_bytes / each.load.mean_seconds for _, each in stored if each.load), None),
        notices=notices,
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
