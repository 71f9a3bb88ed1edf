"""Small versioned JSON files that the benchmark keeps beside its data."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from dlio_benchmark.errors import CorruptError, InputError
from dlio_benchmark.io import payload
from dlio_benchmark.io.payload import Recipe
from dlio_benchmark.io.storage.base import Storage, draft_of
from dlio_benchmark.units import MIB

Stored = TypeVar("Stored")
T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

MARK = b'{"format":"dlio_benchmark '  # how every such file starts

_MAX_BYTES = 32 * MIB


class _NewerFormat(Exception):
    """A part of a document has a version of its own, which this release does not know."""


class _Header(msgspec.Struct):
    format: str
    version: int


@dataclass(frozen=True)
class Format(Generic[Stored, T]):
    name: str
    version: int
    stored_type: type[Stored]  # msgspec checks the fields against it
    convert: Callable[[Stored], T]  # it raises ValueError or InputError if they disagree

    def encode(self, content: dict[str, Any]) -> bytes:
        return msgspec.json.encode({"format": self.name, "version": self.version, **content}) + b"\n"

    def load(self, storage: Storage, key: str) -> T | None:
        try:
            found = self._load(storage, key)
        except CorruptError:
            if storage.size(key) == 0 and (draft := self._load_draft(storage, key)):
                return draft
            raise
        return found or self._load_draft(storage, key)

    def _load_draft(self, storage: Storage, key: str) -> T | None:
        """On a mount without rename, a crash can leave the draft whole and the file itself missing or empty."""
        with contextlib.suppress(CorruptError):
            return self._load(storage, draft_of(key))
        return None

    def _load(self, storage: Storage, key: str) -> T | None:
        content = storage.get(key, _MAX_BYTES)
        if content is None:
            return None
        try:
            header = msgspec.json.decode(content, type=_Header)
            if header.format != self.name:
                raise ValueError(f"it is not a {self.name}")
            if header.version > self.version:
                raise _NewerFormat
            return self.convert(msgspec.json.decode(content, type=self.stored_type))
        except _NewerFormat:
            raise InputError("a newer release wrote this. Upgrade dlio_benchmark.", storage.locate(key)) from None
        except (msgspec.DecodeError, ValueError, LookupError, TypeError, RecursionError, InputError) as error:
            message = f"the manifest is damaged ({error!s:.100}). Write the data again."
            raise CorruptError(message, storage.locate(key)) from None


def checked_recipe(recipe: Recipe) -> Recipe:
    if recipe.version > payload.VERSION:
        raise _NewerFormat
    if not (1 <= recipe.compress_ratio <= payload.BLOCK_BYTES and recipe.dedup_ratio >= 1):
        raise ValueError("its payload's ratios are out of range")
    return recipe


def check_hosts(hosts: tuple[str, ...], host_of_rank: tuple[int, ...], ranks: int) -> None:
    if len(host_of_rank) != ranks or max(host_of_rank) >= len(hosts):
        raise ValueError("its hosts and ranks disagree")
