"""Did one metric change? Welch's t interval on the logarithms of its samples.

Logarithms make a change a ratio, and tame the skew that timing noise has.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from dlio_benchmark.extras import require
from dlio_benchmark.units import counted

ALPHA = 0.05
LEAST_SAMPLES = 3

_POWER = 0.8
_MOST_SAMPLES = 100_000

Side = Sequence[Sequence[float]]  # the samples of each run


@dataclass(frozen=True)
class Judgement:
    verdict: str
    base: float  # geometric means
    new: float
    change_percent: float
    interval_percent: tuple[float, float] | None
    noise: str  # "between runs" or "within runs"
    reason: str
    more_samples: int = 0  # for each side; they are runs where the noise is between runs


@dataclass(frozen=True)
class _Estimate:
    mean: float
    variance: float | None  # of one observation
    count: int


def _t(probability: float, degrees: float) -> float:
    from scipy.special import stdtrit  # Student's quantile, at a fifth of scipy.stats' import time

    return float(stdtrit(degrees, probability))


def _percent(log_ratio: float) -> float:
    return 100 * math.expm1(min(log_ratio, 100))


def _estimate(side: Side, between_runs: bool) -> _Estimate:
    runs = [[math.log(sample) for sample in run] for run in side]
    if not between_runs:
        return _Estimate(fmean(runs[0]), variance(runs[0]) if len(runs[0]) >= LEAST_SAMPLES else None, len(runs[0]))
    means = [fmean(run) for run in runs]
    # A few runs can agree by luck, but a run's mean is never surer than its own samples make it.
    floor = fmean(variance(run) / len(run) if len(run) > 1 else 0 for run in runs)
    return _Estimate(fmean(means), max(variance(means), floor) if len(runs) > 1 else None, len(runs))


def _without_pattern(base: Side, new: Side) -> tuple[Side, Side]:
    """For runs whose samples differ by design, such as a chain's: take out what they share at each position.

    Each run keeps its geometric mean. What is left is scaled up, as the shared part was fitted to these same runs.
    """
    runs = [[math.log(sample) for sample in run] for run in (*base, *new)]
    centred = [[sample - mean for sample in run] for run, mean in zip(runs, map(fmean, runs), strict=True)]
    pattern, scale = list(map(fmean, zip(*centred, strict=True))), math.sqrt(len(runs) / (len(runs) - 1))
    levelled = [
        [math.exp(mean + scale * (own - shared)) for own, shared in zip(run, pattern, strict=True)]
        for run, mean in zip(centred, map(fmean, runs), strict=True)
    ]
    return levelled[: len(base)], levelled[len(base) :]


def judge(base: Side, new: Side, threshold: float, metrics: int = 1, patterned: bool = False) -> Judgement:
    """`threshold` is a fraction. The interval is widened for the number of `metrics` judged together."""
    require("compare", "comparing runs", "scipy")
    between_runs = max(len(base), len(new)) > 1
    if paired := patterned and len({len(run) for run in (*base, *new)}) == 1:
        base, new = _without_pattern(base, new)
    before, after = _estimate(base, between_runs), _estimate(new, between_runs)
    noise, observation = ("between runs", "run") if between_runs else ("within runs", "sample")
    shift, fewest = after.mean - before.mean, min(before.count, after.count)

    def judgement(verdict: str, reason: str, half_width: float | None = None, more: int = 0) -> Judgement:
        interval = None if half_width is None else (_percent(shift - half_width), _percent(shift + half_width))
        reason += f"; take about {counted(more, f'more {observation}')} a side" if more else ""
        return Judgement(
            verdict, math.exp(before.mean), math.exp(after.mean), _percent(shift), interval, noise, reason, more
        )

    known = [(side.variance, side.count) for side in (before, after) if side.variance is not None]
    if len(known) < (1 if between_runs else 2):
        return judgement("inconclusive", "too few samples to tell noise from change", more=LEAST_SAMPLES - fewest)
    if len(known) == 1:  # a lone run is taken to vary as the other side's runs do
        error, degrees = math.sqrt(known[0][0] * (1 / before.count + 1 / after.count)), known[0][1] - 1.0
    else:
        parts = [(max(spread, 1e-24) / count, count) for spread, count in known]
        error = math.sqrt(sum(part for part, _ in parts))
        degrees = error**4 / sum(part**2 / (count - 1) for part, count in parts)
    if paired and not between_runs:  # each side's residuals mirror the other's
        degrees = before.count - 1.0

    half_width = error * _t(1 - ALPHA / 2 / metrics, degrees)
    large = abs(_percent(shift)) >= 100 * threshold
    if large and abs(shift) > half_width:
        return judgement("regressed" if shift < 0 else "improved", "significant, and past the threshold", half_width)
    # Every metric must pass this test for the whole to be unchanged, so it needs no widening.
    worst = _percent(shift - error * _t(1 - ALPHA, degrees))
    if not large and worst > -100 * threshold:
        return judgement("unchanged", f"a drop of more than {max(-worst, 0):.1f}% is ruled out", half_width)
    margin = abs(shift) if large else max(shift - math.log1p(-threshold), threshold / 2)
    needed = _count_needed(fmean(spread for spread, _ in known), margin, ALPHA / 2 / metrics if large else ALPHA)
    return judgement("inconclusive", "the noise is too large", half_width, max(1, needed - fewest))


def _count_needed(spread: float, margin: float, alpha: float) -> int:
    """Observations a side that would resolve a difference of `margin` four times out of five."""
    count = 2
    while (
        count < _MOST_SAMPLES
        and math.sqrt(2 * spread / count) * (_t(1 - alpha, 2 * count - 2) + _t(_POWER, 2 * count - 2)) > margin
    ):
        count += max(1, count // 10)
    return count
