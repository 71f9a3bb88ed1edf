"""Signs, in a phase's figures, that the number is not the storage's steady rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import median

from dlio_benchmark.notices import Notice
from dlio_benchmark.results.schema.phases import Phase, TransferSpan
from dlio_benchmark.units import format_rate, format_seconds

CACHED_LIMIT = 0.01
CACHE_MARGIN = 3  # MLPerf takes data of this many times a host's RAM to be too large for its cache
STEP_RATIO = 1.8  # between the two sides' medians
_STEP_GAP = 1.25  # and between their nearest samples, but for one stray in so many:
_SAMPLES_PER_STRAY = 5
_MOST_SPLITS = 100  # that are tried
# Shorter spans step with the scheduler, and a side of fewer or shorter ones is a stall.
_STEP_LEAST_SECONDS = 0.1
_LEAST_SIDE_SPANS = 3
_LEAST_SIDE_SECONDS = 2
_MERGED_SLICES = 4  # single slices of a timeline are too coarse for large calls
CPU_LIMIT = 0.85
_SLOW_HOST_RATIO = 1.5
_SLOW_HOST_LEAST_SECONDS = 0.1

DISCARDED = Notice("discard", "Nothing was stored or read: these figures are the client's own ceiling.")
CACHED_METADATA = Notice(
    "cached_metadata", "Items were looked up on the host that made them, whose cache may have answered."
)


@dataclass(frozen=True)
class RateStep:
    position: int  # samples before the step
    before: float
    after: float


def find_step(rates: Sequence[float], least_side: int = 2, least_ratio: float = STEP_RATIO) -> RateStep | None:
    """The split at which the rate changes most, if it changes by that ratio and does not come back."""
    stride = max(1, len(rates) // _MOST_SPLITS)
    best, best_gap = None, _STEP_GAP ** math.log(least_ratio, STEP_RATIO)
    for position in range(least_side, len(rates) - least_side + 1, stride):
        before, after = rates[:position], rates[position:]
        low, high = sorted((sorted(before), sorted(after)), key=median)
        strays = min(len(low), len(high)) // _SAMPLES_PER_STRAY
        gap = high[strays] / max(low[-1 - strays], 1e-12)
        if median(high) >= least_ratio * median(low) and gap > best_gap:
            best, best_gap = RateStep(position, median(before), median(after)), gap
    return best and replace(best, position=_sharpest_split(rates, best, least_side))


def _sharpest_split(rates: Sequence[float], step: RateStep, least_side: int) -> int:
    """The search allows for strays, so it can be a few samples off. This has the fewest on the wrong side."""
    is_like_before = [abs(rate - step.before) < abs(rate - step.after) for rate in rates]
    lead = list(accumulate(1 if alike else -1 for alike in is_like_before))
    return max(range(least_side, len(rates) - least_side + 1), key=lambda position: lead[position - 1])


def rate_step(label: str, phase: Phase, spans: Sequence[TransferSpan] = ()) -> list[Notice]:
    """Between the spans, or else within the first one. `spans` stand in for those that a tool did not record."""
    spans = phase.transfers or spans
    if not spans or not phase.should_be_steady:
        return []
    found = _step_between(spans) or _step_within(spans[0], is_read=phase.verified is not None)
    if not found:
        return []
    step, where = found
    change = f"from {format_rate(step.before)} to {format_rate(step.after)}"
    figures = {"bytes_per_second_before": step.before, "bytes_per_second_after": step.after}
    return [Notice("rate_step", f"The {label} rate stepped {change}, {where}.", figures=figures)]


def client_cpu(label: str, phase: Phase) -> list[Notice]:
    last = max(phase.hosts or (), key=lambda host: host.seconds, default=None)
    if not last or last.cpu_fraction < CPU_LIMIT:
        return []
    finding = f"The {label} kept {last.cpu_fraction:.0%} of the job's CPU time on {last.host} busy"
    finding += ", so the client was the limit and the storage may be faster."
    return [Notice("client_cpu", finding, figures={"cpu_fraction": last.cpu_fraction})]


def slow_host(label: str, phase: Phase) -> list[Notice]:
    """A host must be both late and slow: one with more to do is only late, one with less only slow."""
    working = [host for host in phase.hosts or () if host.rate]
    if len(working) < 2:
        return []
    last = max(working, key=lambda host: host.seconds)
    others = [host for host in working if host is not last]
    usual_seconds, usual_rate = median(host.seconds for host in others), median(host.rate for host in others)
    is_late = last.seconds > max(_SLOW_HOST_RATIO * usual_seconds, usual_seconds + _SLOW_HOST_LEAST_SECONDS)
    if not is_late or last.rate * _SLOW_HOST_RATIO > usual_rate:
        return []
    own, usual = last.format_rate(last.rate), last.format_rate(usual_rate)
    named = [span.slowest_host for span in phase.spans if span.slowest_host]
    count = f" in {named.count(last.host)} of {len(named)}" if named else ""
    finding = f"In the {label}, {last.host} was slowest{count}, at {own}; the others' median is {usual}."
    return [Notice("slow_host", finding, figures={"rate": last.rate, "median_rate": usual_rate})]


def transfer_symptoms(label: str, phase: Phase) -> list[Notice]:
    return [
        *rate_step(label, phase),
        *slow_host(label, phase),
        *client_cpu(label, phase),
    ]


def _step_between(spans: Sequence[TransferSpan]) -> tuple[RateStep, str] | None:
    if max(span.duration_seconds for span in spans) < _STEP_LEAST_SECONDS:
        return None
    step = find_step([span.bytes / span.duration_seconds for span in spans], _LEAST_SIDE_SPANS)
    return (step, f"after number {step.position} of {len(spans)}") if step else None


def _step_within(span: TransferSpan, is_read: bool) -> tuple[RateStep, str] | None:
    """Only while all ranks were still at work: the rate falls anyway as they finish.

    Writes go by the counters alone, since their calls end when the client has the data, and not the storage.
    """
    if not (timeline := span.witness_timeline or (span.timeline if is_read else None)):
        return None
    moved, width = timeline.bytes, timeline.bin_seconds * _MERGED_SLICES
    count = min(int((span.fastest_rank_seconds or 0) / width), len(moved) // _MERGED_SLICES)
    starts = range(0, count * _MERGED_SLICES, _MERGED_SLICES)
    rates = [sum(moved[start : start + _MERGED_SLICES]) / width for start in starts]
    step = find_step(rates, max(_LEAST_SIDE_SPANS, math.ceil(_LEAST_SIDE_SECONDS / width)))
    return (step, f"{format_seconds(step.position * width)} into the first") if step else None
