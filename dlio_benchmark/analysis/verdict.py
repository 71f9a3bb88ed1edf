"""From an estimate of one metric's change to a verdict. `drift.py` and `sequential.py` make the estimates.

All of them work on logarithms, which make a change a ratio and tame the skew that timing noise has.
"""

import math
from dataclasses import dataclass

ALPHA = 0.05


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


def percent(log_ratio: float) -> float:
    return 100 * math.expm1(min(log_ratio, 100))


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
        None if width is None else abs(percent(-goal.sign * detectable_loss(estimate, goal))),
        _more_needed(estimate, goal) if verdict == "inconclusive" else 0,
    )


def detectable_loss(estimate: Estimate, goal: Goal) -> float:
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
    return "inconclusive", f"these runs could have detected {goal.loss_text(detectable_loss(estimate, goal))}"


def _more_needed(estimate: Estimate, goal: Goal) -> int:
    """An interval narrows with the root of the count."""
    if estimate.detectable is None:
        return 2
    gain = goal.sign * estimate.change
    margin = -gain if gain <= -goal.least_loss else max(gain + goal.least_loss, goal.least_loss / 2)
    return max(1, math.ceil(estimate.count * (estimate.detectable / margin) ** 2) - estimate.count)
