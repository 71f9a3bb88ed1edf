"""Is set-up B worse than A? It runs them in turn until that is known. Start it with mpirun.

It exits 1 if a metric regressed, and 3 if the budget was spent first or a figure is not proved.
"""

import argparse
import shlex

from dlio_benchmark.cli.commands._experiments import add_experiment_flags, command_line, folder_for
from dlio_benchmark.cli.commands._verdicts import add_verdict_flags, answer, compare_options
from dlio_benchmark.cli.program import flag_type
from dlio_benchmark.config import fields
from dlio_benchmark.errors import InputError
from dlio_benchmark.experiments.ab import prepare_sides, take_turns
from dlio_benchmark.experiments.experiment import Budget, Experiment, run_experiment


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="workload=NAME KEY=VALUE", help="as for dlio_benchmark")
    for side in "ab":
        parser.add_argument(
            f"--{side}",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help=f"an override for side {side.upper()} alone; it can be given several times",
        )
        parser.add_argument(
            f"--switch-{side}",
            type=flag_type(_command),
            metavar="COMMAND",
            help=f"run this, untimed and with no shell, to put side {side.upper()} in force",
        )
    parser.add_argument(
        "--switch-on-each-host", action="store_true", help="run those commands once on each host, and not once in all"
    )
    add_experiment_flags(parser)
    add_verdict_flags(parser, reads_results=False)


def run(arguments: argparse.Namespace) -> int:
    switches = {side: line for side, line in (("a", arguments.switch_a), ("b", arguments.switch_b)) if line}
    if len(switches) == 1 or (arguments.switch_on_each_host and not switches):
        raise InputError("give both --switch-a and --switch-b, so that each side can be put in force.")
    return run_experiment(lambda experiment: _lead(experiment, arguments, switches))


def _lead(experiment: Experiment, arguments: argparse.Namespace, switches: dict[str, str]) -> int:
    from dlio_benchmark.cli.requests import read_request

    budget, options = Budget(arguments.budget), compare_options(arguments)
    requests = {
        side: read_request(command_line(), [*arguments.overrides, *own], arguments.config_dir)
        for side, own in (("a", arguments.a), ("b", arguments.b))
    }
    sides = prepare_sides(experiment, requests, options, switches, arguments.switch_on_each_host)
    folder = folder_for("ab", arguments)
    comparison = take_turns(experiment, sides, options, budget, folder, switches)
    experiment.say(f"Results: {folder}")
    status = answer(comparison, arguments)
    experiment.switch_to("a")
    return status


def _command(line: str) -> str:
    if not shlex.split(fields.command(line)):
        raise ValueError("expected a command")
    return line
