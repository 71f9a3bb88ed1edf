"""Output that a job can do without. Its results are in files, so a closed pipe or a full disk must not end it."""

import os
import sys
from typing import TextIO


def tell(text: str, stream: TextIO | None = None, end: str = "\n") -> None:
    """To stderr, unless another stream is given."""
    stream = stream or sys.stderr
    try:
        print(text + end, end="", file=stream, flush=True)  # in one write, as a launcher mixes the streams
    except OSError:
        silence(stream)


def silence(stream: TextIO) -> None:
    """Or Python would meet the same error again when it exits."""
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, stream.fileno())
    os.close(null)
