"""A split's manifest, and the files that it speaks for.

The manifest marks the split as ours, says how it was made, and whether its generation finished.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Annotated, Any

import msgspec

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.load import load_section
from dlio_benchmark.config.training import DatasetSettings
from dlio_benchmark.io.payload import Recipe
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.storage.documents import Format, checked_recipe
from dlio_benchmark.io.storage.posix import hidden_draft_of
from dlio_benchmark.ownership.proof import ALL, ListedFile, ManifestFiles
from dlio_benchmark.workloads.training.dataset.content import Generator
from dlio_benchmark.workloads.training.dataset.layout import Split

_FINGERPRINT_BYTES = 4096
_CONTENT_KEYS = (
    "num_samples_per_file",
    "record_length_bytes",
    "record_length_bytes_stdev",
    "record_dims",
    "record_element_type",
    "compression",
)


@dataclass(frozen=True)
class DatasetManifest:
    content: dict[str, Any]  # the settings that decide what is in the files
    subfolders: int
    recipe: Recipe
    complete: bool = False
    fingerprint: str = ""  # of the first file, since a manifest can outlive the files that it describes
    mixed_seeds: bool = False  # version 0.1.0 took a new seed each time that it resumed, and recorded only the last
    whole_files: bool = True  # if not, a crash can have left part of a file under the file's own name


def content_of(split: Split) -> dict[str, Any]:
    settings = split.settings
    content = {key: getattr(settings, key) for key in _CONTENT_KEYS}
    if settings.format == "parquet":
        content["columns"] = [(column.name, column.dtype, column.size) for column in settings.parquet.columns]
        content["row_group_size"] = settings.parquet.row_group_size
    plain: dict[str, Any] = json.loads(json.dumps(content))
    return plain


def split_as_generated(split: Split, generated: DatasetManifest) -> Split:
    """The split with the settings and the layout that its manifest gives."""
    content = dict(generated.content)
    parquet = {"row_group_size": content.pop("row_group_size", None), "columns": []}
    for name, dtype, size in content.pop("columns", ()):
        parquet["columns"].append({"name": name, "dtype": dtype, "size": size})
    names = {"format": split.settings.format, "file_prefix": split.settings.file_prefix}
    settings = load_section(DatasetSettings, content | names | {"parquet": parquet}, "dataset.", [])
    return Split(split.name, split.total, generated.subfolders, settings, split.total)


def _store_manifest(storage: Storage, split: Split, generated: DatasetManifest) -> None:
    content = asdict(generated) | {
        "fingerprint": _fingerprint(storage, replace(split, subfolders=generated.subfolders))
    }
    storage.put(split.manifest_key, _FORMAT.encode(content), durable=True)


def describes_first_file(generated: DatasetManifest, storage: Storage, split: Split) -> bool:
    """Whether the first file, if it is there, is still the one that was generated."""
    return not generated.fingerprint or _fingerprint(storage, replace(split, subfolders=generated.subfolders)) in (
        "",
        generated.fingerprint,
    )


def _fingerprint(storage: Storage, split: Split) -> str:
    start = storage.get(split.key(0), _FINGERPRINT_BYTES)
    return "" if start is None else hashlib.sha256(start).hexdigest()


def load_manifest(storage: Storage, split: Split) -> DatasetManifest | None:
    return _FORMAT.load(storage, split.manifest_key)


class _Stored(msgspec.Struct):
    content: dict[str, Any]
    subfolders: Annotated[int, msgspec.Meta(ge=0, le=10**6)]
    recipe: Recipe
    complete: bool
    fingerprint: str
    mixed_seeds: bool = True  # version 0.1.0 did not say
    whole_files: bool = True


def _convert(stored: _Stored) -> DatasetManifest:
    checked_recipe(stored.recipe)
    generated = DatasetManifest(**msgspec.structs.asdict(stored))
    split_as_generated(Split.of("train", DatasetSettings()), generated)  # raises if the content is damaged
    return generated


_FORMAT = Format("dlio_benchmark dataset", 1, _Stored, _convert)


@dataclass(frozen=True)
class DatasetFiles(ManifestFiles):
    split: Split  # as it was generated
    generated: DatasetManifest

    reuses_draft_names = True
    keeps_folders = True  # the user may have given them their striping

    @classmethod
    def load(cls, storage: Storage, wanted: Split) -> "DatasetFiles | None":
        generated = load_manifest(storage, wanted)
        return cls(split_as_generated(wanted, generated), generated) if generated else None

    @property
    def manifest_key(self) -> str:
        return self.split.manifest_key

    @property
    def is_finished(self) -> bool:
        return self.generated.complete

    def store_manifest(self, storage: Storage, is_finished: bool, durable: bool) -> None:
        _store_manifest(storage, self.split, replace(self.generated, complete=is_finished))

    def files(self, share: slice = ALL) -> Iterator[ListedFile]:
        split, generator = self.split, Generator(self.split, self.generated.recipe, not self.is_finished)
        for number in split.stored_numbers(share):
            yield ListedFile(key := split.stored_key(number), partial(generator.content, number, key))

    def drafts(self, storage: Storage, activity: Activity) -> Iterator[ListedFile]:
        if not storage.traits.is_file_system:  # an object appears whole, and MinIO refuses to list that prefix
            return
        generator = Generator(self.split, self.generated.recipe, cut_off=True)
        for number, is_draft in stored_indices(storage, self.split, activity, prefix="."):
            if is_draft:
                key = self.split.stored_key(number)
                yield ListedFile(hidden_draft_of(key), partial(generator.content, number, key))

    def folders(self) -> Iterable[str]:
        return [*map(self.split.folder, range(self.split.folders)), self.split.name, "valid"]


def stored_indices(storage: Storage, split: Split, activity: Activity, prefix: str = "") -> Iterator[tuple[int, bool]]:
    """From one listing of each folder: the number of each of the split's stored files, and whether it is a draft's."""
    for folder in map(split.folder, range(split.folders)):
        for name in storage.list(folder, prefix):
            activity.advance()
            digits = name.rpartition("_of_")[0].rpartition("_")[2]
            if digits.isascii() and digits.isdigit() and int(digits) < split.total:
                for number in range(int(digits), split.stored_files, split.total):
                    key = split.stored_key(number)
                    if f"{folder}/{name}" in (key, hidden_draft_of(key)):
                        yield number, f"{folder}/{name}" != key
