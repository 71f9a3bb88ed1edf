"""The points of a sweep, and where a rate stops growing with the number of ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from dlio_benchmark.analysis.compare import Measured
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.text import number, printable
from dlio_benchmark.results.schema.phases import Series, Trust
from dlio_benchmark.trust.levels import worst
from dlio_benchmark.units import format_table

RANKS = "ranks"  # what the scaling runs of `dlio tune` sweep

_LEVEL_SHARE = 0.9  # of the best rate


@dataclass(frozen=True)
class Point:
    values: dict[str, str]
    runs: list[Run]

    def series(self, name: str) -> list[Series]:
        return [run.series[name] for run in self.runs if name in run.series]

    def rate(self, name: str) -> float | None:
        return fmean(each.aggregate for each in every) if (every := self.series(name)) else None

    def trust(self, name: str) -> Trust:
        return worst(series.trust for series in self.series(name))

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.values.items())


@dataclass(frozen=True)
class SweepResult:
    points: list[Point]  # in the order in which they first ran

    @property
    def rates(self) -> dict[str, str]:
        """The unit of each."""
        return {name: series.unit for point in self.points for name, series in point.runs[0].series.items()}

    def best(self, name: str) -> Point | None:
        """Never one whose figure is refuted."""
        sound = [point for point in self.points if point.series(name) and point.trust(name).level != "refuted"]
        return max(sound, key=lambda point: point.rate(name) or 0, default=None)

    def rows(self) -> list[list[str]]:
        """The best of each column has a star."""
        best = {name: self.best(name) for name in self.rates}
        rows = [[*self.points[0].values, *(f"{name} ({unit})" for name, unit in self.rates.items()), "trust"]]
        for point in self.points:
            rates = [number(point.rate(name)) + (" *" if point is best[name] else "") for name in self.rates]
            rows.append([*point.values.values(), *rates, str(worst(run.trust for run in point.runs))])
        return [list(map(printable, row)) for row in rows]

    def as_text(self) -> str:
        name = next(iter(self.rates))
        best = self.best(name)
        verdict = f"Best for {name}: {printable(best.label)}" if best else f"Every figure for {name} is refuted."
        return f"{format_table(self.rows())}\n\n{verdict}"


@dataclass(frozen=True)
class ScalingPoint:
    ranks: int
    hosts: int
    rates: list[float]  # one for each run
    limit: str

    @property
    def rate(self) -> float:
        return median(self.rates)


def sweeps_in(runs: list[Run]) -> list[SweepResult]:
    sweeps: dict[tuple[str, ...], dict[tuple[str, ...], Point]] = {}
    for run in runs:
        if (sweep := run.summary.sweep) and sweep.values and list(sweep.values) != [RANKS]:
            values = {key: str(value).strip("'") for key, value in sweep.values.items()}
            points = sweeps.setdefault((sweep.id, *values), {})
            points.setdefault(tuple(values.values()), Point(values, [])).runs.append(run)
    return [SweepResult(list(points.values())) for points in sweeps.values()]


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
    first = next(index for index, rate in enumerate(rates) if rate >= _LEVEL_SHARE * max(rates))
    return first if first < len(rates) - 1 else None


def saturation(points: Sequence[ScalingPoint]) -> ScalingPoint | None:
    index = levelling_point([point.rate for point in points]) if points else None
    return None if index is None else points[index]
