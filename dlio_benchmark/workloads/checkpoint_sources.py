"""Finding the checkpoints to read: the first ones in the folder or, for a restart, the newest whole ones."""

import itertools
from dataclasses import asdict, dataclass, replace
from functools import partial
from operator import and_, or_

from dlio_benchmark.checkpoint import manifest
from dlio_benchmark.checkpoint.manifest import Manifest
from dlio_benchmark.checkpoint.plan import Plan, checkpoint_order
from dlio_benchmark.checkpoint.verify import holds_checkpoint, stored_names
from dlio_benchmark.config.load import flatten
from dlio_benchmark.errors import CorruptError, InputError
from dlio_benchmark.storage.base import Storage
from dlio_benchmark.units import counted
from dlio_benchmark.workloads.claim import refusing
from dlio_benchmark.workloads.job import Job


@dataclass(frozen=True)
class Source:
    name: str
    manifest: Manifest | None  # None for a checkpoint that DLIO wrote
    from_scratch: bool = False  # for this rank
    host_bound: bool = False  # if some rank's part can be read only on its own host


def _reads_wanted(job: Job) -> int:
    reads = job.settings.checkpoint.num_checkpoints_read
    return min(reads, job.settings.run.keep_checkpoints or reads)


def _too_few(job: Job, found: int, where: str) -> InputError:
    return InputError(
        f"{counted(job.settings.checkpoint.num_checkpoints_read, 'read')} asked for, but the folder holds "
        f"{counted(found, 'checkpoint')}. Write more first, lower checkpoint.num_checkpoints_read, or go round "
        "them with run.keep_checkpoints.",
        where,
    )


def _require_alike(job: Job, found: Manifest, name: str, plan: Plan, where: str) -> None:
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


def find_sources(job: Job, storage: Storage, plan: Plan) -> list[Source]:
    """The checkpoints that a read-only job will read. Rank 0 lists the folder, and each host confirms."""
    group, wanted = job.group, _reads_wanted(job)

    def find() -> list[Source]:
        with refusing():
            names = [name for name in stored_names(storage) if holds_checkpoint(storage, name)]
        if len(names) < wanted:
            raise _too_few(job, len(names), storage.locate())
        return [_checked_source(job, storage, name, plan) for name in names[:wanted]]

    def confirm() -> None:
        for source in sources:
            here = manifest.load_whole(storage, source.name)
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


def _checked_source(job: Job, storage: Storage, name: str, plan: Plan) -> Source:
    found, where = manifest.load_whole(storage, name), storage.locate(name)
    if found is None:
        stored = {file for file in storage.list(name) if file.endswith("_states.pt")}
        if not plan.subset and (extra := sorted(stored - plan.file_names())):
            message = (
                f"it holds {extra[0]}, so it was written with another model or rank count. Read it as it was written."
            )
            raise InputError(message, where)
    else:
        _require_alike(job, found, name, plan, where)
    return Source(name, found)


def find_restarts(job: Job, plan: Plan, persistent: Storage, scratch: Storage | None, names: list[str]) -> list[Source]:
    """The newest run's checkpoints that are whole on every rank, newest first. `names` narrows the search."""
    group, host = job.group, job.cluster.host_index[job.group.rank]
    group.activity.enter("the search for a whole checkpoint")
    stamps, whole = _survey(job, plan, [persistent, *filter(None, [scratch])], names)

    def in_scratch(stamp: Manifest) -> bool:
        if not scratch or stamp.name not in whole[host][1]:
            return False
        return all(scratch.size(key) is not None for key in stamp.needed_keys(group.rank))

    sources: list[Source] = []
    skipped = []
    for name in sorted(stamps, key=lambda name: checkpoint_order(name) or (0, 0), reverse=True):
        if len(sources) == _reads_wanted(job):
            break
        stamp = stamps[name]
        shared = stamp.local_ranks is None and all(name in tiers[0] for tiers in whole.values())
        # A rank shift stands for hosts that were replaced, and whose scratch is gone with them.
        local = not (shared and job.settings.checkpoint.recovery_rank_shift) and group.run(partial(in_scratch, stamp))
        if group.combine(local or name in whole[host][0] or not stamp.own_keys(group.rank), and_):
            sources.append(Source(name, stamp, local, not shared))
        elif not sources:
            skipped.append(name)
    if skipped and not sources:
        message = "no checkpoint is whole: each was cut off, or is lost with a host's scratch. Write them again."
        raise CorruptError(message, persistent.locate())
    if len(sources) < _reads_wanted(job):
        raise _too_few(job, len(sources), persistent.locate())
    if skipped:
        job.warn("restart_skipped", f"{skipped[0]} is not whole on every rank, so the restart took {sources[0].name}.")
    job.note_payload(stamps[sources[0].name].recipe)
    return sources


def _survey(
    job: Job, plan: Plan, tiers: list[Storage], names: list[str]
) -> tuple[dict[str, Manifest], dict[int, list[set[str]]]]:
    """The newest run's manifests by name; and for each host and tier, the names that are complete there."""
    group = job.group

    def look(storage: Storage) -> dict[str, Manifest]:
        found = {}
        for name in names or stored_names(storage):
            if stamp := manifest.load(storage, name):
                found[name] = stamp
            group.activity.advance()
        return found

    def run_of(stamp: Manifest) -> tuple[str, str]:
        return stamp.run_started_utc, stamp.recipe.seed

    with refusing():
        seen = [group.run(partial(look, storage)) for storage in tiers if job.cluster.leads_host(group.rank)]
    newest = group.combine(max((run_of(stamp) for found in seen for stamp in found.values()), default=("", "")), max)
    stamps: dict[str, Manifest] = {}
    whole = []
    for storage, found in zip(tiers, seen, strict=False):
        own = {name: stamp for name, stamp in found.items() if run_of(stamp) == newest}
        whole.append({name for name, stamp in own.items() if stamp.complete})
        for name in own.keys() - stamps.keys():
            _require_alike(job, own[name], name, plan, storage.locate(name))
            stamps[name] = own[name] if storage is tiers[0] else replace(own[name], local_ranks=None)
    return group.combine(stamps, or_), group.combine({job.cluster.host_index[group.rank]: whole} if seen else {}, or_)
