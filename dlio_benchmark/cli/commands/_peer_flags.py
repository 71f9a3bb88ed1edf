"""What `dlio ior` and `dlio mdtest` share: reading flags as the originals do, and starting the job."""

import argparse
import contextlib
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

from dlio_benchmark.cli.program import flag_type, output_text
from dlio_benchmark.config.load import load_settings
from dlio_benchmark.config.peer_flags import flags_in, peer_size
from dlio_benchmark.config.schema import BandwidthSettings, MetadataSettings, Settings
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


def add_without_effect(
    parser: argparse.ArgumentParser, flags: Sequence[str], reason: str, has_value: bool = True
) -> None:
    """A flag which is accepted and then named in a warning."""

    class Noting(argparse.Action):
        def __call__(self, parser: object, namespace: argparse.Namespace, value: object, flag: Any = None) -> None:
            note_no_effect(namespace, flag, reason)

    parser.add_argument(
        *flags, action=Noting, nargs=None if has_value else 0, metavar="VALUE", help=f"no effect: {reason}"
    )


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
    parser.add_argument("--warningAsErrors", action="store_true", help="end the job if a call fails, as is always done")
    parser.add_argument(
        "--results", type=output_text, metavar="FOLDER", help="where summary.json goes (hydra_log/TOOL/DATE-TIME)"
    )
    parser.add_argument("--stall-timeout", metavar="TIME", help="end the job after this long without progress (300 s)")


@dataclass(frozen=True)
class PeerTest:
    """One of the runs that a command line asks for."""

    settings: Settings
    probe: BandwidthSettings | MetadataSettings
    notices: list[Notice]
    ranks: int | None = None  # if only the first so many take part
    is_of_sweep: bool = False  # over the count of ranks


def make_test(tool: str, kind: str, workload: dict[str, Any], arguments: argparse.Namespace) -> PeerTest:
    workload[kind]["iterations"] = arguments.iterations
    workload["run"] |= {"probes": [kind], "stall_timeout": arguments.stall_timeout}
    settings, _ = load_settings(workload | {"model": {"name": tool}})
    return PeerTest(settings, getattr(settings, kind), arguments.notices)


def launch(
    tool: str, arguments: argparse.Namespace, tests_for: Callable[[int], list[PeerTest]], may_narrow: bool = False
) -> int:
    """Rank 0 calls `tests_for` with the job's size. With `may_narrow`, a test may be for fewer ranks."""
    from dlio_benchmark.workloads.runner import run_job

    def job(runner: "Runner") -> int:
        group = runner.group
        if may_narrow:
            group.allow_narrowing()
        runs = group.from_root(lambda: _runs(tool, arguments, tests_for(group.size), group.size))
        runner.check([request for _, request in runs])
        for _, request in runs[1:]:  # so that a script is not refused halfway
            runner.check_result_folder(request)
        for ranks, request in runs:
            if group.rank < ranks:
                with group.narrowed(ranks) if may_narrow else contextlib.nullcontext():
                    runner.run(request)
            if may_narrow:
                group.broadcast(None)
        return EXIT_OK

    return run_job("dlio", job)


def _runs(tool: str, arguments: argparse.Namespace, tests: list[PeerTest], ranks: int) -> "list[tuple[int, Request]]":
    """Each with its count of ranks. Several get numbered result folders."""
    from dlio_benchmark.analysis.sweeps import RANKS
    from dlio_benchmark.results.schema.summary import Sweep
    from dlio_benchmark.runtime.request import Request

    command, sweep_id, runs = shlex.join(["dlio", *redact_arguments(sys.argv[1:])]), os.urandom(8).hex(), []
    top = os.path.abspath(arguments.results or f"hydra_log/{tool}/{time.strftime('%Y-%m-%d-%H-%M-%S')}")
    for number, test in enumerate(tests):
        own_ranks, notices = min(test.ranks or ranks, ranks), test.notices
        if own_ranks < (test.ranks or 0):
            finding = f"-N {test.ranks} (numTasks) has no effect: the job has only {ranks}, which all ran, as in IOR."
            notices = [*notices, Notice("ignored_key", finding, "Start that many ranks, or leave it out.")]
        request = Request(
            test.settings, command, top, notices, probes=[test.probe], folder_is_default=not arguments.results
        )
        if test.is_of_sweep:
            request = replace(
                request, result_folder=f"{top}/{own_ranks}", sweep=Sweep(sweep_id, number, {RANKS: own_ranks})
            )
        elif len(tests) > 1:
            request = replace(request, result_folder=f"{top}/{number + 1}")
        runs.append((own_ranks, request))
    return runs
