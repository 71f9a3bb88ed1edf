"""The types that all sections share.

A span is timed once, and a phase is all the spans of one kind. A soak has the course of a long run's rate. A series is
how the commands that read results see any of these.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, pstdev
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from dlio_benchmark.units import GIB, format_rate

# The bounds keep every sum, ratio and logarithm of a stored figure finite, however the file was damaged.
Positive = Annotated[float, Meta(gt=1e-30, lt=1e30)]
NotNegative = Annotated[float, Meta(ge=0, lt=1e30)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
PositiveCount = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Samples = Annotated[list[Positive], Meta(min_length=1)]

_OPENING_SHARE = 0.5  # of a soak's time, which the sustained rate leaves out


class Record(Struct, omit_defaults=True):
    """A JSON object. A field that still has its default is left out.

    So the only defaults are None, an empty list, and UNSET for a field that can also be null. A field has one if
    only some runs have it, or if other tools do not record it.
    """


class Latency(Record):
    """Seconds for one call, over all ranks."""

    p50: NotNegative
    p90: NotNegative
    p99: NotNegative
    max: NotNegative
    p999: NotNegative | None = None

    def at(self, percentile: str) -> float | None:
        return {"p50": self.p50, "p90": self.p90, "p99": self.p99, "p99.9": self.p999, "max": self.max}[percentile]


class Timeline(Record):
    """The bytes that were completed in each slice of a span."""

    bin_seconds: Positive
    bytes: list[Count]


class Trust(Record):
    """Whether a figure is the storage's. Each reason is the code of a warning."""

    level: Literal["proved", "unproved", "refuted"]
    reasons: list[str]
    proofs: list[str] | None = None  # of a phase: those of other_host and counters that held in every span

    def __str__(self) -> str:
        return f"{self.level} ({', '.join(self.reasons)})" if self.reasons else self.level


class Witness(Record, kw_only=True):
    """What the hosts' own counters saw cross, within the timed spans."""

    bytes: Count
    fraction: NotNegative  # of the bytes that had to cross; other traffic can take it past 1
    devices: list[str]


class Straggler(Record):
    rank: Count
    host: str
    seconds: NotNegative


class Span(Record, kw_only=True):
    """From the common start until the slowest rank is done."""

    duration_seconds: Positive
    open_seconds: NotNegative | None = None
    sync_seconds: NotNegative | None = None
    close_seconds: NotNegative | None = None
    fastest_rank_seconds: NotNegative | None = None
    median_rank_seconds: NotNegative | None = None
    slowest_rank: Count | None = None
    slowest_host: str | None = None
    stragglers: list[Straggler] | None = None


class TransferSpan(Span, kw_only=True):
    """A span that moved data."""

    bytes: PositiveCount | Positive  # IOR's are worked out from its rate, and so are not whole
    transfer_seconds: NotNegative | None = None
    timeline: Timeline | None = None  # of the calls
    witness_timeline: Timeline | None = None  # of the hosts' counters

    @property
    def gib_per_second(self) -> float:
        return self.bytes / GIB / self.duration_seconds


class HostShare(Record, kw_only=True):
    """One host's part in a phase."""

    host: str
    ranks: PositiveCount
    seconds: Positive
    cpu_fraction: NotNegative


class HostTransfers(HostShare, kw_only=True):
    """One host's part in a phase that moved data."""

    bytes: Count
    distinct_bytes: Count | None = None  # if some were read more than once on this host
    gib_per_second: NotNegative

    @property
    def rate(self) -> float:
        return self.bytes / self.seconds

    @staticmethod
    def format_rate(rate: float) -> str:
        return format_rate(rate)


class HostOperations(HostShare, kw_only=True):
    """One host's part in a metadata operation."""

    operations: Count
    per_second: NotNegative

    @property
    def rate(self) -> float:
        return self.operations / self.seconds

    @staticmethod
    def format_rate(rate: float) -> str:
        return f"{rate:,.0f} a second"


class Buffers(Record, kw_only=True):
    """One rank's buffers, and where the average thread's time went."""

    chunk_bytes: Count
    count: Count
    limit_bytes: Count
    peak_bytes: Count
    fill_seconds: NotNegative
    io_seconds: NotNegative
    wait_seconds: NotNegative


class Phase(Record, kw_only=True):
    """Such as all of a run's checkpoint writes. Only reads have the last four fields."""

    count: int | None = None  # of the spans, where they are not all listed
    trust: Trust | None = None
    witness: Witness | None = None
    limit: Literal["client_cpu", "client_link", "storage", "unknown"] | None = None
    limit_evidence: str | None = None
    link_gib_per_second: Positive | None = None  # the line rate of the slowest host's links, if they carried the data
    latency_seconds: Latency | None = None
    io_calls: Count | None = None
    peak_rss_bytes: Count | None = None
    hosts: Sequence[HostTransfers | HostOperations] | None = None
    cached_fraction: NotNegative | UnsetType | None = UNSET  # null if the kernel cannot tell
    verified: bool | None = None
    verification: str | None = None
    rank_shifted: bool | None = None

    @property
    def spans(self) -> Sequence[Span]:
        """Empty where the tool did not record them."""
        return ()

    @property
    def transfers(self) -> Sequence[TransferSpan]:
        return [span for span in self.spans if isinstance(span, TransferSpan)]

    @property
    def moved_data(self) -> bool:
        return True

    @property
    def should_be_steady(self) -> bool:
        """False where a step in the spans' rate means nothing: they differ by design, or are a soak's sample."""
        return not self.is_sampled

    @property
    def is_sampled(self) -> bool:
        return 0 < len(self.spans) < (self.count or 0)


