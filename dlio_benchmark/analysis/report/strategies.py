"""Ways to checkpoint, side by side: the strategies, and the engines, that were tried with one model and storage."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes

from dlio_benchmark.analysis.report.charts import BLUE, COLOURS, GREEN, ORANGE, Chart, draw
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.text import number, printable
from dlio_benchmark.results import strategies
from dlio_benchmark.results.schema.checkpointing import CheckpointPhase, CheckpointSection
from dlio_benchmark.results.schema.phases import Series
from dlio_benchmark.results.strategies import CheckpointCost, cost_table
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

_NO_ENGINE = "stream"  # how the benchmark's own writer is shown
_PHASES = ("write", "read")
_NEAR_SHARE = 0.9  # of the streaming rate, from which a library is no limit

_ByEngine = dict[str | None, dict[str, Series]]  # and then by phase


@dataclass(frozen=True)
class SideBySide:
    title: str
    rows: list[list[str]]
    charts: list[Chart]
    verdicts: list[str]


def strategies_side_by_side(runs: list[Run]) -> Iterator[SideBySide]:
    groups: dict[str, list[tuple[Run, CheckpointSection]]] = {}
    for run in runs:
        if (section := run.summary.checkpointing) and not section.engine:
            facts = [section.model, section.size_bytes, run.ranks, *map(run.environment.get, _STORAGE_FACTS)]
            groups.setdefault(repr([*facts, *map(run.settings.get, _WRITE_SETTINGS)]), []).append((run, section))
    for alike in groups.values():
        if any(section.variant for _, section in alike):
            yield _compare_strategies(alike)


def engines_side_by_side(runs: list[Run]) -> Iterator[SideBySide]:
    """The newest run of each engine counts."""
    groups: dict[str, _ByEngine] = {}
    for run in runs:
        section, rates = run.summary.checkpointing, [each for each in run.series.values() if each.is_storage_rate]
        if section and rates and not run.summary.training:
            where = run.environment.get("storage.mount_point") or run.environment.get("storage.endpoint")
            title = f"{section.model} at a scale of {section.scale:g}, {counted(run.ranks, 'rank')}, on {where}"
            phases = groups.setdefault(title, {}).setdefault(section.engine, {})
            phases |= {series.operation: series for series in rates}
    for title, engines in groups.items():
        if any(engines):
            ordered = dict(sorted(engines.items(), key=lambda entry: entry[0] or ""))
            yield SideBySide(title, _engine_rows(ordered), [_engine_chart(ordered)], list(_engine_gaps(ordered)))


def _label(run: Run, section: CheckpointSection) -> str:
    label = section.label
    if not section.tiering:
        return label
    pause = run.settings.get("checkpoint.time_between_checkpoints")
    details = f"{section.tiering.scratch_versions} in scratch, pause {pause} s"
    return f"{label[:-1]}; {details})" if label.endswith(")") else f"{label} ({details})"


def _compare_strategies(runs: list[tuple[Run, CheckpointSection]]) -> SideBySide:
    """The newest run of each strategy counts. A read-only run adds its restart to the write before it."""
    costs: dict[str, CheckpointCost] = {}
    writers: dict[str, CheckpointSection] = {}
    for run, section in runs:
        label = _label(run, section)
        costs.setdefault(label, CheckpointCost()).update(section)
        if section.save:
            writers[label] = section
    by_tiering: dict[str, list[CheckpointSection]] = {}
    for section in writers.values():
        mark = f", tiered {section.tiering.mode}" if section.tiering else ""
        by_tiering.setdefault(mark, []).append(section)
    charts, verdicts = [_times_chart(dict(list(costs.items())[-_MOST_CHARTED:]))], []
    for mark, sections in by_tiering.items():
        if curves := strategies.curves_of(sections):
            charts.append(_break_even_chart(f"Where increments stop paying{mark}", curves))
            verdicts += [_break_even_text(f"{curve.name}{mark}", curve) for curve in curves]
    return SideBySide(_title(*runs[0]), cost_table(costs), charts, verdicts)


def _title(run: Run, section: CheckpointSection) -> str:
    title = f"{section.model}, {format_size(section.size_bytes)} a checkpoint, {counted(run.ranks, 'rank')}"
    where = run.environment.get("storage.endpoint") or run.environment.get("storage.mount_point") or "discard"
    synced = "" if run.settings.get("checkpoint.fsync") else ", no fsync"
    return f"{title}, on {where}{synced}"


def _break_even_text(name: str, curve: strategies.Curve) -> str:
    if curve.break_even is None:
        return f"{name}: no break-even point can be told. It needs increments that store less, and take less time."
    basis = "measured" if curve.full_is_measured else "estimated; add a run with incremental.method=full"
    point = {
        0.0: "never pays on this storage",
        1.0: "paid even when all changed, so the scan's cost is within the noise",
    }.get(curve.break_even, f"stops paying when {curve.break_even:.0%} of the chunks have new content")
    return f"{name}: {point}. A full save takes {format_seconds(curve.full_seconds)} ({basis})."


def _times_chart(costs: dict[str, CheckpointCost]) -> Chart:
    bars = (
        ("training is blocked", ORANGE, [cost.blocked_seconds or 0 for cost in costs.values()]),
        ("until durable", BLUE, [cost.durable_seconds or 0 for cost in costs.values()]),
        ("restart", GREEN, [cost.restart_seconds or 0 for cost in costs.values()]),
    )

    def plot(axes: Axes) -> None:
        rows = np.arange(len(costs))
        for shift, (label, colour, seconds) in enumerate(bars, start=-1):
            axes.barh(rows + 0.27 * shift, seconds, 0.27, color=colour, label=label)
        axes.set_yticks(
            rows, [printable(label)[:110].replace(" (", "\n(").replace("; ", ";\n") for label in costs], fontsize=6.5
        )
        axes.invert_yaxis()

    return draw("Time for one checkpoint", "mean seconds", "", plot)


def _break_even_chart(title: str, curves: list[strategies.Curve]) -> Chart:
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


def _engine_rows(engines: _ByEngine) -> list[list[str]]:
    rows = [["engine", "write GiB/s", "training is blocked", "read GiB/s", "trust"]]
    for engine, phases in engines.items():
        rates = [number(phases[name].aggregate if name in phases else None) for name in _PHASES]
        save = phases["write"].phase if "write" in phases else None
        blocked = save.blocked_mean_seconds if isinstance(save, CheckpointPhase) else None
        trust = " and ".join(dict.fromkeys(str(series.trust) for series in phases.values()))
        rows.append(
            [printable(engine or _NO_ENGINE), rates[0], format_seconds(blocked) if blocked else "-", rates[1], trust]
        )
    return rows


def _engine_gaps(engines: _ByEngine) -> Iterator[str]:
    if not (stream := engines.get(None)):
        yield "To see whose the limit is, add the same run with run.engine=stream."
        return
    for engine, phases in list(engines.items())[1:]:
        for name in (name for name in _PHASES if name in phases and name in stream):
            share = phases[name].aggregate / stream[name].aggregate
            whose = f"it is not held back by the library; the limit is {stream[name].phase.limit or 'unknown'}"
            whose = whose if share >= _NEAR_SHARE else "the gap is the library's, since the storage can do more"
            yield f"{engine} {name}s at {share:.0%} of the streaming rate: {whose}."


def _engine_chart(engines: _ByEngine) -> Chart:
    def plot(axes: Axes) -> None:
        rows = np.arange(len(engines))
        for shift, name, colour in zip((-0.2, 0.2), _PHASES, (BLUE, GREEN), strict=True):
            rates = [phases[name].aggregate if name in phases else 0 for phases in engines.values()]
            axes.barh(rows + shift, rates, 0.4, color=colour, label=name)
        axes.set_yticks(rows, [printable(engine or _NO_ENGINE)[:20] for engine in engines])
        axes.invert_yaxis()

    return draw("Rate by engine", "GiB/s", "", plot)
