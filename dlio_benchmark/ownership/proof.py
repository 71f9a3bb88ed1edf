"""The one rule: a file is the benchmark's only if it holds the bytes that a manifest's run wrote under that name.

A name, a size or a time never proves anything. A time can only make the proof stricter: more is read of a file that
has changed since its manifest was finished.
"""

import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import InputError, StorageError
from dlio_benchmark.io.buffers import MOST_ALIGNMENT, Buffer
from dlio_benchmark.io.payload import Fill
from dlio_benchmark.io.storage.base import FileStatus, Storage, Upload, UploadPart, draft_of
from dlio_benchmark.io.storage.documents import MARK
from dlio_benchmark.io.thread_pool import ThreadPool
from dlio_benchmark.units import KIB, MIB

LEAST_PROOF_BYTES = 16  # fewer could match by chance
GLANCE_BYTES = 4 * KIB
SMALL_FILE_BYTES = 64 * KIB
THOROUGH_BYTES = 4 * MIB
ALL = slice(None)

_THOROUGH_PIECES = 64
_READ_AHEAD_FILES = 64


class Content(Protocol):
    """What the benchmark writes into one file."""

    @property
    def size_bytes(self) -> int:
        """A whole file's, or 0 if that is not known. It places the last part of an upload."""

    def fill(self, out: Buffer, offset: int) -> None:
        """Set `out` to the file's bytes from `offset` on."""

    def is_in(self, storage: Storage, key: str, status: FileStatus, thorough: bool) -> bool:
        """Whether the stored file holds it. With `thorough`, up to THOROUGH_BYTES of it are read."""


class ListedFile(NamedTuple):
    key: str
    content: Callable[[], Content] | None  # None for a file that the user has allowed to be lost


class ManifestFiles(ABC):
    """The files that one manifest speaks for. It is all that a workload tells this package, and it can be pickled."""

    reuses_draft_names = False  # then a draft that is not ours is in a rerun's way
    keeps_folders = False  # when a run replaces or removes the files. `dlio clean` removes them in any case

    @property
    @abstractmethod
    def manifest_key(self) -> str: ...

    @property
    @abstractmethod
    def is_finished(self) -> bool: ...

    @abstractmethod
    def store_manifest(self, storage: Storage, is_finished: bool, durable: bool) -> None: ...

    @abstractmethod
    def files(self, share: slice = ALL) -> Iterator[ListedFile]:
        """With no I/O. `share` is one of several slices that divide any list between them."""

    def drafts(self, storage: Storage, activity: Activity) -> Iterator[ListedFile]:
        """The temporary files that a crash has left, found by listing."""
        return iter(())

    def inner_folders(self, share: slice = ALL) -> Iterable[str]:
        """Those that can be removed apart from other shares', innermost first."""
        return ()

    def folders(self) -> Iterable[str]:
        """The others, innermost first."""
        return ()


class NotOurs(InputError):
    """A file that the job would replace or remove cannot be shown to be the benchmark's."""

    def __init__(self, path: str, remedy: str) -> None:
        super().__init__(f"the benchmark cannot show that it wrote this file, and will not touch it. {remedy}", path)


@dataclass(frozen=True)
class Usage:
    files: int = 0
    size_bytes: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(self.files + other.files, self.size_bytes + other.size_bytes)


_OnKey = Callable[[str], None]


def ignore(key: str) -> None:
    pass


def finished_at(storage: Storage, listed: ManifestFiles) -> int | None:
    manifest = storage.status(listed.manifest_key) if listed.is_finished else None
    return manifest.modified_ns if manifest else None


