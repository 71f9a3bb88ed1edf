"""From tallies to the figures in summary.json. Each figure is derived here, once."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from statistics import fmean, pstdev
from typing import Any

from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.measure.statscounter import Tally
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.units import GIB

Json = dict[str, Any]

_MAX_TIMELINES = 100


def span_figures(tally: Tally, cluster: Cluster) -> Json:
    """One timed span: a checkpoint, or an iteration of a probe."""
    slowest_rank = tally.stragglers[0][1]
    return {
        "bytes": tally.size_bytes,
        "duration_seconds": tally.seconds,
        **{name: tally.peaks.get(name, 0.0) for name in ("open_seconds", "sync_seconds", "close_seconds")},
        "fastest_rank_seconds": tally.rank_seconds.least,
        "median_rank_seconds": tally.rank_seconds.percentile(50),
        "slowest_rank": slowest_rank,
        "slowest_host": cluster.host_of(slowest_rank).name,
        "stragglers": [
            {"rank": rank, "host": cluster.host_of(rank).name, "seconds": seconds} for seconds, rank in tally.stragglers
        ],
    }


def transfer_figures(tallies: Sequence[Tally], cluster: Cluster, tuning: Tuning, list_name: str) -> Json:
    """A phase that moved data in one or more timed spans."""
    total = reduce(add, tallies)
    durations = [tally.seconds for tally in tallies]
    rates = [tally.size_bytes / GIB / tally.seconds for tally in tallies]
    spans = [span_figures(tally, cluster) for tally in tallies]
    for span, tally in zip(spans[:_MAX_TIMELINES], tallies, strict=False):
        span["timeline"] = tally.timeline.as_json()
    fill_seconds, io_seconds = (
        total.totals[f"{part}_nanoseconds"] / 1e9 / tallies[0].threads for part in ("fill", "io")
    )
    return {
        "durations_seconds": durations,
        "rate_mean_gib_per_second": fmean(rates),
        "rate_stdev_gib_per_second": pstdev(rates),
        "aggregate_gib_per_second": sum(tally.size_bytes for tally in tallies) / GIB / sum(durations),
        list_name: spans,
        "hosts": host_figures(tallies, cluster),
        "latency_seconds": total.latency.as_json(),
        "io_calls": total.latency.count,
        "buffers": {
            "chunk_bytes": tuning.chunk_bytes,
            "count": total.peaks["threads"],
            "limit_bytes": tuning.limit_bytes,
            "peak_bytes": total.peaks["threads"] * tuning.thread_bytes,
            "fill_seconds": fill_seconds,
            "io_seconds": io_seconds,
            "wait_seconds": max(0.0, sum(durations) - fill_seconds - io_seconds),
        },
        "peak_rss_bytes": total.peaks["peak_rss_bytes"],
    }


def operation_figures(tallies: Sequence[Tally], cluster: Cluster) -> Json:
    """A metadata phase. Its tallies count each operation as one byte."""
    durations = [tally.seconds for tally in tallies]
    rates = [tally.size_bytes / tally.seconds for tally in tallies]
    spans = [span_figures(tally, cluster) for tally in tallies]
    for span in spans:
        span["operations"] = span.pop("bytes")
    total = reduce(add, tallies)
    return {
        "durations_seconds": durations,
        "rates_per_second": rates,
        "rate_mean_per_second": fmean(rates),
        "aggregate_per_second": sum(tally.size_bytes for tally in tallies) / sum(durations),
        "iterations": spans,
        "hosts": host_figures(tallies, cluster, ("operations", "per_second", 1)),
        "latency_seconds": total.latency.as_json(),
        "io_calls": total.latency.count,
        "peak_rss_bytes": total.peaks["peak_rss_bytes"],
    }


def host_figures(
    tallies: Sequence[Tally], cluster: Cluster, units: tuple[str, str, int] = ("bytes", "gib_per_second", GIB)
) -> list[Json]:
    amount_name, rate_name, unit = units
    figures = []
    for index, host in enumerate(cluster.hosts):
        spans = [tally.hosts[index] for tally in tallies]
        seconds, size_bytes = sum(span.seconds for span in spans), sum(span.size_bytes for span in spans)
        cpu_capacity_seconds = seconds * min(host.cpus, spans[0].threads)
        figures.append(
            {
                "host": host.name,
                "ranks": len(host.ranks),
                amount_name: size_bytes,
                "seconds": seconds,
                rate_name: size_bytes / unit / seconds,
                "cpu_fraction": min(1.0, sum(span.cpu_seconds for span in spans) / cpu_capacity_seconds),
            }
        )
    return figures


def cached_fraction(tallies: Sequence[Tally]) -> float | None:
    """Of the bytes looked at just before they were read, the share still in the reader's page cache."""
    totals = reduce(add, (tally.totals for tally in tallies))
    if totals["cache_unknown_files"]:
        return None
    return totals["cached_bytes"] / max(1, totals["probed_bytes"])


def read_figures(tallies: Sequence[Tally], verification: str, shifted: bool) -> Json:
    """The evidence that a read was a true one."""
    return {
        "cached_fraction": cached_fraction(tallies),
        "verified": verification != "none",
        "verification": verification,
        "rank_shifted": shifted,
    }


def evidence(phase: Json, fsync: bool) -> str:
    """A few words on why a read's or a write's figure can be believed."""
    if "verified" not in phase:
        return "fsync" if fsync else "no fsync"
    cached = "cache unknown" if phase["cached_fraction"] is None else f"{phase['cached_fraction']:.0%} cached"
    return f"{'verified' if phase['verified'] else 'unverified'}, {cached}"


def checkpoint_metrics(phase: str, figures: Json) -> dict[str, float]:
    """DLIO's keys, whose GB is GiB. Only plain numbers may go into `metric`: mlpstorage averages lists."""
    return {
        f"{phase}_checkpoint_io_mean_GB_per_second": figures["rate_mean_gib_per_second"],
        f"{phase}_checkpoint_io_stdev_GB_per_second": figures["rate_stdev_gib_per_second"],
        f"{phase}_checkpoint_io_aggregate_GB_per_second": figures["aggregate_gib_per_second"],
        f"{phase}_checkpoint_duration_mean_seconds": fmean(figures["durations_seconds"]),
        f"{phase}_checkpoint_duration_stdev_seconds": pstdev(figures["durations_seconds"]),
    }
