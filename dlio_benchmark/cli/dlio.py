"""The `dlio` program. Each subcommand is a module with `configure` and `run`, imported only when chosen."""

import importlib
import sys

from dlio_benchmark import __version__
from dlio_benchmark.cli.program import Parser, exit_status_of, is_rank_zero
from dlio_benchmark.config.load import closest
from dlio_benchmark.errors import EXIT_BAD_INPUT, EXIT_OK, InputError
from dlio_benchmark.units import format_table

COMMANDS = {
    "plan": "size a run and check MLPerf's rules, without I/O",
    "verify": "check stored checkpoints, every byte",
    "score": "MLPerf's figures for a tree of results",
    "ab": "run two set-ups in turn, and say whether B is worse (start it with mpirun)",
    "gate": "run a baseline again, and say whether it got worse (start it with mpirun)",
    "tune": "find the best settings, and where the storage saturates (start it with mpirun)",
    "baseline": "save, list and show named reference runs",
    "compare": "say whether finished runs show that a change made things worse",
    "report": "write one self-contained HTML page",
    "accept": "hold results against a spec, and say what is slow",
    "stall": "what waiting for data and for checkpoints costs",
    "dedup": "what incremental checkpoints would store for your own files",
    "diff": "where two checkpoints differ, exactly or past a bound",
    "clean": "remove the benchmark's own files from a folder, or its open uploads from S3",
    "ior": "measure bandwidth under IOR's flags (start it with mpirun)",
    "mdtest": "measure metadata rates under mdtest's flags (start it with mpirun)",
}


def _run(argv: list[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in ("--help", "-h", "--version"):
        listing = format_table([["", command, job] for command, job in COMMANDS.items()])
        usage = f"usage: dlio COMMAND [options]\n\n{listing}\n\nTo run a workload by name, use dlio_benchmark."
        if is_rank_zero():
            print(f"dlio {__version__}" if name == "--version" else usage)
        return EXIT_OK
    if name not in COMMANDS:
        meant = closest(name, COMMANDS)
        raise InputError(
            f"there is no command {name!r}. " + (f"Did you mean {meant}?" if meant else "See dlio --help.")
        )
    command = importlib.import_module(f"dlio_benchmark.cli.commands.{name}")
    parser = Parser(prog=f"dlio {name}", description=command.__doc__, allow_abbrev=False, add_help=False)
    parser.add_argument("--help", "-h", action="help", help="show this help")
    command.configure(parser)
    words = getattr(command, "words_for_argparse", list)(argv[1:])
    status: int = command.run(parser.parse_intermixed_args(words))
    return status


def main() -> int:
    """A command's 1 is a verdict, such as "regressed". So trouble on this host gives 2, as it does for diff(1)."""
    return exit_status_of("dlio", lambda: _run(sys.argv[1:]), EXIT_BAD_INPUT)
