"""Charts across runs."""

import contextlib
import json
from collections.abc import Iterator
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from dlio_benchmark.analysis.report.canvas import BLUE, GREEN, ORANGE, Chart, draw
from dlio_benchmark.analysis.text import number, printable
from dlio_benchmark.results.run import Run
from dlio_benchmark.results.schema.section import Series
from dlio_benchmark.units import size_unit, split_quantity

_MOST_CHARTS = 24
_LEVEL = 0.9


def likeness(series: Series) -> str:
    """Equal for series that may share a chart."""
    return json.dumps([series.name, series.workload], sort_keys=True)


def trend_charts(runs: list[Run], baseline: list[Run], threshold_percent: float) -> Iterator[Chart]:
    groups: dict[str, dict[int, Series]] = {}
    for position, run in enumerate(runs, start=1):
        for series in run.series.values():
            groups.setdefault(likeness(series), {})[position] = series
    for key, points in list(groups.items())[-_MOST_CHARTS:]:
        reference = [series.mean for run in baseline for series in run.series.values() if likeness(series) == key]
        if reference or len(points) > 1:
            yield _trend(points, fmean(reference) if reference else None, threshold_percent)


def _trend(points: dict[int, Series], reference: float | None, threshold_percent: float) -> Chart:
    every = list(points.values())

    def plot(axes: Axes) -> None:
        lows, highs = ([pick(series.samples) for series in every] for pick in (min, max))
        axes.vlines(list(points), lows, highs, color=BLUE, alpha=0.35, label="range of samples")
        axes.plot(list(points), [series.mean for series in every], "o-", color=BLUE, markersize=4, label="mean")
        if reference:
            margin = reference * threshold_percent / 100
            label = f"baseline: {number(reference)} \N{PLUS-MINUS SIGN} {threshold_percent:g}%"
            axes.axhspan(reference - margin, reference + margin, color=GREEN, alpha=0.25, linewidth=0, label=label)
        axes.set(xlim=(min(points) - 0.5, max(points) + 0.5), ylim=(0, 1.1 * max(*highs, reference or 0)))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))

    return draw(printable(f"{every[0].name}, {every[0].workload['ranks']:,} ranks"), "run", every[0].unit, plot)


def levelling_point(rates: list[float]) -> int | None:
    """The first point within 10% of the best. None if that is the last one, as the rate may still be rising."""
    first = next(index for index, rate in enumerate(rates) if rate >= _LEVEL * max(rates))
    return first if first < len(rates) - 1 else None


def sweep_charts(runs: list[Run]) -> Iterator[Chart]:
    sweeps: dict[tuple[str, str, str], list[tuple[str, Series]]] = {}
    for run in runs:
        if (sweep := run.summary.sweep) and sweep.values:
            variable, label = ", ".join(sweep.values), ", ".join(map(str, sweep.values.values()))
            for name, series in run.series.items():
                sweeps.setdefault((sweep.id, variable, name), []).append((label, series))
    for (_, variable, _), points in list(sweeps.items())[-_MOST_CHARTS:]:
        ordered = False  # words stay in the order in which they ran
        with contextlib.suppress(ValueError):
            points, ordered = sorted(points, key=lambda point: _magnitude(point[0])), True
        yield _sweep(variable, points, ordered)


def _magnitude(text: str) -> float:
    amount, unit = split_quantity(text.strip("'"))
    return float(amount * size_unit(unit))


def _sweep(variable: str, points: list[tuple[str, Series]], ordered: bool) -> Chart:
    labels, rates = [printable(label)[:16] for label, _ in points], [series.aggregate for _, series in points]
    level, first = levelling_point(rates) if ordered else None, points[0][1]

    def plot(axes: Axes) -> None:
        axes.plot(rates, "o-" if ordered else "o", color=BLUE)
        every = max(1, len(labels) // 10)
        axes.set_xticks(range(0, len(labels), every), labels[::every])
        axes.set_ylim(0, 1.1 * max(rates))
        if level is not None:
            axes.axvline(level, color=ORANGE, linestyle="--", label=f"levels off at {labels[level]}")

    rising = " (still rising)" if ordered and level is None else ""
    return draw(printable(f"{first.name} by {variable}{rising}"), printable(variable), first.unit, plot)
