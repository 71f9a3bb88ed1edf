"""What is known of the limits of the storage and of one host: from a run, from a diagnosis, or from the user."""

import math
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Literal, NamedTuple

from dlio_benchmark.analysis.run import Run
from dlio_benchmark.errors import InputError
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.schema.checkpointing import CheckpointPhase, CheckpointSection
from dlio_benchmark.results.schema.diagnosis import Diagnosis
from dlio_benchmark.units import GIB, format_size

_FULL_SIZE_SHARE = 0.95  # a measured checkpoint that is smaller says little about the planned one

Bound = Literal["storage", "host"]


class Rates(NamedTuple):
    """Bytes a second."""

    storage: float
    host: float


@dataclass(frozen=True)
class Limits:
    """In one direction. A rate that was reached with no limit in sight is only a lower bound."""

    slowest: Rates
    fastest: list[Rates]  # one for each way in which the measurement can be explained
    seen_bound: Bound  # which of the two held the measurement back, as far as is known


@dataclass(frozen=True)
class Speeds:
    write: Limits  # while training waits
    read: Limits | None
    durable_ratio: float = 1  # of the time until a checkpoint is durable to that of the wait
    knows_host: bool = True  # if not, every time is only a lower bound
    is_plain: bool = True  # or else they are those of increments or tiers
    notices: list[Notice] = field(default_factory=list)

    @property
    def is_doubtful(self) -> bool:
        """Then a job may get less, and every time is only a lower bound."""
        return any(notice.code == "doubtful_measurement" for notice in self.notices)


def given_speeds(storage_rate: float, host_rate: float | None) -> Speeds:
    rates = Rates(storage_rate, host_rate or math.inf)
    limits = Limits(rates, [rates], "storage")
    return Speeds(limits, limits, knows_host=host_rate is not None)


def diagnosed_speeds(diagnosis: Diagnosis) -> Speeds:
    if not (write := _diagnosed_limits(diagnosis, "write")):
        raise InputError("this diagnosis has no rate of the storage's. Run it again, or give --bandwidth.")
    notices = []
    if diagnosis.verdict != "healthy":
        causes = ", ".join(cause.code for cause in diagnosis.causes) or diagnosis.verdict
        finding = f"The diagnosis did not find the cluster healthy ({causes}). The rates are its sound hosts'."
        notices.append(Notice("doubtful_measurement", finding, "Mend that, and diagnose it again."))
    return Speeds(write, _diagnosed_limits(diagnosis, "read"), notices=notices)


def _diagnosed_limits(diagnosis: Diagnosis, operation: str) -> Limits | None:
    storage, host = (
        getattr(each, operation) for each in (diagnosis.storage_gib_per_second, diagnosis.host_gib_per_second)
    )
    if not (storage or host):
        return None
    steps = [step for step in diagnosis.experiments if step.operation == operation and step.gib_per_second]
    most_total = max([host or 0, *(step.gib_per_second or 0 for step in steps)])
    most_of_host = max(
        [(step.gib_per_second or 0) / (step.hosts or 1) for step in steps] or [storage / max(1, len(diagnosis.hosts))]
    )
    line = max((each.link_gbit_per_second or math.inf for each in diagnosis.hosts), default=math.inf) * 1e9 / 8
    slowest = Rates(GIB * (storage or most_total), GIB * (host or most_of_host))
    fastest = Rates(GIB * (storage or math.inf), GIB * host if host else max(line, slowest.host))
    return Limits(slowest, [fastest], "storage" if storage else "host")


def measured_speeds(runs: list[Run], size_bytes: int, ranks_on_host: int) -> Speeds:
    """Of the newest run that wrote checkpoints, and the newest that read them. The other arguments are the plan's."""
    stored = [(run, section) for run in reversed(runs) if run.stores_data and (section := run.summary.checkpointing)]
    writers = [(run, section, section.save) for run, section in stored if section.save]
    if not writers:
        raise InputError("--measured holds no run that stored checkpoints. Give one, or give --bandwidth.")
    writer, section, save = writers[0]
    notices = []
    if len(writers) > 1 or section.engine or not section.is_plain:
        way = (
            f"run.engine={writer.settings.get('run.engine') or 'stream'}" if section.is_plain else "increments or tiers"
        )
        finding = f"The rates are those of {writer.path}, the newest run that wrote checkpoints. It used {way}."
        notices.append(Notice("extrapolated", finding, "Give --measured another run's folder to use that one."))
    if section.size_bytes < _FULL_SIZE_SHARE * size_bytes:
        sizes = f"{format_size(section.size_bytes)}, and this model's are {format_size(size_bytes)}"
        notices.append(Notice("extrapolated", f"The measured checkpoints were {sizes}. The same rates are assumed."))
    reader = next((run for run, each in stored if each.load), writer)
    trusts = [series.trust for run in (writer, reader) for series in run.series.values()]
    refuted = [trust for trust in trusts if trust.level == "refuted" or "scratch_reads" in trust.reasons]
    if (codes := {code for trust in refuted for code in trust.reasons}) or save.timing == "rank0":
        reason = ", ".join(sorted(codes)) or "only rank 0 was timed"
        notices.append(Notice("doubtful_measurement", f"The measured rate is not the storage's ({reason})."))
    reads = (
        _measured_limits(run, each, each.load, each.load.mean_seconds, ranks_on_host)
        for run, each in stored
        if each.load
    )
    write = _measured_limits(writer, section, save, save.blocked_mean_seconds, ranks_on_host)
    durable_ratio = save.mean_seconds / save.blocked_mean_seconds
    return Speeds(write, next(reads, None), durable_ratio, is_plain=section.is_plain, notices=notices)


def _measured_limits(
    run: Run, section: CheckpointSection, phase: CheckpointPhase, seconds: float, ranks_on_host: int
) -> Limits:
    """The storage and the busiest host can each do as much as they did, and one of them can do no more."""
    shares = [host.distinct_bytes or host.bytes for host in phase.hosts or ()] or [1] * run.hosts
    size_bytes: float = section.size_bytes
    if phase is section.load and section.restore:
        size_bytes = sum(shares) / (phase.count or len(phase.durations_seconds))
    seen = Rates(size_bytes / seconds, size_bytes / seconds * max(shares) / max(1, sum(shares)))
    # A stall may or may not come again, so the fast end goes by the median.
    steady = max(1, fmean(phase.durations_seconds) / median(phase.durations_seconds)) if section.is_plain else 1
    best = Rates(steady * seen.storage, steady * seen.host)
    if phase.limit == "client_link":
        return Limits(seen, [Rates(math.inf, best.host)], "host")
    line = GIB * phase.link_gib_per_second if phase.link_gib_per_second and section.is_plain else math.inf
    busiest_ranks = max((host.ranks for host in phase.hosts or ()), default=math.ceil(run.ranks / run.hosts))
    host_binds = Rates(math.inf, max(best.host, min(line, best.host * ranks_on_host / busiest_ranks)))
    if phase.limit == "client_cpu":
        return Limits(seen, [host_binds], "host")
    return Limits(seen, [host_binds, Rates(best.storage, max(best.host, line))], "storage")
