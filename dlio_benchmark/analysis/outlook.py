"""What runs that have not been made could show: against a baseline, or on top of an open comparison."""

from typing import NamedTuple

from dlio_benchmark.analysis.compare import STALLS, CompareOptions, Comparison, by_name, level_sides
from dlio_benchmark.analysis.estimates import drifting_estimate
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.verdict import Goal, verdicts_in_reach

USUAL_RUNS = 3  # of a gate

_HOPELESS_PERCENT = 95
_NOISE_MARGIN = 1.3


class Outlook(NamedTuple):
    """For a gate of the usual length, on storage that is as noisy as it was in the baseline."""

    name: str
    goal: Goal
    detectable_percent: float | None  # the loss that it would find four times out of five

    @property
    def is_enough(self) -> bool:
        """Then it also rules the threshold out, as often, if nothing has changed."""
        return self.detectable_percent is not None and self.detectable_percent <= self.goal.threshold_percent

    @property
    def may_be_enough(self) -> bool:
        """The noise of a few runs is itself uncertain."""
        return (self.detectable_percent or 0) <= _NOISE_MARGIN * self.goal.threshold_percent

    def __str__(self) -> str:
        loss, kind = self.detectable_percent, "drop" if self.goal.higher_is_better else "rise"
        if loss is None:
            return f"{self.name}: the baseline has too few samples to detect any {kind}."
        if loss >= _HOPELESS_PERCENT and self.goal.higher_is_better:
            return f"{self.name}: the baseline is too noisy to detect any {kind}."
        settles = "which settles" if self.is_enough else "so it may not settle"
        return (
            f"{self.name}: the baseline can detect a {kind} of about {loss:.{0 if loss >= 10 else 1}f}%, "
            f"{settles} a threshold of {self.goal.threshold_percent:g}%."
        )


def outlooks(baseline: list[Run], options: CompareOptions, more_runs: int = 0) -> list[Outlook]:
    """For each level that would be judged. The baseline is taken to get `more_runs` first."""
    measured, found = by_name(baseline), []
    thresholds = options.thresholds(list(dict.fromkeys(name for run in baseline for name in run.series)))
    for name in (names := [name for name in thresholds if name in measured]):
        series = measured[name][0][1]
        goal, (side, _) = Goal(thresholds[name], series.higher_is_better), level_sides(measured[name], measured[name])
        estimate = drifting_estimate(side, None, len(names), not series.is_storage_rate, (more_runs, USUAL_RUNS))
        loss = None if estimate.detectable is None else abs(goal.percent(-estimate.detectable))
        found.append(Outlook(name, goal, loss))
    return found


def outlook_lines(every: list[Outlook]) -> list[str]:
    lines = list(map(str, every))
    if not all(outlook.is_enough for outlook in every):
        lines.append(
            "To see smaller changes, record it again hours later, so that its drift is measured; take more samples "
            "a run, or longer ones; or use dlio ab."
        )
    return lines


def can_be_decided(base: list[Run], new: list[Run], comparison: Comparison, more_runs: int) -> bool:
    """Whether that many more new runs could make a metric regress, or make all of them pass."""
    before, after = by_name(base), by_name(new)
    levels, in_reach = [metric for metric in comparison.metrics if not metric.name.endswith(STALLS)], []
    for metric in levels:
        sides, is_patterned = (
            level_sides(before[metric.name], after[metric.name]),
            not before[metric.name][0][1].is_storage_rate,
        )
        projected = drifting_estimate(*sides, len(levels), is_patterned, (0, more_runs))
        in_reach.append({"regressed"} if projected.half_width is None else verdicts_in_reach(projected, metric.goal))
    has_open_stalls = any(
        metric.judgement.verdict == "inconclusive" for metric in comparison.metrics if metric not in levels
    )
    can_regress = has_open_stalls or any("regressed" in each for each in in_reach)
    return more_runs > 0 and (can_regress or all(each != {"inconclusive"} for each in in_reach))
