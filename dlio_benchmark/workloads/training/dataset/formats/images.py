"""Pictures, which are checked as they are read but never decoded.

A JPEG has exactly a sample's size: a small picture, and noise in its application segments. A full-size picture of noise
would take a core several milliseconds, and come out at some other size. A PNG is a grey picture of noise.
"""

import io
import math
import struct
from functools import cache

from dlio_benchmark.workloads.training.dataset.formats import DataFormat, SampleSelection
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Sink, Source, crc32

_START, _END = b"\xff\xd8", b"\xff\xd9"
_SEGMENT = struct.Struct(">2sH")
_SEAL_SEGMENT = struct.Struct(">2sH4sI")  # a comment that holds the CRC of all the noise
_NOISE, _COMMENT = b"\xff\xef", b"\xff\xfe"
_MOST_SEGMENT_BYTES = 2**16

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


@cache
def _small_jpeg() -> tuple[bytes, bytes]:
    """The JFIF header, which must come first, and the rest."""
    from PIL import Image

    Image.linear_gradient("L").resize((16, 16)).save(out := io.BytesIO(), "JPEG", optimize=True)
    header_end = 4 + int.from_bytes(out.getvalue()[4:6], "big")
    return out.getvalue()[:header_end], out.getvalue()[header_end:]


def _write_jpeg(sink: Sink, split: Split, index: int) -> None:
    header, rest = _small_jpeg()
    room = max(_SEGMENT.size, math.prod(split.shape(index)) - len(header) - len(rest) - _SEAL_SEGMENT.size)
    count, crc = -(-room // _MOST_SEGMENT_BYTES), 1
    sink.expected_bytes = room
    sink.write(header)
    for number in range(count):
        size_bytes = (room + number) // count
        sink.write(_SEGMENT.pack(_NOISE, size_bytes - 2))
        crc = sink.write_noise(size_bytes - _SEGMENT.size, crc32, crc)
    sink.write(_SEAL_SEGMENT.pack(_COMMENT, _SEAL_SEGMENT.size - 2, b"dlio", crc) + rest)


def _read_jpeg(source: Source, reading: SampleSelection) -> None:
    if reading.ours and reading.check:
        _read_own_jpeg(source)
    else:
        _read_any_jpeg(source, reading)
    reading.deliver(1)


def _read_own_jpeg(source: Source) -> None:
    source.take(int.from_bytes(source.take(6)[4:], "big") - 2)
    crc = 1
    while (segment := _SEGMENT.unpack(source.take(_SEGMENT.size)))[0] == _NOISE:
        crc = source.digest(segment[1] - 2, crc32, crc)
        source.confirm_origin(segment[1] - 2)
    if source.take(8) != b"dlio" + crc.to_bytes(4, "big"):
        raise source.damaged("its checksum does not match")
    if not source.take(min(source.size_bytes - source.position, _MOST_SEGMENT_BYTES)).endswith(_END):
        raise source.damaged("it is cut short")


def _read_any_jpeg(source: Source, reading: SampleSelection) -> None:
    if source.peek(4) != _START + b"\xff\xe0":
        _read_bare(source, reading)
        return
    source.digest(source.size_bytes - 2, None)
    if source.take(2) != _END:
        raise source.damaged("it is cut short")


def _read_bare(source: Source, reading: SampleSelection) -> None:
    """DLIO's pictures are mostly bare noise, of which only the length can be known."""
    known_bytes = 0 if reading.split.settings.record_length_bytes_stdev else math.prod(reading.split.shape(0))
    source.digest(max(source.size_bytes, known_bytes) - source.position, None)


def _write_png(sink: Sink, split: Split, index: int) -> None:
    from PIL import Image

    height, *others = split.shape(index)
    size = math.prod(others), height
    Image.frombytes("L", size, sink.noise(math.prod(size)).tobytes()).save(sink, "PNG", compress_level=0)  # type: ignore[arg-type, unused-ignore]


def _read_png(source: Source, reading: SampleSelection) -> None:
    if source.take(len(_PNG_SIGNATURE)) != _PNG_SIGNATURE:
        if reading.ours:
            raise source.damaged("it has no PNG signature")
        _read_bare(source, reading)
    else:
        kind = b""
        while kind != b"IEND":
            size_bytes, kind = struct.unpack(">I4s", source.take(8))
            crc = source.digest(size_bytes, crc32 if reading.check else None, crc32(kind, 0))
            if source.take(4) != crc.to_bytes(4, "big") and reading.check:
                raise source.damaged("a chunk's checksum does not match")
    reading.deliver(1)


JPEG = DataFormat(_write_jpeg, _read_jpeg, one_sample=True, holds_payload=True, by_library=True)
PNG = DataFormat(_write_png, _read_png, one_sample=True, by_library=True, size_varies=True)
