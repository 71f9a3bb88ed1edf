"""The small file that marks a split as ours, says how it was made, and whether its generation finished."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

import msgspec

from dlio_benchmark.config.load import load_section
from dlio_benchmark.config.training import DatasetSettings
from dlio_benchmark.io.payload import Recipe
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.storage.documents import Format, checked_recipe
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


def store(storage: Storage, split: Split, generated: DatasetManifest) -> None:
    content = asdict(generated) | {
        "fingerprint": _fingerprint(storage, replace(split, subfolders=generated.subfolders))
    }
    storage.put(split.manifest_key, _FORMAT.encode(content), durable=True)


def describes(generated: DatasetManifest, storage: Storage, split: Split) -> bool:
    """Whether the first file, if it is there, is still the one that was generated."""
    return not generated.fingerprint or _fingerprint(storage, replace(split, subfolders=generated.subfolders)) in (
        "",
        generated.fingerprint,
    )


def _fingerprint(storage: Storage, split: Split) -> str:
    start = storage.get(split.key(0), _FINGERPRINT_BYTES)
    return "" if start is None else hashlib.sha256(start).hexdigest()


def load(storage: Storage, split: Split) -> DatasetManifest | None:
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
