"""A bandwidth probe's figures, and its printed table."""

from collections.abc import Sequence
from statistics import fmean

from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.measure.spanlog import SpanLog
from dlio_benchmark.measure.statscounter import Tally
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.results import figures
from dlio_benchmark.results.schema.phases import TransferSpan
from dlio_benchmark.results.schema.probes import BandwidthPhase, BandwidthSection
from dlio_benchmark.units import GIB, MIB, format_seconds, format_table

_HEADINGS = ["", "mean GiB/s", "aggregate", "MiB/s", "IOPS", "p50", "p99", "open", "transfer", "sync", "close"]


def bandwidth_phase(log: SpanLog[TransferSpan], cluster: Cluster, tuning: Tuning) -> BandwidthPhase | None:
    if not log.count:
        return None
    phase = figures.transfer_phase(BandwidthPhase, log, cluster, tuning)
    phase.iops = sum(tally.calls for tally in log.tallies) / sum(tally.seconds for tally in log.tallies)
    phase.iterations = log.records
    figures.add_timelines(phase.iterations, log.listed)
    for span, tally in zip(phase.iterations, log.listed, strict=True):
        span.transfer_seconds = tally.peaks["transfer_seconds"]
    return phase


def mean_in_flight(tallies: Sequence[Tally], ranks: int) -> float:
    """By Little's law, on the average rank while any was at its transfers. With threads, each call is one transfer."""
    busy_ns = sum(tally.totals["queued_nanoseconds"] or tally.totals["io_nanoseconds"] for tally in tallies)
    return busy_ns / 1e9 / ranks / sum(tally.peaks["transfer_seconds"] for tally in tallies)


def bandwidth_table(section: BandwidthSection) -> str:
    return format_table([_HEADINGS, *([name, *_cells(phase)] for name, phase in section.phases.items())])


def _cells(phase: BandwidthPhase) -> list[str]:
    assert phase.latency_seconds
    times = [
        phase.latency_seconds.p50,
        phase.latency_seconds.p99,
        fmean(span.open_seconds or 0 for span in phase.spans),
        fmean(span.transfer_seconds or 0 for span in phase.spans),
        fmean(span.sync_seconds or 0 for span in phase.spans),
        fmean(span.close_seconds or 0 for span in phase.spans),
    ]
    return [
        f"{phase.rate_mean_gib_per_second:.4g}",
        f"{phase.aggregate_gib_per_second:.4g}",
        f"{phase.aggregate_gib_per_second * GIB / MIB:,.1f}",
        f"{phase.iops:,.0f}",
        *map(format_seconds, times),
    ]
