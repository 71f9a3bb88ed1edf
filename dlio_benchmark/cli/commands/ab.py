"""Is set-up B worse than A? It runs them in turn until that is known. Start it with mpirun.

It exits 1 if a metric regressed, and 3 if the budget was spent first or a figure is not proved.
"""

import argparse
import shlex
from dataclasses import asdict

from dlio_benchmark.cli.commands._experiments import add_experiment_flags, command_line, folder_for
from dlio_benchmark.cli.commands._verdicts import add_verdict_flags, answer, compare_options
from dlio_benchmark.cli.program import flag_type
from dlio_benchmark.config import fields
from dlio_benchmark.config.load import flatten
from dlio_benchmark.config.secrets import redact_command
from dlio_benchmark.errors import InputError
from dlio_benchmark.experiments.ab import take_turns
from dlio_benchmark.experiments.experiment import Budget, Experiment, run_experiment, single_sample
from dlio_benchmark.experiments.switch import SwitchCommands
from dlio_benchmark.runtime.request import Request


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

    budget, question = Budget(arguments.budget), compare_options(arguments)
    in_full = {
        side: read_request(command_line(), [*arguments.overrides, *own], arguments.config_dir)
        for side, own in (("a", arguments.a), ("b", arguments.b))
    }
    sides = {side: single_sample(request) for side, request in in_full.items()}
    if lost := sorted(_differing_keys(in_full) - _differing_keys(sides)):
        raise InputError(f"each side runs once, for one sample, so the sides cannot differ in {lost[0]}. Leave it out.")
    for request in sides.values():
        experiment.check(request, question)
    if switches:
        timeout_seconds = sides["a"].settings.run.stall_timeout
        experiment.prepare_switch(SwitchCommands(switches, arguments.switch_on_each_host, timeout_seconds))
    folder = folder_for("ab", arguments)
    comparison = take_turns(experiment, sides, question, budget, folder, _as_recorded(switches))
    experiment.say(f"Results: {folder}")
    status = answer(comparison, arguments)
    experiment.switch_to("a")
    return status


def _as_recorded(switches: dict[str, str]) -> dict[str, str]:
    """Two commands that differ only in what is hidden must still show as a change."""
    recorded = {side: redact_command(line) for side, line in switches.items()}
    if len(set(recorded.values())) < len(set(switches.values())):
        return {side: f"{line} (side {side.upper()})" for side, line in recorded.items()}
    return recorded


def _differing_keys(sides: dict[str, Request]) -> set[str]:
    a, b = (flatten(asdict(request.settings)) for request in sides.values())
    return {key for key in a if a[key] != b.get(key)}


def _command(line: str) -> str:
    if not shlex.split(fields.command(line)):
        raise ValueError("expected a command")
    return line
