"""A probe's part of the result: its figures, the warnings that they give, and its printed table."""

from statistics import fmean

from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.measure.statscounter import Tally
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.results import figures, symptoms
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.summary import Outcome
from dlio_benchmark.units import GIB, MIB, format_seconds, format_table

_PARTS = ("open", "transfer", "sync", "close")


def bandwidth_figures(tallies: list[Tally], cluster: Cluster, tuning: Tuning) -> Json:
    found = figures.transfer_figures(tallies, cluster, tuning, "iterations")
    found["iops"] = found["io_calls"] / sum(found["durations_seconds"])
    for span, tally in zip(found["iterations"], tallies, strict=True):
        span["transfer_seconds"] = tally.peaks["transfer_seconds"]
    return found


def bandwidth_outcome(title: str, section: Json) -> Outcome:
    outcome = Outcome({section["name"]: section})
    rows = [["", "mean GiB/s", "aggregate", "MiB/s", "IOPS", "p50", "p99", *_PARTS, ""]]
    for phase in filter(section.get, ("write", "read")):
        found = section[phase]
        outcome.notices += symptoms.transfer_symptoms(f"{section['name']} {phase}", found, found["iterations"])
        rates = [f"{found[f'{name}_gib_per_second']:.4g}" for name in ("rate_mean", "aggregate")]
        rates += [f"{found['aggregate_gib_per_second'] * GIB / MIB:,.1f}", f"{found['iops']:,.0f}"]
        parts = [fmean(span[f"{part}_seconds"] for span in found["iterations"]) for part in _PARTS]
        rows.append(
            [phase, *rates, *_latencies(found), *map(format_seconds, parts), figures.evidence(found, section["fsync"])]
        )
    outcome.tables.append(f"{title}\n{format_table(rows)}")
    return outcome


def metadata_outcome(title: str, section: Json) -> Outcome:
    outcome, busy = Outcome({section["name"]: section}), []
    rows = [["operations a second", "mean", "aggregate", "least", "most", "p50", "p99"]]
    for name, found in section["operations"].items():
        each, label = found["rates_per_second"], f"{section['name']} {name}"
        rates = [found["rate_mean_per_second"], found["aggregate_per_second"], min(each), max(each)]
        rows.append([name.replace("_", " "), *(f"{rate:,.0f}" for rate in rates), *_latencies(found)])
        outcome.notices += symptoms.slow_host(label, found["hosts"])
        if "cached_fraction" in found:
            outcome.notices += symptoms.cached(f"{section['name']} reads", found["cached_fraction"])
        busy += symptoms.client_cpu(label, found["hosts"])
    outcome.notices += busy[:1]
    outcome.tables.append(f"{title}\n{format_table(rows)}")
    return outcome


def _latencies(found: Json) -> list[str]:
    return [format_seconds(found["latency_seconds"][percentile]) for percentile in ("p50", "p99")]
