"""Measure metadata rates. The flags mean what they mean in mdtest 4; start it with mpirun."""

import argparse

from dlio_benchmark.cli.commands._peer_flags import configure_shared, launch
from dlio_benchmark.errors import InputError

_PHASES = {"-C": "create", "-T": "stat", "-E": "read", "-r": "remove"}
_VALUES = {
    "-w": ("write_size", "bytes to write to each file"),
    "-e": ("read_size", "bytes to read from each file"),
    "-z": ("depth", "depth of the tree"),
    "-b": ("branching", "branching of the tree"),
    "-N": ("stride", "stride between the ranks that make, stat, read and remove an item"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-d", dest="folder", default="out", metavar="DIR", help="where to work")
    parser.add_argument("-n", dest="items", metavar="N", help="files and directories for each rank")
    for flag, phase in _PHASES.items():
        parser.add_argument(
            flag, dest=phase, action="store_true", help=f"{phase}; with no such flag, all four are done"
        )
    parser.add_argument("-F", dest="files", action="store_true", help="files only")
    parser.add_argument("-D", dest="directories", action="store_true", help="directories only")
    parser.add_argument("-u", dest="directory_per_rank", action="store_true", help="a directory for each rank")
    parser.add_argument("-y", dest="fsync", action="store_true", help="fsync each file")
    for flag, (name, meaning) in _VALUES.items():
        parser.add_argument(flag, dest=name, metavar="N", help=meaning)
    configure_shared(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.items is None:
        raise InputError("give the number of items for each rank, with -n.")
    if "@" in arguments.folder:
        raise InputError(f"-d {arguments.folder} must name one directory. Lists with @ are not supported.")
    names = ["items", "directory_per_rank", "fsync", *(name for name, _ in _VALUES.values())]
    metadata = {name: getattr(arguments, name) for name in names} | {"list": False}
    for choices in (list(_PHASES.values()), ["files", "directories"]):
        chosen = {name: getattr(arguments, name) for name in choices}
        metadata |= chosen if any(chosen.values()) else dict.fromkeys(choices, True)
    return launch("mdtest", "metadata", {"metadata": metadata, "run": {"folder": arguments.folder}}, arguments)
