"""Two set-ups, taken in turn until their difference is known. What drifts then drifts under both alike."""

import random
import secrets
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from dlio_benchmark.analysis.compare import CompareOptions, Comparison, compare
from dlio_benchmark.analysis.compare_output import progress_line
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.verdict import Goal, Judgement
from dlio_benchmark.experiments.experiment import Budget, Experiment, first_free_number
from dlio_benchmark.results.schema.summary import Pair
from dlio_benchmark.runtime.request import Request


def orders(chance: random.Random) -> Iterator[str]:
    """Of each two pairs, each side goes first in one. A run of luck then cannot turn going first into a verdict."""
    while True:
        yield from chance.sample(["ab", "ba"], 2)


def is_decided(judgement: Judgement, goal: Goal) -> bool:
    """A drop is ruled out before a gain is established, so what looks like a gain is given more pairs."""
    looks_better = goal.sign * judgement.change_percent >= goal.threshold_percent
    return judgement.verdict != "inconclusive" and not (judgement.verdict == "unchanged" and looks_better)


def take_turns(
    experiment: Experiment,
    sides: dict[str, Request],
    question: CompareOptions,
    budget: Budget,
    folder: Path,
    switches: dict[str, str],
    most_pairs: int | None = None,
    warms_up: bool = True,
) -> Comparison:
    """The runs go to `a/N` and `b/N` in the folder. `switches` has each side's command, to be recorded."""
    job_id, first = secrets.token_hex(8), first_free_number(folder / "a", folder / "b")
    runs: dict[str, list[Run]] = {"a": [], "b": []}

    def run(side: str, number: int, pair: Pair | None) -> Run:
        experiment.switch_to(side)
        return experiment.run(replace(sides[side], pair=pair), folder / side / str(first + number - 1))

    if warms_up:
        experiment.say("warming up")
        for side in "ab":
            run(side, 1, None)  # the first pair moves these results aside
    budget.allows_another()
    for number, order in enumerate(orders(random.SystemRandom()), start=1):
        for side in order:
            runs[side].append(run(side, number, Pair(job_id, number, side, switches.get(side))))
        comparison = compare(runs["a"], runs["b"], question)
        experiment.say(f"pair {number}: {progress_line(comparison)}")
        is_settled = all(is_decided(metric.judgement, metric.goal) for metric in comparison.metrics)
        if is_settled or comparison.verdict == "regressed" or number == most_pairs or not budget.allows_another():
            break
    if comparison.verdict == "inconclusive" and not is_settled:
        comparison.warnings.append("The budget is spent. Raise --budget or --threshold, or choose fewer metrics.")
    return comparison
