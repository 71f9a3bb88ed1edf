"""The files that a dataset's manifest shows to be ours. A file is recognised by generating its start again."""

import contextlib
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import numpy as np

from dlio_benchmark.activity import Activity
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.payload import ROW_BYTES, Payload, Recipe
from dlio_benchmark.io.storage.base import FileStatus, Storage, Writer
from dlio_benchmark.io.storage.posix import hidden_draft_of
from dlio_benchmark.runtime.ownership.content import LEAST_PROOF_BYTES
from dlio_benchmark.runtime.ownership.proof import Coverage, CoveredFile
from dlio_benchmark.units import KIB, MIB
from dlio_benchmark.workloads.training.dataset import manifest
from dlio_benchmark.workloads.training.dataset.formats import load_format, write_stored_file
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.manifest import DatasetManifest
from dlio_benchmark.workloads.training.dataset.streams import Checksum, Sink, crc32

_GLANCE_BYTES = 64 * KIB
_THOROUGH_BYTES = 4 * MIB
_PROBE_BYTES = 32
_INDEX_ENTRY_BYTES = 8


def coverage_of(storage: Storage, wanted: Split, generated: DatasetManifest) -> Coverage:
    split, status = manifest.split_as_generated(wanted, generated), storage.status(wanted.manifest_key)
    has_older_seeds = generated.mixed_seeds and manifest.describes(generated, storage, split)
    older_than_ns = status.modified_ns if status and has_older_seeds else None

    def file(number: int) -> CoveredFile:
        is_index = number >= split.total
        sample_bytes = _INDEX_ENTRY_BYTES if is_index else math.prod(split.shape(number)) * split.element.itemsize
        content = partial(_Generation, split, number, generated.recipe, not generated.complete, older_than_ns)
        return CoveredFile(split.stored_key(number), sample_bytes * split.settings.num_samples_per_file, content)

    def folders() -> list[str]:
        return [*map(split.folder, range(split.folders)), split.name, "valid"]

    return Coverage(split.manifest_key, generated.complete, split.stored_files, file, folders)


def drafts_of(coverage: Coverage, indices: list[int]) -> Coverage:
    """The half-written forms of those files, which a crash leaves."""

    def file(number: int) -> CoveredFile:
        whole = coverage.file(indices[number])
        return whole._replace(key=hidden_draft_of(whole.key))

    return Coverage(coverage.manifest_key, False, len(indices), file)


def stored_indices(storage: Storage, split: Split, activity: Activity) -> Iterator[tuple[int, bool]]:
    """From one listing of each folder: the number of each of the split's stored files, and whether it is a draft's."""
    for folder in map(split.folder, range(split.folders)):
        for name in storage.list(folder):
            activity.advance()
            digits = name.rpartition("_of_")[0].rpartition("_")[2]
            if digits.isascii() and digits.isdigit() and int(digits) < split.total:
                for number in range(int(digits), split.stored_files, split.total):
                    key = split.stored_key(number)
                    if f"{folder}/{name}" in (key, hidden_draft_of(key)):
                        yield number, f"{folder}/{name}" != key


@dataclass(frozen=True)
class _Generation:
    split: Split
    number: int  # among the stored files
    recipe: Recipe
    cut_off: bool
    older_than_ns: int | None  # a file from before then may have been made from a seed that was not kept

    def fill(self, out: Buffer, offset: int) -> None:
        content = self._generate(self.recipe, offset + len(out))[offset:]
        out[:] = np.frombuffer(content.ljust(len(out), b"\0"), np.uint8)

    def is_in(self, storage: Storage, key: str, status: FileStatus, thorough: bool) -> bool:
        if not status.size_bytes:
            return self.cut_off
        (found,) = storage.read_pieces(
            key, [range(min(status.size_bytes, _THOROUGH_BYTES if thorough else _GLANCE_BYTES))]
        )
        if not thorough and self._has_bare_noise(found):
            return True
        wanted = self._generate(self.recipe, len(found) + 1)
        if found == wanted or (
            wanted.startswith(found) and len(found) >= LEAST_PROOF_BYTES and self._may_go_on(found, status)
        ):
            return True
        is_older = self.older_than_ns is not None and status.modified_ns <= self.older_than_ns
        if thorough and not is_older and not self.cut_off:
            return False
        other = self._generate(replace(self.recipe, seed="another"), len(found))
        if _shares_noise(found, wanted, other):
            return True
        return is_older and _is_same_kind(found, wanted[: len(found)], other) and self._is_as_long(status.size_bytes)

    def _is_as_long(self, size_bytes: int) -> bool:
        """To within 1%, as the length of text and of compressed data depends on the seed."""
        sink = self._write_start(self.recipe, limit_bytes=2 * size_bytes, kept_bytes=0)
        return abs(sink.tell() - size_bytes) <= size_bytes // 100

    def _may_go_on(self, found: bytes, status: FileStatus) -> bool:
        return self.cut_off or len(found) < status.size_bytes

    def _has_bare_noise(self, found: bytes) -> bool:
        """Some formats store the payload's start as it is, and take long to generate."""
        Payload(self.recipe, self.split.stored_key(self.number)).fill(start := np.empty(_PROBE_BYTES, np.uint8), 0)
        return start.tobytes() in found

    def _generate(self, recipe: Recipe, limit_bytes: int) -> bytes:
        return bytes(self._write_start(recipe, limit_bytes, limit_bytes).kept.content)

    def _write_start(self, recipe: Recipe, limit_bytes: int, kept_bytes: int) -> "_StartSink":
        sink = _StartSink(Payload(recipe, self.split.stored_key(self.number)), limit_bytes, kept_bytes)
        with contextlib.suppress(_Enough):
            write_stored_file(load_format(self.split.settings, writing=True), sink, self.split, self.number)
        sink.drain()
        return sink


def _shares_noise(found: bytes, wanted: bytes, other: bytes) -> bool:
    """Whether it holds bytes that depend on the seed. Another version of a library may have framed them otherwise."""
    starts = range(0, min(len(wanted), _GLANCE_BYTES) - _PROBE_BYTES, 8 * _PROBE_BYTES)
    probes = (wanted[start : start + _PROBE_BYTES] for start in starts)
    noise = (probe for probe in probes if all(probe[at : at + 8] not in other for at in range(0, _PROBE_BYTES, 8)))
    return any(probe in found for probe in noise)


def _is_same_kind(found: bytes, wanted: bytes, other: bytes) -> bool:
    """The same header, and content that compresses as little. Two seeds' noise can start alike for a few bytes."""
    header = bytes(pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(wanted, other, strict=False)))[
        :-4
    ]
    found_bytes, wanted_bytes = len(zlib.compress(found, 1)), len(zlib.compress(wanted, 1))
    is_as_dense = abs(found_bytes - wanted_bytes) <= 16 + wanted_bytes // 20
    return len(found) >= LEAST_PROOF_BYTES and found.startswith(header) and is_as_dense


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

    def __init__(self, payload: Payload, limit_bytes: int, kept_bytes: int) -> None:
        self.kept, self._limit_bytes = _Kept(kept_bytes), limit_bytes
        super().__init__(self.kept, np.empty(ROW_BYTES, np.uint8), payload, Activity())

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
