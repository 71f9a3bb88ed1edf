"""Formats of plain numbers.

CSV has one line for each sample. Text has no checksum, so only its lines and its characters are checked. A synthetic
file holds only its own number. The loader never opens it, so a run shows its own ceiling.
"""

import math

import numpy as np

from dlio_benchmark.workloads.training.dataset.formats import DataFormat, SampleSelection
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Sink, Source

_VALUES_AT_ONCE = 2**16
_CELLS = np.array([f"{value},".encode() for value in range(256)], "S4")
_NUMERIC = b"0123456789,.+-einfa\r"


def _write_csv(sink: Sink, split: Split, index: int) -> None:
    count = math.prod(split.shape(index))
    for _ in range(split.settings.num_samples_per_file):
        for done in range(0, count, _VALUES_AT_ONCE):
            cells = _CELLS[sink.noise(min(_VALUES_AT_ONCE, count - done))].tobytes().replace(b"\0", b"")
            sink.write(cells if done + _VALUES_AT_ONCE < count else cells[:-1] + b"\n")


def _read_csv(source: Source, reading: SampleSelection) -> None:
    lines = 0
    for piece in source.pieces(source.size_bytes):
        others = bytes(piece).translate(None, _NUMERIC)
        if others.strip(b"\n"):
            raise source.damaged("it holds something other than numbers")
        lines += len(others)
    if lines != reading.split.settings.num_samples_per_file:
        raise source.damaged(f"it has {lines} whole lines, not {reading.split.settings.num_samples_per_file}")
    reading.deliver(len(reading.samples))


def _write_synthetic(sink: Sink, split: Split, index: int) -> None:
    sink.write(str(index).encode())


def _read_synthetic(source: Source, reading: SampleSelection) -> None:
    reading.deliver(len(reading.samples))


CSV = DataFormat(_write_csv, _read_csv, size_varies=True, is_checked=False, is_reducible=True)
SYNTHETIC = DataFormat(_write_synthetic, _read_synthetic, size_varies=True)
