"""What the two programs share: argument errors, and the step from an exception to an exit status."""

import argparse
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

from dlio_benchmark.config.redact import redact, redact_text
from dlio_benchmark.errors import EXIT_FAILED, BenchmarkError, InputError
from dlio_benchmark.mpi.launcher import launcher_rank

T = TypeVar("T")

_HOLD_BACK_SECONDS = 8


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{redact(message)}. See {self.prog} --help.")

    def _print_message(self, message: str, file: object = None) -> None:
        if speaks():
            print(message, end="")


def speaks() -> bool:
    """Under a launcher, only the first process prints what all of them would."""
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
        # A launcher ends the job at the first non-zero status. The other ranks hold back, so that a fault which
        # all share is told once, by rank 0; if the job is still alive after that, the fault is their own.
        time.sleep(0 if speaks() else _HOLD_BACK_SECONDS)
        where = "" if speaks() else f"rank {launcher_rank()} on host {socket.gethostname()}: "
        print(f"{program}: error: {where}{redact_text(str(error))}", file=sys.stderr)
        return error.exit_status
    except MemoryError:
        print(f"{program}: error: out of memory. Use a host with more, or larger chunks.", file=sys.stderr)
        return EXIT_FAILED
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
    print(json.dumps(document, indent=2, allow_nan=False), flush=True)


@contextmanager
def reading_files() -> Iterator[None]:
    """For commands that work on the user's own files, where a file that cannot be had is bad input."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.strerror or error}. Check the path.", str(error.filename or "")) from None
