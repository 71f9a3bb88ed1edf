"""The files of timed loads. Their number is not known beforehand, so after a crash they are found by listing."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Annotated

import msgspec

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import MAX_RANKS
from dlio_benchmark.io.payload import Payload, Recipe
from dlio_benchmark.io.storage.base import FileStatus, Storage
from dlio_benchmark.io.storage.documents import Format, checked_recipe
from dlio_benchmark.ownership.proof import ALL, GLANCE_BYTES, KnownBytes, ListedFile, ManifestFiles
from dlio_benchmark.units import GIB

MANIFEST = ".dlio-diagnose.json"
MOST_FILE_BYTES = 16 * GIB

_NAME = re.compile(r"\d+\.\d+\.\d+")


@dataclass(frozen=True)
class LoadFiles(ManifestFiles):
    """The manifest is never finished, as the files are of no use after the job."""

    recipe: Recipe
    hosts: int

    @classmethod
    def load(cls, storage: Storage) -> list["LoadFiles"]:
        return [found] if (found := _FORMAT.load(storage, MANIFEST)) else []

    @cached_property
    def folder(self) -> str:
        return f"dlio-diagnose-{hashlib.sha256(self.recipe.seed.encode()).hexdigest()[:8]}"

    def key(self, host: int, batch: int, rank: int, number: int) -> str:
        """Each host has a folder, so that no directory's lock sets the pace."""
        return f"{self.folder}/{host}/{batch}.{rank}.{number}"

    def payload_of(self, key: str) -> Payload:
        return Payload(self.recipe, key)

    def finished(self, key: str, size_bytes: int) -> ListedFile:
        return ListedFile(key, lambda: _KnownEnd(self.payload_of(key).fill, size_bytes, cut_off=False))

    @property
    def manifest_key(self) -> str:
        return MANIFEST

    @property
    def is_finished(self) -> bool:
        return False

    def store_manifest(self, storage: Storage, is_finished: bool, durable: bool) -> None:
        storage.put(MANIFEST, _FORMAT.encode(asdict(self)), durable)

    def files(self, share: slice = ALL) -> Iterator[ListedFile]:
        return iter(())

    def drafts(self, storage: Storage, activity: Activity) -> Iterator[ListedFile]:
        for folder in self.inner_folders():
            keys = [f"{folder}/{name}" for name in storage.list(folder) if _NAME.fullmatch(name)]
            yield from (ListedFile(key, partial(self._content, key)) for key in keys)
            activity.advance()

    def inner_folders(self, share: slice = ALL) -> Iterable[str]:
        return (f"{self.folder}/{host}" for host in range(self.hosts)[share])

    def folders(self) -> Iterable[str]:
        return [self.folder]

    def _content(self, key: str) -> KnownBytes:
        return KnownBytes(self.payload_of(key).fill, MOST_FILE_BYTES, cut_off=True)


class _KnownEnd(KnownBytes):
    """The exact length and the last bytes. A look at the start sets off read-ahead, which takes too long."""

    def is_in(self, storage: Storage, key: str, status: FileStatus, thorough: bool) -> bool:
        end = range(self.size_bytes)[-GLANCE_BYTES:]
        return status.size_bytes == self.size_bytes and bool(self._matching_bytes(storage, key, [end]))


class _LoadJson(msgspec.Struct):
    recipe: Recipe
    hosts: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]


_FORMAT = Format(
    "dlio_benchmark diagnose files", 1, _LoadJson, lambda stored: LoadFiles(checked_recipe(stored.recipe), stored.hosts)
)
