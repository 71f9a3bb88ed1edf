"""Lays out the report: one HTML file with no scripts and nothing to fetch."""

from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from dlio_benchmark import __version__
from dlio_benchmark.analysis.compare import Comparison
from dlio_benchmark.analysis.compare_output import change_rows, metric_rows
from dlio_benchmark.analysis.diagnosis import Finding, diagnose
from dlio_benchmark.analysis.report import charts
from dlio_benchmark.analysis.report.canvas import Chart
from dlio_benchmark.analysis.report.strategies import side_by_side
from dlio_benchmark.analysis.report.trends import likeness, sweep_charts, trend_charts
from dlio_benchmark.analysis.text import number, printable
from dlio_benchmark.results.jsonfile import blaming
from dlio_benchmark.results.run import Run
from dlio_benchmark.results.series import Series
from dlio_benchmark.results.strategy import PLAIN
from dlio_benchmark.units import counted, format_size

_MOST_DETAILED_RUNS = 6


@dataclass(frozen=True)
class Card:
    name: str
    value: str
    unit: str
    notes: list[str]


@dataclass(frozen=True)
class Detail:
    run: Run
    title: str
    command: str
    cards: list[Card]
    charts: list[Chart]
    findings: list[Finding]


def render(
    runs: list[Run], baseline: list[Run], comparison: Comparison | None, threshold_percent: float, notes: list[str]
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        version=__version__,
        notes=notes,
        comparison=comparison,
        metric_rows=comparison and metric_rows(comparison),
        change_rows=comparison and change_rows(comparison),
        trends=[
            *sweep_charts(runs),
            *trend_charts([run for run in runs if "sweep" not in run.summary], baseline, threshold_percent),
        ],
        strategies=list(side_by_side(runs)),
        history=_history(runs) if len(runs) > 1 else None,
        details=[_detail(run) for run in _newest_of_each_kind(runs)],
    )


def title_of(run: Run) -> str:
    size = f"{counted(run.ranks, 'rank')} on {counted(run.hosts, 'host')}"
    if (section := run.summary.get("checkpointing")) and "training" not in run.summary:
        marks = [mark for mark in (section["mode"], section.get("strategy", PLAIN)) if mark not in ("full", PLAIN)]
        mark = f" ({', '.join(map(str, marks))})" if marks else ""
        return f"{section['model']}{mark}, {format_size(section['size_bytes'])} a checkpoint, {size}"
    return f"{run.settings.get('model.name', run.tool)}, {size}"


def _newest_of_each_kind(runs: list[Run]) -> list[Run]:
    """So that a write-only run is shown with its read, and a long history by its last run."""
    chosen: list[Run] = []
    covered: set[str] = set()
    for run in reversed(runs):
        kinds = {str(run.summary["sweep"]["id"])} if "sweep" in run.summary else set(map(likeness, run.series.values()))
        if kinds - covered:
            chosen.append(run)
            covered |= kinds
    return chosen[:_MOST_DETAILED_RUNS][::-1]


def _history(runs: list[Run]) -> list[list[str]]:
    rows = [["run", "started", "workload", "means", "folder"]]
    for position, run in enumerate(runs, start=1):
        means = "; ".join(f"{name} {number(series.mean)} {series.unit}" for name, series in run.series.items())
        rows.append([str(position), run.when, title_of(run), means, str(run.path)])
    return rows


def _detail(run: Run) -> Detail:
    every = list(run.series.values())
    with blaming(run.source):
        drawn = [
            replace(chart, title=f"{series.name}: {chart.title}")
            for series in every
            for chart in charts.charts_of(series)
        ]
        drawn += [*charts.stall_charts(run.summary), *charts.time_chart(every), *charts.latency_chart(every)]
        said = {code for code, _ in run.warnings}
        findings = [finding for finding in diagnose([run]) if finding.code not in said]
        launcher = f"mpirun -n {run.ranks} " if run.ranks > 1 else ""
        return Detail(run, title_of(run), launcher + run.command, list(map(_card, every)), drawn, findings)


def _card(series: Series) -> Card:
    figures = series.figures
    notes = [f"mean of {counted(len(series.samples), series.sample_name)}; aggregate {number(series.aggregate)}"]
    if figures.get("timing") == "rank0":
        estimate = figures.get("all_rank_estimate_gib_per_second")
        notes.append("timed by rank 0 only" + (f"; estimate for all ranks {number(estimate)}" if estimate else ""))
    if "verified" in figures:
        cached = figures["cached_fraction"]
        cache = "cache unknown" if cached is None else f"{cached:.0%} from the client's cache"
        notes.append(f"{'verified' if figures['verified'] else 'not verified'}; {cache}")
    return Card(series.name, number(series.mean), series.unit, notes)
