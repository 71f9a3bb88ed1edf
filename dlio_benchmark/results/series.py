"""A summary as series of samples: all that comparing, accepting and plotting need to know of a workload.

A workload plugs in with one function in `_EXTRACTORS`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import fmean

from dlio_benchmark.results.jsonfile import Json, positive
from dlio_benchmark.units import GIB


@dataclass(frozen=True)
class Series:
    name: str
    unit: str
    samples: list[float]  # higher is better
    workload: Json  # two series can be compared only if these agree
    durations_seconds: list[float] = field(default_factory=list)
    figures: Json = field(default_factory=dict)  # the phase's part of the summary
    spans: list[Json] = field(default_factory=list)  # one for each sample, where the tool recorded them
    sample_name: str = "iteration"

    def __post_init__(self) -> None:
        if not [positive(value) for value in self.samples] or not all(map(positive, self.durations_seconds)):
            raise ValueError(f"{self.name} has no samples")

    @property
    def mean(self) -> float:
        return fmean(self.samples)

    @property
    def aggregate(self) -> float:
        """All the work over all the time."""
        durations = self.durations_seconds or [1 / sample for sample in self.samples]
        return sum(sample * seconds for sample, seconds in zip(self.samples, durations, strict=True)) / sum(durations)


def _checkpointing(summary: Json, section: Json) -> Iterator[Series]:
    for phase, label in (("save", "write"), ("load", "read")):
        if figures := section.get(phase):
            workload = {name: section[name] for name in ("model", "mode", "size_bytes")}
            workload["timing"] = figures.get("timing", "slowest_rank")
            durations = [positive(seconds) for seconds in figures["durations_seconds"]]
            rates = [section["size_bytes"] / GIB / seconds for seconds in durations]
            spans = figures.get("checkpoints", [])
            yield Series(f"checkpoint.{label}", "GiB/s", rates, workload, durations, figures, spans, "checkpoint")


_EXTRACTORS: dict[str, Callable[[Json, Json], Iterator[Series]]] = {"checkpointing": _checkpointing}


def series_of(summary: Json) -> dict[str, Series]:
    found = [
        series for key, extract in _EXTRACTORS.items() if key in summary for series in extract(summary, summary[key])
    ]
    stores = summary["settings"].get("storage.storage_type") != "discard"
    for series in found:
        series.workload.update(ranks=summary["num_accelerators"], stores_data=stores)
    return {series.name: series for series in found}
