"""Recognising a dataset's file, by generating parts of it again."""

import contextlib
import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import MissingError
from dlio_benchmark.io.buffers import MOST_ALIGNMENT, Buffer, round_up
from dlio_benchmark.io.payload import BLOCK_BYTES, ROW_BYTES, Payload, Recipe
from dlio_benchmark.io.storage.base import FileStatus, Storage, Writer
from dlio_benchmark.ownership.proof import GLANCE_BYTES, LEAST_PROOF_BYTES, SMALL_FILE_BYTES, THOROUGH_BYTES, pieces_of
from dlio_benchmark.workloads.training.dataset.formats import DataFormat, load_format, write_stored_file
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Checksum, Sink, crc32

_PROBE_BYTES = 32
_LEAST_PROBES_FOUND = 0.9  # a library's frames may cut through the others


class _Layout(NamedTuple):
    """A file as so many equal records."""

    record_bytes: int
    records: int
    runs: tuple[range, ...]  # where a record holds the payload's own bytes

    @property
    def size_bytes(self) -> int:
        return self.record_bytes * self.records


@lru_cache(maxsize=8)  # files of one size are looked at in the same places
def _noise_in(layout: _Layout, piece: range) -> list[slice]:
    """Counted from the piece's start."""
    return [
        slice(start - piece.start, stop - piece.start)
        for record in range(piece.start - piece.start % layout.record_bytes, piece.stop, layout.record_bytes)
        for run in layout.runs
        if (start := max(record + run.start, piece.start)) < (stop := min(record + run.stop, piece.stop))
    ]