class TransferPhase(Phase, kw_only=True):
    """A phase that moved data."""

    hosts: Sequence[HostTransfers] | None = None
    durations_seconds: Samples
    rate_mean_gib_per_second: Positive | None = None
    rate_stdev_gib_per_second: NotNegative | None = None
    aggregate_gib_per_second: Positive
    duration_mean_seconds: Positive | None = None  # where the spans are not all listed
    buffers: Buffers | None = None


class Window(Record, kw_only=True):
    """Some spans in a row."""

    end_seconds: NotNegative  # from the start of the first span, pauses included
    count: PositiveCount
    seconds: Positive  # that were timed
    rate: Positive


class Soak(Record, kw_only=True):
    """It covers every span, also those that the phase does not list."""

    unit: str
    count: PositiveCount
    duration_seconds: NotNegative
    burst: Positive  # in the first tenth of the time, or before a collapse
    sustained: Positive  # in the second half, or after a later collapse
    slowest: Positive  # of any one span
    slowest_seconds: Positive
    variation_percent: NotNegative
    collapse_at_seconds: NotNegative | None = None
    windows: Annotated[list[Window], Meta(min_length=1)]

    @property
    def busy_share(self) -> float:
        """How much of the time behind `sustained` was timed. The rest was pauses and other work."""
        closing = sustained_windows(self.windows, self.collapse_at_seconds)
        earlier = self.windows[: -len(closing)]
        timed_seconds = sum(window.seconds for window in closing)
        return timed_seconds / max(timed_seconds, closing[-1].end_seconds - (earlier[-1].end_seconds if earlier else 0))


def sustained_windows(windows: Sequence[Window], collapse_at_seconds: float | None) -> Sequence[Window]:
    """Those of the second half, or after a later collapse."""
    start_seconds = max(_OPENING_SHARE * windows[-1].end_seconds, collapse_at_seconds or 0)
    return [window for window in windows if window.end_seconds > start_seconds] or windows


class Section(Record):
    """Comparing, accepting and plotting know a workload only through its series."""

    def series(self, settings: Mapping[str, object]) -> "Iterator[Series]":
        """`settings` holds the run's keys, by their dotted names."""
        return iter(())

    def trusts(self, settings: Mapping[str, object]) -> list[Trust]:
        """Of all its figures."""
        return [series.trust for series in self.series(settings)]


@dataclass(frozen=True)
class Series:
    name: str  # such as checkpoint.write
    unit: str
    samples: list[float]
    section: Section
    workload: dict[str, object]  # two series can be compared only if these facts agree
    durations_seconds: list[float] = field(default_factory=list)  # one for each sample, where they are known
    phase: Phase = field(default_factory=Phase)
    sample_name: str = "iteration"
    is_storage_rate: bool = True  # not so with increments or tiers, whose samples also differ by design
    engine: str | None = None  # the library that did the I/O
    higher_is_better: bool = True
    soak: Soak | None = None  # then the samples are its windows
    given_trust: Trust | None = None  # for a figure that has no phase, or whose phase does not say

    @property
    def trust(self) -> Trust:
        return self.given_trust or self.phase.trust or Trust("unproved", ["unwitnessed"])

    @property
    def operation(self) -> str:
        """Such as `read` or `file_create`."""
        return self.name.rpartition(".")[2]

    @property
    def count(self) -> int:
        """Of the spans that were timed."""
        return self.soak.count if self.soak else len(self.samples)

    @property
    def mean(self) -> float:
        return fmean(self.samples)

    @property
    def sustained(self) -> float:
        """The mean, less a soak's opening burst."""
        return self.soak.sustained if self.soak else self.mean

    @property
    def slowest(self) -> float:
        return self.soak.slowest if self.soak else min(self.samples)

    @property
    def mean_seconds(self) -> float | None:
        """Of one span. Like `slowest_seconds`, it is None where the durations are not known."""
        if not self.durations_seconds:
            return None
        if self.soak:
            return sum(window.seconds for window in self.soak.windows) / self.count
        return fmean(self.durations_seconds)

    @property
    def slowest_seconds(self) -> float | None:
        if not self.durations_seconds:
            return None
        return self.soak.slowest_seconds if self.soak else max(self.durations_seconds)

    @property
    def variation_percent(self) -> float | None:
        """The deviation of the samples over their mean."""
        if self.count < 2:
            return None
        return self.soak.variation_percent if self.soak else 100 * pstdev(self.samples) / self.mean

    @property
    def aggregate(self) -> float:
        """All the work over all the time."""
        if self.soak:
            windows = self.soak.windows
            return sum(each.rate * each.seconds for each in windows) / sum(each.seconds for each in windows)
        durations = self.durations_seconds or [1 / sample for sample in self.samples]
        work = sum(sample * seconds for sample, seconds in zip(self.samples, durations, strict=True))
        return work / sum(durations)

    def over(self, soak: Soak) -> "Series":
        durations = [window.seconds / window.count for window in soak.windows] if self.durations_seconds else []
        return replace(self, samples=[window.rate for window in soak.windows], durations_seconds=durations, soak=soak)
