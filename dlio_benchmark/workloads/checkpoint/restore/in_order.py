"""Verification the checkpoints that a plain read-only job reads, and the checks that every search makes."""

import itertools
from dataclasses import asdict, dataclass

from dlio_benchmark.config.load import flatten
from dlio_benchmark.errors import CorruptError, InputError
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.runtime.claim import refusing
from dlio_benchmark.runtime.job import Job
from dlio_benchmark.units import counted
from dlio_benchmark.workloads.checkpoint import manifests
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.plan import Plan
from dlio_benchmark.workloads.checkpoint.verify import holds_checkpoint, stored_names


@dataclass(frozen=True)
class RestorePoint:
    name: str
    manifest: Manifest | None  # None for a checkpoint that DLIO wrote
    from_scratch: bool = False  # for this rank
    host_bound: bool = False  # if some rank's part can be read only on its own host


def reads_wanted(job: Job) -> int:
    reads = job.settings.checkpoint.num_checkpoints_read
    return min(reads, job.settings.run.keep_checkpoints or reads)


def too_few(job: Job, found: int, where: str) -> InputError:
    return InputError(
        f"{counted(job.settings.checkpoint.num_checkpoints_read, 'read')} asked for, but the folder holds "
        f"{counted(found, 'checkpoint')}. Write more first, lower checkpoint.num_checkpoints_read, or go round "
        "them with run.keep_checkpoints.",
        where,
    )


def require_alike(job: Job, found: Manifest, name: str, plan: Plan, where: str) -> None:
    if found.name != name:
        raise CorruptError(f"it holds {found.name}. It was copied or renamed; write it again.", where)
    if found.method != job.settings.incremental.method:
        raise InputError(f"it was written with incremental.method={found.method}. Read it as it was written.", where)
    if not found.plan.has_same_files(plan):
        written, asked = flatten(asdict(found.plan)), flatten(asdict(plan))
        changes = "; ".join(
            f"{key} was {written[key]}, and is now {asked[key]}" for key in asked if written[key] != asked[key]
        )
        raise InputError(
            f"it was written with another model or rank count ({changes}). Read it as it was written.", where
        )


def find_sources(job: Job, storage: Storage, plan: Plan) -> list[RestorePoint]:
    """The checkpoints that a read-only job will read. Rank 0 lists the folder, and each host confirms."""
    group, wanted = job.group, reads_wanted(job)

    def find() -> list[RestorePoint]:
        with refusing():
            names = [name for name in stored_names(storage) if holds_checkpoint(storage, name)]
        if len(names) < wanted:
            raise too_few(job, len(names), storage.locate())
        return [_checked_source(job, storage, name, plan) for name in names[:wanted]]

    def confirm() -> None:
        for source in sources:
            here = manifests.load_whole(storage, source.name)
            if (here and here.recipe) != (source.manifest and source.manifest.recipe):
                raise CorruptError(
                    "this host does not hold the checkpoint that rank 0 sees. Mount the same folder everywhere; "
                    "with node-local folders, place the ranks as they were placed for writing.",
                    storage.locate(source.name),
                )

    def check_foreign() -> None:
        """With no manifest, only names and sizes can show another shape."""
        for source, file in itertools.product(sources, plan.files_of(group.rank)):
            key = f"{source.name}/{file.name}"
            if not source.manifest and (size := storage.size(key)) != file.size_bytes:
                found = "is missing" if size is None else f"has {size} bytes, not {file.size_bytes}"
                raise CorruptError(
                    f"the file {found}. It is damaged, or was written with another model or rank count.",
                    storage.locate(key),
                )

    group.activity.enter("the checks before the run")
    sources = group.from_root(find)
    if job.cluster.leads_host(group.rank) and not group.is_root:
        group.run(confirm)
    group.barrier()
    group.run(check_foreign)
    recipes = {source.manifest.recipe for source in sources if source.manifest}
    for recipe in recipes:
        job.note_payload(recipe)
    if len(recipes) > 1:
        job.warn("mixed_checkpoints", f"The checkpoints come from {len(recipes)} different runs.")
    return sources


def _checked_source(job: Job, storage: Storage, name: str, plan: Plan) -> RestorePoint:
    found, where = manifests.load_whole(storage, name), storage.locate(name)
    if found is None:
        stored = {file for file in storage.list(name) if file.endswith("_states.pt")}
        if not plan.subset and (extra := sorted(stored - plan.file_names())):
            message = (
                f"it holds {extra[0]}, so it was written with another model or rank count. Read it as it was written."
            )
            raise InputError(message, where)
    else:
        require_alike(job, found, name, plan, where)
    return RestorePoint(name, found)
