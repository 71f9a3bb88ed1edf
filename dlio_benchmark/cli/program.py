"""What the two programs share: argument errors, and the step from an exception to an exit status."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from typing import NoReturn, TypeVar

from dlio_benchmark.config.redact import redact, redact_text
from dlio_benchmark.errors import EXIT_FAILED, BenchmarkError, InputError
from dlio_benchmark.group.launcher import launcher_rank

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{redact(message)}. See {self.prog} --help.")

    def _print_message(self, message: str, file: object = None) -> None:
        if speaks():
            print(message, end="")


def speaks() -> bool:
    """Under a launcher, every process finds the same fault in its arguments, and only the first says so."""
    return not launcher_rank()


def exit_status_of(program: str, body: Callable[[], int]) -> int:
    # numpy would otherwise start a BLAS thread for each core in every rank; nothing here uses them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        return body()
    except BenchmarkError as error:
        if not speaks():
            return 0  # a launcher ends the job at the first non-zero status, perhaps before rank 0 has spoken
        print(f"{program}: error: {redact_text(str(error))}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print(f"{program}: interrupted", file=sys.stderr)
        return EXIT_FAILED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILED


def flag_type(parser: Callable[[str], T]) -> Callable[[str], T]:
    """Let a flag be read by a key's parser, with that parser's own words for a bad value."""

    def parse(text: str) -> T:
        try:
            return parser(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None

    return parse


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))
