"""A file is ours if a manifest covers it, and that very file is the one that the manifest describes.

Its content is the proof. Among many files only some are read, and one `stat` speaks for each of the others:
it has not changed since the manifest was finished, and its size is that of files which were read. One file in each
folder is always read, because moving a folder, or linking to one, changes none of its files.
"""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.storage.base import FileStatus, Storage, draft_of
from dlio_benchmark.io.storage.documents import MARK

_SAMPLED_FILES = 16  # that many of the newest, and as many at random, for each rank


class Content(Protocol):
    """What the benchmark writes into one file."""

    def fill(self, out: Buffer, offset: int) -> None:
        """Set `out` to the file's bytes from `offset` on."""

    def is_in(self, storage: Storage, key: str, status: FileStatus, thorough: bool) -> bool:
        """Whether the stored file holds it. Without `thorough`, a glance is enough."""


class CoveredFile(NamedTuple):
    key: str
    nominal_bytes: int  # a format may add a header to this
    content: Callable[[], Content]


@dataclass(frozen=True)
class Coverage:
    """The files that one manifest speaks for. They go by number, so that ranks can share the work."""

    manifest_key: str
    finished: bool
    count: int
    file: Callable[[int], CoveredFile]
    folders: Callable[[], Iterable[str]] = tuple  # that hold them, innermost first

    def files(self, share: slice = slice(None)) -> Iterator[CoveredFile]:
        return map(self.file, range(self.count)[share])


class NotOurs(InputError):
    """A file that the job would replace or remove cannot be shown to be the benchmark's."""

    def __init__(self, path: str, remedy: str) -> None:
        super().__init__(f"the benchmark cannot show that it wrote this file, and will not touch it. {remedy}", path)


class Examiner:
    """Applies the rule to the files of one manifest."""

    def __init__(self, storage: Storage, coverage: Coverage, activity: Activity) -> None:
        self._storage, self._finished, self._activity = storage, coverage.finished, activity
        manifest = storage.status(coverage.manifest_key)
        self._finished_ns = manifest.modified_ns if manifest else 0

    def is_ours(self, file: CoveredFile, status: FileStatus) -> bool:
        """Reads the file."""
        self._activity.file = self._storage.locate(file.key)
        self._activity.advance()
        thorough = not self._finished or self._has_changed(status)
        return status.is_file and file.content().is_in(self._storage, file.key, status, thorough)

    def present(self, files: Iterable[CoveredFile]) -> Iterator[tuple[CoveredFile, FileStatus]]:
        for file in files:
            self._activity.file = self._storage.locate(file.key)
            if status := self._storage.status(file.key):
                yield file, status
            self._activity.advance()

    def require_ours(self, files: Iterable[CoveredFile], remedy: str) -> "Usage":
        """Raise NotOurs unless each of the files is ours or missing."""
        sample, overheads, folders, count, size_bytes = _Sample(), set[int](), set[str](), 0, 0

        def prove(file: CoveredFile, status: FileStatus) -> None:
            if not self.is_ours(file, status):
                raise NotOurs(self._storage.locate(file.key), remedy)

        for file, status in self.present(files):
            overhead, folder = status.size_bytes - file.nominal_bytes, file.key.rpartition("/")[0]
            is_like_others = status.is_file and overhead in overheads and folder in folders
            if not is_like_others or (self._finished and self._has_changed(status)):
                prove(file, status)
                overheads.add(overhead)
                folders.add(folder)
            else:
                sample.offer(file, status)
            count, size_bytes = count + 1, size_bytes + status.size_bytes
        for file, status in sample.chosen():
            prove(file, status)
        return Usage(count, size_bytes)

    def _has_changed(self, status: FileStatus) -> bool:
        return status.changed_ns >= self._finished_ns  # equal times prove nothing, as clocks tick coarsely


@dataclass(frozen=True)
class Usage:
    files: int = 0
    size_bytes: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(self.files + other.files, self.size_bytes + other.size_bytes)


class _Sample:
    """Some files at random, and the newest: whatever was put among a crashed job's files came after them."""

    def __init__(self) -> None:
        self._newest: list[tuple[float, CoveredFile, FileStatus]] = []
        self._drawn: list[tuple[float, CoveredFile, FileStatus]] = []

    def offer(self, file: CoveredFile, status: FileStatus) -> None:
        for heap, priority in ((self._newest, status.changed_ns), (self._drawn, random.random())):
            heapq.heappush(heap, (priority, file, status))
            if len(heap) > _SAMPLED_FILES:
                heapq.heappop(heap)

    def chosen(self) -> Iterable[tuple[CoveredFile, FileStatus]]:
        return {file.key: (file, status) for _, file, status in self._newest + self._drawn}.values()


def require_absent(storage: Storage, keys: Iterable[str], activity: Activity, remedy: str) -> None:
    """For names that the job will write, and that no manifest covers."""
    for key in keys:
        activity.file = storage.locate(key)
        if storage.status(key):
            raise NotOurs(storage.locate(key), remedy)
        activity.advance()


def foreign_manifests(storage: Storage, key: str) -> list[str]:
    """Of a manifest's name and its draft's, those that hold something else. One that was cut short is still ours."""
    storage.refresh(key)
    return [
        each
        for each in (key, draft_of(key))
        if (status := storage.status(each))
        and not (status.is_file and MARK.startswith(storage.get(each, len(MARK)) or b""))
    ]


def require_own_manifest(storage: Storage, key: str, remedy: str) -> None:
    if foreign := foreign_manifests(storage, key):
        raise NotOurs(storage.locate(foreign[0]), remedy)


def remove_manifest(storage: Storage, key: str) -> None:
    """The draft goes first, or it would be read in the manifest's place."""
    storage.remove(draft_of(key))
    storage.remove(key)
