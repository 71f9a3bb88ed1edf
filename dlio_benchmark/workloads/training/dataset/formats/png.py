"""A grey picture of noise, encoded by Pillow. It is read chunk by chunk, without being decoded."""

import math
import struct

from dlio_benchmark.workloads.training.dataset.formats.base import FormatTraits, SampleSelection, read_bare
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Sink, Source, crc32

TRAITS = FormatTraits(one_sample=True, by_library=True, size_varies=True)

_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def write(sink: Sink, split: Split, index: int) -> None:
    from PIL import Image

    height, *others = split.shape(index)
    size = math.prod(others), height
    Image.frombytes("L", size, sink.noise(math.prod(size)).tobytes()).save(sink, "PNG", compress_level=0)  # type: ignore[arg-type, unused-ignore]


def read(source: Source, reading: SampleSelection) -> None:
    if source.take(len(_SIGNATURE)) != _SIGNATURE:
        if reading.ours:
            raise source.damaged("it has no PNG signature")
        read_bare(source, reading)
    else:
        kind = b""
        while kind != b"IEND":
            size_bytes, kind = struct.unpack(">I4s", source.take(8))
            crc = source.digest(size_bytes, crc32 if reading.check else None, crc32(kind, 0))
            if source.take(4) != crc.to_bytes(4, "big") and reading.check:
                raise source.damaged("a chunk's checksum does not match")
    reading.deliver(1)
