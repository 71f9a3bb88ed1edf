"""Is the storage worse than when a baseline was made? It runs that workload again. Start it with mpirun.

It exits 1 if a metric regressed, and 3 if the runs cannot tell or a figure is not proved.
"""

import argparse

from dlio_benchmark.cli.commands._experiments import add_experiment_flags, command_line, folder_for
from dlio_benchmark.cli.commands._runs import add_baselines_flag, find_runs
from dlio_benchmark.cli.commands._verdicts import add_verdict_flags, answer, compare_options
from dlio_benchmark.experiments.experiment import Budget, Experiment, run_experiment
from dlio_benchmark.experiments.gate import checkpoint_counts, require_repeatable, run_against
from dlio_benchmark.extras import require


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

    budget, options = Budget(arguments.budget), compare_options(arguments)
    baseline = find_runs([arguments.baseline], arguments.baselines).runs
    require_repeatable(baseline, experiment.ranks)
    newest, counts = baseline[-1].summary, checkpoint_counts(baseline)
    request = request_again(command_line(), newest, counts, arguments.overrides, arguments.config_dir)
    experiment.check(request, options)
    folder = folder_for("gate", arguments)
    comparison, runs = run_against(experiment, baseline, request, options, budget, folder)
    experiment.say(f"Results: {folder}")
    return answer(comparison, arguments, runs=runs)
