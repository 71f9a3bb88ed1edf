"""Row groups of noise, written by pyarrow.

pyarrow also reads the footer. The chosen columns are then read as stored, with each page's checksum checked
but nothing decoded: decoding would make the client the limit.
"""

import contextlib
import math
import random
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dlio_benchmark.config.training import Column
from dlio_benchmark.units import MIB
from dlio_benchmark.workloads.training.dataset.formats import DataFormat, SampleSelection
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Sink, Source, crc32

_INTEGERS = (4, 5, 6)
_FIXED_BYTES = {1: 0, 2: 0, 3: 1, 7: 8}
_BINARY, _STRUCT = 8, 12

_MAGIC = b"PAR1"
_STORED_SIZE, _CRC = 3, 4  # fields of a page's header
_HEADER_BYTES = (64, 2**14)  # at most, without statistics and with them


def _read_struct(data: bytes) -> tuple[dict[int, int], int]:
    """The integer fields at the top of the struct that starts `data`, by number; and the struct's length.

    Raises IndexError if the data ends first, and ValueError if it is no such struct.
    """
    found: dict[int, int] = {}
    at = number = depth = 0
    while depth >= 0:
        delta, kind = divmod(data[at], 16)
        at += 1
        number += delta if depth == 0 else 0
        if kind in _INTEGERS or kind == _BINARY:
            value = shift = 0
            while data[at] & 0x80:
                value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
            value, at = value | data[at] << shift, at + 1
            if kind == _BINARY:
                at += value
            elif depth == 0:
                found[number] = (value >> 1) ^ -(value & 1)
        elif kind in _FIXED_BYTES:
            at += _FIXED_BYTES[kind]
        elif kind in (0, _STRUCT):
            depth += 1 if kind else -1
        else:
            raise ValueError(f"a page's header has no field of type {kind}")
    return found, at


def _values(sink: Sink, column: Column, rows: int) -> Any:
    if column.dtype == "bool":
        return pa.array(sink.noise(rows) > 127)
    if column.dtype == "string":
        return pa.array(sink.noise(8 * rows).view("<u8").astype(str))
    if column.dtype == "binary":
        buffers = [None, pa.py_buffer(sink.noise(rows * column.size))]
        return pa.Array.from_buffers(pa.binary(column.size), rows, buffers)
    dtype = np.dtype(column.dtype)
    values = pa.array(sink.noise(rows * column.size * dtype.itemsize).view(dtype))
    return values if column.size == 1 else pa.FixedSizeListArray.from_arrays(values, column.size)


def _write(sink: Sink, split: Split, index: int) -> None:
    settings, writer = split.settings, None
    columns = settings.parquet.columns or (Column("data", "binary", math.prod(split.shape(index)), True),)
    for first in range(0, settings.num_samples_per_file, settings.parquet.row_group_size):
        rows = min(settings.parquet.row_group_size, settings.num_samples_per_file - first)
        arrays = [_values(sink, column, rows) for column in columns]
        schema = pa.schema(
            pa.field(column.name, array.type, nullable=False) for column, array in zip(columns, arrays, strict=True)
        )
        writer = writer or pq.ParquetWriter(
            pa.PythonFile(sink, "w"),
            schema,
            compression=settings.compression,
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
            data_page_size=8 * MIB,
        )
        writer.write_table(pa.Table.from_arrays(arrays, schema=schema), row_group_size=rows)
    if writer:
        writer.close()


def _read(source: Source, reading: SampleSelection) -> None:
    footer = _footer(source)
    if footer.num_rows < reading.samples.stop:
        raise source.damaged(f"it has {footer.num_rows} rows, not {reading.split.settings.num_samples_per_file}")
    unread = {column.name for column in reading.split.settings.parquet.columns if not column.read}
    chosen = [
        number for number in range(footer.num_columns) if footer.schema.column(number).path.split(".")[0] not in unread
    ]
    groups, first = [], 0
    for group in map(footer.row_group, range(footer.num_row_groups)):
        wanted = min(first + group.num_rows, reading.samples.stop) - max(first, reading.samples.start)
        if wanted > 0:
            groups.append((group, wanted))
        first += group.num_rows
    if reading.shuffle_seed:
        random.Random(reading.shuffle_seed).shuffle(groups)
    for group, wanted in groups:
        for start, ends in _runs(group, chosen):
            source.select(start, ends[-1])
            for end in ends:
                _read_column(source, end, reading.check)
        reading.deliver(wanted)


def _footer(source: Source) -> Any:
    source.select(source.size_bytes - 8)
    tail = source.take(8)
    size_bytes = int.from_bytes(tail[:4], "little")
    if tail[4:] != _MAGIC or size_bytes + 12 > source.size_bytes:
        raise source.damaged("it is cut short, or has no Parquet footer")
    source.select(source.size_bytes - 8 - size_bytes)
    try:
        return pq.read_metadata(pa.BufferReader(_MAGIC + source.take(size_bytes) + tail))
    except (pa.ArrowException, OSError) as error:
        raise source.damaged(f"pyarrow cannot read its footer ({error})") from None


def _runs(group: Any, chosen: list[int]) -> list[tuple[int, list[int]]]:
    """Where each run of neighbouring columns starts, and where each column in it ends."""
    runs: list[tuple[int, list[int]]] = []
    for column in map(group.column, chosen):
        start = column.dictionary_page_offset or column.data_page_offset
        if not runs or runs[-1][1][-1] != start:
            runs.append((start, []))
        runs[-1][1].append(start + column.total_compressed_size)
    return runs


def _page_header(source: Source, end: int) -> dict[int, int]:
    for most_bytes in _HEADER_BYTES:
        with contextlib.suppress(IndexError, ValueError):
            page, size_bytes = _read_struct(source.peek(min(most_bytes, end - source.position)))
            source.position += size_bytes
            return page
    return {}


def _read_column(source: Source, end: int, check: bool) -> None:
    while check and source.position < end:
        page = _page_header(source, end)
        if not 0 <= page.get(_STORED_SIZE, -1) <= end - source.position:
            raise source.damaged("a page has no valid header")
        crc = source.digest(page[_STORED_SIZE], crc32 if _CRC in page else None)
        if crc != page.get(_CRC, 0) & 0xFFFFFFFF:
            raise source.damaged("a page's checksum does not match")
    source.digest(end - source.position, None)


# The small integers that it widens compress.
PARQUET = DataFormat(
    _write, _read, by_library=True, size_varies=True, compressions=("gzip", "snappy", "lz4", "zstd"), is_reducible=True
)
