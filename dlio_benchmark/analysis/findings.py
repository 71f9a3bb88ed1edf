"""What the figures show to be slow, as far as one run can tell."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dlio_benchmark.analysis.checks import Check, is_large_transfer
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.text import number
from dlio_benchmark.notices import REMEDIES
from dlio_benchmark.results.schema.phases import Series
from dlio_benchmark.results.schema.probes import MetadataSection
from dlio_benchmark.trust import symptoms
from dlio_benchmark.units import format_seconds

_MOST_CPU_FINDINGS = 3
_SHARED_RATIO = 3
_TAIL_RATIO = 20
_TAIL_LEAST_SECONDS = 0.02
_TAIL_LEAST_CALLS = 100

_ADVICE = {  # for any other finding, one run cannot tell the cause
    "client_cpu": REMEDIES["client_cpu"],
    "slow_metadata": "Try a directory for each rank, or more metadata servers; or pack small files into larger ones.",
    "shared_directory": "Give each rank its own directory, or stripe the directory over metadata servers.",
}


@dataclass(frozen=True)
class Finding:
    code: str
    evidence: str
    advice: str


def findings_in(runs: Sequence[Run], checks: Sequence[Check] = ()) -> list[Finding]:
    every = [(run, series) for run in runs for series in run.series.values()]
    seen = [
        (run, found)
        for check in checks
        for run, series in every
        if series is check.series
        for found in _under_spec(check)
    ]
    seen += [(run, found) for run, series in every for found in _in_figures(series)]
    seen += [(runs[0], found) for found in _shared_directory([series for _, series in every])]
    findings = [
        Finding(code, evidence, _ADVICE.get(code) or run.summary.diagnose_advice) for run, (code, evidence) in seen
    ]
    busy = [finding for finding in findings if finding.code == "client_cpu"]
    return list(dict.fromkeys(finding for finding in findings if finding not in busy[_MOST_CPU_FINDINGS:]))


def _under_spec(check: Check) -> Iterator[tuple[str, str]]:
    series = check.series
    if check.is_met or check.measured is None or not series or check.requirement.measure not in ("bytes", "calls"):
        return
    evidence = f"{series.name} reached {check.shown}, {-(check.margin_percent or 0):.0f}% under the spec."
    if series.unit == "ops/s":
        yield ("slow_metadata", evidence)
    elif series.unit == "GiB/s":
        yield (f"slow_large_{series.operation}s" if is_large_transfer(series) else "slow_small_transfers", evidence)


def _in_figures(series: Series) -> Iterator[tuple[str, str]]:
    phase, latency = series.phase, series.phase.latency_seconds
    for symptom in (symptoms.rate_step, symptoms.slow_host, symptoms.client_cpu):
        yield from ((notice.code, notice.finding) for notice in symptom(series.name, phase))
    if not latency or (phase.io_calls or 0) < _TAIL_LEAST_CALLS:
        return
    if latency.p99 >= max(_TAIL_RATIO * latency.p50, _TAIL_LEAST_SECONDS):
        times = f"{format_seconds(latency.p99)} or more, against a median of {format_seconds(latency.p50)}"
        yield ("long_tail", f"One call in a hundred in {series.name} took {times}.")


def _shared_directory(every: list[Series]) -> Iterator[tuple[str, str]]:
    """Only between series that differ in nothing else."""
    metadata = [series for series in every if isinstance(series.section, MetadataSection)]

    def likeness(series: Series) -> str:
        return repr([series.operation, sorted((series.workload | {"directory_per_rank": None}).items())])

    apart = {likeness(series): series for series in metadata if series.workload["directory_per_rank"]}
    for shared in metadata:
        own = apart.get(likeness(shared))
        is_contended = shared.operation.endswith(("create", "remove")) and shared.workload["ranks"] != 1
        if own and is_contended and own.aggregate >= _SHARED_RATIO * shared.aggregate:
            rates = f"{number(shared.aggregate)} a second in a shared directory, and {number(own.aggregate)}"
            yield ("shared_directory", f"{shared.operation} ran at {rates} with one for each rank.")
