"""What lies in a dataset's place: finding it, and removing it at the end of a run."""

from collections.abc import Iterable
from functools import partial

from dlio_benchmark.activity import Activity
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.storage.posix import hidden_draft_of
from dlio_benchmark.ownership.claim import Claim
from dlio_benchmark.ownership.proof import NotOurs, foreign_manifests, require_own_manifest
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.training.dataset.files import DatasetFiles, stored_indices
from dlio_benchmark.workloads.training.dataset.layout import Split

SCOPE = "dataset"
REMEDY = "It was not generated here. Use the dataset as it is, or choose another data_folder."


def claim_dataset(context: RunContext, storage: Storage, splits: Iterable[Split]) -> Claim:
    load = partial(DatasetFiles.load, storage)
    return context.claim_for_writing(storage, SCOPE, lambda: filter(None, map(load, splits)))


def find_earlier(storage: Storage, split: Split, activity: Activity) -> DatasetFiles | None:
    """It refuses a file that has one of the split's names and is in no manifest. The ranks prove the others."""
    require_own_manifest(storage, split.manifest_key, REMEDY)
    old = DatasetFiles.load(storage, split)
    if not (old and old.split.folders == split.folders):
        for index, is_draft in stored_indices(storage, split, activity):
            if not old or old.split.stored_key(index) != split.stored_key(index):
                key = hidden_draft_of(split.stored_key(index)) if is_draft else split.stored_key(index)
                raise NotOurs(storage.locate(key), REMEDY)
    return old


def remove_if_ours(context: RunContext, storage: Storage, claim: Claim, split: Split, has_manifest: bool) -> None:
    """A collective, for the end of a run. A look at each file before the run would have warmed the caches."""

    def load() -> list[DatasetFiles]:
        old = has_manifest and not foreign_manifests(storage, split.manifest_key) and DatasetFiles.load(storage, split)
        return [old] if old else []

    context.activity.enter("the checks before removing the dataset")
    stored = claim.read_once(load)
    if context.group.combine(not stored, max):
        context.warn("foreign_files", "The dataset was left in place, as the benchmark did not generate it.")
    elif foreign := claim.first_foreign(stored):
        finding = f"The dataset was left in place, as the benchmark cannot show that it wrote {foreign}."
        context.warn("foreign_files", finding)
    else:
        context.activity.enter("removing the dataset")
        claim.remove(stored, durable=True)


def refresh_folders(storage: Storage, split: Split, activity: Activity) -> None:
    for index in range(split.folders):
        storage.refresh(split.folder(index))
        activity.advance()
