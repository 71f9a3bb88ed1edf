"""A zip of the arrays `x` and `y`, stored without compression.

The zip records are written here, since zipfile would copy every byte twice and checksum it at a fifth of
the speed. They are always ZIP64, so that one layout serves every size.
"""

import struct
import zipfile
import zlib

from dlio_benchmark.units import MIB
from dlio_benchmark.workloads.training.dataset.formats import npy
from dlio_benchmark.workloads.training.dataset.formats.base import FormatTraits, SampleSelection
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Sink, Source, SourceFile, crc32

TRAITS = FormatTraits(own_checksums=True, holds_payload=True)

_HEAD_BYTES = 512
_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_VERSION, _CRC_FOLLOWS, _DATE, _SEE_ZIP64 = 45, 8, 0x21, 0xFFFFFFFF


def write(sink: Sink, split: Split, index: int) -> None:
    count, directory = split.settings.num_samples_per_file, b""
    labels = npy.header((count,), "<i8") + bytes(8 * count)
    for name, (head, noise_bytes) in {b"x.npy": npy.array_of(split, index), b"y.npy": (labels, 0)}.items():
        offset, size_bytes = sink.tell(), len(head) + noise_bytes
        common = (_VERSION, _CRC_FOLLOWS, zipfile.ZIP_STORED, 0, _DATE)
        sink.write(_LOCAL.pack(b"PK\3\4", *common, 0, _SEE_ZIP64, _SEE_ZIP64, len(name), 20))
        sink.write(name + struct.pack("<2H2Q", 1, 16, size_bytes, size_bytes) + head)
        crc = sink.write_noise(noise_bytes, crc32, crc32(head, 0))
        sink.write(struct.pack("<4sI2Q", b"PK\7\x08", crc, size_bytes, size_bytes))
        directory += _CENTRAL.pack(
            b"PK\1\2", _VERSION, *common, crc, *[_SEE_ZIP64] * 2, len(name), 28, 0, 0, 0, 0, _SEE_ZIP64
        )
        directory += name + struct.pack("<2H3Q", 1, 24, size_bytes, size_bytes, offset)
    start = sink.tell()
    sink.write(
        directory + struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, _VERSION, _VERSION, 0, 0, 2, 2, len(directory), start)
    )
    sink.write(struct.pack("<4sIQI", b"PK\6\7", 0, start + len(directory), 1))
    sink.write(struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 2, 2, len(directory), _SEE_ZIP64, 0))


def read(source: Source, reading: SampleSelection) -> None:
    try:
        member = zipfile.ZipFile(SourceFile(source)).getinfo("x.npy")
    except (zipfile.BadZipFile, KeyError, ValueError, OSError, RuntimeError):
        raise source.damaged("it is cut short, or is no zip with an array x") from None
    source.select(member.header_offset)
    magic, *_, name_bytes, extra_bytes = _LOCAL.unpack(source.take(_LOCAL.size))
    source.take(name_bytes + extra_bytes)
    if magic != b"PK\3\4":
        raise source.damaged("the array x has no zip header")
    if member.compress_type == zipfile.ZIP_STORED:
        array_bytes = npy.data_bytes(source.peek(min(_HEAD_BYTES, member.compress_size)), source, reading)
        crc = source.digest(member.compress_size, crc32 if reading.check else None)
        source.confirm_origin(min(array_bytes, member.compress_size))
    else:
        crc = (
            _inflated_crc(source, member.compress_size, reading)
            if reading.check
            else source.digest(member.compress_size, None)
        )
    if reading.check and crc != member.CRC:
        raise source.damaged("its checksum does not match")
    reading.deliver(len(reading.samples))


def _inflated_crc(source: Source, size_bytes: int, reading: SampleSelection) -> int:
    inflater, crc, is_first = zlib.decompressobj(-zlib.MAX_WBITS), 0, True
    try:
        for piece in source.pieces(size_bytes):
            rest: bytes | memoryview = piece
            while data := inflater.decompress(rest, MIB):
                if is_first:
                    npy.data_bytes(data[:_HEAD_BYTES], source, reading)
                crc, rest, is_first = crc32(data, crc), inflater.unconsumed_tail, False
    except zlib.error:
        raise source.damaged("it cannot be inflated") from None
    return crc
