"""Recognising a dataset's file, by generating its start again."""

import contextlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import MissingError
from dlio_benchmark.io.buffers import MOST_ALIGNMENT, Buffer, round_up
from dlio_benchmark.io.payload import BLOCK_BYTES, ROW_BYTES, Payload, Recipe
from dlio_benchmark.io.storage.base import FileStatus, Storage, Writer
from dlio_benchmark.ownership.proof import GLANCE_BYTES, LEAST_PROOF_BYTES, THOROUGH_BYTES
from dlio_benchmark.units import KIB
from dlio_benchmark.workloads.training.dataset.formats import load_format, write_stored_file
from dlio_benchmark.workloads.training.dataset.formats.base import DataFormat
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Checksum, Sink, crc32

_SEARCHED_BYTES = 64 * KIB  # for noise that a library has framed
_PROBE_BYTES = 32


class _Layout(NamedTuple):
    size_bytes: int = 0
    noise_slices: tuple[slice, ...] = ()  # where its first GLANCE_BYTES hold the payload's own bytes


class Generator:
    """Makes the files of one split again, in memory."""

    def __init__(self, split: Split, recipe: Recipe, cut_off: bool) -> None:
        self.split, self.recipe, self.cut_off = split, recipe, cut_off
        self._layouts: dict[int, _Layout] = {}  # by the part: data or an index
        self._activity = Activity()

    @cached_property
    def format(self) -> DataFormat:
        return load_format(self.split.settings, writing=True)

    def content(self, number: int, key: str) -> "_Content":
        """Of the stored file with that number and key."""
        return _Content(self, number, key)

    def start(self, number: int, payload: Payload, limit_bytes: int) -> bytes:
        sink = self._write(number, _StartSink(payload, limit_bytes, self._activity))
        return bytes(sink.kept.content)

    def layout(self, number: int) -> "_Layout":
        """It is empty if it depends on the content, or on a library."""
        if self.format.TRAITS.size_varies:
            return _Layout()
        part = number // self.split.total
        if not (layout := self._layouts.get(part)):
            self._write(number, sink := _LayoutSink(Payload(self.recipe, ""), 0, self._activity))
            layout = _Layout(sink.tell(), tuple(sink.noise_slices))
            if not self.split.settings.record_length_bytes_stdev:
                self._layouts[part] = layout
        return layout

    def _write(self, number: int, sink: "_StartSink") -> "_StartSink":
        with contextlib.suppress(_Enough):
            write_stored_file(self.format, sink, self.split, number)
        sink.drain()
        return sink


@dataclass
class _Content:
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
        generator = self.generator
        if not status.size_bytes:
            return generator.cut_off
        if self.number >= generator.split.total and self._data_is_foreign(storage):
            return False
        most_bytes = THOROUGH_BYTES if thorough else GLANCE_BYTES
        (found,) = storage.read_pieces(key, [range(min(status.size_bytes, most_bytes))])
        if not thorough and self._has_noise_in_place(found, status):  # which is several times as fast as what follows
            return True
        is_framed = generator.format.TRAITS.by_library and not thorough
        if is_framed and self._has_bare_noise(found):  # which spares generating a whole sample
            return True
        wanted = self._start(len(found) + 1)
        if not wanted.ljust(len(found), b"\0").startswith(found):
            return is_framed and self._shares_noise(storage, key, status)
        size_bytes = len(wanted) if len(wanted) <= len(found) else self.size_bytes
        if not size_bytes or status.size_bytes == size_bytes:
            return len(found) >= min(len(wanted), GLANCE_BYTES)
        # Files are written in whole blocks, and O_DIRECT pads the last one until the file is committed.
        is_partial = status.size_bytes % BLOCK_BYTES == 0 and status.size_bytes <= round_up(size_bytes, MOST_ALIGNMENT)
        return generator.cut_off and is_partial

    def _data_is_foreign(self, storage: Storage) -> bool:
        """An index holds nothing that depends on the seed, so it belongs to whoever wrote its data file."""
        index = self.number % self.generator.split.total
        key = self.generator.split.key(index)
        try:
            if not (status := storage.status(key)):
                return False
            return not (status.is_file and _Content(self.generator, index, key).is_in(storage, key, status, False))
        except MissingError:  # another rank has just proved and removed it
            return False

    def _has_noise_in_place(self, found: bytes, status: FileStatus) -> bool:
        size_bytes, slices = self.generator.layout(self.number)
        if status.size_bytes != size_bytes or sum(each.stop - each.start for each in slices) < LEAST_PROOF_BYTES:
            return False
        Payload(self.generator.recipe, self.key).fill(start := np.empty(GLANCE_BYTES, np.uint8), 0)
        noise = start.tobytes()
        return all(found[each] == noise[each] for each in slices)

    def _has_bare_noise(self, found: bytes) -> bool:
        Payload(self.generator.recipe, self.key).fill(start := np.empty(_PROBE_BYTES, np.uint8), 0)
        return start.tobytes() in found

    def _shares_noise(self, storage: Storage, key: str, status: FileStatus) -> bool:
        """Whether it holds bytes that depend on the seed. Another version of a library may frame them otherwise."""
        (found,) = storage.read_pieces(key, [range(min(status.size_bytes, _SEARCHED_BYTES))])
        wanted, other = self._start(len(found)), self._start(len(found), replace(self.generator.recipe, seed="another"))
        starts = range(0, len(wanted) - _PROBE_BYTES, 8 * _PROBE_BYTES)
        probes = (wanted[start : start + _PROBE_BYTES] for start in starts)
        noise = (probe for probe in probes if all(probe[at : at + 8] not in other for at in range(0, _PROBE_BYTES, 8)))
        return any(probe in found for probe in noise)

    def _start(self, limit_bytes: int, recipe: Recipe | None = None) -> bytes:
        return self.generator.start(self.number, Payload(recipe or self.generator.recipe, self.key), limit_bytes)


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

    def __init__(self, payload: Payload, limit_bytes: int, activity: Activity) -> None:
        self.kept, self._limit_bytes = _Kept(limit_bytes), limit_bytes
        buffer_bytes = min(round_up(limit_bytes + 1, BLOCK_BYTES), ROW_BYTES)
        super().__init__(self.kept, np.empty(buffer_bytes, np.uint8), payload, activity)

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


class _LayoutSink(_StartSink):
    """Goes through a whole file, and makes none of its noise."""

    @cached_property
    def noise_slices(self) -> list[slice]:
        return []

    def write_noise(self, size_bytes: int, checksum: Checksum = crc32, running: int = 0) -> int:
        if (start := self.tell()) < GLANCE_BYTES:
            self.noise_slices.append(slice(start, min(start + size_bytes, GLANCE_BYTES)))
        self._flushed += size_bytes
        return running

    def stop_if_enough(self) -> None:
        pass
