"""What a format is: a module with `write`, `read` and `TRAITS`."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Sink, Source, crc32

_SEAL = struct.Struct("<I")


@dataclass(frozen=True)
class FormatTraits:
    one_sample: bool = False  # a file holds no more
    own_checksums: bool = False  # so files that another tool wrote can be checked too
    holds_payload: bool = False  # as it is, so that `Source.confirm_origin` can tell one file from another
    by_library: bool = False  # then another version of the library may frame the same noise otherwise
    size_varies: bool = False  # between files of one shape, or versions of a library
    repeats: bool = False  # a file is its samples' records, end to end
    compressions: tuple[str, ...] = ()


@dataclass(frozen=True)
class SampleSelection:
    """Which samples of a file to read, and how."""

    split: Split
    samples: range
    deliver: Callable[[int], None]  # call with the number of samples just read; it waits while enough are ready
    check: bool
    ours: bool
    shuffle_seed: str | None


class DataFormat(Protocol):
    TRAITS: FormatTraits

    def write(self, sink: Sink, split: Split, index: int) -> None: ...

    def read(self, source: Source, reading: SampleSelection) -> None: ...


def write_sealed(sink: Sink, size_bytes: int) -> None:
    """For a format with no checksum: noise whose last four bytes are the CRC of the rest."""
    if size_bytes > _SEAL.size:
        sink.write(_SEAL.pack(sink.write_noise(size_bytes - _SEAL.size, crc32, 1)))
    else:
        sink.write_noise(size_bytes)


def read_sealed(source: Source, size_bytes: int, check: bool, stream_start: int | None = None) -> None:
    """`stream_start` is the noise's place in the payload, if that is not its place in the file."""
    noise_bytes = size_bytes - _SEAL.size
    if not check or noise_bytes <= 0:
        source.digest(size_bytes, None)
        return
    crc = source.digest(noise_bytes, crc32, 1)
    source.confirm_origin(noise_bytes, None if stream_start is None else stream_start + noise_bytes)
    if _SEAL.pack(crc) != source.take(_SEAL.size):
        raise source.damaged("its checksum does not match")


def read_bare(source: Source, reading: SampleSelection) -> None:
    """DLIO's pictures are mostly bare noise, of which only the length can be known."""
    known_bytes = 0 if reading.split.settings.record_length_bytes_stdev else math.prod(reading.split.shape(0))
    source.digest(max(source.size_bytes, known_bytes) - source.position, None)
