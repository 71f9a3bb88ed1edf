"""The sheets after a sign-off's first: only what bears on a requirement or a warning."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import islice

from dlio_benchmark.analysis.acceptance import Acceptance
from dlio_benchmark.analysis.report.charts import Chart, check_chart, symptom_charts
from dlio_benchmark.analysis.report.detail import card_of, command_of
from dlio_benchmark.analysis.report.sheet import Line, lines_of
from dlio_benchmark.analysis.report.subject import subject_of
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.notices import REMEDIES
from dlio_benchmark.results.schema.phases import Series
from dlio_benchmark.results.schema.probes import BandwidthSection, MetadataSection
from dlio_benchmark.units import counted, format_size

# These keep it within its sheets.
_MOST_LINE_CHARTS = 12
_MOST_WARNING_CHARTS = 4
_MOST_RUNS = 4

_FIGURE = re.compile(r"(?<![\w.-])\d[\d,]*(\.\d+)?")  # but not the digits in a host's name
_SETUP = {"storage.mount_options": "Mount options", "storage.striping": "Striping", "kernel": "Kernel"}
_SETUP |= {"cpu_model": "CPU", "mpi": "MPI"}


@dataclass(frozen=True)
class Caution:
    """All the warnings and findings of one code."""

    code: str
    findings: list[str]
    remedies: list[str]


@dataclass(frozen=True)
class Support:
    """For one requirement."""

    line: Line
    notes: list[str]
    chart: Chart | None


@dataclass(frozen=True)
class Evidence:
    cautions: list[Caution]
    warning_charts: list[Chart]
    supports: list[Support]
    setup: dict[str, str]
    commands: list[tuple[Run, str]]
    other_runs: int


def evidence_for(acceptance: Acceptance) -> Evidence:
    lines = [line for line in lines_of(acceptance) if line.check.figures]
    weakest_first = sorted(lines, key=lambda line: (line.outcome == "pass", line.check.margin_percent or 0))
    charts = {line.number: check_chart(line.check) for line in weakest_first[:_MOST_LINE_CHARTS]}
    # Wherever there is room for only some runs, those that decided a line come first.
    runs = list(dict.fromkeys([*(line.check.figures[0][0] for line in weakest_first), *reversed(acceptance.runs)]))
    warning_charts = (
        replace(chart, title=f"{series.name}: {chart.title}")
        for run in runs
        for series in run.series.values()
        for chart in symptom_charts(series)
    )
    return Evidence(
        cautions=_cautions(acceptance, runs),
        warning_charts=list(islice(warning_charts, _MOST_WARNING_CHARTS)),
        supports=[Support(line, _notes(line), charts.get(line.number)) for line in lines],
        setup=_setup(acceptance.spec.name, acceptance.runs),
        commands=[(run, command_of(run)) for run in sorted(runs[:_MOST_RUNS], key=lambda run: run.started)],
        other_runs=len(runs[_MOST_RUNS:]),
    )


def _cautions(acceptance: Acceptance, runs: list[Run]) -> list[Caution]:
    """None is left out, but a code's remedy is given once, and so is a finding that recurs with other figures."""
    said = []
    for run in runs:
        for notice in run.warnings:
            usual = (run.summary.diagnose_advice, REMEDIES.get(notice.code, ""))
            remedy = next((text for text in usual if notice.message.endswith(text)), "")
            said.append((notice.code, notice.message.removesuffix(remedy).strip(), remedy))
    said += [(notice.code, notice.message, "") for notice in acceptance.notices]
    # Our own runs have warned of some findings already. Another tool's have not.
    warned = {code for code, _, _ in said} if all(run.is_ours for run in runs) else set()
    said[:0] = [(each.code, each.evidence, each.advice) for each in acceptance.findings if each.code not in warned]
    alike: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    remedies: dict[str, list[str]] = defaultdict(list)
    for code, finding, remedy in dict.fromkeys(said):
        alike[code][_FIGURE.sub("", finding)].append(finding)
        remedies[code] += [remedy] if remedy and remedy not in remedies[code] else []
    return [Caution(code, list(map(_once, groups.values())), remedies[code]) for code, groups in alike.items()]


def _once(findings: list[str]) -> str:
    more = len(set(findings)) - 1
    return f"{findings[0]} (And {more:,} more, with other figures.)" if more else findings[0]


def _notes(line: Line) -> list[str]:
    run, series = line.check.figures[0]
    runs = sum(other.name == series.name for _, other in line.check.figures)
    source = f"from {run.path}" + (f", the worst of {runs:,} runs" if runs > 1 else "")
    return [f"{series.name}{_shape(series)}, {source}", *card_of(series).notes]


def _shape(series: Series) -> str:
    section = series.section
    if isinstance(section, BandwidthSection):
        order = "random" if section.random else "sequential"
        size = format_size(section.block_bytes * section.segments)
        return f": {size} a rank in {order} transfers of {format_size(section.transfer_bytes)}"
    return f": {counted(section.items, 'item')} a rank" if isinstance(section, MetadataSection) else ""


def _setup(system: str, runs: list[Run]) -> dict[str, str]:
    if not runs:
        return {}
    facts = {"System": [system] if system else [], **subject_of(runs)}
    for key, name in _SETUP.items():
        facts[name] = list(dict.fromkeys(str(run.environment[key]) for run in runs if run.environment.get(key)))
    return {name: "; ".join(values) for name, values in facts.items() if values}
