"""Finding the versions to restart from, and for each rank the tier that it reads."""

from dataclasses import dataclass, field, replace
from functools import partial
from operator import and_, or_

from dlio_benchmark.checkpoint import manifest
from dlio_benchmark.checkpoint.manifest import Manifest
from dlio_benchmark.checkpoint.plan import Plan, checkpoint_order
from dlio_benchmark.checkpoint.verify import stored_names
from dlio_benchmark.errors import CorruptError, InputError
from dlio_benchmark.storage.base import Storage, true_location
from dlio_benchmark.workloads.checkpoint_sources import Source, reads_wanted, require_alike, too_few
from dlio_benchmark.workloads.claim import refusing
from dlio_benchmark.workloads.job import Job


@dataclass
class _Listing:
    """One tier, as one host sees it."""

    stamps: dict[str, Manifest] = field(default_factory=dict)
    unusable: dict[str, tuple[str, str | None]] = field(default_factory=dict)  # a message and a file

    @property
    def complete(self) -> set[str]:
        return {name for name, stamp in self.stamps.items() if stamp.complete}


def find_restarts(job: Job, plan: Plan, persistent: Storage, scratch: Storage | None, names: list[str]) -> list[Source]:
    """The newest run's checkpoints that are whole on every rank, newest first. `names` narrows the search."""
    group, host = job.group, job.cluster.host_index[job.group.rank]
    group.activity.enter("the search for a whole checkpoint")
    far, near = _list_newest_run(job, plan, persistent, scratch, names)
    # A node-local scratch says nothing of who can read the checkpoint folder.
    stamps = group.combine({name: replace(each, local_ranks=None) for name, each in near.stamps.items()}, or_)
    stamps |= group.combine(far.stamps, or_)
    own = {host: (far.complete, near.complete)} if job.cluster.leads_host(group.rank) else {}
    complete, damaged = group.combine(own, or_), group.combine(far.unusable, or_)

    def in_scratch(stamp: Manifest) -> bool:
        if not scratch or stamp.name not in complete[host][1]:
            return False
        return all(scratch.size(key) is not None for key in stamp.needed_keys(group.rank))

    wanted, sources, skipped = min(reads_wanted(job), len(names) or reads_wanted(job)), list[Source](), []
    for name in sorted(stamps | damaged, key=lambda name: checkpoint_order(name) or (0, 0), reverse=True):
        if len(sources) == wanted:
            break
        if name in damaged:
            raise CorruptError(*damaged[name])
        stamp = stamps[name]
        shared = stamp.local_ranks is None and all(name in drained for drained, _ in complete.values())
        # A rank shift stands for hosts that were replaced, and whose scratch is gone with them.
        local = not (shared and job.settings.checkpoint.recovery_rank_shift) and group.run(partial(in_scratch, stamp))
        if group.combine(local or name in complete[host][0] or not stamp.own_keys(group.rank), and_):
            sources.append(Source(name, stamp, local, not shared))
        elif not sources:
            skipped.append(name)
    if passed_over := group.combine(near.unusable, or_):
        reason, file = min(passed_over.values())
        job.warn("restart_skipped", f"{file} in scratch was passed over: {reason.partition('. ')[0]}.")
    if not stamps:
        message = "no checkpoint with a manifest is here. Write some first; read DLIO's without increments or tiers."
        raise InputError(message, persistent.locate())
    if skipped and not sources:
        message = "no checkpoint is whole: each was cut off, or is lost with a host's scratch. Write them again."
        raise CorruptError(message, persistent.locate())
    if len(sources) < wanted:
        raise too_few(job, len(sources), persistent.locate())
    if skipped:
        job.warn("restart_skipped", f"{skipped[0]} is not whole on every rank, so the restart took {sources[0].name}.")
    job.note_payload(stamps[sources[0].name].recipe)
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
    for name, stamp in list(near.stamps.items()):
        if stamp.drains_to != target:
            near.unusable[name] = f"it was written for {near.stamps.pop(name).drains_to}, not {target}", name
    runs = [_run_of(stamp) for listing in (far, near) for stamp in listing.stamps.values()]
    newest = job.group.combine(max(runs, default=("", "")), max)
    for storage, listing in tiers:
        listing.stamps = {name: stamp for name, stamp in listing.stamps.items() if _run_of(stamp) == newest}
        for name, stamp in listing.stamps.items():
            require_alike(job, stamp, name, plan, storage.locate(name))
    return far, near


def _look(job: Job, storage: Storage, names: list[str], listing: _Listing) -> None:
    for name in names or stored_names(storage):
        try:
            if stamp := manifest.load(storage, name):
                listing.stamps[name] = stamp
            elif any(file.endswith(".delta") for file in storage.list(name)):
                message = "this increment's manifest is missing. Restore it, or write the checkpoints again."
                raise CorruptError(message, storage.locate(f"{name}/{manifest.FILE_NAME}"))
        except CorruptError as error:
            listing.unusable[name] = error.message, error.file
        job.group.activity.advance()


def _run_of(stamp: Manifest) -> tuple[str, str]:
    return stamp.run_started_utc, stamp.recipe.seed
