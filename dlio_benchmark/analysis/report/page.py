"""Chooses what the report shows, and writes it: one HTML file with no scripts and nothing to fetch."""

import os
from pathlib import Path

import jinja2

from dlio_benchmark import __version__
from dlio_benchmark.analysis.acceptance import Acceptance, accept
from dlio_benchmark.analysis.compare import CompareOptions, Comparison, compare
from dlio_benchmark.analysis.compare_output import amount, change_rows, metric_rows
from dlio_benchmark.analysis.discover import Found
from dlio_benchmark.analysis.forecast import Forecast
from dlio_benchmark.analysis.report.detail import detail_of, title_of
from dlio_benchmark.analysis.report.diagnosis import diagnosis_view
from dlio_benchmark.analysis.report.evidence import evidence_for
from dlio_benchmark.analysis.report.plan import loss_chart
from dlio_benchmark.analysis.report.sheet import first_sheet
from dlio_benchmark.analysis.report.strategies import engines_side_by_side, strategies_side_by_side
from dlio_benchmark.analysis.report.sweep_charts import scaling_charts, sweep_views
from dlio_benchmark.analysis.report.trends import Step, likeness, pair_charts, trends
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.sweeps import sweeps_in
from dlio_benchmark.analysis.text import number, printable
from dlio_benchmark.config.redact import redact_text
from dlio_benchmark.errors import InputError
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.schema.diagnosis import Diagnosis
from dlio_benchmark.trust.levels import worst
from dlio_benchmark.units import GIB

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
    details = [detail_of(run) for run in _newest_of_each_kind(runs)]
    trend_charts, steps = trends(runs, baseline, threshold_percent)
    return _template("sign_off.html" if acceptance else "page.html").render(
        sheet=acceptance and first_sheet(acceptance, runs),
        evidence=acceptance and evidence_for(acceptance),
        trust=worst(detail.run.trust for detail in details),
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
            [str(position), run.when, "; ".join(filter(None, [title_of(run), run.label])), means, str(run.path)]
        )
    return rows
