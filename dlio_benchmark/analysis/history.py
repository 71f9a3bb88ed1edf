"""The steps in a history of runs: when a metric changed, by how much, and what else changed then."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import ruptures

from dlio_benchmark.analysis.changes import Change, changes_between
from dlio_benchmark.analysis.compare import Measured, unpaired_estimate
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.verdict import Goal, Judgement, judge

_LEAST_RUNS = 2  # at one level; a single run that stands out is no step
_MOST_POSITIONS = 500
_MAD_TO_DEVIATION = 1.4826
_LEAST_NOISE = 1e-3


@dataclass(frozen=True)
class Step:
    metric: str
    unit: str
    index: int  # of the first run at the new level
    run: Run
    judgement: Judgement
    changes: list[Change]  # since the run before


def steps_in(history: Measured, threshold_percent: float) -> Iterator[Step]:
    """PELT proposes the steps. One stays only if `compare` would call the levels on its two sides different."""
    edges = [0, *_proposed_ends(history)]
    while len(edges) > 2:
        found = [
            judge(unpaired_estimate(history[start:middle], history[middle:end], len(history)), Goal(threshold_percent))
            for start, middle, end in zip(edges, edges[1:], edges[2:], strict=False)
        ]
        if doubtful := [at for at, step in enumerate(found) if step.verdict not in ("regressed", "improved")]:
            del edges[1 + min(doubtful, key=lambda at: abs(found[at].change_percent))]
            continue
        for index, judgement in zip(edges[1:], found, strict=False):
            (previous, _), (run, series) = history[index - 1 : index + 1]
            yield Step(series.name, series.unit, index, run, judgement, changes_between([previous], [run]))
        return


def _proposed_ends(history: Measured) -> list[int]:
    if len(history) < 2 * _LEAST_RUNS:
        return [len(history)]
    levels = np.array([np.log(series.samples).mean() for _, series in history])
    jumps = [abs(later - earlier) for earlier, later in itertools.pairwise(levels)]
    noise = max(_MAD_TO_DEVIATION * float(np.median(jumps)) / math.sqrt(2), _LEAST_NOISE)
    search = ruptures.Pelt("l1", min_size=_LEAST_RUNS, jump=math.ceil(len(history) / _MOST_POSITIONS))
    return list(search.fit_predict(levels, pen=noise * math.log(len(history))))
