"""The `checkpointing` section."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Literal

from msgspec import UNSET, UnsetType

from dlio_benchmark.results.schema.phases import (
    Count,
    NotNegative,
    Positive,
    PositiveCount,
    Record,
    Section,
    Series,
    TransferPhase,
    TransferSpan,
)
from dlio_benchmark.units import GIB, format_size

PLAIN = "full"  # the strategy that MLPerf times: whole checkpoints, written straight to their folder


class Rule(Record):
    """One of MLPerf's rules. `ok` is null where the facts to judge it were not given."""

    id: str
    ok: bool | None
    message: str


class PayloadRecipe(Record):
    """What the content can be made again from."""

    seed: str
    compress_ratio: Positive | None = None
    dedup_ratio: Positive | None = None
    version: Count | None = None


class CheckpointSpan(TransferSpan, kw_only=True):
    """One checkpoint, written or read. A plain run adds only its name."""

    name: str | None = None
    logical_bytes: PositiveCount | None = None
    distinct_bytes: Count | None = None  # of a restart or a model's load: summed over the hosts, which share a cache
    # A save with increments or tiers:
    full: bool | None = None
    stored_bytes: Count | None = None
    metadata_bytes: Count | None = None
    hash_seconds: NotNegative | None = None
    write_seconds: NotNegative | None = None
    blocked_seconds: Positive | None = None
    # A save through scratch:
    wait_seconds: NotNegative | None = None
    drain_wait_seconds: NotNegative | None = None
    drain_seconds: NotNegative | None = None
    backlog_checkpoints: Count | None = None
    backlog_bytes: Count | None = None
    # A restart with increments or tiers:
    chain_length: Count | None = None
    source: str | None = None
    ranks_from_scratch: Count | None = None


class CheckpointPhase(TransferPhase, kw_only=True):
    """All of a run's checkpoint writes, or all of its reads."""

    rate_mean_gib_per_second: Positive
    rank0_rate_mean_gib_per_second: Positive | None = None
    checkpoints: list[CheckpointSpan] | None = None
    # Only in results imported from DLIO:
    timing: Literal["slowest_rank", "rank0"] | None = None
    all_rank_estimate_gib_per_second: Positive | UnsetType | None = UNSET

    @property
    def spans(self) -> Sequence[CheckpointSpan]:
        return self.checkpoints or ()

    @property
    def should_be_steady(self) -> bool:
        return not self.is_sampled and all(span.logical_bytes is None for span in self.spans)

    @property
    def timed_by(self) -> str:
        return self.timing or "slowest_rank"

    @property
    def mean_seconds(self) -> float:
        return self.duration_mean_seconds or fmean(self.durations_seconds)

    @property
    def blocked_mean_seconds(self) -> float:
        """For which training waits. A drain in the background does not count."""
        blocked = [span.blocked_seconds for span in self.spans if span.blocked_seconds]
        return fmean(blocked) if blocked else self.mean_seconds


class Totals(Record, kw_only=True):
    """Over all the checkpoints of a run with increments or tiers."""

    logical_bytes: Count | None = None
    stored_bytes: Count | None = None
    metadata_bytes: Count | None = None
    dedup_ratio: NotNegative | None = None
    hash_mean_seconds: NotNegative | None = None
    write_mean_seconds: NotNegative | None = None
    blocked_mean_seconds: NotNegative | None = None
    durable_mean_seconds: NotNegative | None = None
    restart_mean_seconds: NotNegative | None = None


class IncrementalFigures(Record, kw_only=True):
    """How the increments were made, and what they saved."""

    method: str
    chunk_bytes: PositiveCount
    pattern: str
    change_fraction: NotNegative
    full_every: PositiveCount
    increment_dedup_ratio: NotNegative | UnsetType | None = UNSET
    break_even_change_fraction: NotNegative | UnsetType | None = UNSET


class TieringFigures(Record, kw_only=True):
    """How the checkpoints went through scratch."""

    mode: str
    scratch_versions: PositiveCount
    drain_gib_per_second: NotNegative | None = None
    drain_wait_seconds: NotNegative | None = None
    peak_backlog_checkpoints: Count | None = None
    peak_backlog_bytes: Count | None = None
    restart_mean_seconds: dict[str, NotNegative] | None = None  # by the tier that was read


