"""A baseline's workload, run again until it is known whether the storage got worse."""

import itertools
from pathlib import Path

from dlio_benchmark.analysis.compare import CompareOptions, Comparison, compare, mixed_settings
from dlio_benchmark.analysis.compare_output import progress_line
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.errors import InputError
from dlio_benchmark.experiments.experiment import Budget, Experiment, first_free_number
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.units import counted

_MOST_RUNS = 10  # past this, the allowance for drift is all that is left of the interval
_COUNTS = ("checkpoint.num_checkpoints_write", "checkpoint.num_checkpoints_read")


def require_repeatable(baseline: list[Run], ranks: int) -> None:
    for run in baseline:
        if not run.is_ours:
            raise InputError(f"{run.tool} made this baseline. Make one with this tool, or use dlio compare.")
        if run.ranks != ranks:
            raise InputError(
                f"the baseline ran on {counted(run.ranks, 'rank')}, and this job has {ranks}. "
                f"Start it with mpirun -n {run.ranks}."
            )


def checkpoint_counts(baseline: list[Run]) -> dict[str, object]:
    """By their keys. mlpstorage writes in one run and reads in another, and a gate's run does both."""
    return {key: max((run.settings.get(key) for run in baseline), key=bool) for key in _COUNTS}


def run_against(
    experiment: Experiment,
    baseline: list[Run],
    request: Request,
    options: CompareOptions,
    budget: Budget,
    folder: Path,
) -> tuple[Comparison, int]:
    """It also returns the number of runs, which go to numbered folders."""
    runs = []
    for number in itertools.count(first_free_number(folder)):
        runs.append(experiment.run(request, folder / str(number)))
        comparison = compare(baseline, runs, options)
        experiment.say(f"run {len(runs)}: {progress_line(comparison)}")
        # More runs narrow an interval, but they lift no doubt.
        is_settled = all(metric.judgement.verdict != "inconclusive" for metric in comparison.metrics)
        if is_settled or comparison.verdict == "regressed" or len(runs) == _MOST_RUNS or not budget.allows_another():
            break
    if mixed := mixed_settings(baseline):
        comparison.warnings.append(f"The baseline's runs differ in {', '.join(mixed)}. Its newest run's were used.")
    return comparison, len(runs)
