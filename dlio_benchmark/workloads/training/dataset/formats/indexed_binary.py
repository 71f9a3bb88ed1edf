"""Samples of one length, end to end. Two index files beside them give each one's offset and size, for DLIO."""

import math

import numpy as np

from dlio_benchmark.permutation import Permutation
from dlio_benchmark.workloads.training.dataset.formats import (
    DataFormat,
    SampleSelection,
    read_sealed,
    write_sealed,
)
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Sink, Source

_PLANNED_SAMPLES = 8192


def _sample_bytes(split: Split, index: int) -> int:
    return math.prod(split.shape(index)) * split.element.itemsize


def _write(sink: Sink, split: Split, index: int) -> None:
    size_bytes, count = _sample_bytes(split, index), split.settings.num_samples_per_file
    sink.expected_bytes = size_bytes * count
    for _ in range(count):
        write_sealed(sink, size_bytes)


def _write_index(sink: Sink, split: Split, index: int, holds_offsets: bool) -> None:
    size_bytes, count = _sample_bytes(split, index), split.settings.num_samples_per_file
    for first in range(0, count, _PLANNED_SAMPLES):
        numbers = np.arange(first, min(first + _PLANNED_SAMPLES, count), dtype="<u8")
        sink.stop_if_enough()
        sink.write(numbers * size_bytes if holds_offsets else np.full_like(numbers, size_bytes))


def _read(source: Source, reading: SampleSelection) -> None:
    """A shuffle makes one call for each sample. In order, they are read a buffer at a time."""
    split, samples = reading.split, reading.samples
    count = split.settings.num_samples_per_file
    size_bytes, excess = divmod(source.size_bytes, count)
    if not reading.ours and not split.settings.record_length_bytes_stdev:  # DLIO can write past the last sample
        size_bytes = _sample_bytes(split, 0)
    elif excess or not size_bytes:
        raise source.damaged(f"its {source.size_bytes} bytes are not {count} samples of one length")
    order = Permutation(len(samples), reading.shuffle_seed) if reading.shuffle_seed else None
    source.select(samples.start * size_bytes, samples.stop * size_bytes)
    for first in range(0, len(samples), _PLANNED_SAMPLES):
        places = np.arange(first, min(first + _PLANNED_SAMPLES, len(samples)))
        for place in (order.apply(places) if order else places).tolist():
            if order:
                source.select(samples[place] * size_bytes, (samples[place] + 1) * size_bytes)
            read_sealed(source, size_bytes, reading.check and reading.ours)
            reading.deliver(1)


INDEXED_BINARY = DataFormat(_write, _read, holds_payload=True, repeats=True, write_index=_write_index)
