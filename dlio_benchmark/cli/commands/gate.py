"""Is the storage worse than when a baseline was made? It runs that workload again. Start it with mpirun.

It exits 1 if a metric regressed, and 3 if the runs cannot tell or a figure is not proved.
"""

import argparse

from dlio_benchmark.analysis.changes import mixed_settings
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.cli.commands._experiments import add_experiment_flags, command_line, folder_for
from dlio_benchmark.cli.commands._runs import add_baselines_flag, find_runs
from dlio_benchmark.cli.commands._verdicts import add_verdict_flags, answer, compare_options
from dlio_benchmark.errors import InputError
from dlio_benchmark.experiments.experiment import Budget, Experiment, run_experiment
from dlio_benchmark.experiments.gate import run_against
from dlio_benchmark.extras import require
from dlio_benchmark.units import counted

_COUNTS = ("checkpoint.num_checkpoints_write", "checkpoint.num_checkpoints_read")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("baseline", metavar="BASELINE", help="a baseline's name or file, a run, or a folder of runs")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="changes to its settings")
    add_experiment_flags(parser)
    add_verdict_flags(parser)
    add_baselines_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    require("compare", "a gate", "scipy")
    return run_experiment(lambda experiment: _lead(experiment, arguments))


def _lead(experiment: Experiment, arguments: argparse.Namespace) -> int:
    from dlio_benchmark.cli.requests import request_again

    budget, question = Budget(arguments.budget), compare_options(arguments)
    baseline = find_runs([arguments.baseline], arguments.baselines).runs
    _require_repeatable(baseline, experiment.ranks)
    newest = baseline[-1].summary
    # mlpstorage writes in one run and reads in another.
    counts = {key: max((run.settings.get(key) for run in baseline), key=bool) for key in _COUNTS}
    request = request_again(command_line(), newest, counts, arguments.overrides, arguments.config_dir)
    experiment.check(request, question)
    folder = folder_for("gate", arguments)
    comparison, runs = run_against(experiment, baseline, request, question, budget, folder)
    if mixed := mixed_settings(baseline):
        comparison.warnings.append(f"The baseline's runs differ in {', '.join(mixed)}. Its newest run's were used.")
    experiment.say(f"Results: {folder}")
    return answer(comparison, arguments, runs=runs)


def _require_repeatable(baseline: list[Run], ranks: int) -> None:
    for run in baseline:
        if not run.is_ours:
            raise InputError(f"{run.tool} made this baseline. Make one with this tool, or use dlio compare.")
        if run.ranks != ranks:
            raise InputError(
                f"the baseline ran on {counted(run.ranks, 'rank')}, and this job has {ranks}. "
                f"Start it with mpirun -n {run.ranks}."
            )
