"""The files that a dataset's manifest speaks for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from dlio_benchmark.activity import Activity
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.storage.posix import hidden_draft_of
from dlio_benchmark.ownership.proof import ALL, ListedFile, ManifestFiles
from dlio_benchmark.workloads.training.dataset import manifest
from dlio_benchmark.workloads.training.dataset.content import Generator
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.manifest import DatasetManifest


@dataclass(frozen=True)
class DatasetFiles(ManifestFiles):
    split: Split  # as it was generated
    generated: DatasetManifest

    reuses_draft_names = True
    keeps_folders = True  # the user may have given them their striping

    @classmethod
    def load(cls, storage: Storage, wanted: Split) -> "DatasetFiles | None":
        generated = manifest.load(storage, wanted)
        return cls(manifest.split_as_generated(wanted, generated), generated) if generated else None

    @property
    def manifest_key(self) -> str:
        return self.split.manifest_key

    @property
    def is_finished(self) -> bool:
        return self.generated.complete

    def store_manifest(self, storage: Storage, is_finished: bool, durable: bool) -> None:
        manifest.store(storage, self.split, replace(self.generated, complete=is_finished))

    def files(self, share: slice = ALL) -> Iterator[ListedFile]:
        split, generator = self.split, Generator(self.split, self.generated.recipe, not self.is_finished)
        for number in range(split.stored_files)[share]:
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
