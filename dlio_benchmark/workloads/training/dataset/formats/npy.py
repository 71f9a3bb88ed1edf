"""One array, with the samples along its last axis, as DLIO has it. So a file is read whole."""

import io
import math
import re
from functools import lru_cache

from numpy.lib import format as npy_format

from dlio_benchmark.workloads.training.dataset.formats.base import (
    FormatTraits,
    SampleSelection,
    read_sealed,
    write_sealed,
)
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Sink, Source

TRAITS = FormatTraits(holds_payload=True)

_MAGIC = b"\x93NUMPY"
_FIELDS = re.compile(rb"'descr':\s*'.[a-zA-Z](\d+)'.*'shape':\s*\(([\d,\s]*)\)")


@lru_cache
def header(shape: tuple[int, ...], descr: str) -> bytes:
    npy_format.write_array_header_1_0(out := io.BytesIO(), {"descr": descr, "fortran_order": False, "shape": shape})
    return out.getvalue()


def array_of(split: Split, index: int) -> tuple[bytes, int]:
    """The header of a file's array, and the length of its data."""
    shape = (*split.shape(index), split.settings.num_samples_per_file)
    return header(shape, split.element.str), math.prod(shape) * split.element.itemsize


def write(sink: Sink, split: Split, index: int) -> None:
    head, size_bytes = array_of(split, index)
    sink.write(head)
    write_sealed(sink, size_bytes)


def data_bytes(head: bytes, source: Source, reading: SampleSelection) -> int:
    """The length of the array that starts with `head`, which must hold as many samples as the settings say."""
    if not head.startswith(_MAGIC) or not (fields := _FIELDS.search(head)):
        raise source.damaged("it has no npy header")
    shape, wanted = list(map(int, re.findall(rb"\d+", fields[2]))), reading.split.settings.num_samples_per_file
    if wanted > 1 and shape[-1:] < [wanted]:
        raise source.damaged(f"an array of shape {tuple(shape)} does not hold {wanted} samples")
    return int(fields[1]) * math.prod(shape)


def read(source: Source, reading: SampleSelection) -> None:
    start = source.take(8)
    head = start + source.take(min(int.from_bytes(source.take(2 if start[6] == 1 else 4), "little"), 2**16))
    read_sealed(source, data_bytes(head, source, reading), reading.check and reading.ours)
    reading.deliver(len(reading.samples))
