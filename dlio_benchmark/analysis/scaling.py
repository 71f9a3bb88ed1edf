"""How a rate grows with the number of ranks, and where it stops growing."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from dlio_benchmark.analysis.compare import Measured

_LEVEL = 0.9


@dataclass(frozen=True)
class ScalingPoint:
    ranks: int
    hosts: int
    rates: list[float]  # one for each run
    limit: str

    @property
    def rate(self) -> float:
        return median(self.rates)


def scaling_of(measured: Measured) -> list[ScalingPoint]:
    points = []
    for ranks in sorted({run.ranks for run, _ in measured}):
        own = sorted((entry for entry in measured if entry[0].ranks == ranks), key=lambda entry: entry[1].aggregate)
        run, middle = own[len(own) // 2]
        passes = run.summary.training.train if run.summary.training else None
        limit = middle.phase.limit or (passes and passes.limit) or "unknown"
        points.append(ScalingPoint(ranks, run.hosts, [series.aggregate for _, series in own], str(limit)))
    return points


def levelling_point(rates: Sequence[float]) -> int | None:
    """The first point within 10% of the best. None if that is the last one, as the rate may still be rising."""
    first = next(index for index, rate in enumerate(rates) if rate >= _LEVEL * max(rates))
    return first if first < len(rates) - 1 else None


def saturation(points: Sequence[ScalingPoint]) -> ScalingPoint | None:
    index = levelling_point([point.rate for point in points]) if points else None
    return None if index is None else points[index]
