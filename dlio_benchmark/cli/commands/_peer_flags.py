"""What `dlio ior` and `dlio mdtest` share: reading flags as the originals do, and starting the job."""

import argparse
import os
import re
import shlex
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

from dlio_benchmark.cli.program import flag_type, output_text
from dlio_benchmark.config.load import load_settings
from dlio_benchmark.config.peer_flags import flags_in, peer_size
from dlio_benchmark.config.secrets import redact_arguments
from dlio_benchmark.errors import EXIT_OK, InputError
from dlio_benchmark.notices import Notice

if TYPE_CHECKING:
    from dlio_benchmark.runtime.request import Request
    from dlio_benchmark.workloads.runner import Runner

size = flag_type(peer_size)

FRESH_DATA = "the data is always new and cannot be compressed, and a manifest lets a later job check it"


def spelt_out(words: list[str], value_letters: str) -> list[str]:
    """One flag to a word, with its value after an equals sign. argparse would take `-G -5` for two flags."""
    return [flag if value is None else f"{flag}={value}" for flag, value in flags_in(words, value_letters)]


def note_no_effect(arguments: argparse.Namespace, flag: str, reason: str) -> None:
    arguments.notices = [*arguments.notices, Notice("ignored_key", f"{flag} has no effect: {reason}.")]


def add_without_effect(parser: argparse.ArgumentParser, flags: Sequence[str], reason: str) -> None:
    """A flag with a value, which is accepted and then named in a warning."""

    class Noting(argparse.Action):
        def __call__(self, parser: object, namespace: argparse.Namespace, value: object, flag: Any = None) -> None:
            note_no_effect(namespace, flag, reason)

    parser.add_argument(*flags, action=Noting, metavar="VALUE", help=f"no effect: {reason}")


def add_printing_flags(parser: argparse.ArgumentParser, switches: Sequence[str], with_value: Sequence[str]) -> None:
    meaning = "accepted: in the original, these change only what is printed"
    parser.add_argument(*switches, dest="printing", action="store_true", help=meaning)
    parser.add_argument(*with_value, dest="printing", metavar="N", help=meaning)


def configure_shared(parser: argparse.ArgumentParser, apis: Sequence[str] = ("POSIX",)) -> None:
    refuse = parser.error

    def name_the_flag(message: str) -> NoReturn:
        if match := re.match(r"unrecognized arguments: (-[^\s=]+)", message):
            raise InputError(f"the flag {match[1]} is not supported. See {parser.prog} --help for those that are.")
        refuse(message)

    parser.error = name_the_flag  # type: ignore[method-assign]
    parser.set_defaults(notices=[])
    parser.add_argument("-a", dest="api", default="POSIX", type=str.upper, choices=apis, help="the API")
    parser.add_argument("-i", dest="iterations", default=1, metavar="N", help="iterations")
    add_without_effect(parser, ["-G"], FRESH_DATA)
    parser.add_argument(
        "--results", type=output_text, metavar="FOLDER", help="where summary.json goes (hydra_log/TOOL/DATE-TIME)"
    )
    parser.add_argument("--stall-timeout", metavar="TIME", help="end the job after this long without progress (300 s)")


def launch(
    tool: str, kind: str, workload: dict[str, Any], arguments: argparse.Namespace, rank_counts: range | None = None
) -> int:
    """With `rank_counts` it runs on the first so many ranks, once for each count."""
    from dlio_benchmark.runtime.request import Request
    from dlio_benchmark.workloads.runner import run_job

    workload[kind]["iterations"] = arguments.iterations
    workload["run"] |= {"probes": [kind], "stall_timeout": arguments.stall_timeout}
    settings, _ = load_settings(workload | {"model": {"name": tool}})
    command, probes = shlex.join(["dlio", *redact_arguments(sys.argv[1:])]), [getattr(settings, kind)]

    def read() -> Request:
        folder = os.path.abspath(arguments.results or f"hydra_log/{tool}/{time.strftime('%Y-%m-%d-%H-%M-%S')}")
        notices = arguments.notices
        return Request(settings, command, folder, notices, probes=probes, folder_is_default=not arguments.results)

    def job(runner: "Runner") -> int:
        if rank_counts:
            runner.group.allow_narrowing()
        request = runner.group.from_root(read)
        runner.check([request])
        if rank_counts:
            _run_on_each_count(runner, request, rank_counts)
        else:
            runner.run(request)
        return EXIT_OK

    return run_job("dlio", job)


def _run_on_each_count(runner: "Runner", request: "Request", rank_counts: range) -> None:
    from dlio_benchmark.analysis.sweeps import RANKS
    from dlio_benchmark.results.schema.summary import Sweep

    group = runner.group
    if rank_counts.start > group.size:
        raise InputError(f"-f {rank_counts.start} is more than the job's {group.size} ranks. Lower it.")
    sweep_id = group.broadcast(os.urandom(8).hex())
    for number, ranks in enumerate(range(rank_counts.start, min(rank_counts.stop, group.size + 1), rank_counts.step)):
        if group.rank < ranks:
            folder, sweep = os.path.join(request.result_folder, str(ranks)), Sweep(sweep_id, number, {RANKS: ranks})
            with group.narrowed(ranks):
                runner.run(replace(request, result_folder=folder, sweep=sweep))
        group.broadcast(None)
