"""The `dlio` program. A subcommand's module is imported only when it is chosen.

It has `configure_NAME` and `run_NAME`, whose docstring is the help. A module that serves one subcommand may instead
have `configure` and `run`, with its own docstring as the help.
"""

import importlib
import sys
from typing import NamedTuple

from dlio_benchmark import __version__
from dlio_benchmark.cli.program import Parser, exit_status_of, is_rank_zero
from dlio_benchmark.config.load import closest
from dlio_benchmark.errors import EXIT_BAD_INPUT, EXIT_OK, InputError


class Command(NamedTuple):
    module: str  # in commands/
    job: str


QUESTIONS = {
    "How fast is it?": {
        "ior": Command("ior", "* bandwidth, under IOR's flags"),
        "mdtest": Command("mdtest", "* metadata rates, under mdtest's flags"),
        "tune": Command("experiments", "* the best settings, and where the storage saturates"),
        "score": Command("results", "MLPerf's figures for a tree of results"),
    },
    "Why is it slow?": {
        "diagnose": Command("diagnose", "* run experiments until the limit is known"),
    },
    "Did it get worse?": {
        "gate": Command("experiments", "* record a baseline, or run it again for a verdict"),
        "ab": Command("experiments", "* run two set-ups in turn"),
        "compare": Command("results", "judge finished runs"),
        "baseline": Command("baseline", "save, list and show baselines"),
    },
    "Is it enough?": {
        "report": Command("results", "write one HTML page; with --spec, the one to sign"),
        "plan": Command("plan", "size a run, and say what bandwidth a model needs"),
        "accept": Command("results", "hold results against a spec, in the terminal"),
        "stall": Command("stall", "what waiting for data and for checkpoints costs"),
    },
    "Stored files": {
        "clean": Command("stored", "remove the benchmark's own files"),
        "verify": Command("stored", "check every byte of its checkpoints"),
        "dedup": Command("tensors", "what increments would store for your own checkpoints"),
        "diff": Command("tensors", "where two of them differ"),
    },
}
COMMANDS = {name: command for commands in QUESTIONS.values() for name, command in commands.items()}

_START = """\
usage: dlio COMMAND [options]

Start here:
  How fast is it?     mpirun dlio_benchmark workload=llama3_8b workload.run.folder=FOLDER
  Why is it slow?     mpirun dlio diagnose FOLDER
  Did it get worse?   mpirun dlio gate NAME        (first, with --record workload=...)
  Is it enough?       dlio report RESULTS --spec SPEC.yaml"""


def _help() -> str:
    groups = (
        "\n".join([question, *(f"  {name:10}{command.job}" for name, command in commands.items())])
        for question, commands in QUESTIONS.items()
    )
    return "\n\n".join([_START, *groups, "* runs under a launcher, such as mpirun. Each command has its own --help."])


def _run(argv: list[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in ("--help", "-h", "--version"):
        if is_rank_zero():
            print(f"dlio {__version__}" if name == "--version" else _help())
        return EXIT_OK
    if name not in COMMANDS:
        meant = closest(name, COMMANDS)
        raise InputError(
            f"there is no command {name!r}. " + (f"Did you mean {meant}?" if meant else "See dlio --help.")
        )
    module = importlib.import_module(f"dlio_benchmark.cli.commands.{COMMANDS[name].module}")
    suffix = f"_{name}" if hasattr(module, f"run_{name}") else ""
    configure, run = getattr(module, f"configure{suffix}"), getattr(module, f"run{suffix}")
    parser = Parser(prog=f"dlio {name}", description=run.__doc__ or module.__doc__, allow_abbrev=False, add_help=False)
    parser.add_argument("--help", "-h", action="help", help="show this help")
    configure(parser)
    words = getattr(module, "words_for_argparse", list)(argv[1:])
    status: int = run(parser.parse_intermixed_args(words))
    return status


def main() -> int:
    """A command's 1 is a verdict, such as "regressed". So trouble on this host gives 2, as it does for diff(1)."""
    return exit_status_of("dlio", lambda: _run(sys.argv[1:]), EXIT_BAD_INPUT)
