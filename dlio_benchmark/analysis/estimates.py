"""How much a metric's level changed, and how sure that is. docs/verdicts.md explains the method.

Samples are logarithms, signed so that higher is better. That makes a change a ratio, and tames the skew of timing
noise. An interval is widened for the number of `metrics` that are judged together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import add
from statistics import NormalDist, fmean, median
from typing import NamedTuple

from dlio_benchmark.extras import require

ALPHA = 0.05
POWER = 0.8

_STALL_DEVIATIONS, _LEAST_STALL = 5, math.log(1.05)  # below the median, by both
_LEAST_SAMPLES_FOR_STALLS = 10
_TWO_SPEEDS_SHARE = 0.2  # of the samples, that lie far from the median
_MAD_TO_DEVIATION = 1.4826

# A sitting's allowance for drift is the noise times a ratio, which grows with the noise up to a limit.
# The first of each pair holds with no second run to show any drift, and the second once that is measured.
_NOISE_OF_RATIO_1 = 0.012, 0.055
_MOST_DRIFT_RATIO = 3.0, 2.0
_LEAST_DRIFT = 0.003  # however steady a sitting was
_CHANCE_RATIO = 2  # a few runs' means can vary by this many times their expected variance, with no drift
_MEASURED_DEGREES = 4  # from which the drift between runs, or between sittings, counts as measured
_MANY_SITTINGS = 5  # on each side, of which only the best then count:
_BEST_SHARE, _LEAST_BEST = 0.4, 3
_MOST_LASTING_DRIFT = 0.02  # which sittings in a row share
_LEAST_DEGREES = {"between runs": 2, "within runs": 4}

_LEAST_PAIRS = 4
_PRECISION = 1.0  # of the mixture; it makes the interval tightest for changes about as large as the noise

Sitting = Sequence[Sequence[float]]  # the samples of each run
Side = Sequence[Sitting]


@dataclass(frozen=True)
class Estimate:
    base: float
    new: float
    noise: str  # where it was measured: "within runs", "between runs" or "between pairs"
    half_width: float | None = None  # of the interval of the change; None with too few samples
    detectable: float | None = None  # the change that would be found four times out of five
    count: int = 1  # of the independent observations on the smaller side
    change_of_all: float = 0  # where only the best sittings count, that of the mean of them all
    shift_deviation: float = 0  # of the move that runs which are yet to come may give the new level

    @property
    def change(self) -> float:
        return self.new - self.base


class Stalls(NamedTuple):
    """One side's."""

    samples: int
    lengths: list[float]  # of each, as the logarithm of its time over the usual time

    @property
    def added_time(self) -> float:
        """As a share of the time that the samples would have taken without them."""
        return sum(math.expm1(min(length, 100)) for length in self.lengths) / self.samples


class Split(NamedTuple):
    """A side with its stalls taken out."""

    side: Side
    stalls: Stalls | None  # None if the samples are too few to tell them


def split_stalls(base: Side, new: Side) -> tuple[Split, Split]:
    """A stall is a sample that is far slower than its own sitting's median, by the noise of both sides."""
    sittings = [[sample for run in sitting for sample in run] for side in (base, new) for sitting in side]
    gaps = [abs(sample - middle) for each in sittings if len(each) > 2 for middle in [median(each)] for sample in each]
    if len(gaps) < _LEAST_SAMPLES_FOR_STALLS:
        return Split(base, None), Split(new, None)
    cutoff = max(_STALL_DEVIATIONS * _MAD_TO_DEVIATION * median(gaps), _LEAST_STALL)
    (old, old_fast), (own, own_fast) = _split(base, cutoff), _split(new, cutoff)
    # Where both sides have two speeds, which of them is the median is luck. That is noise, and stays in the level.
    far = [
        fast + (len(side.stalls.lengths) / side.stalls.samples if side.stalls else 0)
        for side, fast in ((old, old_fast), (own, own_fast))
    ]
    if min(max(old_fast, own_fast), *far) >= _TWO_SPEEDS_SHARE:
        return Split(base, None), Split(new, None)
    return old, own


