"""The `bandwidth` and `metadata` sections. The `acceptance` section holds several of them, by name."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import UNSET, UnsetType

from dlio_benchmark.results.schema.phases import (
    Count,
    HostOperations,
    Phase,
    Positive,
    Samples,
    Section,
    Series,
    Span,
    TransferPhase,
    TransferSpan,
)


class BandwidthPhase(TransferPhase, kw_only=True):
    """All of a bandwidth probe's writes, or all of its reads."""

    iops: Positive | None = None
    mean_in_flight: Positive | None = None  # on a rank, where a queue depth was asked for
    iterations: list[TransferSpan] | None = None

    @property
    def spans(self) -> Sequence[TransferSpan]:
        return self.iterations or ()


class BandwidthSection(Section, kw_only=True, tag_field="kind", tag="bandwidth"):
    """A probe in the style of IOR."""

    name: str
    ranks: Count | None = None
    block_bytes: Count
    transfer_bytes: Count
    segments: Count
    file_per_process: bool
    random: bool
    fsync: bool | None = None
    io_mode: str | None = None
    queue_depth: Count | None = None
    queue_engine: str | None = None  # at a depth over 1: io_uring, aio or threads
    deadline_seconds: Positive | UnsetType | None = UNSET
    preparation_seconds: Positive | None = None
    background_write_gib_per_second: Positive | None = None
    write: BandwidthPhase | None = None
    read: BandwidthPhase | None = None

    def __post_init__(self) -> None:
        if any(len(phase.spans) != len(phase.durations_seconds) for phase in self.phases.values()):
            raise ValueError("`iterations` and `durations_seconds` differ in length")

    @property
    def phases(self) -> dict[str, BandwidthPhase]:
        """Those that ran."""
        return {name: phase for name, phase in (("write", self.write), ("read", self.read)) if phase}

    def series(self, settings: Mapping[str, object]) -> Iterator[Series]:
        workload: dict[str, object] = {
            "block_bytes": self.block_bytes,
            "transfer_bytes": self.transfer_bytes,
            "segments": self.segments,
            "file_per_process": self.file_per_process,
            "random": self.random,
        }
        for name, phase in self.phases.items():
            rates = [span.gib_per_second for span in phase.spans]
            yield Series(f"{self.name}.{name}", "GiB/s", rates, self, workload, phase.durations_seconds, phase)


class OperationSpan(Span, kw_only=True):
    """One iteration of one metadata operation."""

    operations: Count


class OperationPhase(Phase, kw_only=True):
    """All the iterations of one metadata operation, such as `file_create`."""

    hosts: Sequence[HostOperations] | None = None
    durations_seconds: Samples | None = None
    rates_per_second: Samples
    rate_mean_per_second: Positive | None = None
    aggregate_per_second: Positive | None = None
    iterations: list[OperationSpan] | None = None
    samples_reconstructed: bool | None = None  # from the mean and the deviation that mdtest prints

    def __post_init__(self) -> None:
        if self.durations_seconds and len(self.durations_seconds) != len(self.rates_per_second):
            raise ValueError("`rates_per_second` and `durations_seconds` differ in length")

    @property
    def spans(self) -> Sequence[OperationSpan]:
        return self.iterations or ()

    @property
    def moved_data(self) -> bool:
        return False


class MetadataSection(Section, kw_only=True, tag_field="kind", tag="metadata"):
    """A probe in the style of mdtest."""

    name: str
    ranks: Count | None = None
    items: Count
    files: bool | None = None
    directories: bool | None = None
    directory_per_rank: bool
    depth: Count
    branching: Count
    write_bytes: Count
    read_bytes: Count
    fsync: bool | None = None
    iterations: Count | None = None
    operations: dict[str, OperationPhase]

    def series(self, settings: Mapping[str, object]) -> Iterator[Series]:
        for name, phase in self.operations.items():
            workload: dict[str, object] = {
                "items": self.items,
                "directory_per_rank": self.directory_per_rank,
                "depth": self.depth,
                "branching": self.branching,
                "write_bytes": self.write_bytes,
            }
            if name == "file_read":
                workload["read_bytes"] = self.read_bytes
            durations = phase.durations_seconds or []
            yield Series(f"{self.name}.{name}", "ops/s", phase.rates_per_second, self, workload, durations, phase)