class Generator:
    """Makes the files of one split again, in memory."""

    def __init__(self, split: Split, recipe: Recipe, cut_off: bool) -> None:
        self.split, self.recipe, self.cut_off = split, recipe, cut_off
        self._layouts: dict[int, _Layout] = {}  # by the part: data or an index
        self._frame_bytes: int | None = None

    @cached_property
    def format(self) -> DataFormat:
        return load_format(self.split.settings, writing=True)

    def content(self, number: int, key: str) -> "_Content":
        """Of the stored file with that number and key."""
        return (_FramedContent if self.format.size_varies else _Content)(self, number, key)

    def start(self, number: int, payload: Payload, limit_bytes: int) -> bytes:
        return bytes(self._write(self.split, number, _StartSink(payload, limit_bytes)).kept.content)

    def layout(self, number: int) -> _Layout:
        """For a format whose size does not vary."""
        split, part = self.split, number // self.split.total
        if not (layout := self._layouts.get(part)):
            records = split.settings.num_samples_per_file if self.format.repeats else 1
            settings = replace(split.settings, num_samples_per_file=split.settings.num_samples_per_file // records)
            self._write(replace(split, settings=settings), number, sink := _WholeSink(Payload(self.recipe, "")))
            layout = _Layout(sink.tell(), records, tuple(sink.runs))
            if not split.settings.record_length_bytes_stdev:
                self._layouts[part] = layout
        return layout

    def exact_size(self, number: int, payload: Payload) -> int:
        """It takes as long as generating the file."""
        return self._write(self.split, number, _WholeSink(payload)).tell()

    def usual_size(self, number: int, payload: Payload) -> int:
        """That of the first file that was asked about, with as many bytes more as this one's samples have."""
        split = self.split
        data_bytes = math.prod(split.shape(number)) * split.element.itemsize * split.settings.num_samples_per_file
        if self._frame_bytes is None:
            self._frame_bytes = self.exact_size(number, payload) - data_bytes
        return self._frame_bytes + data_bytes

    def _write(self, split: Split, number: int, sink: "_StartSink") -> "_StartSink":
        with contextlib.suppress(_Enough):
            write_stored_file(self.format, sink, split, number)
        sink.drain()
        return sink


@dataclass
class _Content:
    """Of a format that we write ourselves, whose length and layout follow from the settings."""

    generator: Generator
    number: int  # among the stored files
    key: str

    @property
    def size_bytes(self) -> int:
        return self.generator.layout(self.number).size_bytes

    def fill(self, out: Buffer, offset: int) -> None:
        content = self._start(offset + len(out))[offset:]
        out[:] = np.frombuffer(content.ljust(len(out), b"\0"), np.uint8)

    def is_in(self, storage: Storage, key: str, status: FileStatus, thorough: bool) -> bool:
        layout = self.generator.layout(self.number)
        if status.size_bytes != layout.size_bytes:
            return self._is_cut_off(storage, key, status, layout.size_bytes)
        if self.number >= self.generator.split.total and self._data_is_foreign(storage):
            return False
        pieces, payload, evidence = pieces_of(status.size_bytes, thorough), self._payload(), 0
        for piece, found in zip(pieces, storage.read_pieces(key, pieces), strict=True):
            payload.fill(wanted := np.empty(round_up(len(piece), BLOCK_BYTES), np.uint8), piece.start)
            for each in _noise_in(layout, piece):
                if not found.startswith(wanted.data[each], each.start):
                    return False
                evidence += each.stop - each.start
        # Comparing the frames too takes several times as long, and another version of a library may frame otherwise.
        needs_frames = evidence < LEAST_PROOF_BYTES or (thorough and not self.generator.format.by_library)
        return not needs_frames or self._starts_alike(storage, key, min(status.size_bytes, THOROUGH_BYTES))

    def _is_cut_off(self, storage: Storage, key: str, status: FileStatus, size_bytes: int) -> bool:
        """Files are written in whole blocks, and O_DIRECT pads the last one until the file is committed."""
        fits = status.size_bytes % BLOCK_BYTES == 0 and status.size_bytes <= round_up(size_bytes, MOST_ALIGNMENT)
        return (
            self.generator.cut_off and fits and self._starts_alike(storage, key, min(status.size_bytes, THOROUGH_BYTES))
        )

    def _starts_alike(self, storage: Storage, key: str, size_bytes: int) -> bool:
        return not size_bytes or storage.read_pieces(key, [range(size_bytes)])[0] == self._start(size_bytes).ljust(
            size_bytes, b"\0"
        )

    def _data_is_foreign(self, storage: Storage) -> bool:
        """An index holds nothing that depends on the seed, so it belongs to whoever wrote its data file."""
        index = self.number % self.generator.split.total
        key = self.generator.split.key(index)
        try:
            if not (status := storage.status(key)):
                return False
            return not (status.is_file and _Content(self.generator, index, key).is_in(storage, key, status, False))
        except MissingError:  # another thread has just proved and removed it
            return False

    def _payload(self, recipe: Recipe | None = None) -> Payload:
        return Payload(recipe or self.generator.recipe, self.key)

    def _start(self, limit_bytes: int, recipe: Recipe | None = None) -> bytes:
        return self.generator.start(self.number, self._payload(recipe), limit_bytes)


class _FramedContent(_Content):
    """Of text, or of a library's format. Only its start can be made again quickly, so its length must fit too."""

    @property
    def size_bytes(self) -> int:
        return 0

    def is_in(self, storage: Storage, key: str, status: FileStatus, thorough: bool) -> bool:
        generator, size_bytes = self.generator, status.size_bytes
        if not size_bytes:
            return generator.cut_off
        if not thorough and size_bytes > SMALL_FILE_BYTES and self._has_usual_size(size_bytes):
            (start,) = storage.read_pieces(key, [range(GLANCE_BYTES)])
            self._payload().fill(noise := np.empty(_PROBE_BYTES, np.uint8), 0)
            return (
                noise.tobytes() in start
                or start == self._start(GLANCE_BYTES)
                or self._shares_noise(storage, key, size_bytes)
            )
        exact_bytes = generator.exact_size(self.number, self._payload())
        if size_bytes == exact_bytes and self._starts_alike(storage, key, min(size_bytes, THOROUGH_BYTES)):
            return True
        if self._is_cut_off(storage, key, status, exact_bytes):
            return True
        may_be_framed_otherwise = generator.format.by_library and not thorough and _are_near(size_bytes, exact_bytes)
        return may_be_framed_otherwise and self._shares_noise(storage, key, size_bytes)

    def _has_usual_size(self, size_bytes: int) -> bool:
        return _are_near(size_bytes, self.generator.usual_size(self.number, self._payload()))

    def _shares_noise(self, storage: Storage, key: str, size_bytes: int) -> bool:
        """Whether it holds the bytes that depend on the seed, which a library's versions may frame otherwise."""
        (found,) = storage.read_pieces(key, [range(min(size_bytes, SMALL_FILE_BYTES))])
        wanted, other = self._start(len(found)), self._start(len(found), replace(self.generator.recipe, seed="another"))
        probes = (
            wanted[start : start + _PROBE_BYTES] for start in range(0, len(wanted) - _PROBE_BYTES, 8 * _PROBE_BYTES)
        )
        noise = [probe for probe in probes if all(probe[at : at + 8] not in other for at in range(0, _PROBE_BYTES, 8))]
        return sum(probe in found for probe in noise) >= _LEAST_PROBES_FOUND * max(1, len(noise))


def _are_near(first_bytes: int, second_bytes: int) -> bool:
    """Two texts of random numbers differ in length by about half its root, so this is eight deviations."""
    return abs(first_bytes - second_bytes) <= 4 * math.sqrt(second_bytes)


class _Enough(Exception):
    """Stops a format from writing the rest of a file."""


class _Kept(Writer):
    def __init__(self, limit_bytes: int) -> None:
        self.content, self._limit_bytes = bytearray(), limit_bytes

    def write_at(self, offset: int, data: Buffer) -> None:
        self.content += data[: self._limit_bytes - len(self.content)].data

    def commit(self, durable: bool) -> None:
        pass

    def close(self) -> None:
        pass

    def abort(self) -> None:
        pass


class _StartSink(Sink):
    """Keeps the start of a file in memory. It stops the format in our own calls, never inside a library's."""

    def __init__(self, payload: Payload, limit_bytes: int) -> None:
        self.kept, self._limit_bytes = _Kept(limit_bytes), limit_bytes
        buffer_bytes = min(round_up(limit_bytes + 1, BLOCK_BYTES), ROW_BYTES)
        super().__init__(self.kept, np.empty(buffer_bytes, np.uint8), payload, Activity())

    def write_noise(self, size_bytes: int, checksum: Checksum = crc32, running: int = 0) -> int:
        room = max(0, self._limit_bytes - self.tell())
        running = super().write_noise(min(size_bytes, room), checksum, running)
        if size_bytes > room:
            raise _Enough
        return running

    def stop_if_enough(self) -> None:
        if self.tell() >= self._limit_bytes:
            raise _Enough

    def noise(self, size_bytes: int) -> Buffer:
        self.stop_if_enough()
        return super().noise(size_bytes)


class _WholeSink(_StartSink):
    """Goes through a whole file and keeps none of it. It only notes where noise would be written as it is."""

    def __init__(self, payload: Payload) -> None:
        super().__init__(payload, 0)
        self.runs: list[range] = []

    def write(self, data: Any) -> int:
        self._flushed += (size_bytes := memoryview(data).nbytes)
        return size_bytes

    def write_noise(self, size_bytes: int, checksum: Checksum = crc32, running: int = 0) -> int:
        self.runs.append(range(self.tell(), self.tell() + size_bytes))
        self._flushed += size_bytes
        return running

    def stop_if_enough(self) -> None:
        pass
