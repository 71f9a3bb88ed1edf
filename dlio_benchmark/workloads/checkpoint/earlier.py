"""Finding the old files that a run's checkpoints will replace, and refusing if one of them is not a benchmark's."""

import contextlib
from collections.abc import Iterator, Sequence

from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import CorruptError, InputError, StorageError
from dlio_benchmark.io.storage.base import FileStatus, Storage
from dlio_benchmark.runtime.ownership.headers import has_real_header
from dlio_benchmark.runtime.ownership.proof import Coverage, Examiner, NotOurs, foreign_manifests, require_own_manifest
from dlio_benchmark.workloads.checkpoint import manifests
from dlio_benchmark.workloads.checkpoint.coverage import coverage_of
from dlio_benchmark.workloads.checkpoint.encoding.choice import encoding_of
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.names import Names
from dlio_benchmark.workloads.checkpoint.stored import stored_names


def stored_coverages(storage: Storage) -> Iterator[Coverage]:
    for name in stored_names(storage):
        if old := load_if_sound(storage, name):
            yield coverage_of(name, old)


def load_if_sound(storage: Storage, name: str) -> Manifest | None:
    """A damaged manifest proves nothing."""
    with contextlib.suppress(CorruptError):
        return manifests.load(storage, name)
    return None


class EarlierCheckpoints:
    """One rank's search. `layout` is the manifest of a checkpoint that this run will write."""

    def __init__(self, storage: Storage, layout: Manifest, replace_unmarked: bool, activity: Activity) -> None:
        self._storage, self._activity = storage, activity
        self._layout, self._replace_unmarked = layout, replace_unmarked
        folder_key = "tiering.scratch_folder" if layout.drains_to else "checkpoint_folder"
        self._remedy = f"Choose another {folder_key}, or set run.replace_unmarked=true if the file may be lost."

    def own_files(self, name: str, rank: int) -> dict[str, int]:
        """The size of each file that has one of the rank's names."""
        storage, plan = self._storage, self._layout.plan
        planned = {} if plan.engine != "stream" else dict(plan.files_of(rank))
        storage.refresh(name)
        self._activity.advance()
        found = {
            file: status for file in sorted(self._names_of([rank])) if (status := storage.status(f"{name}/{file}"))
        }
        for file, status in found.items():
            if status.is_folder:
                raise InputError(
                    "a file belongs here, but this is a folder. Move it away.", storage.locate(f"{name}/{file}")
                )
        if not self._replace_unmarked:
            unproved = {
                f"{name}/{file}": status
                for file, status in found.items()
                if not self._may_be_dlios(f"{name}/{file}", status, planned.get(file))
            }
            self._require_covered(name, unproved)
        return {f"{name}/{file}": status.size_bytes for file, status in found.items()}

    def other_files(self, name: str, ranks: tuple[int, ...]) -> dict[str, int] | None:
        """For the folder's owner: what an old manifest covers beyond the names of these ranks. None without one."""
        storage, key = self._storage, f"{name}/{manifests.FILE_NAME}"
        if foreign := foreign_manifests(storage, key):
            if not self._replace_unmarked:
                raise NotOurs(storage.locate(foreign[0]), self._remedy)
            return {}
        if not (old := load_if_sound(storage, name)):
            return {} if storage.status(key) else None
        new = self._layout
        if (old.plan, old.local_ranks, old.method) == (new.plan, new.local_ranks, new.method):
            return {}
        return self._covered_files(name, old, self._names_of(ranks))

    def dependents(self, replaced: Names) -> dict[str, dict[str, int]]:
        """Ours under other names that go with those replaced: increments on them, and their copies in scratch."""
        target, found, stored = self._layout.drains_to, {}, []
        with contextlib.suppress(StorageError):  # a job that only writes need not have the right to list
            stored = stored_names(self._storage)
        for name in stored:
            self._activity.advance()
            try:
                old = None if name in replaced else manifests.load(self._storage, name)
            except (CorruptError, InputError, StorageError):
                continue
            if not old or old.name != name:
                continue
            if any(link in replaced for link in old.chain) or (target and old.drains_to == target):
                require_own_manifest(self._storage, f"{name}/{manifests.FILE_NAME}", "Move it away.")
                found[name] = self._covered_files(name, old, set())
        return found

    def _names_of(self, ranks: Sequence[int]) -> set[str]:
        """The encoding's files, and the model's too: an earlier run, or DLIO, may have written those."""
        plan = self._layout.plan
        return plan.file_names(ranks) | encoding_of(self._layout).file_names(plan, ranks)

    def _may_be_dlios(self, key: str, status: FileStatus, planned_bytes: int | None) -> bool:
        """The one exception to the rule. DLIO 3.0.2 leaves no manifest, and writes bare bytes of the planned size."""
        fits = status.is_file and status.size_bytes == planned_bytes
        return fits and not has_real_header(self._storage, key, status.size_bytes)

    def _require_covered(self, name: str, unproved: dict[str, FileStatus]) -> None:
        if unproved and (old := load_if_sound(self._storage, name)):
            coverage = coverage_of(name, old)
            examiner = Examiner(self._storage, coverage, self._activity)
            for file in coverage.files():
                if file.key in unproved and examiner.is_ours(file, unproved[file.key]):
                    del unproved[file.key]
        if unproved:
            raise NotOurs(self._storage.locate(next(iter(unproved))), self._remedy)

    def _covered_files(self, name: str, old: Manifest, skipped: set[str]) -> dict[str, int]:
        """These are not in this run's way, so even with `run.replace_unmarked` only our own are removed."""
        coverage, sizes = coverage_of(name, old), {}
        examiner = Examiner(self._storage, coverage, self._activity)
        for file, status in examiner.present(
            each for each in coverage.files() if each.key.rpartition("/")[2] not in skipped
        ):
            if examiner.is_ours(file, status):
                sizes[file.key] = status.size_bytes
            elif not self._replace_unmarked:
                raise NotOurs(self._storage.locate(file.key), self._remedy)
        return sizes