class OwnershipChecker:
    """Applies the rule to the files of one manifest."""

    def __init__(self, storage: Storage, listed: ManifestFiles, activity: Activity, is_refreshed: bool = False) -> None:
        """`is_refreshed` if this host has just refreshed the manifest's `folders`."""
        self._storage, self._listed, self._activity = storage, listed, activity
        self._is_refreshed = is_refreshed

    def check(self, files: Iterable[ListedFile], on_foreign: _OnKey, on_ours: _OnKey = ignore) -> Usage:
        """Returns the size of those that are there and ours."""
        return self._visit(files, finished_at(self._storage, self._listed), on_ours, on_foreign)

    def check_since(self, finished_ns: int | None, files: Iterable[ListedFile], on_foreign: _OnKey) -> Usage:
        """`check`, for a rank that has been told `finished_at`."""
        return self._visit(files, finished_ns, ignore, on_foreign)

    def remove(self, files: Iterable[ListedFile], on_foreign: _OnKey) -> Usage:
        """After `check`. Each file is proved again at the moment of its removal, so no list of them can go stale."""
        return self._visit(files, None, self._storage.remove, on_foreign)

    def _visit(
        self,
        files: Iterable[ListedFile],
        finished_ns: int | None,
        on_ours: _OnKey,
        on_foreign: _OnKey,
    ) -> Usage:
        storage, activity = self._storage, self._activity
        pool = ThreadPool(storage.traits.least_threads)
        dealt, totals = pool.share(self._preparing(files)), []

        def work(_: int) -> None:
            count = size_bytes = 0
            for key, content in dealt():
                activity.file = storage.locate(key)
                if status := storage.status(key):
                    has_changed = finished_ns is not None and status.changed_ns > finished_ns
                    if not content and status.is_folder:
                        raise InputError("a file belongs here, but this is a folder. Move it away.", activity.file)
                    if not content or (status.is_file and content().is_in(storage, key, status, has_changed)):
                        on_ours(key)
                        count, size_bytes = count + 1, size_bytes + status.size_bytes
                    else:
                        on_foreign(key)
                activity.advance()
            totals.append(Usage(count, size_bytes))

        try:
            pool.run(work)
        finally:
            pool.close()
        return sum(totals, Usage())

    def _preparing(self, files: Iterable[ListedFile]) -> Iterator[ListedFile]:
        seen, remaining = set(self._listed.folders() if self._is_refreshed else ()), iter(files)
        while batch := list(islice(remaining, _READ_AHEAD_FILES)):
            for key, _ in batch:
                if (folder := key.rpartition("/")[0]) not in seen:  # another host may have changed it
                    seen.add(folder)
                    self._storage.refresh(folder)
                self._storage.read_ahead(key, 4 * GLANCE_BYTES)
            yield from batch


