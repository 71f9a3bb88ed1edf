"""A dataset's old files: showing that they are ours, and removing them. The ranks of one folder share the work."""

from collections.abc import Iterator
from dataclasses import replace

from dlio_benchmark.activity import Activity
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.storage.posix import hidden_draft_of
from dlio_benchmark.runtime.claim import Claim, take_claim
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.runtime.ownership.proof import (
    Coverage,
    Examiner,
    NotOurs,
    Usage,
    remove_manifest,
    require_own_manifest,
)
from dlio_benchmark.runtime.ownership.uploads import abort_own_uploads
from dlio_benchmark.workloads.training.dataset import manifest
from dlio_benchmark.workloads.training.dataset.coverage import coverage_of, drafts_of, stored_indices
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.manifest import DatasetManifest

_LOCK_NAME = ".dlio-lock-dataset"
_REMEDY = "It was not generated here. Use the dataset as it is, or choose another data_folder."


def claim_dataset(context: RunContext, storage: Storage, splits: list[Split]) -> Claim:
    def earlier() -> Iterator[Coverage]:
        for split in splits:
            if generated := manifest.load(storage, split):
                yield coverage_of(storage, split, generated)

    return take_claim(context, storage, earlier, _LOCK_NAME)


class StoredSplit:
    """What lies in a split's place, as this rank sees it."""

    def __init__(self, context: RunContext, storage: Storage, claim: Claim, split: Split) -> None:
        self.generated: DatasetManifest | None = None
        self.usage = Usage()  # of this rank's share of the old files
        self._context, self._storage, self._claim, self._split = context, storage, claim, split
        self._drafts: list[str] = []

    def examine(self) -> None:
        """Raise NotOurs if a file with one of the split's names, or its old layout's, is not ours. Not a collective."""
        storage, split, activity = self._storage, self._split, self._context.activity
        require_own_manifest(storage, split.manifest_key, _REMEDY)
        self.generated = manifest.load(storage, split)
        old = manifest.split_as_generated(split, self.generated) if self.generated else None
        if self._claim.is_folder_owner and not (old and old.folders == split.folders):
            for index, is_draft in stored_indices(storage, split, activity):
                key = hidden_draft_of(split.stored_key(index)) if is_draft else split.stored_key(index)
                if not old or old.stored_key(index) != split.stored_key(index):
                    raise NotOurs(storage.locate(key), _REMEDY)
        if not old or not self.generated:
            return
        coverage = coverage_of(storage, split, self.generated)
        refresh_folders(storage, old, activity)
        self.usage = Examiner(storage, coverage, activity).require_ours(coverage.files(self._claim.share), _REMEDY)
        if self._claim.is_folder_owner:
            indices = [index for index, is_draft in stored_indices(storage, old, activity) if is_draft]
            drafts = drafts_of(coverage, indices)
            Examiner(storage, drafts, activity).require_ours(drafts.files(), _REMEDY)
            self._drafts = [file.key for file in drafts.files()]

    def remove_drafts(self) -> None:
        """A collective."""

        def remove() -> None:
            for key in self._drafts:
                self._storage.remove(key)
                self._context.activity.advance()
            if self.generated:
                abort_own_uploads(self._storage, coverage_of(self._storage, self._split, self.generated))

        self._claim.as_folder_owner(remove)

    def remove(self) -> None:
        """A collective. The manifest is marked first and removed last, so that a crash leaves nothing unowned."""
        group, storage, split, generated = self._context.group, self._storage, self._split, self.generated

        def mark() -> None:
            if generated:
                manifest.store(storage, split, replace(generated, complete=False))

        def remove_files() -> None:
            if generated and self.usage.files:
                old = manifest.split_as_generated(split, generated)
                for index in range(old.stored_files)[self._claim.share]:
                    group.activity.file = storage.locate(old.stored_key(index))
                    storage.remove(old.stored_key(index))
                    group.activity.advance()

        group.activity.enter("removing the dataset")
        self._claim.as_folder_owner(mark)
        group.run(remove_files)
        group.barrier()
        self._claim.as_folder_owner(lambda: remove_manifest(storage, split.manifest_key))
        self.generated = None


def remove_if_ours(context: RunContext, storage: Storage, claim: Claim, split: Split, has_manifest: bool) -> None:
    """A collective, for the end of a run. A look at each file before the run would have warmed the caches."""
    stored = StoredSplit(context, storage, claim, split)

    def objection() -> str:
        if not has_manifest:
            return "did not generate it"
        try:
            stored.examine()
        except NotOurs as error:
            return f"cannot show that it wrote {error.file}"
        return ""

    context.activity.enter("the checks before removing the dataset")
    if reason := context.group.combine(context.run(objection), max):
        context.warn("foreign_files", f"The dataset was left in place, as the benchmark {reason}.")
    else:
        stored.remove_drafts()
        stored.remove()


def refresh_folders(storage: Storage, split: Split, activity: Activity) -> None:
    for index in range(split.folders):
        storage.refresh(split.folder(index))
        activity.advance()
