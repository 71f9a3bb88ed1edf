"""Finding what any workload has left in a folder, by its manifests."""

import contextlib
import re
from collections.abc import Iterator

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.training import FORMATS, DatasetSettings
from dlio_benchmark.errors import CorruptError
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.runtime.ownership.proof import Coverage
from dlio_benchmark.workloads.bandwidth import pattern
from dlio_benchmark.workloads.bandwidth.coverage import bandwidth_coverage
from dlio_benchmark.workloads.checkpoint import coverage as checkpoints
from dlio_benchmark.workloads.checkpoint import manifests as checkpoint_manifest
from dlio_benchmark.workloads.metadata import tree
from dlio_benchmark.workloads.metadata.coverage import tree_coverage
from dlio_benchmark.workloads.training.dataset import coverage as datasets
from dlio_benchmark.workloads.training.dataset import manifest as dataset_manifest
from dlio_benchmark.workloads.training.dataset.layout import Split

_DATASET_MANIFEST = re.compile(rf"\.(train|valid)\.(.*)_of_(\d+)\.({'|'.join(FORMATS)})\.json")
_BANDWIDTH_MANIFEST = re.compile(r"\.(.+)\.manifest\.json")


def coverages_of(storage: Storage, name: str, activity: Activity) -> Iterator[Coverage]:
    """What the file of this name, at the top of the storage, speaks for. Nothing, unless it is a sound manifest."""
    if name == checkpoint_manifest.FILE_NAME:
        with contextlib.suppress(CorruptError):
            if checkpoint := checkpoint_manifest.load(storage, ""):
                yield checkpoints.coverage_of("", checkpoint)
        with contextlib.suppress(CorruptError):
            if manifest := tree.load(storage, ""):
                yield tree_coverage("", manifest)
    elif match := _BANDWIDTH_MANIFEST.fullmatch(name):
        with contextlib.suppress(CorruptError):
            if written := pattern.load(storage, match[1]):
                yield bandwidth_coverage(match[1], written)
    elif match := _DATASET_MANIFEST.fullmatch(name):
        total = int(match[3])
        split = Split(match[1], total, 0, DatasetSettings(format=match[4], file_prefix=match[2]), total)
        with contextlib.suppress(CorruptError):
            if generated := dataset_manifest.load(storage, split):
                coverage = datasets.coverage_of(storage, split, generated)
                stored = datasets.stored_indices(
                    storage, dataset_manifest.split_as_generated(split, generated), activity
                )
                yield datasets.drafts_of(coverage, [index for index, is_draft in stored if is_draft])
                yield coverage


def manifests_for(key: str) -> Iterator[tuple[str, str]]:
    """The folder and name of each manifest that could cover a file."""
    folder, _, name = key.rpartition("/")
    yield folder, checkpoint_manifest.FILE_NAME
    if match := re.fullmatch(r"(.+)\.\d{8}", name):
        yield folder, pattern.manifest_key(match[1])
    if match := re.fullmatch(r"(?:(.*)/)?(train|valid)/(?:\d+/)?([^/]*)_\d+(_of_\d+\.\w+)", key):
        yield match[1] or "", f".{match[2]}.{match[3]}{match[4]}.json"