def _split(side: Side, cutoff: float) -> tuple[Split, float]:
    """It also gives the share of the samples that are far faster. Those count as if they were at the cutoff."""
    kept, lengths, count, fast = [], [], 0, 0
    for sitting in side:
        samples = sorted(sample for run in sitting for sample in run)
        middle, count = samples[len(samples) // 2], count + len(samples)
        lengths += [middle - sample for sample in samples if sample < middle - cutoff]
        fast += sum(sample > middle + cutoff for sample in samples)
        runs = ([min(sample, middle + cutoff) for sample in run if sample >= middle - cutoff] for run in sitting)
        kept.append([run for run in runs if run])
    return Split(kept, Stalls(count, lengths)), fast / count


def drifting_estimate(
    base: Side, new: Side | None, metrics: int = 1, patterned: bool = False, more_runs: tuple[int, int] = (0, 0)
) -> Estimate:
    """The change between two sides that ran one after the other. Each end of its interval holds at 1 - ALPHA.

    The runs of one sitting share a drift that no number of them averages away. With several sittings it is measured.
    Otherwise it is allowed for, by the noise and by the differences between the runs.

    To look ahead, each side is taken to get `more_runs` that are as noisy, and a new one may have none yet.
    """
    sides = [base, new] if new else [base]
    runs = [run for side in sides for sitting in side for run in sitting]
    run_means = [[list(map(fmean, sitting)) for sitting in side] for side in sides]
    sitting_means = [list(map(fmean, side)) for side in run_means]
    before, after = fmean(sitting_means[0]), fmean(sitting_means[-1])
    sittings = len(base), len(new) if new else 1
    if min(sittings) >= _MANY_SITTINGS:
        return _of_best_sittings(sitting_means, metrics, after - before)
    noise = "between runs" if len(runs) + sum(more_runs) > 2 else "within runs"

    of_samples = _unpatterned_spread(runs) if patterned and len(set(map(len, runs))) == 1 else _Spread.within(runs)
    of_runs = _Spread.within([sitting for side in run_means for sitting in side])
    of_sittings = _Spread.within(sitting_means)
    if of_samples.degrees + of_runs.degrees + of_sittings.degrees < _LEAST_DEGREES[noise]:
        return Estimate(before, after, noise)

    made = sum(map(len, base)), sum(map(len, new or ()))
    per_sitting, per_run = sum(1 / count for count in sittings), sum(1 / count for count in map(add, made, more_runs))
    run_degrees, of_one_mean = of_runs.degrees + sum(more_runs) - (not new), of_samples.variance / fmean(map(len, runs))
    run_drift = max(0, of_runs.variance - _CHANCE_RATIO * of_one_mean)
    ratio = _drift_ratio(math.sqrt(of_samples.variance + run_drift), run_degrees)
    # With one sample a sitting, there is no noise to scale an allowance from.
    unseen = max(0, 1 - of_sittings.degrees / _MEASURED_DEGREES) if of_samples.degrees + of_runs.degrees else 0
    allowance = max(ratio**2 * of_samples.variance, _LEAST_DRIFT**2)
    parts = [
        _Spread(unseen * (per_sitting * allowance + per_run * of_one_mean), of_samples.degrees or run_degrees or 1),
        _Spread(unseen * (per_sitting * max(1, ratio**2) + per_run) * run_drift, run_degrees),
        _Spread((1 - unseen) * per_sitting * of_sittings.variance, of_sittings.degrees),
    ]
    shift_variance = (of_one_mean + run_drift) * (1 / made[1] - 1 / (made[1] + more_runs[1])) if new else 0
    estimate = _estimate(before, after, noise, _combined(parts), metrics, min(sittings))
    return replace(estimate, shift_deviation=math.sqrt(shift_variance))


def _drift_ratio(noise: float, run_degrees: float) -> float:
    known = min(1, run_degrees / _MEASURED_DEGREES)
    scale, most = ((1 - known) * first + known * last for first, last in (_NOISE_OF_RATIO_1, _MOST_DRIFT_RATIO))
    return min(noise / scale, most)


def _of_best_sittings(sitting_means: list[list[float]], metrics: int, change_of_all: float) -> Estimate:
    """Other people's load only ever slows a sitting. The error of such a trimmed mean is Yuen's."""
    levels, variance, degrees = [], 0.0, 0
    for means in sitting_means:
        best = sorted(means)[-max(_LEAST_BEST, math.ceil(_BEST_SHARE * len(means))) :]
        levels.append(fmean(best))
        winsorised = _Spread.within([[max(mean, best[0]) for mean in means]])
        variance += winsorised.variance * winsorised.degrees / len(best) / (len(best) - 1)
        degrees += len(best) - 1
    spread = _Spread(variance + min(variance, _MOST_LASTING_DRIFT**2), degrees)
    estimate = _estimate(levels[0], levels[1], "between runs", spread, metrics, min(map(len, sitting_means)))
    return replace(estimate, change_of_all=change_of_all)


def _estimate(base: float, new: float, noise: str, spread: "_Spread", metrics: int, count: int) -> Estimate:
    require("compare", "comparing runs", "scipy")
    from scipy.special import stdtrit  # at a fifth of scipy.stats' import time

    error = math.sqrt(spread.variance)
    half_width = error * float(stdtrit(spread.degrees, 1 - ALPHA / metrics))
    detectable = half_width + error * float(stdtrit(spread.degrees, POWER))
    return Estimate(base, new, noise, half_width, detectable, count)


def paired_estimate(pairs: Sequence[tuple[float, float]], metrics: int = 1) -> Estimate:
    """The change between two sides that took turns, as an interval that may be looked at after every pair.

    It is the confidence sequence of the t-test with a Gaussian mixture (Lindon and others, arXiv 2210.08589). The
    chance that it ever misses the true change, over any number of looks, is at most alpha. A pair is A's value and B's.
    """
    base, new, count = fmean(a for a, _ in pairs), fmean(b for _, b in pairs), len(pairs)
    spread = math.sqrt(fmean((b - a - (new - base)) ** 2 for a, b in pairs))
    weight = count + _PRECISION
    level = ((ALPHA / metrics) ** 2 * _PRECISION / weight) ** (1 / count)
    if count < _LEAST_PAIRS or level * weight <= _PRECISION:
        return Estimate(base, new, "between pairs", count=count)
    half_width = spread * math.sqrt(weight * (1 - level) / (level * weight - _PRECISION))
    detectable = half_width + NormalDist().inv_cdf(POWER) * spread / math.sqrt(count)
    return Estimate(base, new, "between pairs", half_width, detectable, count)


def split_paired_stalls(pairs: list[tuple[float, float]]) -> tuple[list[tuple[float, float]], Split, Split]:
    """The pairs in which neither side stalled, and each side's stalls."""
    a, b = split_stalls([[[a for a, _ in pairs]]], [[[b for _, b in pairs]]])
    least_a, least_b = min(a.side[0][0]), min(b.side[0][0])
    return [pair for pair in pairs if pair[0] >= least_a and pair[1] >= least_b] or pairs, a, b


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


def _unpatterned_spread(runs: Sequence[Sequence[float]]) -> _Spread:
    """For runs whose samples differ by design, such as a chain's: what they share at each position is no noise."""
    centred = [[sample - mean for sample in run] for run, mean in zip(runs, map(fmean, runs), strict=True)]
    by_position = _Spread.within(list(zip(*centred, strict=True)))
    degrees = (len(runs) - 1) * (len(runs[0]) - 1)
    return _Spread(by_position.variance * by_position.degrees / max(1, degrees), degrees)


def _combined(parts: list[_Spread]) -> _Spread:
    """With the degrees of freedom by Satterthwaite's rule."""
    total = sum(part.variance for part in parts)
    uncertainty = sum((part.variance / total) ** 2 / part.degrees for part in parts if part.variance)
    return _Spread(total, 1 / uncertainty if uncertainty else 1)
