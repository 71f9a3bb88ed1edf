"""Ways to checkpoint, side by side: for each checkpoint size and storage on which one was tried."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes

from dlio_benchmark.analysis.report.canvas import BLUE, COLOURS, GREEN, ORANGE, Chart, draw
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.results import payoff, strategy
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.run import Run
from dlio_benchmark.units import counted, format_seconds, format_size

_MOST_CHARTED = 8
_STORAGE_FACTS = ("storage.mount_point", "storage.endpoint", "storage.io_mode")
_WRITE_SETTINGS = (
    "checkpoint.fsync",
    "streaming.threads",
    "streaming.chunk_size",
    "payload.compress_ratio",
    "payload.dedup_ratio",
)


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
            groups.setdefault(repr([*facts, *map(run.settings.get, _WRITE_SETTINGS)]), []).append(run)
    for alike in groups.values():
        if any("totals" in run.summary["checkpointing"] for run in alike):
            yield _compare(alike)


def _label(run: Run) -> str:
    label = strategy.label_of(section := run.summary["checkpointing"])
    if "tiering" not in section:
        return label
    held, pause = (run.settings.get(key) for key in ("tiering.scratch_versions", "checkpoint.time_between_checkpoints"))
    details = f"{held} in scratch, pause {pause} s"
    return f"{label[:-1]}; {details})" if label.endswith(")") else f"{label} ({details})"


def _compare(runs: list[Run]) -> SideBySide:
    """The newest run of each strategy counts. A read-only run adds its restart to the write before it."""
    means: dict[str, Json] = {}
    saved: dict[str, Json] = {}
    for run in runs:
        section, label = run.summary["checkpointing"], _label(run)
        means.setdefault(label, {}).update(strategy.means_of(section))
        saved |= {label: section} if "save" in section else {}
    by_tiering: dict[str, list[Json]] = {}
    for section in saved.values():
        mark = f", tiered {section['tiering'].get('mode')}" if "tiering" in section else ""
        by_tiering.setdefault(mark, []).append(section)
    charts, verdicts = [_times(dict(list(means.items())[-_MOST_CHARTED:]))], []
    for mark, sections in by_tiering.items():
        if curves := payoff.curves_of(sections):
            charts.append(_payoff(f"Where increments stop paying{mark}", curves))
            verdicts += [_verdict(f"{curve.name}{mark}", curve) for curve in curves]
    section = runs[0].summary["checkpointing"]
    title = f"{section['model']}, {format_size(section['size_bytes'])} a checkpoint, {counted(runs[0].ranks, 'rank')}"
    where = runs[0].environment.get("storage.endpoint") or runs[0].environment.get("storage.mount_point") or "discard"
    synced = "" if runs[0].settings.get("checkpoint.fsync") else ", no fsync"
    return SideBySide(f"{title}, on {where}{synced}", strategy.cost_table(means), charts, verdicts)


def _verdict(name: str, curve: payoff.Curve) -> str:
    if curve.break_even is None:
        return f"{name}: no break-even point can be told. It needs increments that store less, and take less time."
    basis = "measured" if curve.full_is_measured else "estimated; add a run with incremental.method=full"
    point = {
        0.0: "never pays on this storage",
        1.0: "paid even when all changed, so the scan's cost is within the noise",
    }.get(curve.break_even, f"stops paying when {curve.break_even:.0%} of the chunks have new content")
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
        axes.set_yticks(
            rows, [printable(label)[:110].replace(" (", "\n(").replace("; ", ";\n") for label in means], fontsize=6.5
        )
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
