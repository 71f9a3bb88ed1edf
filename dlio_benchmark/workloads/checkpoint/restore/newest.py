"""Verification the versions to restart from, and for each rank the tier that it reads."""

from dataclasses import dataclass, field, replace
from functools import partial
from operator import and_, or_

from dlio_benchmark.errors import CorruptError, InputError
from dlio_benchmark.io.storage.base import Storage, true_location
from dlio_benchmark.runtime.claim import refusing
from dlio_benchmark.runtime.job import Job
from dlio_benchmark.workloads.checkpoint import manifests
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.plan import Plan, checkpoint_order
from dlio_benchmark.workloads.checkpoint.restore.in_order import RestorePoint, reads_wanted, require_alike, too_few
from dlio_benchmark.workloads.checkpoint.verify import stored_names


@dataclass
class _Listing:
    """One tier, as one host sees it."""

    manifests_found: dict[str, Manifest] = field(default_factory=dict)
    unusable: dict[str, tuple[str, str | None]] = field(default_factory=dict)  # a message and a file

    @property
    def complete(self) -> set[str]:
        return {name for name, manifest in self.manifests_found.items() if manifest.complete}


def find_restarts(
    job: Job, plan: Plan, persistent: Storage, scratch: Storage | None, names: list[str]
) -> list[RestorePoint]:
    """The newest run's checkpoints that are whole on every rank, newest first. `names` narrows the search."""
    group, host = job.group, job.cluster.host_index[job.group.rank]
    group.activity.enter("the search for a whole checkpoint")
    far, near = _list_newest_run(job, plan, persistent, scratch, names)
    # A node-local scratch says nothing of who can read the checkpoint folder.
    manifests_found = group.combine(
        {name: replace(each, local_ranks=None) for name, each in near.manifests_found.items()}, or_
    )
    manifests_found |= group.combine(far.manifests_found, or_)
    own = {host: (far.complete, near.complete)} if job.cluster.leads_host(group.rank) else {}
    complete, damaged = group.combine(own, or_), group.combine(far.unusable, or_)

    def in_scratch(manifest: Manifest) -> bool:
        if not scratch or manifest.name not in complete[host][1]:
            return False
        return all(scratch.size(key) is not None for key in manifest.needed_keys(group.rank))

    wanted, sources, skipped = min(reads_wanted(job), len(names) or reads_wanted(job)), list[RestorePoint](), []
    for name in sorted(manifests_found | damaged, key=lambda name: checkpoint_order(name) or (0, 0), reverse=True):
        if len(sources) == wanted:
            break
        if name in damaged:
            raise CorruptError(*damaged[name])
        manifest = manifests_found[name]
        shared = manifest.local_ranks is None and all(name in drained for drained, _ in complete.values())
        # A rank shift stands for hosts that were replaced, and whose scratch is gone with them.
        local = not (shared and job.settings.checkpoint.recovery_rank_shift) and group.run(
            partial(in_scratch, manifest)
        )
        if group.combine(local or name in complete[host][0] or not manifest.own_keys(group.rank), and_):
            sources.append(RestorePoint(name, manifest, local, not shared))
        elif not sources:
            skipped.append(name)
    if passed_over := group.combine(near.unusable, or_):
        reason, file = min(passed_over.values())
        job.warn("restart_skipped", f"{file} in scratch was passed over: {reason.partition('. ')[0]}.")
    if not manifests_found:
        message = "no checkpoint with a manifest is here. Write some first; read DLIO's without increments or tiers."
        raise InputError(message, persistent.locate())
    if skipped and not sources:
        message = "no checkpoint is whole: each was cut off, or is lost with a host's scratch. Write them again."
        raise CorruptError(message, persistent.locate())
    if len(sources) < wanted:
        raise too_few(job, len(sources), persistent.locate())
    if skipped:
        job.warn("restart_skipped", f"{skipped[0]} is not whole on every rank, so the restart took {sources[0].name}.")
    job.note_payload(manifests_found[sources[0].name].recipe)
    return sources


def _list_newest_run(
    job: Job, plan: Plan, persistent: Storage, scratch: Storage | None, names: list[str]
) -> tuple[_Listing, _Listing]:
    """The first rank on each host looks at both tiers. The others get empty listings."""
    far, near = _Listing(), _Listing()
    tiers = [(persistent, far), *([(scratch, near)] if scratch else [])]
    for storage, listing in tiers if job.cluster.leads_host(job.group.rank) else ():
        with refusing():
            job.group.run(partial(_look, job, storage, names, listing))
    target = job.group.run(partial(true_location, persistent))
    for name, manifest in list(near.manifests_found.items()):
        if manifest.drains_to != target:
            near.unusable[name] = f"it was written for {near.manifests_found.pop(name).drains_to}, not {target}", name
    runs = [_run_of(manifest) for listing in (far, near) for manifest in listing.manifests_found.values()]
    newest = job.group.combine(max(runs, default=("", "")), max)
    for storage, listing in tiers:
        listing.manifests_found = {
            name: manifest for name, manifest in listing.manifests_found.items() if _run_of(manifest) == newest
        }
        for name, manifest in listing.manifests_found.items():
            require_alike(job, manifest, name, plan, storage.locate(name))
    return far, near


def _look(job: Job, storage: Storage, names: list[str], listing: _Listing) -> None:
    for name in names or stored_names(storage):
        try:
            if manifest := manifests.load(storage, name):
                listing.manifests_found[name] = manifest
            elif any(file.endswith(".delta") for file in storage.list(name)):
                message = "this increment's manifest is missing. Restore it, or write the checkpoints again."
                raise CorruptError(message, storage.locate(f"{name}/{manifests.FILE_NAME}"))
        except CorruptError as error:
            listing.unusable[name] = error.message, error.file
        job.group.activity.advance()


def _run_of(manifest: Manifest) -> tuple[str, str]:
    return manifest.run_started_utc, manifest.recipe.seed
