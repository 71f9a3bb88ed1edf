"""Chooses what the report shows, and writes it: one HTML file with no scripts and nothing to fetch."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from dlio_benchmark import __version__
from dlio_benchmark.analysis.acceptance import Acceptance, Finding, accept, findings_in, is_large_transfer
from dlio_benchmark.analysis.compare import CompareOptions, Comparison, compare
from dlio_benchmark.analysis.compare_output import amount, change_rows, metric_rows
from dlio_benchmark.analysis.discover import Found
from dlio_benchmark.analysis.forecast import Forecast
from dlio_benchmark.analysis.report import charts
from dlio_benchmark.analysis.report.charts import Chart
from dlio_benchmark.analysis.report.diagnosis import diagnosis_view
from dlio_benchmark.analysis.report.plan import loss_chart
from dlio_benchmark.analysis.report.strategies import engines_side_by_side, strategies_side_by_side
from dlio_benchmark.analysis.report.sweep_charts import scaling_charts, sweep_views
from dlio_benchmark.analysis.report.trends import Step, likeness, pair_charts, trends
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.sweeps import sweeps_in
from dlio_benchmark.analysis.text import number, printable
from dlio_benchmark.config.redact import redact_text
from dlio_benchmark.errors import InputError
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.schema.checkpointing import CheckpointPhase
from dlio_benchmark.results.schema.diagnosis import Diagnosis
from dlio_benchmark.results.schema.phases import Series, Trust
from dlio_benchmark.results.schema.probes import BandwidthPhase
from dlio_benchmark.trust.levels import cache_text, worst
from dlio_benchmark.units import GIB, counted, format_seconds, format_size

_MOST_DETAILED_RUNS = 6
_OUR_MARK = b'<meta name="generator" content="dlio_benchmark'


def write_report(
    path: Path, sides: list[Found], baseline: list[Run], spec_path: Path | None, options: CompareOptions
) -> Acceptance | None:
    """Each side is what one of the user's folders holds. With a spec, it returns the verdict on that."""
    runs = sorted((run for side in sides for run in side.runs), key=lambda run: run.started)
    skipped = [reason for side in sides for reason in side.skipped]
    notes = [f"Skipped {reason}" for side in sides for reason in side.unread]
    acceptance = accept(Found(runs, skipped), spec_path, options.policy) if spec_path else None
    base, new = _sides_to_compare(runs, sides, baseline)
    comparison = None
    if base:
        try:
            comparison = compare(base, new.runs, options)
            comparison.obstacles.extend(new.skipped)
        except InputError as error:
            notes.append(f"There is no verdict, as {error}")
    _write(path, _render(runs, base, comparison, acceptance, options.threshold_percent, notes))
    return acceptance


def write_diagnoses(path: Path, diagnoses: list[Diagnosis]) -> None:
    _write(path, _template("diagnosis.html").render(views=list(map(diagnosis_view, diagnoses))))


def write_plan(path: Path, heading: str, forecast: Forecast, rows: list[list[str]], notices: list[Notice]) -> None:
    cost, warnings = forecast.cost(), [notice.message for notice in notices]
    chart = loss_chart(forecast, GIB * (cost.needed_gib_per_second or 1))
    _write(path, _template("plan.html").render(heading=heading, cost=cost, chart=chart, rows=rows, warnings=warnings))


@dataclass(frozen=True)
class _Card:
    name: str
    value: str
    unit: str
    notes: list[str]
    trust: Trust


@dataclass(frozen=True)
class _Detail:
    run: Run
    title: str
    command: str
    cards: list[_Card]
    charts: list[Chart]
    findings: list[Finding]


def _sides_to_compare(runs: list[Run], sides: list[Found], baseline: list[Run]) -> tuple[list[Run], Found]:
    """The base, which is empty if there is nothing to compare, and the new side."""
    if baseline:  # a history's verdict is about where it stands now
        newest_by_metric = {name: run for run in runs for name in run.series}
        return baseline, Found(list(dict.fromkeys(newest_by_metric.values())))
    metrics = [{name for run in side.runs for name in run.series} for side in sides]
    if len(sides) == 2 and metrics[0] & metrics[1]:
        return sides[0].runs, sides[1]
    a, b = ([run for run in runs if run.summary.pair and run.summary.pair.side == side] for side in "ab")
    return (a, Found(b)) if a and b and len(a) + len(b) == len(runs) else ([], Found())


def _write(path: Path, page: str) -> None:
    try:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                if _OUR_MARK not in file.read(1024):
                    raise InputError("exists, and is not a report. Choose another name with -o.", str(path))
        os.makedirs(path.parent, exist_ok=True)
        path.write_text(redact_text(page), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}. Choose another place with -o.", str(path)) from None


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name, globals={"version": __version__})


