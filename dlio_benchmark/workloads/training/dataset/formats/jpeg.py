"""A real JPEG of exactly a sample's size: a small picture, and noise in its application segments.

A full-size picture of noise would take a core several milliseconds, and come out at some other size.
"""

import io
import math
import struct
from functools import cache

from dlio_benchmark.workloads.training.dataset.formats.base import FormatTraits, SampleSelection, read_bare
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Sink, Source, crc32

TRAITS = FormatTraits(one_sample=True, holds_payload=True, by_library=True)

_START, _END = b"\xff\xd8", b"\xff\xd9"
_SEGMENT = struct.Struct(">2sH")
_SEAL = struct.Struct(">2sH4sI")  # a comment that holds the CRC of all the noise
_NOISE, _COMMENT = b"\xff\xef", b"\xff\xfe"
_MOST_SEGMENT_BYTES = 2**16


@cache
def _picture() -> tuple[bytes, bytes]:
    """The JFIF header, which must come first, and the rest."""
    from PIL import Image

    Image.linear_gradient("L").resize((16, 16)).save(out := io.BytesIO(), "JPEG", optimize=True)
    header_end = 4 + int.from_bytes(out.getvalue()[4:6], "big")
    return out.getvalue()[:header_end], out.getvalue()[header_end:]


def write(sink: Sink, split: Split, index: int) -> None:
    header, rest = _picture()
    room = max(_SEGMENT.size, math.prod(split.shape(index)) - len(header) - len(rest) - _SEAL.size)
    count, crc = -(-room // _MOST_SEGMENT_BYTES), 1
    sink.expected_bytes = room
    sink.write(header)
    for number in range(count):
        size_bytes = (room + number) // count
        sink.write(_SEGMENT.pack(_NOISE, size_bytes - 2))
        crc = sink.write_noise(size_bytes - _SEGMENT.size, crc32, crc)
    sink.write(_SEAL.pack(_COMMENT, _SEAL.size - 2, b"dlio", crc) + rest)


def read(source: Source, reading: SampleSelection) -> None:
    if reading.ours and reading.check:
        _read_checked(source)
    else:
        _read_any(source, reading)
    reading.deliver(1)


def _read_checked(source: Source) -> None:
    source.take(int.from_bytes(source.take(6)[4:], "big") - 2)
    crc = 1
    while (segment := _SEGMENT.unpack(source.take(_SEGMENT.size)))[0] == _NOISE:
        crc = source.digest(segment[1] - 2, crc32, crc)
        source.confirm_origin(segment[1] - 2)
    if source.take(8) != b"dlio" + crc.to_bytes(4, "big"):
        raise source.damaged("its checksum does not match")
    if not source.take(min(source.size_bytes - source.position, _MOST_SEGMENT_BYTES)).endswith(_END):
        raise source.damaged("it is cut short")


def _read_any(source: Source, reading: SampleSelection) -> None:
    if source.peek(4) != _START + b"\xff\xe0":
        read_bare(source, reading)
        return
    source.digest(source.size_bytes - 2, None)
    if source.take(2) != _END:
        raise source.damaged("it is cut short")
