"""Small versioned JSON files that the benchmark keeps beside its data."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from dlio_benchmark.config import fields
from dlio_benchmark.config.load import load_section
from dlio_benchmark.config.schema import PayloadSettings
from dlio_benchmark.errors import CorruptError, InputError
from dlio_benchmark.io import payload
from dlio_benchmark.io.payload import Recipe
from dlio_benchmark.io.storage.base import Storage, draft_of
from dlio_benchmark.units import MIB

T = TypeVar("T")

MARK = b'{"format":"dlio_benchmark '  # how every such file starts

_MAX_BYTES = 32 * MIB


class NewerFormat(Exception):
    """A part of a document has a version of its own, which this release does not know."""


@dataclass(frozen=True)
class Format(Generic[T]):
    name: str
    version: int
    decode: Callable[[dict[str, Any]], T]

    def store(
        self, storage: Storage, key: str, content: dict[str, Any], durable: bool, version: int | None = None
    ) -> None:
        """Give an older `version` if the content needs no more, so that older releases can read it."""
        document = {"format": self.name, "version": version or self.version, **content}
        storage.put(key, json.dumps(document, separators=(",", ":")).encode() + b"\n", durable)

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
            document = json.loads(content)
            if document["format"] != self.name:
                raise ValueError(f"it is not a {self.name}")
            if document["version"] > self.version:
                raise NewerFormat
            return self.decode(document)
        except NewerFormat:
            raise InputError("a newer release wrote this. Upgrade dlio_benchmark.", storage.locate(key)) from None
        except (ValueError, LookupError, TypeError, RecursionError, InputError) as error:
            message = f"the manifest is damaged ({error!r:.100}). Write the data again."
            raise CorruptError(message, storage.locate(key)) from None


def recipe_from(document: dict[str, Any]) -> Recipe:
    if document["version"] > payload.VERSION:
        raise NewerFormat
    ratios = load_section(PayloadSettings, {key: document[key] for key in ("compress_ratio", "dedup_ratio")}, "", [])
    return Recipe(fields.text(document["seed"]), ratios.compress_ratio, ratios.dedup_ratio, document["version"])