def _render(
    runs: list[Run],
    baseline: list[Run],
    comparison: Comparison | None,
    acceptance: Acceptance | None,
    threshold_percent: float,
    notes: list[str],
) -> str:
    details = [_detail(run) for run in _newest_of_each_kind(runs)]
    trend_charts, steps = trends(runs, baseline, threshold_percent)
    return _template("page.html").render(
        trust=(acceptance and acceptance.trust) or worst(detail.run.trust for detail in details),
        acceptance=acceptance,
        system=(acceptance and acceptance.spec.name)
        or runs[-1].label
        or runs[-1].environment.get("storage.location")
        or runs[-1].path.name,
        dates=" to ".join(dict.fromkeys(f"{run.started:%Y-%m-%d}" for run in (runs[0], runs[-1]))),
        partial=[run for run in runs if run.summary.partial],
        notes=notes,
        comparison=comparison,
        metric_rows=comparison and metric_rows(comparison),
        change_rows=comparison and change_rows(comparison),
        pair_charts=list(pair_charts(comparison)) if comparison else [],
        sweeps=list(sweep_views(runs)),
        scaling=list(scaling_charts(runs)),
        trends=trend_charts,
        step_rows=_step_rows(steps) if steps else None,
        strategies=[
            *(("Engines", group) for group in engines_side_by_side(runs)),
            *(("Strategies", group) for group in strategies_side_by_side(runs)),
        ],
        history=_history(runs) if sum(not (run.summary.sweep or run.summary.pair) for run in runs) > 1 else None,
        details=details,
    )


def _title_of(run: Run) -> str:
    size = f"{counted(run.ranks, 'rank')} on {counted(run.hosts, 'host')}"
    if (section := run.summary.checkpointing) and not run.summary.training:
        marks = [mark for mark in (section.mode, section.variant) if mark and mark != "full"]
        name = f"{section.model} ({', '.join(marks)})" if marks else section.model
        return f"{name}, {format_size(section.size_bytes)} a checkpoint, {size}"
    return f"{run.settings.get('model.name', run.tool)}, {size}"


def _newest_of_each_kind(runs: list[Run]) -> list[Run]:
    """So that a write-only run is shown with its read, and a long history by its last run. A sweep shows its best."""
    bests = [best.runs[-1] for sweep in sweeps_in(runs) if (best := sweep.best(next(iter(sweep.rates))))]
    chosen: list[Run] = []
    covered: set[str] = set()
    for run in [*bests, *reversed(runs)]:
        kinds = set(map(likeness, run.series.values()))
        if run.summary.sweep and run.summary.sweep.id in covered:
            continue
        covered |= {run.summary.sweep.id} if run.summary.sweep else set()
        if kinds - covered:
            chosen.append(run)
            covered |= kinds
    return chosen[:_MOST_DETAILED_RUNS][::-1]


def _step_rows(steps: list[Step]) -> list[list[str]]:
    rows = [["from", "metric", "before", "after", "change", "what changed then"]]
    for step in steps:
        found = step.judgement
        changes = "; ".join(f"{change.name}: {change.base:.100} to {change.new:.100}" for change in step.changes)
        levels = [amount(level, step.unit) for level in (found.base, found.new)]
        rows.append(
            [step.run.when, step.metric, *levels, f"{found.change_percent:+.1f}%", changes or "nothing recorded"]
        )
    return rows


def _history(runs: list[Run]) -> list[list[str]]:
    rows = [["run", "started", "workload", "means", "folder"]]
    for position, run in enumerate(runs, start=1):
        means = "; ".join(f"{name} {number(series.mean)} {series.unit}" for name, series in run.series.items())
        rows.append(
            [str(position), run.when, "; ".join(filter(None, [_title_of(run), run.label])), means, str(run.path)]
        )
    return rows


def _detail(run: Run) -> _Detail:
    every = list(run.series.values())
    drawn = [
        replace(chart, title=f"{series.name}: {chart.title}")
        for series in every
        for chart in charts.charts_of(series, run.ranks)
    ]
    if run.summary.training:
        drawn += charts.stall_charts(run.summary.training.train)
    drawn += [*charts.time_chart(every), *charts.latency_chart(every)]
    findings = [finding for finding in findings_in([run]) if finding.code not in run.warning_codes]
    launcher = run.summary.launch or (f"mpirun -n {run.ranks}" if run.ranks > 1 else "")
    return _Detail(
        run, _title_of(run), f"{launcher} {run.summary.command}".strip(), list(map(_card, every)), drawn, findings
    )


def _card(series: Series) -> _Card:
    phase = series.phase
    count = counted(series.count, series.sample_name)
    notes = [f"{count}: mean {amount(series.mean, series.unit)}, aggregate {number(series.aggregate)}"]
    if soak := series.soak:
        notes.append(f"sustained {amount(soak.sustained, soak.unit)}, after an opening burst of {number(soak.burst)}")
    if isinstance(phase, CheckpointPhase) and phase.timing == "rank0":
        estimate = phase.all_rank_estimate_gib_per_second
        notes.append("timed by rank 0 only" + (f"; estimate for all ranks {number(estimate)}" if estimate else ""))
    if phase.verified is not None:
        notes.append("; ".join(filter(None, ["verified" if phase.verified else "not verified", cache_text(phase)])))
    if phase.witness:
        notes.append(f"the hosts' counters saw {phase.witness.fraction:.0%} of the bytes cross")
    if phase.limit:
        notes.append(f"limit: {phase.limit}. {phase.limit_evidence}")
    return _Card(series.name, *_headline_figure(series), notes, series.trust)


def _headline_figure(series: Series) -> tuple[str, str]:
    """In the unit that people use for it."""
    phase = series.phase
    if isinstance(phase, CheckpointPhase):
        value, unit = format_seconds(phase.mean_seconds).split()
        return value, f"{unit} a {'checkpoint' if series.operation == 'write' else 'restore'}"
    if isinstance(phase, BandwidthPhase) and phase.iops and not is_large_transfer(series):
        return number(phase.iops), "IOPS"
    return number(series.sustained), series.unit
