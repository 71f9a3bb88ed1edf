"""Measure metadata rates. The flags mean what they mean in mdtest 4; start it with mpirun."""

import argparse
from collections.abc import Callable
from dataclasses import replace

from dlio_benchmark.cli.commands._peer_flags import (
    FRESH_DATA,
    PeerTest,
    add_printing_flags,
    add_without_effect,
    configure_shared,
    launch,
    make_test,
    note_no_effect,
    size,
    spelt_out,
)
from dlio_benchmark.cli.program import flag_type
from dlio_benchmark.config import fields
from dlio_benchmark.config.peer_flags import MDTEST_VALUE_LETTERS
from dlio_benchmark.errors import InputError

_PHASES = {"-C": "create", "-T": "stat", "-E": "read", "-r": "remove"}
_SWITCHES = {
    "-u": ("directory_per_rank", "a directory for each rank"),
    "-L": ("leaves_only", "items only in the tree's deepest level"),
    "-y": ("fsync", "fsync each file"),
    "-Y": ("sync", "sync the file system at the end of each phase, within its time"),
    "-R": ("random_stat", "stat the items in a random order"),
}
_count = flag_type(fields.whole(0))
_VALUES: dict[str, tuple[str, Callable[[str], object], str]] = {
    "-w": ("write_size", size, "bytes to write to each file"),
    "-e": ("read_size", size, "bytes to read from each file"),
    "-z": ("depth", flag_type(fields.whole(0, 100)), "depth of the tree"),
    "-b": ("branching", flag_type(fields.whole(1, 10**6)), "branching of the tree"),
    "-N": ("stride", _count, "stride between the hosts that make, stat, read and remove an item"),
    "-W": ("deadline", str, "stop creating after this many seconds, once all ranks have made equally many items"),
    "-p": ("delay", str, "seconds to wait before each iteration"),
    "-x": ("status_file", str, "the file that carries the count of items from a job with -W to later ones"),
    "--saveRankPerformanceDetails": ("rank_file", str, "write each rank's figures to this CSV file"),
}


def words_for_argparse(words: list[str]) -> list[str]:
    return spelt_out(words, MDTEST_VALUE_LETTERS)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-d", dest="folder", default="out", metavar="DIR", help="where to work")
    parser.add_argument("-n", dest="items", type=size, metavar="N", help="files and directories for each rank")
    parser.add_argument(
        "-I", dest="items_per_folder", type=size, metavar="N", help="or so many in each folder; with -n, in n/I trees"
    )
    for flag, phase in _PHASES.items():
        parser.add_argument(
            flag, dest=phase, action="store_true", help=f"{phase}; with no such flag, all four are done"
        )
    parser.add_argument("-F", dest="files", action="store_true", help="files only")
    parser.add_argument("-D", dest="directories", action="store_true", help="directories only")
    for flag, (key, meaning) in _SWITCHES.items():
        parser.add_argument(flag, dest=key, action="store_true", help=meaning)
    for flag, (key, kind, meaning) in _VALUES.items():
        parser.add_argument(flag, dest=key, type=kind, help=meaning)
    ranks = flag_type(fields.whole(1))
    parser.add_argument("-f", dest="first", type=ranks, metavar="N", help="with -l, the fewest ranks to run on (1)")
    parser.add_argument("-l", dest="last", type=_count, metavar="N", help="run on each count of ranks up to this")
    parser.add_argument("-s", dest="step", type=ranks, metavar="N", help="the step between those counts (1)")
    parser.add_argument("-t", action="store_true", help="time the opening of a rank's directory, as is always done")
    parser.add_argument("-X", "--verify-read", action="store_true", help="check what is read, as is always done")
    add_without_effect(parser, ["--dataPacketType"], FRESH_DATA)
    add_without_effect(parser, ["--random-seed"], "the order is drawn by the benchmark")
    add_printing_flags(parser, ["-v", "-P", "-Z", "--print-all-procs", "--showRankStatistics"], ["-V"])
    configure_shared(parser)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.folder.strip():
        raise InputError(
            "-d is empty, perhaps as a shell variable was not set. Give a folder, or write -d . for this one."
        )
    if "@" in arguments.folder:
        raise InputError(f"-d {arguments.folder} must name one directory. Lists with @ are not supported.")
    keys = [key for key, _ in _SWITCHES.values()] + [key for key, _, _ in _VALUES.values()]
    metadata = {key: getattr(arguments, key) for key in keys}
    metadata |= _items_and_trees(arguments) | {"list": False, "rank_shift": False, "stride_by_host": True}
    for choices in (list(_PHASES.values()), ["files", "directories"]):
        chosen = {name: getattr(arguments, name) for name in choices}
        metadata |= chosen if any(chosen.values()) else dict.fromkeys(choices, True)
    rank_counts = range(arguments.first or 1, arguments.last + 1, arguments.step or 1) if arguments.last else None
    if rank_counts is None and (arguments.first or arguments.step):
        note_no_effect(arguments, "-f" if arguments.first else "-s", "it goes with -l")
    elif rank_counts is not None and not rank_counts:
        raise InputError(f"-f {arguments.first} is more than -l {arguments.last}. Change one.")
    workload = {"metadata": metadata, "run": {"folder": arguments.folder}}
    test = make_test("mdtest", "metadata", workload, arguments)
    if not rank_counts:
        return launch("mdtest", arguments, lambda _: [test])

    def on_each_count(job_ranks: int) -> list[PeerTest]:
        if not (counts := range(rank_counts.start, min(rank_counts.stop, job_ranks + 1), rank_counts.step)):
            raise InputError(f"-f {rank_counts.start} is more than the job's {job_ranks} ranks. Lower it.")
        return [replace(test, ranks=ranks, is_of_sweep=True) for ranks in counts]

    return launch("mdtest", arguments, on_each_count, may_narrow=True)


def _items_and_trees(arguments: argparse.Namespace) -> dict[str, int]:
    """Given both -n and -I, mdtest makes n / I trees, with I items in every folder of each."""
    items, each = arguments.items, arguments.items_per_folder
    if not each:
        if items is None:
            raise InputError("give the number of items for each rank, with -n or -I.")
        return {"items": items}
    levels = [(arguments.branching or 1) ** level for level in range((arguments.depth or 0) + 1)]
    in_tree = each * (levels[-1] if arguments.leaves_only else sum(levels))
    if not items or (arguments.directory_per_rank and items == in_tree):
        return {"items": in_tree}
    if arguments.directory_per_rank:
        raise InputError("with -u, mdtest takes -n or -I, and not both. Leave one out.")
    if items % each:
        raise InputError(f"-n {items} must be a multiple of -I {each}, as in mdtest. Change one.")
    return {"items": items // each * in_tree, "trees": items // each}
