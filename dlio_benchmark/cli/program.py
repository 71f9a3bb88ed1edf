"""What the two programs share: argument errors, and the step from an exception to an exit status."""

import argparse
import atexit
import gc
import json
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TypeVar

from dlio_benchmark.config import fields
from dlio_benchmark.config.redact import redact
from dlio_benchmark.config.secrets import start_redacting
from dlio_benchmark.errors import BenchmarkError, InputError, host_trouble
from dlio_benchmark.mpi.launcher import launcher_rank
from dlio_benchmark.terminal import silence, tell

T = TypeVar("T")

_HOLD_BACK_SECONDS = 8


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments:"):  # their values may be secrets
            names = re.findall(r"(?<= )(?:--[\w.-]+|-\w|[\w.+~]+(?==[^=\s]))", message)
            message = f"unrecognized arguments: {' '.join(names)}" if names else message
        raise InputError(f"{message}. See {self.prog} --help.")

    def _print_message(self, message: str, file: object = None) -> None:
        if is_rank_zero():
            print(message, end="")


def is_rank_zero() -> bool:
    """Under a launcher, only the first process prints what all of them would."""
    return not launcher_rank()


def exit_status_of(program: str, body: Callable[[], int], trouble_status: int) -> int:
    """`trouble_status` is for what the host denies us: memory, threads, a path, or a place for the output."""
    # numpy would otherwise start a BLAS thread for each core in every rank; nothing here uses them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    atexit.register(gc.freeze)  # or else Python searches every module for garbage as it exits, on every rank
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    start_redacting(sys.argv[1:])
    try:
        _require_working_directory()
        status = body()
        if sys.stdout:
            sys.stdout.flush()
        return status
    except BenchmarkError as error:
        # A launcher ends the job at the first non-zero status. The other ranks hold back, so that a fault which
        # all share is told once, by rank 0; if the job is still alive after that, the fault is their own.
        time.sleep(0 if is_rank_zero() else _HOLD_BACK_SECONDS)
        where = "" if is_rank_zero() else f"rank {launcher_rank()} on host {socket.gethostname()}: "
        tell(f"{program}: error: {where}{error}")
        return error.exit_status
    except KeyboardInterrupt:
        tell(f"{program}: interrupted")
    except BrokenPipeError:
        silence(sys.stdout)
    except Exception as error:
        if not (trouble := host_trouble(error)):
            raise
        tell("", sys.stdout, end="")
        tell(f"{program}: error: {trouble}")
    return trouble_status


def _require_working_directory() -> None:
    try:
        os.getcwd()
    except OSError:
        raise InputError("the working directory no longer exists. Change to another one.") from None


def flag_type(parser: Callable[[str], T]) -> Callable[[str], T]:
    """Let a flag be read by a key's parser, with that parser's own words for a bad value."""

    def parse(text: str) -> T:
        try:
            return parser(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None

    return parse


def print_json(document: object) -> None:
    """Redacted as a document and not as text, so that a number which equals a secret cannot break the JSON."""
    text = json.dumps(redact(document), indent=2, allow_nan=False)
    print(text, file=getattr(sys.stdout, "plain", sys.stdout), flush=True)


@contextmanager
def reading_files() -> Iterator[None]:
    """For commands that work on the user's own files, where a file that cannot be had is bad input."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.strerror or error}. Check the path.", str(error.filename or "")) from None


output_text = flag_type(fields.output_path)
output_path = flag_type(lambda text: Path(fields.output_path(text)))
