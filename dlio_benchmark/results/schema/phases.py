"""The figures that all workloads share. A span is timed once, and a phase is all the spans of one kind."""

from collections.abc import Sequence
from typing import Literal

from msgspec import UNSET, UnsetType

from dlio_benchmark.results.schema.base import Count, NotNegative, Positive, PositiveCount, Record, Samples
from dlio_benchmark.units import GIB, format_rate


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
