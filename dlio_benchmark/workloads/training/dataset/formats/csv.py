"""One line of numbers for each sample. Text has no checksum, so only its lines and its characters are checked."""

import math

import numpy as np

from dlio_benchmark.workloads.training.dataset.formats.base import FormatTraits, SampleSelection
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Sink, Source

TRAITS = FormatTraits(size_varies=True)

_VALUES_AT_ONCE = 2**16
_CELLS = np.array([f"{value},".encode() for value in range(256)], "S4")
_NUMERIC = b"0123456789,.+-einfa\r"


def write(sink: Sink, split: Split, index: int) -> None:
    count = math.prod(split.shape(index))
    for _ in range(split.settings.num_samples_per_file):
        for done in range(0, count, _VALUES_AT_ONCE):
            cells = _CELLS[sink.noise(min(_VALUES_AT_ONCE, count - done))].tobytes().replace(b"\0", b"")
            sink.write(cells if done + _VALUES_AT_ONCE < count else cells[:-1] + b"\n")


def read(source: Source, reading: SampleSelection) -> None:
    lines = 0
    for piece in source.pieces(source.size_bytes):
        others = bytes(piece).translate(None, _NUMERIC)
        if others.strip(b"\n"):
            raise source.damaged("it holds something other than numbers")
        lines += len(others)
    if lines != reading.split.settings.num_samples_per_file:
        raise source.damaged(f"it has {lines} whole lines, not {reading.split.settings.num_samples_per_file}")
    reading.deliver(len(reading.samples))
