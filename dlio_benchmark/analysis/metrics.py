"""Which metrics to judge: every rate, or those that --metric names."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from dlio_benchmark.analysis.doubts import Policy
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.schema.section import Series

COSTS = ("time", "p50", "p99")  # each rate has these too, as NAME.time and so on; for them, lower is better

_OTHER_NAMES = {"checkpoint time": "checkpoint.write.time", "restore time": "checkpoint.read.time"}
_SYNONYMS = {"save": "write", "load": "read", "seconds": "time", "duration": "time"}
_FILLERS = ("latency", "rate")


@dataclass(frozen=True)
class Choice:
    name: str
    threshold_percent: float | None = None


@dataclass(frozen=True)
class Question:
    """What a comparison is to answer."""

    threshold_percent: float = 5.0
    choices: Sequence[Choice] = ()
    policy: Policy = field(default_factory=Policy)

    def thresholds(self, rates: Collection[str]) -> dict[str, float]:
        """By the name of each metric to judge, given the names of the rates that there are."""
        if not self.choices:
            return dict.fromkeys(rates, self.threshold_percent)
        return {
            name: choice.threshold_percent or self.threshold_percent
            for choice in self.choices
            for name in matching(choice.name, rates)
        }


def matching(wanted: str, rates: Collection[str]) -> list[str]:
    """A full name, or some of its words: `read` is every read rate, and `p99` every such latency."""
    costs = [f"{rate}.{cost}" for rate in rates for cost in COSTS]
    if wanted in (*rates, *costs):
        return [wanted]
    words = _words(_OTHER_NAMES.get(" ".join(_words(wanted)), wanted))
    is_cost = bool(set(words) & set(COSTS))
    is_vague = not words or ("latency" in wanted and not is_cost)
    if not is_vague and (found := [name for name in (costs if is_cost else rates) if set(words) <= set(_words(name))]):
        return found
    raise InputError(
        f"--metric {wanted} is none of the metrics here. Choose from {', '.join(rates)}, "
        f"or add .time, .p50 or .p99 to one of those."
    )


def metrics_of(run: Run) -> dict[str, Series]:
    """Its rates, and the costs that it recorded."""
    found = dict(run.series)
    for name, series in run.series.items():
        samples = {"time": series.durations_seconds}
        if (latency := series.phase.latency_seconds) and latency.p50:
            samples |= {"p50": [latency.p50], "p99": [latency.p99 or latency.p50]}
        for cost, values in samples.items():
            if values:
                own = replace(series, name=f"{name}.{cost}", unit="s", samples=values, durations_seconds=[])
                found[own.name] = replace(own, higher_is_better=False)
    return found


def _words(name: str) -> list[str]:
    return [_SYNONYMS.get(word, word) for word in re.findall(r"[^\W_]+", name.lower()) if word not in _FILLERS]
