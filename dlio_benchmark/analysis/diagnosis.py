"""Which figure is slow, on what evidence, and what to try. It names no cause that the figures cannot show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dlio_benchmark.analysis.checks import Check, is_large_transfer
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.text import number
from dlio_benchmark.notices import REMEDIES
from dlio_benchmark.results.schema.probes import MetadataSection
from dlio_benchmark.results.schema.section import Series
from dlio_benchmark.trust import symptoms
from dlio_benchmark.units import format_seconds

_MOST_CPU_FINDINGS = 3
_SHARED_RATIO = 3
_TAIL_RATIO = 20
_TAIL_LEAST_SECONDS = 0.02
_TAIL_LEAST_CALLS = 100

_ADVICE = {
    "slow_large_reads": "Try more ranks or threads, wider striping and more read-ahead; test the network on its own.",
    "slow_large_writes": "Try more ranks or threads and wider striping; the report shows if sync took the time.",
    "slow_small_transfers": "Latency binds these: try more ranks or threads; p50 is the cost of one call.",
    "slow_metadata": "Try a directory for each rank, or more metadata servers; or pack small files into larger ones.",
    "shared_directory": "Give each rank its own directory, or stripe the directory over metadata servers.",
    "long_tail": "Look for write-back throttling, other load or retransmits; the figures do not show which.",
}


@dataclass(frozen=True)
class Finding:
    code: str
    evidence: str

    @property
    def advice(self) -> str:
        return _ADVICE.get(self.code) or REMEDIES[self.code]


def diagnose(runs: Sequence[Run], checks: Sequence[Check] = ()) -> list[Finding]:
    findings = [finding for check in checks for finding in _under_spec(check)]
    findings += [finding for run in runs for series in run.series.values() for finding in _in_figures(series)]
    findings += _shared_directory([series for run in runs for series in run.series.values()])
    busy = [finding for finding in findings if finding.code == "client_cpu"]
    return list(dict.fromkeys(finding for finding in findings if finding not in busy[_MOST_CPU_FINDINGS:]))


def _under_spec(check: Check) -> Iterator[Finding]:
    series = check.series
    if check.is_met or not series or check.requirement.measure not in ("bytes", "calls"):
        return
    evidence = f"{series.name} reached {check.shown}, {-(check.margin_percent or 0):.0f}% under the spec."
    if series.unit == "ops/s":
        yield Finding("slow_metadata", evidence)
    elif series.unit == "GiB/s":
        yield Finding(
            f"slow_large_{series.operation}s" if is_large_transfer(series) else "slow_small_transfers", evidence
        )


def _in_figures(series: Series) -> Iterator[Finding]:
    phase, latency = series.phase, series.phase.latency_seconds
    for symptom in (symptoms.rate_step, symptoms.slow_host, symptoms.client_cpu):
        yield from (Finding(notice.code, notice.finding) for notice in symptom(series.name, phase))
    if not latency or (phase.io_calls or 0) < _TAIL_LEAST_CALLS:
        return
    if latency.p99 >= max(_TAIL_RATIO * latency.p50, _TAIL_LEAST_SECONDS):
        times = f"{format_seconds(latency.p99)} or more, against a median of {format_seconds(latency.p50)}"
        yield Finding("long_tail", f"One call in a hundred in {series.name} took {times}.")


def _shared_directory(every: list[Series]) -> Iterator[Finding]:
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
            yield Finding("shared_directory", f"{shared.operation} ran at {rates} with one for each rank.")
