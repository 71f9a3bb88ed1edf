"""From samples to a verdict on one metric: the estimate of its change, and what that interval allows one to say.

Estimates work on logarithms, which make a change a ratio and tame the skew that timing noise has. An interval is
widened for the number of `metrics` that are judged together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from dlio_benchmark.extras import require

SITTING_SECONDS = 3600  # runs that start within this time are one sitting

_ALPHA = 0.05

_DRIFT_RATIO = 1.4  # the deviation of a sitting's mean, over that of one sample
_ALLOWANCE_WEIGHT = 2  # it counts as much as this many sittings
_LEAST_DEGREES = {"between runs": 2, "within runs": 4}
_POWER = 0.8

_LEAST_PAIRS = 4
_PRECISION = 1.0  # of the mixture; it makes the interval tightest for changes about as large as the noise
_POWER_QUANTILE = 0.84  # of the normal distribution, at four out of five

Sitting = Sequence[Sequence[float]]  # the samples of each run
Side = Sequence[Sitting]


@dataclass(frozen=True)
class Goal:
    threshold_percent: float  # the least change that matters
    higher_is_better: bool = True

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1

    @property
    def least_loss(self) -> float:
        """As a positive logarithm. So is `least_gain`."""
        return abs(math.log1p(-self.sign * self.threshold_percent / 100))

    @property
    def least_gain(self) -> float:
        return abs(math.log1p(self.sign * self.threshold_percent / 100))

    def loss_text(self, loss: float) -> str:
        return f"a {'drop' if self.higher_is_better else 'rise'} of {abs(percent(-self.sign * loss)):.3g}%"


@dataclass(frozen=True)
class Estimate:
    """Each figure is a logarithm."""

    base: float
    new: float
    noise: str  # where it was measured: "within runs", "between runs" or "between pairs"
    half_width: float | None = None  # of the interval of the change; None with too few samples
    detectable: float | None = None  # the change that would be found four times out of five
    count: int = 1  # of the independent observations on the smaller side

    @property
    def change(self) -> float:
        return self.new - self.base


@dataclass(frozen=True)
class Judgement:
    verdict: str
    base: float  # geometric means
    new: float
    change_percent: float
    interval_percent: tuple[float, float] | None
    noise: str
    reason: str
    threshold_percent: float
    detectable_percent: float | None
    more_samples: int  # independent ones for each side: pairs, or runs that are hours apart


def drifting_estimate(base: Side, new: Side, metrics: int = 1, patterned: bool = False) -> Estimate:
    """The change between two sides that ran one after the other, with an allowance for drift.

    Storage drifts over minutes, so the runs of one sitting share an error that no number of them averages away. That
    error cannot be seen within the sitting, so it is taken to be in proportion to the noise that can. Where a side has
    several sittings, the drift between them takes over from that allowance.
    """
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
    half_width = error * _t_quantile(1 - _ALPHA / 2 / metrics, degrees)
    detectable = half_width + error * _t_quantile(_POWER, degrees)
    return Estimate(before, after, noise, half_width, detectable, min(map(len, sides)))


def paired_estimate(pairs: Sequence[tuple[float, float]], metrics: int = 1) -> Estimate:
    """The change between two sides that took turns, as an interval that may be looked at after every pair.

    It is the confidence sequence of the t-test with a Gaussian mixture (Lindon and others, arXiv 2210.08589). The
    chance that it ever misses the true change, over any number of looks, is at most alpha. A pair is A's value and B's.
    """
    logs = [(math.log(a), math.log(b)) for a, b in pairs]
    base, new, count = fmean(a for a, _ in logs), fmean(b for _, b in logs), len(logs)
    spread = math.sqrt(fmean((b - a - (new - base)) ** 2 for a, b in logs))
    weight = count + _PRECISION
    level = ((_ALPHA / metrics) ** 2 * _PRECISION / weight) ** (1 / count)
    if count < _LEAST_PAIRS or level * weight <= _PRECISION:
        return Estimate(base, new, "between pairs", count=count)
    half_width = spread * math.sqrt(weight * (1 - level) / (level * weight - _PRECISION))
    detectable = half_width + _POWER_QUANTILE * spread / math.sqrt(count)
    return Estimate(base, new, "between pairs", half_width, detectable, count)


def judge(estimate: Estimate, goal: Goal) -> Judgement:
    verdict, reason = _verdict(estimate, goal)
    change, width = estimate.change, estimate.half_width
    return Judgement(
        verdict,
        math.exp(estimate.base),
        math.exp(estimate.new),
        percent(change),
        None if width is None else (percent(change - width), percent(change + width)),
        estimate.noise,
        reason,
        goal.threshold_percent,
        None if width is None else abs(percent(-goal.sign * _detectable_loss(estimate, goal))),
        _more_needed(estimate, goal) if verdict == "inconclusive" else 0,
    )


def percent(log_ratio: float) -> float:
    return 100 * math.expm1(min(log_ratio, 100))


def _detectable_loss(estimate: Estimate, goal: Goal) -> float:
    return max(estimate.detectable or 0, goal.least_loss)


def _verdict(estimate: Estimate, goal: Goal) -> tuple[str, str]:
    """Every verdict rests on the one interval that is shown."""
    gain, width = goal.sign * estimate.change, estimate.half_width
    if width is None:
        return "inconclusive", "too few samples to tell noise from change"
    if gain <= -goal.least_loss and gain + width < 0:
        return "regressed", "significant, and past the threshold"
    if gain >= goal.least_gain and gain - width > 0:
        return "improved", "significant, and past the threshold"
    if gain - width > -goal.least_loss:
        return "unchanged", f"{goal.loss_text(goal.least_loss)} is ruled out"
    return "inconclusive", f"these runs could have detected {goal.loss_text(_detectable_loss(estimate, goal))}"


def _more_needed(estimate: Estimate, goal: Goal) -> int:
    """An interval narrows with the root of the count."""
    if estimate.detectable is None:
        return 2
    gain = goal.sign * estimate.change
    margin = -gain if gain <= -goal.least_loss else max(gain + goal.least_loss, goal.least_loss / 2)
    return max(1, math.ceil(estimate.count * (estimate.detectable / margin) ** 2) - estimate.count)


@dataclass(frozen=True)
class _Spread:
    variance: float
    degrees: float

    @classmethod
    def within(cls, groups: Sequence[Sequence[float]]) -> "_Spread":
        degrees = sum(len(group) - 1 for group in groups)
        means = map(fmean, groups)  # statistics.variance works in fractions, which is many times slower
        squares = math.fsum((value - mean) ** 2 for group, mean in zip(groups, means, strict=True) for value in group)
        return cls(squares / max(1, degrees), degrees)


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
