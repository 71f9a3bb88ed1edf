"""The files of a stored checkpoint, and the search for those that are in a run's way."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import CorruptError, InputError, StorageError
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.ownership.proof import ALL, ListedFile, ManifestFiles, NotOurs, foreign_manifests
from dlio_benchmark.workloads.checkpoint import manifests
from dlio_benchmark.workloads.checkpoint.encoding.base import key_in
from dlio_benchmark.workloads.checkpoint.encoding.choice import encoding_of
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.names import Names
from dlio_benchmark.workloads.checkpoint.read_marks import read_mark_in
from dlio_benchmark.workloads.checkpoint.stored import stored_names


@dataclass(frozen=True)
class CheckpointFiles(ManifestFiles):
    folder: str
    manifest: Manifest | None  # None if it is missing or damaged, and so proves nothing
    unmarked: frozenset[str] = frozenset()  # keys that go whoever wrote them, by run.replace_unmarked

    @property
    def manifest_key(self) -> str:
        return key_in(self.folder, manifests.FILE_NAME)

    @property
    def is_finished(self) -> bool:
        return bool(self.manifest and self.manifest.complete)

    def store_manifest(self, storage: Storage, is_finished: bool, durable: bool) -> None:
        assert self.manifest
        manifests.store(storage, self.folder, replace(self.manifest, complete=is_finished), durable)

    def files(self, share: slice = ALL) -> Iterator[ListedFile]:
        if manifest := self.manifest:
            encoding = encoding_of(manifest)
            if len(manifest.hosts) > 1 and not share.start:
                yield read_mark_in(self.folder)
            for rank in manifest.ranks_here[share]:
                listed = encoding.listed_files(self.folder, manifest, rank)
                yield from (file for file in listed if file.key not in self.unmarked)
        yield from (ListedFile(key, None) for key in sorted(self.unmarked)[share])

    def drafts(self, storage: Storage, activity: Activity) -> Iterator[ListedFile]:
        if self.manifest and not self.is_finished:
            yield from encoding_of(self.manifest).temporary_files(storage, self.folder, self.manifest)

    def folders(self) -> Iterable[str]:
        return [self.folder]


def stored_checkpoints(storage: Storage) -> Iterator[CheckpointFiles]:
    return (
        CheckpointFiles(name, _load_if_sound(storage, name))
        for name in stored_names(storage)
        if not _is_link(storage, name)
    )


def remedy_for(new: Manifest) -> str:
    folder_key = "tiering.scratch_folder" if new.drains_to else "checkpoint_folder"
    return f"Choose another {folder_key}, or set run.replace_unmarked=true if the file may be lost."


def find_in_the_way(
    storage: Storage, new: Manifest, names: Names, replace_unmarked: bool, activity: Activity
) -> list[CheckpointFiles]:
    """What a run must remove, oldest first. `new` is the manifest of one of its checkpoints.

    It refuses a file that has one of the run's names and is in no manifest. The others are for the ranks to prove.
    """
    # The model's own names too: a checkpoint must not end up beside DLIO's files of the same step.
    taken = new.plan.file_names(new.ranks_here) | _file_names(new, new.ranks_here)
    found = []
    for name in stored_names(storage):
        activity.advance()
        if name not in names:
            found += _dependents(storage, name, names, new.drains_to)
            continue
        present, foreign = set(storage.list(name)), foreign_manifests(storage, f"{name}/{manifests.FILE_NAME}")
        old = None if foreign else _load_if_sound(storage, name)
        if old and _is_link(storage, name):
            message = "this is a link to a checkpoint in another folder, which a job may be using. Remove the link."
            raise InputError(message, storage.locate(name))
        in_the_way = present & taken
        if old and not replace_unmarked:
            in_the_way -= _file_names(old, old.ranks_here)
        unmarked = [*foreign, *(f"{name}/{file}" for file in sorted(in_the_way))]
        if unmarked and not replace_unmarked:
            raise NotOurs(storage.locate(unmarked[0]), remedy_for(new))
        if old or unmarked or manifests.FILE_NAME in present:
            found.append(CheckpointFiles(name, old, frozenset(unmarked)))
    return found


def _is_link(storage: Storage, name: str) -> bool:
    return (status := storage.status(name)) is not None and not status.is_folder and not status.is_file


def _file_names(manifest: Manifest, ranks: Sequence[int]) -> set[str]:
    return encoding_of(manifest).file_names(manifest.plan, ranks)


def _dependents(storage: Storage, name: str, replaced: Names, drains_to: str | None) -> list[CheckpointFiles]:
    """It goes with those that are replaced if it is an increment on one of them, or their copy in scratch."""
    try:
        old = manifests.load(storage, name)
    except (CorruptError, InputError, StorageError):
        return []
    if not old or old.name != name or _is_link(storage, name):
        return []
    depends = any(link in replaced for link in old.chain) or (drains_to and old.drains_to == drains_to)
    if depends and (foreign := foreign_manifests(storage, f"{name}/{manifests.FILE_NAME}")):
        raise NotOurs(storage.locate(foreign[0]), "Move it away.")
    return [CheckpointFiles(name, old)] if depends else []


def _load_if_sound(storage: Storage, name: str) -> Manifest | None:
    with contextlib.suppress(CorruptError):
        return manifests.load(storage, name)
    return None
