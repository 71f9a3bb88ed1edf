"""What an estimate of the level, or two sides' stalls, allow one to say."""

import math
from dataclasses import dataclass, replace

from dlio_benchmark.analysis.estimates import ALPHA, Estimate, Stalls, paired_estimate
from dlio_benchmark.units import counted

_OPEN_RISE = 5  # thresholds' worth of stall time, which does not pass even where the stalls are too few to prove it
_LEEWAY = 2  # deviations, by which further runs may yet move a level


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

    def score(self, sample: float) -> float:
        """As the estimates take it."""
        return self.sign * math.log(sample)

    def value(self, score: float) -> float:
        return math.exp(self.sign * score)

    def percent(self, gain: float) -> float:
        """The change of the metric itself."""
        return 100 * math.expm1(min(self.sign * gain, 100))

    def loss_text(self, loss: float) -> str:
        return f"a {'drop' if self.higher_is_better else 'rise'} of {abs(self.percent(-loss)):.3g}%"


@dataclass(frozen=True)
class Judgement:
    verdict: str
    base: float  # the levels; for stalls, the percent that they add to the time
    new: float
    change_percent: float
    interval_percent: tuple[float, float] | None
    noise: str
    reason: str
    threshold_percent: float
    detectable_percent: float | None
    more_samples: int  # independent ones for each side: pairs, or runs that are hours apart

    @property
    def is_decided(self) -> bool:
        """A loss is ruled out sooner than a gain or more stalls are shown, so what looks like those gets more runs."""
        may_have_changed = abs(self.change_percent) >= self.threshold_percent
        return self.verdict != "inconclusive" and not (self.verdict == "unchanged" and may_have_changed)


def judge(estimate: Estimate, goal: Goal) -> Judgement:
    verdict, reason = _verdict(estimate, goal)
    change, width = estimate.change, estimate.half_width
    ends = None if width is None else sorted(map(goal.percent, (change - width, change + width)))
    return Judgement(
        verdict,
        goal.value(estimate.base),
        goal.value(estimate.new),
        goal.percent(change),
        (ends[0], ends[1]) if ends else None,
        estimate.noise,
        reason,
        goal.threshold_percent,
        None if width is None else abs(goal.percent(-_detectable_loss(estimate, goal))),
        _more_needed(estimate, goal) if verdict == "inconclusive" else 0,
    )


def verdicts_in_reach(projected: Estimate, goal: Goal) -> set[str]:
    """Of an estimate that counts on more runs, which may move the new level either way."""
    shifts = (-_LEEWAY * projected.shift_deviation, 0, _LEEWAY * projected.shift_deviation)
    return {_verdict(replace(projected, new=projected.new + shift), goal)[0] for shift in shifts}


def judge_stalls(base: Stalls, new: Stalls, threshold_percent: float, is_paired: bool) -> Judgement:
    """They regress if they are more or longer than chance allows, and add the threshold to the time."""
    goal, rise = (
        Goal(threshold_percent, higher_is_better=False),
        math.log1p(new.added_time) - math.log1p(base.added_time),
    )
    counts = " before, and ".join(f"{len(side.lengths):,} of {counted(side.samples, 'sample')}" for side in (base, new))
    verdict, finding = (
        "unchanged",
        "which is within chance" if rise >= goal.least_loss else "which adds too little to matter",
    )
    test = _paired_excess if is_paired else _excess
    if rise >= goal.least_loss and (how := test(base, new)):
        verdict, finding = "regressed", f"so they are {how}"
    elif -rise >= goal.least_gain and (how := test(new, base)):
        verdict, finding = "improved", f"so they were {how}"
    elif rise >= _OPEN_RISE * goal.least_loss:
        verdict, finding = "inconclusive", "which costs much time, but is too few to tell from chance"
    return Judgement(
        verdict,
        100 * base.added_time,
        100 * new.added_time,
        goal.percent(-rise),
        None,
        "between pairs" if is_paired else "within runs",
        f"{counts.replace(' before', ' stalled before')} now, {finding}",
        threshold_percent,
        None,
        2 if verdict == "inconclusive" else 0,
    )


def _excess(base: Stalls, new: Stalls) -> str | None:
    """By Fisher's test with a mid-p value for the counts, and Mann and Whitney's for the lengths."""
    from scipy.stats import hypergeom, mannwhitneyu

    count = len(new.lengths)
    by_chance = hypergeom(base.samples + new.samples, len(base.lengths) + count, new.samples)
    if by_chance.sf(count) + by_chance.pmf(count) / 2 < ALPHA:
        return "more frequent"
    if base.lengths and mannwhitneyu(new.lengths, base.lengths, alternative="greater").pvalue < ALPHA:
        return "longer"
    return None


def _paired_excess(a: Stalls, b: Stalls) -> str | None:
    """Both tests may be looked at after every pair. That of the counts is the Bayes factor against a fair coin."""
    heads, tails = len(b.lengths), len(a.lengths)
    log_beta = math.lgamma(heads + 0.5) + math.lgamma(tails + 0.5) - math.lgamma(heads + tails + 1)
    if heads > tails and (heads + tails) * math.log(2) + log_beta - math.log(math.pi) > -math.log(ALPHA):
        return "more frequent"
    if pairs := list(zip(a.lengths, b.lengths, strict=False)):
        lengths = paired_estimate(pairs)
        if lengths.half_width is not None and lengths.change > lengths.half_width:
            return "longer"
    return None


def _detectable_loss(estimate: Estimate, goal: Goal) -> float:
    return max(estimate.detectable or 0, goal.least_loss)


def _verdict(estimate: Estimate, goal: Goal) -> tuple[str, str]:
    """Every verdict rests on the one interval that is shown."""
    gain, width = estimate.change, estimate.half_width
    if width is None:
        return "inconclusive", "too few samples to tell noise from change"
    if gain <= -goal.least_loss and gain + width < 0:
        return "regressed", "significant, and past the threshold"
    if gain - width <= -goal.least_loss:
        return "inconclusive", f"these runs could have detected {goal.loss_text(_detectable_loss(estimate, goal))}"
    if estimate.change_of_all <= -goal.least_loss:
        return (
            "inconclusive",
            f"the best sittings held, but all together show {goal.loss_text(-estimate.change_of_all)}",
        )
    if gain >= goal.least_gain and gain - width > 0:
        return "improved", "significant, and past the threshold"
    return "unchanged", f"{goal.loss_text(goal.least_loss)} is ruled out"


def _more_needed(estimate: Estimate, goal: Goal) -> int:
    """An interval narrows with the root of the count."""
    if estimate.detectable is None:
        return 2
    gain = estimate.change
    margin = -gain if gain <= -goal.least_loss else max(gain + goal.least_loss, goal.least_loss / 2)
    return max(1, math.ceil(estimate.count * (estimate.detectable / margin) ** 2) - estimate.count)
