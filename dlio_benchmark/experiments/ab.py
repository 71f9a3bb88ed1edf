"""Two set-ups, taken in turn until their difference is known. What drifts then drifts under both alike."""

import random
import secrets
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from dlio_benchmark.analysis.compare import CompareOptions, Comparison, compare
from dlio_benchmark.analysis.compare_output import progress_line
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.config.load import flatten
from dlio_benchmark.config.secrets import redact_command
from dlio_benchmark.errors import InputError
from dlio_benchmark.experiments.experiment import Budget, Experiment, first_free_number, single_sample
from dlio_benchmark.experiments.switch import SwitchCommands
from dlio_benchmark.results.schema.summary import Pair
from dlio_benchmark.runtime.request import Request


def prepare_sides(
    experiment: Experiment,
    requests: dict[str, Request],
    options: CompareOptions,
    switches: dict[str, str],
    on_each_host: bool,
) -> dict[str, Request]:
    """Refuse what cannot work, and shorten each side's request to one sample. `switches` has each side's command."""
    sides = {side: single_sample(request) for side, request in requests.items()}
    if lost := sorted(_differing_keys(requests) - _differing_keys(sides)):
        raise InputError(f"each side runs once, for one sample, so the sides cannot differ in {lost[0]}. Leave it out.")
    for request in sides.values():
        experiment.check(request, options)
    if switches:
        experiment.prepare_switch(SwitchCommands(switches, on_each_host, sides["a"].settings.run.stall_timeout))
    return sides


def take_turns(
    experiment: Experiment,
    sides: dict[str, Request],
    options: CompareOptions,
    budget: Budget,
    folder: Path,
    switches: dict[str, str],
    most_pairs: int | None = None,
    warms_up: bool = True,
) -> Comparison:
    """The runs go to `a/N` and `b/N` in the folder. `switches` has each side's command, to be recorded."""
    job_id, first = secrets.token_hex(8), first_free_number(folder / "a", folder / "b")
    recorded = _as_recorded(switches)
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
            runs[side].append(run(side, number, Pair(job_id, number, side, recorded.get(side))))
        comparison = compare(runs["a"], runs["b"], options)
        experiment.say(f"pair {number}: {progress_line(comparison)}")
        is_settled = all(metric.judgement.is_decided for metric in comparison.metrics)
        if is_settled or comparison.verdict == "regressed" or number == most_pairs or not budget.allows_another():
            break
    if comparison.verdict == "inconclusive" and not is_settled:
        comparison.warnings.append("The budget is spent. Raise --budget or --threshold, or choose fewer metrics.")
    return comparison


def orders(chance: random.Random) -> Iterator[str]:
    """Of each two pairs, each side goes first in one. A run of luck then cannot turn going first into a verdict."""
    while True:
        yield from chance.sample(["ab", "ba"], 2)


def _as_recorded(switches: dict[str, str]) -> dict[str, str]:
    """Two commands that differ only in what is hidden must still show as a change."""
    recorded = {side: redact_command(line) for side, line in switches.items()}
    if len(set(recorded.values())) < len(set(switches.values())):
        return {side: f"{line} (side {side.upper()})" for side, line in recorded.items()}
    return recorded


def _differing_keys(sides: dict[str, Request]) -> set[str]:
    a, b = (flatten(asdict(request.settings)) for request in sides.values())
    return {key for key in a if a[key] != b.get(key)}
