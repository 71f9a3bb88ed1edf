"""Signs, in a phase's figures, that the number is not the storage's steady rate."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from dlio_benchmark.notices import Notice
from dlio_benchmark.units import format_rate, format_seconds

CACHED_LIMIT = 0.01
CACHE_MARGIN = 3  # MLPerf takes data of this many times a host's RAM to be too large for its cache
_STEP_RATIO = 1.8
_STEP_LEAST_SECONDS = 0.1  # shorter spans step with the scheduler, not with the storage
_CPU_LIMIT = 0.85
_SLOW_HOST_RATIO = 1.5
_SLOW_HOST_LEAST_SECONDS = 0.1


@dataclass(frozen=True)
class RateStep:
    position: int  # samples before the step
    before: float
    after: float


def find_step(rates: Sequence[float], least_side: int = 2) -> RateStep | None:
    """The split at which the rate changes most, if it nearly halves or doubles and does not come back."""
    stride = max(1, len(rates) // 100)
    best, best_gap = None, 1.0
    for position in range(least_side, len(rates) - least_side + 1, stride):
        before, after = rates[:position], rates[position:]
        low, high = sorted((sorted(before), sorted(after)), key=median)
        strays = min(len(low), len(high)) // 5
        gap = high[strays] / max(low[-1 - strays], 1e-12)
        if median(high) >= _STEP_RATIO * median(low) and gap > max(best_gap, 1.25):
            best, best_gap = RateStep(position, median(before), median(after)), gap
    return best


def rate_step(label: str, spans: Sequence[dict[str, Any]]) -> list[Notice]:
    """Between spans, or else within the first one while all its ranks were still at work."""
    if "logical_bytes" in spans[0]:  # with increments or tiers, rates step by design
        return []
    rates = [span["bytes"] / span["duration_seconds"] for span in spans]
    step = find_step(rates) if max(span["duration_seconds"] for span in spans) >= _STEP_LEAST_SECONDS else None
    where = f"after number {step.position} of {len(rates)}" if step else ""
    if (
        not step
        and (timeline := spans[0].get("timeline"))
        and spans[0]["fastest_rank_seconds"] >= 20 * _STEP_LEAST_SECONDS
    ):
        width = timeline["bin_seconds"] * 4  # single slices are too coarse for large calls
        moved = timeline["bytes"]
        whole_slices = min(int(spans[0]["fastest_rank_seconds"] / width), len(moved) // 4)
        step = find_step([sum(moved[4 * index : 4 * index + 4]) / width for index in range(whole_slices)])
        where = f"{format_seconds(step.position * width)} into the first" if step else ""
    if not step:
        return []
    change = f"from {format_rate(step.before)} to {format_rate(step.after)}"
    cause = " That is how a cache looks when it fills." if step.after < step.before else ""
    return [Notice("rate_step", f"The {label} rate stepped {change}, {where}.{cause}")]


def client_cpu(label: str, hosts: Sequence[dict[str, Any]]) -> list[Notice]:
    last = max(hosts, key=lambda host: host["seconds"])
    if last["cpu_fraction"] < _CPU_LIMIT:
        return []
    finding = f"The {label} kept {last['cpu_fraction']:.0%} of the job's CPU time on {last['host']} busy"
    return [Notice("client_cpu", f"{finding}, so the client was the limit and the storage may be faster.")]


def slow_host(label: str, hosts: Sequence[dict[str, Any]]) -> list[Notice]:
    """A host must be both late and slow: one with more to do is only late, one with less only slow."""
    amount, show = ("bytes", format_rate) if "bytes" in hosts[0] else ("operations", "{:,.0f} a second".format)
    working = [host for host in hosts if host[amount]]
    if len(working) < 2:
        return []
    last = max(working, key=lambda host: host["seconds"])
    others = [host for host in working if host is not last]
    usual_seconds = median(host["seconds"] for host in others)
    own, usual = last[amount] / last["seconds"], median(host[amount] / host["seconds"] for host in others)
    late = last["seconds"] > max(_SLOW_HOST_RATIO * usual_seconds, usual_seconds + _SLOW_HOST_LEAST_SECONDS)
    if not late or own * _SLOW_HOST_RATIO > usual:
        return []
    finding = f"Host {last['host']} managed {show(own)} in the {label}; the others' median is {show(usual)}."
    return [Notice("slow_host", finding)]


def cached(label: str, fraction: float | None) -> list[Notice]:
    if fraction is None:
        return [Notice("cache_unknown", f"The kernel cannot show whether the {label} came from the client's cache.")]
    if fraction > CACHED_LIMIT:
        return [Notice("cached_reads", f"{fraction:.0%} of the data in the {label} was still in the client's memory.")]
    return []


def transfer_symptoms(label: str, figures: dict[str, Any], spans: Sequence[dict[str, Any]]) -> list[Notice]:
    return [
        *(cached(label, figures["cached_fraction"]) if "cached_fraction" in figures else []),
        *rate_step(label, spans),
        *slow_host(label, figures["hosts"]),
        *client_cpu(label, figures["hosts"]),
    ]
