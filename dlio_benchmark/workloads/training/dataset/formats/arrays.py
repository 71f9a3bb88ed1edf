"""NumPy's formats. The samples lie along an array's last axis, as DLIO has it, so a file is read whole.

An npz file is a zip of the arrays `x` and `y`, stored without compression. Its records are written here, since zipfile
would copy every byte twice and checksum it at a fifth of the speed. They are always ZIP64, so that one layout serves
every size.
"""

import io
import math
import re
import struct
import zipfile
import zlib
from functools import lru_cache

from numpy.lib import format as npy_format

from dlio_benchmark.units import MIB
from dlio_benchmark.workloads.training.dataset.formats import (
    DataFormat,
    SampleSelection,
    read_sealed,
    write_sealed,
)
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Sink, Source, SourceFile, crc32

_MAGIC = b"\x93NUMPY"
_FIELDS = re.compile(rb"'descr':\s*'.[a-zA-Z](\d+)'.*'shape':\s*\(([\d,\s]*)\)")

_HEAD_BYTES = 512
_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_VERSION, _CRC_FOLLOWS, _DATE, _SEE_ZIP64 = 45, 8, 0x21, 0xFFFFFFFF


@lru_cache
def _header(shape: tuple[int, ...], descr: str) -> bytes:
    npy_format.write_array_header_1_0(out := io.BytesIO(), {"descr": descr, "fortran_order": False, "shape": shape})
    return out.getvalue()


def _array_of(split: Split, index: int) -> tuple[bytes, int]:
    """The header of a file's array, and the length of its data."""
    shape = (*split.shape(index), split.settings.num_samples_per_file)
    return _header(shape, split.element.str), math.prod(shape) * split.element.itemsize


def _write_npy(sink: Sink, split: Split, index: int) -> None:
    head, size_bytes = _array_of(split, index)
    sink.write(head)
    write_sealed(sink, size_bytes)


def _data_bytes(head: bytes, source: Source, reading: SampleSelection) -> int:
    """The length of the array that starts with `head`, which must hold as many samples as the settings say."""
    if not head.startswith(_MAGIC) or not (fields := _FIELDS.search(head)):
        raise source.damaged("it has no npy header")
    shape, wanted = list(map(int, re.findall(rb"\d+", fields[2]))), reading.split.settings.num_samples_per_file
    if wanted > 1 and shape[-1:] < [wanted]:
        raise source.damaged(f"an array of shape {tuple(shape)} does not hold {wanted} samples")
    return int(fields[1]) * math.prod(shape)


def _read_npy(source: Source, reading: SampleSelection) -> None:
    start = source.take(8)
    head = start + source.take(min(int.from_bytes(source.take(2 if start[6] == 1 else 4), "little"), 2**16))
    read_sealed(source, _data_bytes(head, source, reading), reading.check and reading.ours)
    reading.deliver(len(reading.samples))


def _write_npz(sink: Sink, split: Split, index: int) -> None:
    count, directory = split.settings.num_samples_per_file, b""
    labels = _header((count,), "<i8") + bytes(8 * count)
    for name, (head, noise_bytes) in {b"x.npy": _array_of(split, index), b"y.npy": (labels, 0)}.items():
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


def _read_npz(source: Source, reading: SampleSelection) -> None:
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
        array_bytes = _data_bytes(source.peek(min(_HEAD_BYTES, member.compress_size)), source, reading)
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
                    _data_bytes(data[:_HEAD_BYTES], source, reading)
                crc, rest, is_first = crc32(data, crc), inflater.unconsumed_tail, False
    except zlib.error:
        raise source.damaged("it cannot be inflated") from None
    return crc


NPY = DataFormat(_write_npy, _read_npy, holds_payload=True)
NPZ = DataFormat(_write_npz, _read_npz, own_checksums=True, holds_payload=True)
