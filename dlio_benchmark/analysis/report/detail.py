"""One run in full: its figures, its charts and its command."""

from dataclasses import dataclass, replace

from dlio_benchmark.analysis.checks import is_large_transfer
from dlio_benchmark.analysis.compare_output import amount
from dlio_benchmark.analysis.findings import Finding, findings_in
from dlio_benchmark.analysis.report import charts
from dlio_benchmark.analysis.report.charts import Chart
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.text import number
from dlio_benchmark.results.schema.checkpointing import CheckpointPhase
from dlio_benchmark.results.schema.phases import Series, Trust
from dlio_benchmark.results.schema.probes import BandwidthPhase
from dlio_benchmark.trust.levels import cache_text
from dlio_benchmark.units import counted, format_seconds, format_size


@dataclass(frozen=True)
class Card:
    name: str
    value: str
    unit: str
    notes: list[str]
    trust: Trust


@dataclass(frozen=True)
class Detail:
    run: Run
    title: str
    command: str
    cards: list[Card]
    charts: list[Chart]
    findings: list[Finding]


def title_of(run: Run) -> str:
    size = f"{counted(run.ranks, 'rank')} on {counted(run.hosts, 'host')}"
    if (section := run.summary.checkpointing) and not run.summary.training:
        marks = [mark for mark in (section.mode, section.variant) if mark and mark != "full"]
        name = f"{section.model} ({', '.join(marks)})" if marks else section.model
        return f"{name}, {format_size(section.size_bytes)} a checkpoint, {size}"
    return f"{run.settings.get('model.name', run.tool)}, {size}"


def command_of(run: Run) -> str:
    launcher = run.summary.launch or (f"mpirun -n {run.ranks}" if run.ranks > 1 else "")
    return f"{launcher} {run.summary.command}".strip()


def detail_of(run: Run) -> Detail:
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
    return Detail(run, title_of(run), command_of(run), list(map(card_of, every)), drawn, findings)


def card_of(series: Series) -> Card:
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
    return Card(series.name, *_headline_figure(series), notes, series.trust)


def _headline_figure(series: Series) -> tuple[str, str]:
    """In the unit that people use for it."""
    phase = series.phase
    if isinstance(phase, CheckpointPhase):
        value, unit = format_seconds(phase.mean_seconds).split()
        return value, f"{unit} a {'checkpoint' if series.operation == 'write' else 'restore'}"
    if isinstance(phase, BandwidthPhase) and phase.iops and not is_large_transfer(series):
        return number(phase.iops), "IOPS"
    return number(series.sustained), series.unit
