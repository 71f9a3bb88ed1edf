"""A baseline's workload, run again until it is known whether the storage got worse."""

import itertools
from pathlib import Path

from dlio_benchmark.analysis.compare import CompareOptions, Comparison, compare
from dlio_benchmark.analysis.compare_output import progress_line
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.experiments.experiment import Budget, Experiment, first_free_number
from dlio_benchmark.runtime.request import Request

_MOST_RUNS = 10  # past this, the allowance for drift is all that is left of the interval


def run_against(
    experiment: Experiment,
    baseline: list[Run],
    request: Request,
    question: CompareOptions,
    budget: Budget,
    folder: Path,
) -> tuple[Comparison, int]:
    """It also returns the number of runs, which go to numbered folders."""
    runs = []
    for number in itertools.count(first_free_number(folder)):
        runs.append(experiment.run(request, folder / str(number)))
        comparison = compare(baseline, runs, question)
        experiment.say(f"run {len(runs)}: {progress_line(comparison)}")
        # More runs narrow an interval, but they lift no doubt.
        is_settled = all(metric.judgement.verdict != "inconclusive" for metric in comparison.metrics)
        if is_settled or comparison.verdict == "regressed" or len(runs) == _MOST_RUNS or not budget.allows_another():
            break
    return comparison, len(runs)
