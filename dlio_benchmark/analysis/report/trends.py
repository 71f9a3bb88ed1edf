"""Charts across runs."""

import json
from collections.abc import Iterator
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from dlio_benchmark.analysis.report.canvas import BLUE, GREEN, Chart, draw
from dlio_benchmark.analysis.text import number, printable
from dlio_benchmark.results.run import Run
from dlio_benchmark.results.series import Series

_MOST_CHARTS = 24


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
