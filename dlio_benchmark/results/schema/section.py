"""A workload's section of the summary, and the series of samples that analysis sees in it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean, pstdev

from dlio_benchmark.results.schema.base import Record
from dlio_benchmark.results.schema.phases import Phase, Trust
from dlio_benchmark.results.schema.soak import Soak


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
    def slowest(self) -> float:
        return self.soak.slowest if self.soak else min(self.samples)

    @property
    def variation_percent(self) -> float | None:
        """The deviation of the samples over their mean."""
        if (self.soak.count if self.soak else len(self.samples)) < 2:
            return None
        return self.soak.variation_percent if self.soak else 100 * pstdev(self.samples) / self.mean

    def over(self, soak: Soak) -> "Series":
        durations = [window.seconds / window.count for window in soak.windows] if self.durations_seconds else []
        return replace(self, samples=[window.rate for window in soak.windows], durations_seconds=durations, soak=soak)

    @property
    def mean(self) -> float:
        return fmean(self.samples)

    @property
    def aggregate(self) -> float:
        """All the work over all the time."""
        if self.soak:
            windows = self.soak.windows
            return sum(each.rate * each.seconds for each in windows) / sum(each.seconds for each in windows)
        durations = self.durations_seconds or [1 / sample for sample in self.samples]
        work = sum(sample * seconds for sample, seconds in zip(self.samples, durations, strict=True))
        return work / sum(durations)
