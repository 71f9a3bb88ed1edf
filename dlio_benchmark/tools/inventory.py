"""Finding what any workload has left in a folder, by its manifests."""

import contextlib
import posixpath
import re
from collections.abc import Iterator

from dlio_benchmark.config.training import FORMATS, DatasetSettings
from dlio_benchmark.errors import CorruptError
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.ownership.proof import ManifestFiles
from dlio_benchmark.workloads.bandwidth import pattern
from dlio_benchmark.workloads.bandwidth.files import WrittenFiles
from dlio_benchmark.workloads.checkpoint import manifests as checkpoint_manifest
from dlio_benchmark.workloads.checkpoint.earlier import CheckpointFiles
from dlio_benchmark.workloads.metadata.stored_tree import TreeFiles
from dlio_benchmark.workloads.training.dataset.files import DatasetFiles
from dlio_benchmark.workloads.training.dataset.layout import Split

_DATASET_MANIFEST = re.compile(rf"\.(train|valid)\.(.*)_of_(\d+)\.({'|'.join(FORMATS)})\.json")
_BANDWIDTH_MANIFEST = re.compile(r"\.(.+)\.manifest\.json")


def is_manifest_name(name: str) -> bool:
    is_own_folders = name == checkpoint_manifest.FILE_NAME
    return is_own_folders or bool(_BANDWIDTH_MANIFEST.fullmatch(name) or _DATASET_MANIFEST.fullmatch(name))


def lease_folder_of(folder: str, name: str) -> str:
    """A checkpoint or a tree has a folder of its own, and its job's lease is in the one above."""
    return posixpath.dirname(folder) if name == checkpoint_manifest.FILE_NAME else folder


def listed_by(storage: Storage, name: str) -> list[ManifestFiles]:
    """What the file of this name, at the top of the storage, speaks for. Nothing, unless it is a sound manifest."""
    with contextlib.suppress(CorruptError):
        if name == checkpoint_manifest.FILE_NAME:
            with contextlib.suppress(CorruptError):
                return [*TreeFiles.load(storage, "")] or _checkpoint_in(storage)
            return _checkpoint_in(storage)
        if match := _BANDWIDTH_MANIFEST.fullmatch(name):
            return [*WrittenFiles.load(storage, match[1])]
        if match := _DATASET_MANIFEST.fullmatch(name):
            total = int(match[3])
            split = Split(match[1], total, 0, DatasetSettings(format=match[4], file_prefix=match[2]), total)
            return [found] if (found := DatasetFiles.load(storage, split)) else []
    return []


def _checkpoint_in(storage: Storage) -> list[ManifestFiles]:
    return [CheckpointFiles("", manifest)] if (manifest := checkpoint_manifest.load(storage, "")) else []


def manifests_for(key: str) -> Iterator[tuple[str, str]]:
    """The folder and name of each manifest that could cover a file."""
    folder, _, name = key.rpartition("/")
    yield folder, checkpoint_manifest.FILE_NAME
    if match := re.fullmatch(r"(.+)\.\d{8}", name):
        yield folder, pattern.manifest_key(match[1])
    if match := re.fullmatch(r"(?:(.*)/)?(train|valid)/(?:\d+/)?([^/]*)_\d+(_of_\d+\.\w+)", key):
        yield match[1] or "", f".{match[2]}.{match[3]}{match[4]}.json"
