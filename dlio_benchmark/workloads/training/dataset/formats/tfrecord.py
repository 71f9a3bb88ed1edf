"""Records that each hold a tf.train.Example with the features `image` and `size`. All in a file are one length."""

import math
import struct

from crc32c import crc32c

from dlio_benchmark.workloads.training.dataset.formats import DataFormat, SampleSelection
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Sink, Source

_FRAME_BYTES = 16
_MOST_EXAMPLE_BYTES = 80  # before the image


def _masked(crc: int) -> bytes:
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(1, value.bit_length()), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def _field(number: int, content: bytes, following_bytes: int = 0) -> bytes:
    """A length-delimited protobuf field, whose content may go on for more bytes than are given."""
    return bytes([number << 3 | 2]) + _varint(len(content) + following_bytes) + content


def _example_start(size_bytes: int) -> bytes:
    """All of an Example but the image's bytes, which come last."""
    size = _field(1, _field(1, b"size") + _field(2, _field(3, _field(1, _varint(size_bytes)))))
    value = _field(2, _field(1, _field(1, b"", size_bytes), size_bytes), size_bytes)
    return _field(1, size + _field(1, _field(1, b"image") + value, size_bytes), size_bytes)


def _write(sink: Sink, split: Split, index: int) -> None:
    size_bytes = math.prod(split.shape(index)) * split.element.itemsize
    start = _example_start(size_bytes)
    length = struct.pack("<Q", len(start) + size_bytes)
    head, start_crc = length + _masked(crc32c(length)) + start, crc32c(start)
    sink.expected_bytes = size_bytes * split.settings.num_samples_per_file
    for _ in range(split.settings.num_samples_per_file):
        sink.write(head)
        sink.write(_masked(sink.write_noise(size_bytes, crc32c, start_crc)))


def _read(source: Source, reading: SampleSelection) -> None:
    count = reading.split.settings.num_samples_per_file
    record_bytes, excess = divmod(source.size_bytes, count)
    if excess or record_bytes < _FRAME_BYTES:
        raise source.damaged(f"its {source.size_bytes} bytes are not {count} records of one length")
    length = struct.pack("<Q", record_bytes - _FRAME_BYTES)
    head = length + _masked(crc32c(length))
    source.select(reading.samples.start * record_bytes, reading.samples.stop * record_bytes)
    for _ in reading.samples:
        if source.take(len(head)) != head:
            raise source.damaged(f"it is cut short, or does not hold {count} records")
        crc = source.digest(record_bytes - _FRAME_BYTES, crc32c if reading.check else None)
        source.confirm_origin(record_bytes - _FRAME_BYTES - _MOST_EXAMPLE_BYTES)
        if source.take(4) != _masked(crc) and reading.check:
            raise source.damaged("a record's checksum does not match")
        reading.deliver(1)


TFRECORD = DataFormat(_write, _read, own_checksums=True, holds_payload=True, repeats=True)
