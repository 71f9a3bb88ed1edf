"""A metadata probe's figures, the warnings that they give, and its printed table."""

from dlio_benchmark.measure.spanlog import SpanLog
from dlio_benchmark.measure.statscounter import Tally
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.notices import Notice
from dlio_benchmark.results import figures
from dlio_benchmark.results.schema.phases import HostOperations
from dlio_benchmark.results.schema.probes import MetadataSection, OperationPhase, OperationSpan
from dlio_benchmark.trust import symptoms
from dlio_benchmark.units import format_seconds, format_table


def operation_span(tally: Tally, cluster: Cluster) -> OperationSpan:
    span = OperationSpan(operations=tally.calls, duration_seconds=tally.seconds)
    figures.add_rank_times(span, tally, cluster)
    return span


def operation_phase(log: SpanLog[OperationSpan], cluster: Cluster) -> OperationPhase:
    tallies = log.tallies
    hosts = [
        HostOperations(
            host=host.name,
            ranks=len(host.ranks),
            seconds=work.seconds,
            cpu_fraction=figures.cpu_fraction(host, work),
            operations=work.calls,
            per_second=work.calls / work.seconds,
        )
        for host, work in figures.work_by_host(tallies, cluster)
    ]
    phase = OperationPhase(
        count=log.count if log.is_sampled else None,
        durations_seconds=[tally.seconds for tally in log.listed],
        rates_per_second=[tally.calls / tally.seconds for tally in log.listed],
        rate_mean_per_second=log.calls_per_second.mean,
        aggregate_per_second=sum(tally.calls for tally in tallies) / sum(tally.seconds for tally in tallies),
        iterations=log.records,
        hosts=hosts,
    )
    figures.add_call_figures(phase, tallies)
    return phase


def metadata_symptoms(section: MetadataSection) -> list[Notice]:
    notices, busy_client = [], []
    for name, phase in section.operations.items():
        notices += symptoms.slow_host(f"{section.name} {name}", phase)
        busy_client += symptoms.client_cpu(f"{section.name} {name}", phase)
    return notices + busy_client[:1]


def metadata_table(section: MetadataSection) -> str:
    rows = [["operations a second", "mean", "aggregate", "least", "most", "p50", "p99", "limit", "trust"]]
    for name, phase in section.operations.items():
        assert phase.latency_seconds
        each = phase.rates_per_second
        rates = [phase.rate_mean_per_second, phase.aggregate_per_second, min(each), max(each)]
        times = [phase.latency_seconds.p50, phase.latency_seconds.p99]
        cells = [*(f"{rate:,.0f}" for rate in rates), *map(format_seconds, times), str(phase.limit), str(phase.trust)]
        rows.append([name.replace("_", " "), *cells])
    return format_table(rows)
