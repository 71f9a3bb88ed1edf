"""A race between candidate settings: all take turns, and after each round the slower ones drop out."""

import math
import random
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean

from dlio_benchmark.analysis.compare_output import amount
from dlio_benchmark.analysis.metrics import metrics_of
from dlio_benchmark.config.secrets import redact_arguments, redact_settings
from dlio_benchmark.experiments.experiment import Budget, Experiment, first_free_number
from dlio_benchmark.results.schema.phases import Trust
from dlio_benchmark.results.schema.section import Series
from dlio_benchmark.results.schema.summary import Sweep
from dlio_benchmark.runtime.request import Request

_MOST_ROUNDS = 5
_CLEAR_LOSS = 0.7  # of the best, in the first round; the gap that counts as clear shrinks as the samples add up
_KEPT_SHARE = 1 / 3
_FINALISTS = 3


@dataclass
class Candidate:
    values: dict[str, str]  # by key, with no `workload.`
    request: Request
    allowed: Collection[str] = ()  # the reasons that --allow waives
    measured: list[Series] = field(default_factory=list)

    @property
    def overrides(self) -> list[str]:
        return [f"workload.{key}={value}" for key, value in self.values.items()]

    @property
    def level(self) -> float:
        return geometric_mean(geometric_mean(series.samples) for series in self.measured)

    @property
    def score(self) -> float:
        return self.level if self.measured[0].higher_is_better else 1 / self.level

    @property
    def is_refuted(self) -> bool:
        return any(is_refuted(series.trust, self.allowed) for series in self.measured)


def is_refuted(trust: Trust, allowed: Collection[str]) -> bool:
    return trust.level == "refuted" and not set(trust.reasons) <= set(allowed)


def race(
    experiment: Experiment, candidates: list[Candidate], metric: str, budget: Budget, folder: Path
) -> Candidate | None:
    """None if every figure is refuted. The order is random in each round, so that drift favours none."""
    sweep_id, runners = secrets.token_hex(8), list(candidates)
    for round_number in range(1, _MOST_ROUNDS + 1):
        for candidate in random.sample(runners, len(runners)):
            sweep = Sweep(sweep_id, candidates.index(candidate), redact_settings(candidate.values))
            run = experiment.run(replace(candidate.request, sweep=sweep), folder / str(first_free_number(folder)))
            if series := metrics_of(run).get(metric):
                candidate.measured.append(series)
                figure = amount(geometric_mean(series.samples), series.unit)
                experiment.say(
                    f"round {round_number}: {figure}, {series.trust.level}: "
                    + " ".join(redact_arguments(candidate.overrides))
                )
            if not budget.allows_another():
                return next(iter(_ranked(runners)), None)
        runners = _survivors(_ranked(runners), round_number)
        if len(runners) <= 1:
            break
    return next(iter(runners), None)


def _ranked(runners: list[Candidate]) -> list[Candidate]:
    sound = [candidate for candidate in runners if candidate.measured and not candidate.is_refuted]
    return sorted(sound, key=lambda candidate: -candidate.score)


def _survivors(ranked: list[Candidate], rounds: int) -> list[Candidate]:
    if not ranked:
        return []
    least_score = ranked[0].score * _CLEAR_LOSS ** (1 / rounds)
    most = max(_FINALISTS, math.ceil(_KEPT_SHARE * len(ranked)))
    return [candidate for candidate in ranked[:most] if candidate.score >= least_score]