class CheckpointSection(Section, kw_only=True):
    """The checkpoint workload, or the checkpoints of a training run."""

    model: str
    mode: str
    subset: bool
    scale: Positive
    size_bytes: PositiveCount
    files: Count | None = None
    payload: PayloadRecipe | UnsetType | None = UNSET  # null for checkpoints with no manifest
    strategy: str | None = None
    engine: str | None = None  # unless it is the streaming writer
    restore: str | None = None  # unless each file was read once
    restore_access: str | None = None  # unless it was by read calls
    totals: Totals | None = None
    incremental: IncrementalFigures | None = None
    tiering: TieringFigures | None = None
    save: CheckpointPhase | None = None
    load: CheckpointPhase | None = None
    rules: list[Rule] | None = None

    def __post_init__(self) -> None:
        if self.is_plain:
            if self.totals or self.incremental or self.tiering:
                raise ValueError("`strategy` is full, but there are figures of increments or tiers")
            return
        if any(phase and len(phase.spans) != len(phase.durations_seconds) for phase in (self.save, self.load)):
            raise ValueError("`checkpoints` and `durations_seconds` differ in length")
        if not all(span.logical_bytes and span.blocked_seconds for span in self.saves):
            raise ValueError("a save lacks `logical_bytes` or `blocked_seconds`")
        if self.saves and (not self.totals or self.totals.stored_bytes is None or self.totals.metadata_bytes is None):
            raise ValueError("`totals` lacks `stored_bytes` or `metadata_bytes`")
        if self.saves and not self.saves[0].full:
            raise ValueError("the first save is not `full`")

    @property
    def is_plain(self) -> bool:
        return self.strategy in (None, PLAIN)

    @property
    def saves(self) -> Sequence[CheckpointSpan]:
        return self.save.spans if self.save else ()

    @property
    def loads(self) -> Sequence[CheckpointSpan]:
        return self.load.spans if self.load else ()

    @property
    def variant(self) -> str | None:
        """The strategy, the engine or the way of reading by which this differs from what MLPerf times."""
        return (self.engine or self._way_of_reading) if self.is_plain else self.strategy

    @property
    def _way_of_reading(self) -> str | None:
        return ", ".join(filter(None, [self.restore, self.restore_access])) or None

    @property
    def variant_rule(self) -> Rule | None:
        """The rule that the variant breaks."""
        if not self.is_plain:
            return Rule("4.6.3", False, f"MLPerf times full, synchronous checkpoints; these are {self.label}.")
        if self.engine:
            return Rule("4.6.3", False, f"MLPerf times its own writer; these checkpoints are {self.engine}'s.")
        if way := self._way_of_reading:
            return Rule("4.6.3", False, f"MLPerf reads each file once, with read calls; these reads are for {way}.")
        return None

    @property
    def label(self) -> str:
        """The strategy, with the settings that decide what it stores."""
        name, increments = self.strategy or PLAIN, self.incremental
        if not increments:
            return name
        changes = f"{100 * increments.change_fraction:g}% {increments.pattern}, full every {increments.full_every}"
        return f"{name} ({format_size(increments.chunk_bytes)} chunks, {changes})"

    def series(self, settings: Mapping[str, object]) -> Iterator[Series]:
        if self.save:
            yield self._stored_series("checkpoint.write", self.save)
        if self.save and not self.is_plain:  # the rate that training sees, which is no storage's bandwidth
            blocked = [span.blocked_seconds for span in self.saves if span.blocked_seconds]
            rates = [self.size_bytes / GIB / seconds for seconds in blocked]
            yield Series(
                "checkpoint.effective",
                "logical GiB/s",
                rates,
                self,
                self._workload(self.save),
                blocked,
                sample_name="checkpoint",
                is_storage_rate=False,
                given_trust=self.save.trust,
            )
        if self.load:
            yield self._stored_series("checkpoint.read", self.load)

    def _stored_series(self, name: str, phase: CheckpointPhase) -> Series:
        durations = phase.durations_seconds
        is_of_one_copy = self.is_plain and not (
            self.restore and phase is self.load and len(phase.spans) == len(durations)
        )
        sizes = [self.size_bytes] * len(durations) if is_of_one_copy else [span.bytes for span in phase.spans]
        rates = [size / GIB / seconds for size, seconds in zip(sizes, durations, strict=True)]
        workload = self._workload(phase)
        return Series(name, "GiB/s", rates, self, workload, durations, phase, "checkpoint", self.is_plain, self.engine)

    def _workload(self, phase: CheckpointPhase) -> dict[str, object]:
        return {
            "model": self.model,
            "mode": self.mode,
            "size_bytes": self.size_bytes,
            "timing": phase.timed_by,
            "strategy": self.label,
            "restore": (phase is self.load and self.restore) or "own",
        }
