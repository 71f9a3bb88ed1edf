"""Charts over many runs: a history with the steps at which a metric changed, and the pairs of `dlio ab`."""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import geometric_mean
from typing import cast

import numpy as np
import ruptures
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from dlio_benchmark.analysis.changes import Change, changes_between
from dlio_benchmark.analysis.compare import STALLS, Comparison, Measured, Metric, judge_levels, judge_pairs, level_of
from dlio_benchmark.analysis.report.charts import BLUE, GREEN, GREY, ORANGE, Chart, draw
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.text import number, printable
from dlio_benchmark.analysis.verdict import Goal, Judgement
from dlio_benchmark.results.schema.phases import Series
from dlio_benchmark.results.schema.probes import BandwidthSection
from dlio_benchmark.units import counted

_LEAST_RUNS = 2  # at one level; a single run that stands out is no step
_MOST_POSITIONS = 500
_MAD_TO_DEVIATION = 1.4826
_LEAST_NOISE = 1e-3

_MOST_CHARTS = 24


@dataclass(frozen=True)
class Step:
    metric: str
    unit: str
    index: int  # of the first run at the new level
    run: Run
    judgement: Judgement
    changes: list[Change]  # since the run before


def trends(runs: list[Run], baseline: list[Run], threshold_percent: float) -> tuple[list[Chart], list[Step]]:
    """A chart for each metric that has a history or a baseline, and the steps that were found in them."""
    groups: dict[str, dict[int, tuple[Run, Series]]] = {}
    for position, run in enumerate(runs, start=1):
        for series in () if run.summary.sweep or run.summary.pair else run.series.values():
            groups.setdefault(likeness(series), {})[position] = run, series
    charts, all_steps = [], []
    for key, points in list(groups.items())[-_MOST_CHARTS:]:
        reference = [(run, series) for run in baseline for series in run.series.values() if likeness(series) == key]
        if reference or len(points) > 1:
            steps = list(steps_in(list(points.values()), threshold_percent))
            by_position = {position: series for position, (_, series) in points.items()}
            charts.append(_trend(by_position, level_of(reference) if reference else None, threshold_percent, steps))
            all_steps += steps
    return charts, sorted(all_steps, key=lambda step: step.run.started)


def steps_in(history: Measured, threshold_percent: float) -> Iterator[Step]:
    """PELT proposes the steps. One stays only if `compare` would call the levels on its two sides different."""
    edges = [0, *_proposed_ends(history)]
    while len(edges) > 2:
        found = [
            judge_levels(history[start:middle], history[middle:end], Goal(threshold_percent), len(history))
            for start, middle, end in zip(edges, edges[1:], edges[2:], strict=False)
        ]
        if doubtful := [at for at, step in enumerate(found) if step.verdict not in ("regressed", "improved")]:
            del edges[1 + min(doubtful, key=lambda at: abs(found[at].change_percent))]
            continue
        for index, judgement in zip(edges[1:], found, strict=False):
            (previous, _), (run, series) = history[index - 1 : index + 1]
            yield Step(series.name, series.unit, index, run, judgement, changes_between([previous], [run]))
        return


def pair_charts(comparison: Comparison) -> Iterator[Chart]:
    levels = [metric for metric in comparison.metrics if not metric.name.endswith(STALLS)]
    for metric in levels[:_MOST_CHARTS] if comparison.pairs else ():
        yield _interval_chart(metric, len(levels))


def likeness(series: Series) -> str:
    """Equal for series that may share a chart."""
    depth = series.section.queue_depth if isinstance(series.section, BandwidthSection) else None
    return json.dumps([series.name, series.workload, series.engine, depth or 1], sort_keys=True)


def _proposed_ends(history: Measured) -> list[int]:
    if len(history) < 2 * _LEAST_RUNS:
        return [len(history)]
    levels = np.array([np.log(series.samples).mean() for _, series in history])
    jumps = [abs(later - earlier) for earlier, later in itertools.pairwise(levels)]
    noise = max(_MAD_TO_DEVIATION * float(np.median(jumps)) / math.sqrt(2), _LEAST_NOISE)
    search = ruptures.Pelt("l1", min_size=_LEAST_RUNS, jump=math.ceil(len(history) / _MOST_POSITIONS))
    return list(search.fit_predict(levels, pen=noise * math.log(len(history))))


def _trend(points: dict[int, Series], reference: float | None, threshold_percent: float, steps: list[Step]) -> Chart:
    positions, every = list(points), list(points.values())

    def plot(axes: Axes) -> None:
        lows, highs = ([pick(series.samples) for series in every] for pick in (min, max))
        axes.vlines(positions, lows, highs, color=BLUE, alpha=0.35, label="range of samples")
        levels = [geometric_mean(series.samples) for series in every]
        axes.plot(positions, levels, "o-", color=BLUE, markersize=4, label="geometric mean")
        if reference:
            margin = reference * threshold_percent / 100
            label = f"baseline: {number(reference)} \N{PLUS-MINUS SIGN} {threshold_percent:g}%"
            axes.axhspan(reference - margin, reference + margin, color=GREEN, alpha=0.25, linewidth=0, label=label)
        for step in steps:
            axes.axvline(at := positions[step.index] - 0.5, color=ORANGE, linestyle="--")
            change = f" {step.judgement.change_percent:+.0f}%"
            axes.text(at, 0.04, change, color=ORANGE, transform=axes.get_xaxis_transform())
        axes.set(xlim=(min(points) - 0.5, max(points) + 0.5), ylim=(0, 1.1 * max(*highs, reference or 0)))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))

    ranks = counted(cast(int, every[0].workload["ranks"]), "rank")
    return draw(printable(f"{every[0].name}, {ranks}"), "run", every[0].unit, plot)


def _interval_chart(metric: Metric, metrics: int) -> Chart:
    counts = range(1, len(metric.pairs) + 1)
    changes = [100 * (b / a - 1) for a, b in metric.pairs]
    looks = {count: judge_pairs(metric.pairs[:count], metric.goal, metrics, metric.can_stall)[0] for count in counts}
    intervals = {count: look.interval_percent for count, look in looks.items() if look.interval_percent}
    limit = -metric.goal.sign * metric.goal.threshold_percent

    def plot(axes: Axes) -> None:
        axes.plot(counts, changes, ".", color=GREY, label="one pair")
        axes.plot(counts, [look.change_percent for look in looks.values()], color=BLUE, label="all so far")
        axes.axhline(0, color="black", linewidth=0.8)
        axes.axhline(limit, color=ORANGE, linestyle="--", label="threshold")
        low, high = axes.get_ylim()
        if intervals:
            lows, highs = zip(*intervals.values(), strict=True)
            axes.vlines(
                list(intervals),
                lows,
                highs,
                color=BLUE,
                alpha=0.25,
                linewidth=min(8, 250 / len(counts)),
                label="interval",
            )
        axes.set_ylim(low - (high - low) / 4, high + (high - low) / 4)  # the first intervals are far wider
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))

    return draw(printable(f"{metric.name}: {metric.judgement.verdict}"), "pair", "B against A, %", plot)