@dataclass(frozen=True)
class KnownBytes:
    """Content whose every byte can be made again. A write that was cut off may have left any length, and holes."""

    source: Fill
    size_bytes: int
    cut_off: bool

    def fill(self, out: Buffer, offset: int) -> None:
        self.source(out, offset)

    def is_in(self, storage: Storage, key: str, status: FileStatus, thorough: bool) -> bool:
        if not status.size_bytes:
            return self.cut_off or not self.size_bytes
        least_bytes = min(self.size_bytes, LEAST_PROOF_BYTES)
        most_bytes = self.size_bytes + (MOST_ALIGNMENT if self.cut_off and self.size_bytes else 0)
        if not least_bytes <= status.size_bytes <= most_bytes:
            return False
        evidence = self._matching_bytes(storage, key, pieces_of(status.size_bytes, thorough))
        if not self.cut_off or evidence is None or evidence >= least_bytes // 2:
            return evidence is not None
        # It met little but holes. A few bytes could match by chance, and a file of holes alone has nothing to lose.
        evidence = self._matching_bytes(storage, key, first_data(storage, key, status.size_bytes))
        return evidence is not None and (not evidence or evidence >= least_bytes // 2)

    def _matching_bytes(self, storage: Storage, key: str, pieces: list[range]) -> int | None:
        """How many that are not zero. None if any byte is wrong."""
        evidence = 0
        for content, piece in zip(storage.read_pieces(key, pieces) if pieces else (), pieces, strict=True):
            found, wanted = np.frombuffer(content, np.uint8), np.zeros(len(piece), np.uint8)
            if piece.start < self.size_bytes:  # O_DIRECT pads a file with zeros until it is committed
                self.fill(wanted[: self.size_bytes - piece.start], piece.start)
            if content != wanted.tobytes() and not (self.cut_off and _is_same_but_for_holes(found, wanted)):
                return None
            evidence += int(np.count_nonzero(found))
        return evidence


def _is_same_but_for_holes(found: Buffer, wanted: Buffer) -> bool:
    return len(found) == len(wanted) and not ((found != wanted) & (found != 0)).any()


def pieces_of(size_bytes: int, thorough: bool) -> list[range]:
    """What is read of a file: all of a small one, and else pieces spread evenly from its first byte to its last."""
    count, piece_bytes = (_THOROUGH_PIECES, THOROUGH_BYTES // _THOROUGH_PIECES) if thorough else (3, GLANCE_BYTES)
    if size_bytes <= max(count * piece_bytes, SMALL_FILE_BYTES):
        return [range(size_bytes)] if size_bytes else []
    starts = ((size_bytes - piece_bytes) * number // (count - 1) for number in range(count))
    return [range(start, start + piece_bytes) for start in starts]


def first_data(storage: Storage, key: str, size_bytes: int) -> list[range]:
    """The first piece of a file that is not all zeros, if it has one. Zeros say nothing of who wrote a file."""
    offset = 0
    while (offset := storage.skip_hole(key, offset, size_bytes)) < size_bytes:
        piece = range(offset, min(offset + THOROUGH_BYTES, size_bytes))
        (content,) = storage.read_pieces(key, [piece])
        if rest := content.lstrip(b"\0"):
            start = offset + len(content) - len(rest)
            return [range(start, min(start + GLANCE_BYTES, size_bytes))]
        offset = piece.stop
    return []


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
    return [each for each in (key, draft_of(key)) if _is_foreign_manifest(storage, each)]


def _is_foreign_manifest(storage: Storage, key: str) -> bool:
    status = storage.status(key)
    return status is not None and not (status.is_file and storage.get(key, len(MARK)) in (MARK, b"", None))


def require_own_manifest(storage: Storage, key: str, remedy: str) -> None:
    if foreign := foreign_manifests(storage, key):
        raise NotOurs(storage.locate(foreign[0]), remedy)


def remove_manifest(storage: Storage, key: str) -> None:
    """The draft goes first, or it would be read in the manifest's place."""
    foreign = foreign_manifests(storage, key)
    for each in (draft_of(key), key):
        if each not in foreign:
            storage.remove(each)


def own_uploads(storage: Storage, listed: ManifestFiles, uploads: Iterable[Upload]) -> Iterator[Upload]:
    """Those of an unfinished manifest's files that hold its content, or are empty and began after it was written.

    The parts of an open upload cannot be read, but they do show their MD5.
    """
    by_key: dict[str, list[Upload]] = {}
    for upload in uploads:
        by_key.setdefault(upload.key, []).append(upload)
    if listed.is_finished or not by_key or not (manifest := storage.status(listed.manifest_key)):
        return
    for key, content in listed.files():
        for upload in by_key.get(key, ()) if content else ():
            parts = storage.parts_of(upload)
            began_later = upload.started_ns is not None and upload.started_ns >= manifest.modified_ns
            if _holds(content(), parts[0]) if parts and content else began_later:
                yield upload


def abort_own_uploads(storage: Storage, listed: ManifestFiles) -> None:
    if not listed.is_finished:
        with contextlib.suppress(StorageError):  # a job need not have the right to list uploads
            for upload in list(own_uploads(storage, listed, storage.open_uploads())):
                storage.abort_upload(upload)


def _holds(content: Content, part: UploadPart) -> bool:
    """Parts are of one size, but for the last."""
    wanted = np.empty(part.size_bytes, np.uint8)
    for offset in ((part.number - 1) * part.size_bytes, max(0, content.size_bytes - part.size_bytes)):
        content.fill(wanted, offset)
        if hashlib.md5(wanted.data, usedforsecurity=False).hexdigest() == part.md5:
            return True
    return False
