"""What lies in a dataset's place: claiming it, finding it, and removing it at the end of a run."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from dlio_benchmark.activity import CHECKS, Activity
from dlio_benchmark.errors import CorruptError, InputError, refusing
from dlio_benchmark.io.storage.base import MountAbilities, Storage
from dlio_benchmark.io.storage.posix import hidden_draft_of
from dlio_benchmark.ownership.claim import Claim
from dlio_benchmark.ownership.proof import NotOurs, foreign_manifests, require_own_manifest
from dlio_benchmark.runtime.context import RunContext, warn_if_reducible
from dlio_benchmark.workloads.training.dataset.files import (
    DatasetFiles,
    DatasetManifest,
    content_of,
    describes_first_file,
    load_manifest,
    split_as_generated,
    stored_indices,
)
from dlio_benchmark.workloads.training.dataset.formats import DataFormat
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.loader import Dataset

SCOPE = "dataset"
REMEDY = "It was not generated here. Use the dataset as it is, or choose another data_folder."

# These are read from the files, and DLIO's workloads give them only for generation.
_GENERATION_ONLY_KEYS = ("row_group_size", "compression")
# These shape the files, but no figure of a run's is worked out from them. Scripts often give them only for generation.
_SHAPING_KEYS = ("record_length_bytes_stdev", "record_element_type")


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


def _refresh_folders(storage: Storage, split: Split, activity: Activity) -> None:
    for index in range(split.folders):
        storage.refresh(split.folder(index))
        activity.advance()


class FoundSplit(NamedTuple):
    split: Split  # as it is stored
    dataset: Dataset


def find_data(
    context: RunContext, storage: Storage, format: DataFormat, wanted: dict[str, Split]
) -> dict[str, FoundSplit]:
    """A collective. Rank 0 looks at one file of each split, whatever their number, and one rank a host tries it."""
    context.activity.enter(CHECKS)
    with refusing():
        stored = context.group.from_root(lambda: {name: _look_at(storage, split) for name, split in wanted.items()})
        for split, generated in stored.values():
            if generated:
                warn_if_reducible(context, generated.recipe)
                if details := _differences(wanted[split.name], generated, _SHAPING_KEYS):
                    context.warn("generated_otherwise", f"The {split.name} files were read as they are: {details}.")
            if context.leads_host:
                context.run(partial(_refresh_folders, storage, split, context.activity))
                context.run(partial(storage.try_reading, split.key(0)))
    alignment = context.group.combine(storage.traits.alignment, max)  # which each host's first rank has just tried
    storage.adapt(MountAbilities(storage.traits.whole_files, storage.traits.random_writes, alignment))
    check = context.settings.streaming.verify != "none"
    return {
        name: FoundSplit(split, _dataset(storage, format, check, split, generated))
        for name, (split, generated) in stored.items()
    }


def _dataset(
    storage: Storage, format: DataFormat, check: bool, split: Split, generated: DatasetManifest | None
) -> Dataset:
    is_reducible = format.is_reducible or bool(generated and generated.recipe.is_reducible)
    if not generated:
        return Dataset(storage, format, check, ours=False, is_reducible=is_reducible)
    recipe = None if generated.mixed_seeds else generated.recipe
    return Dataset(storage, format, check, True, recipe, is_reducible, generated.content.get("compression") != "none")


def _look_at(storage: Storage, wanted: Split) -> tuple[Split, DatasetManifest | None]:
    if not (split := wanted.as_stored(storage)):
        message = "there is no such dataset. Generate it first, or correct the dataset's folder, format and counts."
        raise InputError(message, storage.locate(wanted.key(0)))
    generated = load_manifest(storage, split)
    if not generated or max(1, generated.subfolders) != split.folders:  # then it speaks of other files
        return split, None
    if not generated.complete:
        raise CorruptError("its generation did not finish. Run that again; it resumes.", storage.locate(split.name))
    if not describes_first_file(generated, storage, split):
        remedy = f"If another dataset was put here, remove {storage.locate(split.manifest_key)}."
        message = f"the file is damaged, or is not the one that was generated. {remedy}"
        raise CorruptError(message, storage.locate(split.key(0)))
    free = {*_GENERATION_ONLY_KEYS, *_SHAPING_KEYS} - ({"record_element_type"} if split.settings.record_dims else set())
    if details := _differences(split, generated, content_of(split).keys() - free):
        raise InputError(f"it was generated otherwise ({details}). Give the same settings.", storage.locate(split.name))
    made = split_as_generated(split, generated).settings
    return replace(
        split, settings=replace(split.settings, **{key: getattr(made, key) for key in _SHAPING_KEYS})
    ), generated


def _differences(split: Split, generated: DatasetManifest, keys: Collection[str]) -> str:
    asked, made = content_of(split), generated.content
    return "; ".join(f"{key} was {made.get(key)!s:.60}" for key in asked if key in keys and asked[key] != made.get(key))
