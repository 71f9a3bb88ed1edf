"""Ways to checkpoint, side by side: for each checkpoint size and storage on which one was tried."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes

from dlio_benchmark.analysis.report.canvas import BLUE, COLOURS, GREEN, ORANGE, Chart, draw
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.results import payoff, strategy
from dlio_benchmark.results.jsonfile import Json, blaming
from dlio_benchmark.results.run import Run
from dlio_benchmark.units import counted, format_seconds, format_size

_MOST_CHARTED = 8
_STORAGE_FACTS = ("storage.mount_point", "storage.endpoint", "storage.io_mode")


@dataclass(frozen=True)
class SideBySide:
    title: str
    rows: list[list[str]]
    charts: list[Chart]
    verdicts: list[str]


def side_by_side(runs: list[Run]) -> Iterator[SideBySide]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        if section := run.summary.get("checkpointing"):
            facts = [section["model"], section["size_bytes"], run.ranks, *map(run.environment.get, _STORAGE_FACTS)]
            groups.setdefault(repr(facts), []).append(run)
    for alike in groups.values():
        if tried := [run for run in alike if "totals" in run.summary["checkpointing"]]:
            with blaming(tried[-1].source):
                yield _compare(alike)


def _compare(runs: list[Run]) -> SideBySide:
    sections = [run.summary["checkpointing"] for run in runs]
    means: dict[str, Json] = {}  # the newest of each; a read-only run adds its restart to the write before it
    for section in sections:
        means.setdefault(strategy.label_of(section), {}).update(strategy.means_of(section))
    charts, verdicts = [_times(dict(list(means.items())[-_MOST_CHARTED:]))], []
    by_tiering: dict[str, list[Json]] = {}
    for section in filter(lambda section: "save" in section, sections):
        by_tiering.setdefault(", tiered" if "tiering" in section else "", []).append(section)
    for mark, saved in by_tiering.items():
        if curves := payoff.curves_of(saved):
            charts.append(_payoff(f"Where increments stop paying{mark}", curves))
            verdicts += [_verdict(f"{curve.name}{mark}", curve) for curve in curves]
    size = f"{format_size(sections[0]['size_bytes'])} a checkpoint, {counted(runs[0].ranks, 'rank')}"
    return SideBySide(f"{sections[0]['model']}, {size}", strategy.cost_table(means), charts, verdicts)


def _verdict(name: str, curve: payoff.Curve) -> str:
    if curve.break_even is None:
        return f"{name}: no break-even point can be told. Write two or more checkpoints, with a lower change fraction."
    basis = "measured" if curve.full_is_measured else "estimated; add a run with incremental.method=full"
    point = {0.0: "never pays on this storage", 1.0: "pays at any change fraction"}.get(
        curve.break_even, f"stops paying when {curve.break_even:.0%} of the chunks change"
    )
    return f"{name}: {point}. A full save takes {format_seconds(curve.full_seconds)} ({basis})."


def _times(means: dict[str, Json]) -> Chart:
    kinds = (
        ("blocked", "training is blocked", ORANGE),
        ("durable", "until durable", BLUE),
        ("restart", "restart", GREEN),
    )

    def plot(axes: Axes) -> None:
        rows = np.arange(len(means))
        for shift, (name, label, colour) in enumerate(kinds, start=-1):
            seconds = [each.get(f"{name}_seconds", 0) for each in means.values()]
            axes.barh(rows + 0.27 * shift, seconds, 0.27, color=colour, label=label)
        axes.set_yticks(rows, [printable(label)[:90].replace(" (", "\n(") for label in means], fontsize=7)
        axes.invert_yaxis()

    return draw("Time for one checkpoint", "mean seconds", "", plot)


def _payoff(title: str, curves: list[payoff.Curve]) -> Chart:
    shown = curves[-len(COLOURS) :]

    def plot(axes: Axes) -> None:
        for curve, colour in zip(shown, COLOURS, strict=False):
            shares, seconds = np.transpose(curve.points)
            axes.plot(100 * shares, seconds, "o", color=colour, markersize=4, label=printable(curve.name)[:40])
            if curve.line:
                axes.plot([0, 100], [curve.line[0], sum(curve.line)], color=colour, linewidth=1)
                axes.axvline(100 * (curve.break_even or 0), color=colour, linestyle=":")
        label = "full save" if shown[0].full_is_measured else "full save (estimated)"
        axes.axhline(fmean(curve.full_seconds for curve in shown), color="black", linestyle="--", label=label)
        axes.set_ylim(bottom=0)

    return draw(title, "% of the chunks with new content", "seconds of work for a save", plot)
