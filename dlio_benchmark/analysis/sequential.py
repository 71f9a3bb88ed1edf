"""The change between two sides that took turns, as an interval that may be looked at after every pair.

It is the confidence sequence of the t-test with a Gaussian mixture (Lindon and others, arXiv 2210.08589). The chance
that it ever misses the true change, over any number of looks, is at most alpha.
"""

import math
from collections.abc import Sequence
from statistics import fmean

from dlio_benchmark.analysis.verdict import ALPHA, Estimate

LEAST_PAIRS = 4

_PRECISION = 1.0  # of the mixture; it makes the interval tightest for changes about as large as the noise
_POWER_QUANTILE = 0.84  # of the normal distribution, at four out of five


def paired_estimate(pairs: Sequence[tuple[float, float]], metrics: int = 1) -> Estimate:
    """A pair is side A's value and side B's. The interval is widened for the number of `metrics` judged together."""
    logs = [(math.log(a), math.log(b)) for a, b in pairs]
    base, new, count = fmean(a for a, _ in logs), fmean(b for _, b in logs), len(logs)
    spread = math.sqrt(fmean((b - a - (new - base)) ** 2 for a, b in logs))
    weight = count + _PRECISION
    level = ((ALPHA / metrics) ** 2 * _PRECISION / weight) ** (1 / count)
    if count < LEAST_PAIRS or level * weight <= _PRECISION:
        return Estimate(base, new, "between pairs", count=count)
    half_width = spread * math.sqrt(weight * (1 - level) / (level * weight - _PRECISION))
    detectable = half_width + _POWER_QUANTILE * spread / math.sqrt(count)
    return Estimate(base, new, "between pairs", half_width, detectable, count)
