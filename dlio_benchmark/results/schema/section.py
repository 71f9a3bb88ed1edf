"""A workload's section of the summary, and the series of samples that analysis sees in it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from dlio_benchmark.results.schema.base import Record
from dlio_benchmark.results.schema.phases import Phase, Trust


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
    is_plain: bool = True  # if not, it is of increments or tiers, whose rates are not the storage's
    higher_is_better: bool = True
    given_trust: Trust | None = None  # for a figure that has no phase, or whose phase does not say

    @property
    def trust(self) -> Trust:
        return self.given_trust or self.phase.trust or Trust("unproved", ["unwitnessed"])

    @property
    def operation(self) -> str:
        """Such as `read` or `file_create`."""
        return self.name.rpartition(".")[2]

    @property
    def mean(self) -> float:
        return fmean(self.samples)

    @property
    def aggregate(self) -> float:
        """All the work over all the time."""
        durations = self.durations_seconds or [1 / sample for sample in self.samples]
        work = sum(sample * seconds for sample, seconds in zip(self.samples, durations, strict=True))
        return work / sum(durations)
