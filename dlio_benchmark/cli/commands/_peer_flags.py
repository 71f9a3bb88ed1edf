"""What `dlio ior` and `dlio mdtest` share: refusing a flag by name, and starting the job."""

import argparse
import os
import re
import shlex
import sys
import time
from typing import Any, NoReturn

from dlio_benchmark.config.load import load_settings
from dlio_benchmark.config.redact import redact
from dlio_benchmark.errors import EXIT_OK, InputError


def configure_shared(parser: argparse.ArgumentParser) -> None:
    refuse = parser.error

    def name_the_flag(message: str) -> NoReturn:
        if match := re.match(r"unrecognized arguments: (-\S+)|.*ignored explicit argument '(.)", message):
            raise InputError(
                f"the flag {match[1] or '-' + match[2]} is not supported. See {parser.prog} --help for those that are."
            )
        refuse(message)

    parser.error = name_the_flag  # type: ignore[method-assign]
    parser.add_argument("-a", dest="api", default="POSIX", type=str.upper, choices=["POSIX"], help="the API")
    parser.add_argument("-i", dest="iterations", default=1, metavar="N", help="iterations")
    parser.add_argument("--results", metavar="FOLDER", help="where summary.json goes (hydra_log/TOOL/DATE-TIME)")
    parser.add_argument("--stall-timeout", metavar="TIME", help="end the job after this long without progress (300 s)")


def launch(tool: str, kind: str, workload: dict[str, Any], arguments: argparse.Namespace) -> int:
    from dlio_benchmark.runtime.request import Request
    from dlio_benchmark.workloads.runner import run_requests

    workload[kind]["iterations"] = arguments.iterations
    workload["run"] |= {"probes": [kind], "stall_timeout": arguments.stall_timeout}
    settings, _ = load_settings(workload | {"model": {"name": tool}})

    def read() -> list[Request]:
        folder = os.path.abspath(arguments.results or f"hydra_log/{tool}/{time.strftime('%Y-%m-%d-%H-%M-%S')}")
        return [
            Request(
                settings,
                shlex.join(["dlio", *redact(sys.argv[1:])]),
                folder,
                probes=[getattr(settings, kind)],
                folder_is_default=not arguments.results,
            )
        ]

    run_requests("dlio", read)
    return EXIT_OK
