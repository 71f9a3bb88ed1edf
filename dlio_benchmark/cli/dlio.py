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
from dlio_benchmark.units import format_table


class Command(NamedTuple):
    module: str  # in commands/
    job: str


COMMANDS = {
    "plan": Command("plan", "size a run and check MLPerf's rules, without I/O"),
    "verify": Command("stored", "check stored checkpoints, every byte"),
    "score": Command("results", "MLPerf's figures for a tree of results"),
    "ab": Command("experiments", "run two set-ups in turn, and say whether B is worse (start it with mpirun)"),
    "gate": Command("experiments", "run a baseline again, and say whether it got worse (start it with mpirun)"),
    "tune": Command("experiments", "find the best settings, and where the storage saturates (start it with mpirun)"),
    "diagnose": Command("diagnose", "run experiments to find what limits the rate (start it with mpirun)"),
    "baseline": Command("baseline", "save, list and show named reference runs"),
    "compare": Command("results", "say whether finished runs show that a change made things worse"),
    "report": Command("results", "write one self-contained HTML page"),
    "accept": Command("results", "hold results against a spec, and say what is slow"),
    "stall": Command("stall", "what waiting for data and for checkpoints costs"),
    "dedup": Command("tensors", "what incremental checkpoints would store for your own files"),
    "diff": Command("tensors", "where two checkpoints differ, exactly or past a bound"),
    "clean": Command("stored", "remove the benchmark's own files from a folder, or its open uploads from S3"),
    "ior": Command("ior", "measure bandwidth under IOR's flags (start it with mpirun)"),
    "mdtest": Command("mdtest", "measure metadata rates under mdtest's flags (start it with mpirun)"),
}


def _run(argv: list[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in ("--help", "-h", "--version"):
        listing = format_table([["", each, command.job] for each, command in COMMANDS.items()])
        usage = f"usage: dlio COMMAND [options]\n\n{listing}\n\nTo run a workload by name, use dlio_benchmark."
        if is_rank_zero():
            print(f"dlio {__version__}" if name == "--version" else usage)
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
