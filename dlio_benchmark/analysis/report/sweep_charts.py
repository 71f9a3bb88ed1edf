"""Charts of a rate against a setting, or against the number of ranks."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass

from matplotlib.axes import Axes

from dlio_benchmark.analysis.compare_output import amount
from dlio_benchmark.analysis.report.charts import BLUE, GREEN, GREY, ORANGE, Chart, draw
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.sweeps import (
    RANKS,
    Point,
    ScalingPoint,
    SweepResult,
    levelling_point,
    saturation,
    scaling_of,
    sweeps_in,
)
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.results.schema.phases import Series
from dlio_benchmark.units import counted, size_unit, split_quantity

_MOST_CHARTS = 8
_MOST_BARS = 16
_MOST_TICKS = 8
_LABEL_CHARACTERS = 36


@dataclass(frozen=True)
class SweepView:
    headlines: list[str]
    charts: list[Chart]
    rows: list[list[str]]


def sweep_views(runs: list[Run]) -> Iterator[SweepView]:
    for sweep in sweeps_in(runs):
        names = list(sweep.rates)[:_MOST_CHARTS]
        yield SweepView(
            [_headline(sweep, name) for name in names], [_chart(sweep, name) for name in names], sweep.rows()
        )


def scaling_charts(runs: list[Run]) -> Iterator[Chart]:
    groups: dict[str, list[tuple[Run, Series]]] = {}
    for run in runs:
        sweep = run.summary.sweep
        if not run.summary.pair and (not sweep or list(sweep.values) == [RANKS]):
            for series in run.series.values():
                shape = {
                    key: value for key, value in series.workload.items() if key not in ("ranks", "size_bytes", "mode")
                }
                key = json.dumps([series.name, shape, series.engine, sweep and sweep.id])
                groups.setdefault(key, []).append((run, series))
    curves = [(measured[0][1], scaling_of(measured)) for measured in groups.values()]
    for series, points in [curve for curve in curves if len(curve[1]) > 1 and curve[0].unit != "%"][:_MOST_CHARTS]:
        yield _scaling(series, points)


def _headline(sweep: SweepResult, name: str) -> str:
    if not (best := sweep.best(name)):
        return f"{name}: every figure is refuted"
    return f"Best {name}: {amount(best.rate(name) or 0, sweep.rates[name])}, with {best.label}"


def _chart(sweep: SweepResult, name: str) -> Chart:
    points = [point for point in sweep.points if point.series(name)]
    if len(points[0].values) == 1:
        with contextlib.suppress(ValueError):
            return _curve(sweep, name, sorted(points, key=lambda point: _magnitude(*point.values.values())))
    return _bars(sweep, name, sorted(points, key=lambda point: -(point.rate(name) or 0)))


def _magnitude(text: str) -> float:
    number, unit = split_quantity(text)
    return float(number * size_unit(unit))


def _rates_and_errors(points: list[Point], name: str) -> tuple[list[float], list[list[float]]]:
    """The bars reach from the slowest sample to the fastest."""
    rates = [point.rate(name) or 0 for point in points]
    samples = [[sample for series in point.series(name) for sample in series.samples] for point in points]
    below = [max(0, rate - min(own)) for rate, own in zip(rates, samples, strict=True)]
    return rates, [below, [max(0, max(own) - rate) for rate, own in zip(rates, samples, strict=True)]]


def _curve(sweep: SweepResult, name: str, points: list[Point]) -> Chart:
    (key,), best = points[0].values, sweep.best(name)
    labels, (rates, errors) = [printable(point.values[key])[:10] for point in points], _rates_and_errors(points, name)
    level = levelling_point(rates)

    def plot(axes: Axes) -> None:
        axes.errorbar(range(len(rates)), rates, errors, fmt="o-", color=BLUE, ecolor=GREY, markersize=3, elinewidth=0.8)
        every = -(-len(labels) // _MOST_TICKS)
        axes.set_xticks(range(0, len(labels), every), labels[::every])
        axes.set_ylim(bottom=0)
        if best:
            axes.plot(
                at := points.index(best),
                rates[at],
                "*",
                color=GREEN,
                markersize=12,
                label=f"best: {labels[at]}",
                zorder=3,
            )
        if level is not None:
            axes.axvline(level, color=ORANGE, linestyle="--", label=f"levels off at {labels[level]}")

    title = f"{name} by {key}{' (still rising)' if level is None else ''}"
    return draw(printable(title), printable(key), sweep.rates[name], plot)


def _bars(sweep: SweepResult, name: str, ranked: list[Point]) -> Chart:
    points, best = ranked[:_MOST_BARS], sweep.best(name)
    rates, errors = _rates_and_errors(points, name)
    labels = [
        ", ".join(_tail(printable(value), _LABEL_CHARACTERS // len(point.values)) for value in point.values.values())
        for point in points
    ]
    colours = [GREEN if point is best else GREY if point.trust(name).level == "refuted" else BLUE for point in points]

    def plot(axes: Axes) -> None:
        axes.barh(
            range(len(points)),
            rates,
            xerr=errors,
            color=colours,
            alpha=0.8,
            tick_label=labels,
            error_kw={"linewidth": 0.8},
        )
        axes.invert_yaxis()

    which = f": the best {len(points)} of {len(ranked)}" if len(points) < len(ranked) else ""
    title = printable(f"{name} by {', '.join(points[0].values)}{which}")
    return draw(title, sweep.rates[name], "", plot, height_inches=max(2.7, 0.7 + 0.19 * len(points)))


def _tail(text: str, characters: int) -> str:
    """Paths differ at their ends."""
    return text if len(text) <= characters else f"\N{HORIZONTAL ELLIPSIS}{text[1 - characters :]}"


def _scaling(series: Series, points: list[ScalingPoint]) -> Chart:
    ranks, rates, full = [point.ranks for point in points], [point.rate for point in points], saturation(points)
    errors = [[point.rate - min(point.rates) for point in points], [max(point.rates) - point.rate for point in points]]

    def plot(axes: Axes) -> None:
        ideal = [rates[0] * count / ranks[0] for count in ranks]
        axes.plot(ranks, ideal, "--", color=GREY, label="ideal")
        axes.errorbar(ranks, rates, errors, fmt="o-", color=BLUE, markersize=4, label="measured")
        if full:
            axes.axvline(full.ranks, color=ORANGE, linestyle=":", label=f"levels off at {counted(full.ranks, 'rank')}")
        axes.set_xscale("log", base=2)
        axes.set_xticks(ranks, [f"{count:,}" for count in ranks])
        axes.set_ylim(0, 1.1 * max(max(rates), min(ideal[-1], 2 * max(rates))))

    return draw(
        printable(f"{series.name}: scaling; the limit at the end is {points[-1].limit}"), "ranks", series.unit, plot
    )
