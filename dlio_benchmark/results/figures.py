"""From tallies to the figures that all workloads share. Each figure is derived here, once."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any, TypeVar

from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.measure.histogram import Histogram
from dlio_benchmark.measure.spanlog import SpanLog
from dlio_benchmark.measure.statscounter import HostSpan, Tally
from dlio_benchmark.mpi.cluster import Cluster, Host
from dlio_benchmark.results.schema.phases import (
    Buffers,
    HostTransfers,
    Latency,
    Phase,
    Span,
    Straggler,
    Timeline,
    TransferPhase,
    TransferSpan,
)
from dlio_benchmark.units import GIB

SpanKind = TypeVar("SpanKind", bound=TransferSpan)
PhaseKind = TypeVar("PhaseKind", bound=TransferPhase)

_MOST_TIMELINES = 100


def transfer_span(kind: type[SpanKind], tally: Tally, cluster: Cluster) -> SpanKind:
    span = kind(bytes=tally.size_bytes, duration_seconds=tally.seconds)
    add_rank_times(span, tally, cluster)
    return span


def add_rank_times(span: Span, tally: Tally, cluster: Cluster) -> None:
    span.open_seconds = tally.peaks.get("open_seconds", 0.0)
    span.sync_seconds = tally.peaks.get("sync_seconds", 0.0)
    span.close_seconds = tally.peaks.get("close_seconds", 0.0)
    span.fastest_rank_seconds = tally.rank_seconds.least
    span.median_rank_seconds = tally.rank_seconds.percentile(50)
    span.stragglers = [Straggler(rank, cluster.host_of(rank).name, seconds) for seconds, rank in tally.stragglers]
    span.slowest_rank, span.slowest_host = span.stragglers[0].rank, span.stragglers[0].host


def add_timelines(spans: Sequence[TransferSpan], tallies: Sequence[Tally]) -> None:
    for span, tally in zip(spans[:_MOST_TIMELINES], tallies, strict=False):
        span.timeline = Timeline(tally.timeline.bin_seconds, tally.timeline.bytes_by_slice())
        if seen := tally.seen_timeline.bytes_by_slice():
            span.witness_timeline = Timeline(tally.seen_timeline.bin_seconds, seen)
        elif tally.counter_samples and not any(
            each.unavailable_reason or each.is_memory for each in tally.counter_samples.values()
        ):
            span.witness_timeline = Timeline(tally.timeline.bin_seconds, [])  # nothing crossed


def transfer_phase(kind: type[PhaseKind], log: SpanLog[Any], cluster: Cluster, tuning: Tuning) -> PhaseKind:
    """The caller adds the spans."""
    tallies = log.tallies
    phase = kind(
        durations_seconds=[tally.seconds for tally in log.listed],
        rate_mean_gib_per_second=log.bytes_per_second.mean / GIB,
        rate_stdev_gib_per_second=log.bytes_per_second.deviation / GIB,
        aggregate_gib_per_second=sum(tally.size_bytes for tally in tallies)
        / GIB
        / sum(tally.seconds for tally in tallies),
        hosts=host_transfers(tallies, cluster),
        buffers=_buffers(tallies, tuning),
    )
    if log.is_sampled:
        phase.count, phase.duration_mean_seconds = log.count, log.seconds.mean
    add_call_figures(phase, tallies)
    return phase


def add_call_figures(phase: Phase, tallies: Sequence[Tally]) -> None:
    total = reduce(add, tallies)
    phase.latency_seconds = latency_of(total.latency)
    phase.io_calls = total.latency.count
    phase.peak_rss_bytes = int(total.peaks["peak_rss_bytes"])


def add_read_evidence(phase: Phase, tallies: Sequence[Tally], verification: str, shifted: bool) -> None:
    """What shows that a read was a true one."""
    phase.cached_fraction = cached_fraction(tallies)
    phase.verified, phase.verification = verification != "none", verification
    phase.rank_shifted = shifted


def latency_of(histogram: Histogram) -> Latency:
    p50, p90, p99, p999 = map(histogram.percentile, (50, 90, 99, 99.9))
    return Latency(p50, p90, p99, histogram.most, p999)


def host_transfers(tallies: Sequence[Tally], cluster: Cluster) -> list[HostTransfers]:
    return [
        HostTransfers(
            host=host.name,
            ranks=len(host.ranks),
            seconds=work.seconds,
            cpu_fraction=cpu_fraction(host, work),
            bytes=work.size_bytes,
            distinct_bytes=work.distinct_bytes if work.distinct_bytes < work.size_bytes else None,
            gib_per_second=work.size_bytes / GIB / work.seconds,
        )
        for host, work in work_by_host(tallies, cluster)
    ]


def work_by_host(tallies: Sequence[Tally], cluster: Cluster) -> list[tuple[Host, HostSpan]]:
    """Each host's spans, laid end to end."""
    return [
        (host, reduce(HostSpan.followed_by, (tally.hosts[index] for tally in tallies)))
        for index, host in enumerate(cluster.hosts)
    ]


def cpu_fraction(host: Host, work: HostSpan) -> float:
    """Of the CPU time that the host's threads could have used."""
    return min(1.0, work.cpu_seconds / (work.seconds * min(host.cpus, work.threads)))


def cached_fraction(tallies: Sequence[Tally]) -> float | None:
    """Of the bytes looked at just before they were read, the share still in the reader's page cache."""
    totals = reduce(add, (tally.totals for tally in tallies))
    if totals["cache_unknown_files"]:
        return None
    return totals["cached_bytes"] / max(1, totals["probed_bytes"])


def _buffers(tallies: Sequence[Tally], tuning: Tuning) -> Buffers:
    total, all_threads = reduce(add, tallies), tallies[0].threads
    rank_threads = int(total.peaks["threads"])
    fill_seconds = total.totals["fill_nanoseconds"] / 1e9 / all_threads
    io_seconds = total.totals["io_nanoseconds"] / 1e9 / all_threads
    return Buffers(
        chunk_bytes=tuning.chunk_bytes,
        count=rank_threads,
        limit_bytes=tuning.limit_bytes,
        peak_bytes=rank_threads * tuning.thread_bytes,
        fill_seconds=fill_seconds,
        io_seconds=io_seconds,
        wait_seconds=max(0.0, sum(tally.seconds for tally in tallies) - fill_seconds - io_seconds),
    )
