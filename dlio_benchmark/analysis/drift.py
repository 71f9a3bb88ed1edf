"""The change between two sides that ran one after the other, with an allowance for drift.

Storage drifts over minutes, so the runs of one sitting share an error that no number of them averages away. That
error cannot be seen within the sitting, so it is taken to be in proportion to the noise that can. Where a side has
several sittings, the drift between them takes over from that allowance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from dlio_benchmark.analysis.verdict import ALPHA, Estimate
from dlio_benchmark.extras import require

SITTING_SECONDS = 3600

_DRIFT_RATIO = 1.4  # the deviation of a sitting's mean, over that of one sample
_ALLOWANCE_WEIGHT = 2  # it counts as much as this many sittings
_LEAST_DEGREES = {"between runs": 2, "within runs": 4}
_POWER = 0.8

Sitting = Sequence[Sequence[float]]  # the samples of each run
Side = Sequence[Sitting]


@dataclass(frozen=True)
class _Spread:
    variance: float
    degrees: float

    @classmethod
    def within(cls, groups: Sequence[Sequence[float]]) -> "_Spread":
        degrees = sum(len(group) - 1 for group in groups)
        squares = sum((len(group) - 1) * variance(group) for group in groups if len(group) > 1)
        return cls(squares / max(1, degrees), degrees)


def drifting_estimate(base: Side, new: Side, metrics: int = 1, patterned: bool = False) -> Estimate:
    """The interval is widened for the number of `metrics` judged together."""
    sides = [[[list(map(math.log, run)) for run in sitting] for sitting in side] for side in (base, new)]
    runs = [run for side in sides for sitting in side for run in sitting]
    run_means = [[list(map(fmean, sitting)) for sitting in side] for side in sides]
    sitting_means = [list(map(fmean, side)) for side in run_means]
    before, after = map(fmean, sitting_means)
    noise = "between runs" if len(runs) > 2 else "within runs"

    of_samples = _unpatterned_spread(runs) if patterned and len(set(map(len, runs))) == 1 else _Spread.within(runs)
    of_runs = _Spread.within([sitting for side in run_means for sitting in side])
    of_sittings = _Spread.within(sitting_means)
    if of_samples.degrees + of_runs.degrees + of_sittings.degrees < _LEAST_DEGREES[noise]:
        return Estimate(before, after, noise)

    per_sitting = sum(1 / len(side) for side in sides)
    per_run = sum(1 / sum(map(len, side)) for side in sides)
    # With one sample a sitting, there is no noise to scale an allowance from.
    weight = _ALLOWANCE_WEIGHT if of_samples.degrees + of_runs.degrees else 0
    seen_share = of_sittings.degrees / (of_sittings.degrees + weight)
    allowance = (1 - seen_share) * _DRIFT_RATIO**2 * per_sitting
    parts = [
        _Spread(allowance * of_samples.variance, of_samples.degrees),
        _Spread((allowance + (1 - seen_share) * per_run) * of_runs.variance, of_runs.degrees),
        _Spread(seen_share * per_sitting * of_sittings.variance, of_sittings.degrees),
    ]
    error, degrees = _combined(parts)
    half_width = error * _t_quantile(1 - ALPHA / 2 / metrics, degrees)
    detectable = half_width + error * _t_quantile(_POWER, degrees)
    return Estimate(before, after, noise, half_width, detectable, min(map(len, sides)))


def _unpatterned_spread(runs: list[list[float]]) -> _Spread:
    """For runs whose samples differ by design, such as a chain's: what they share at each position is no noise."""
    centred = [[sample - mean for sample in run] for run, mean in zip(runs, map(fmean, runs), strict=True)]
    by_position = _Spread.within(list(zip(*centred, strict=True)))
    degrees = (len(runs) - 1) * (len(runs[0]) - 1)
    return _Spread(by_position.variance * by_position.degrees / max(1, degrees), degrees)


def _combined(parts: list[_Spread]) -> tuple[float, float]:
    """The standard error, and its degrees of freedom by Satterthwaite's rule."""
    total = sum(part.variance for part in parts)
    uncertainty = sum((part.variance / total) ** 2 / part.degrees for part in parts if part.variance)
    return math.sqrt(total), 1 / uncertainty if uncertainty else 1


def _t_quantile(probability: float, degrees: float) -> float:
    require("compare", "comparing runs", "scipy")
    from scipy.special import stdtrit  # at a fifth of scipy.stats' import time

    return float(stdtrit(degrees, probability))
