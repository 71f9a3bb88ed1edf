"""The choice of a restart: the newest checkpoints that are whole, and for each rank the tier that it reads."""

from dataclasses import replace
from functools import partial
from operator import and_, or_

from dlio_benchmark.errors import CorruptError, InputError, refusing
from dlio_benchmark.io.storage.base import Storage, true_location
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.placement.base import Placement
from dlio_benchmark.workloads.checkpoint.plan import checkpoint_order
from dlio_benchmark.workloads.checkpoint.restore.listing import (
    Listing,
    Problem,
    RestorePoint,
    look_at,
    reads_wanted,
    require_alike,
    too_few,
)
from dlio_benchmark.workloads.checkpoint.stored import stored_names


def newest_whole(context: RunContext, placement: Placement, names: list[str]) -> list[RestorePoint]:
    """A collective. Only the newest run's checkpoints count. If `names` are given, only those are looked at."""
    where, wanted = placement.persistent.storage.locate(), reads_wanted(context.settings)
    if names:
        wanted = min(wanted, len(names))
    context.activity.enter("the search for a whole checkpoint")
    survey = _Survey(context, placement)
    survey.take(names)
    points: list[RestorePoint] = []
    skipped = []
    for name in survey.names_newest_first():
        if len(points) == wanted:
            break
        if point := survey.restore_point(name):
            points.append(point)
        elif not points:
            skipped.append(name)
    if survey.unusable_in_scratch:
        reason, file = min(survey.unusable_in_scratch.values())
        context.warn("restart_skipped", f"{file} in scratch was passed over: {reason.partition('. ')[0]}.")
    if not survey.manifests:
        message = "no checkpoint with a manifest is here. Write some first; read DLIO's without increments or tiers."
        raise InputError(message, where)
    if skipped and not points:
        message = "no checkpoint is whole: each was cut off, or is lost with a host's scratch. Write them again."
        raise CorruptError(message, where)
    if len(points) < wanted:
        raise too_few(context.settings, len(points), where)
    if skipped:
        context.warn(
            "restart_skipped", f"{skipped[0]} is not whole on every rank, so the restart took {points[0].name}."
        )
    return points


class _Survey:
    """What all hosts hold in both tiers. The first rank on each host looks."""

    def __init__(self, context: RunContext, placement: Placement) -> None:
        self._context, self._placement = context, placement
        self._host = context.cluster.host_index[context.rank]

    def take(self, names: list[str]) -> None:
        """A collective."""
        group, placement = self._context.group, self._placement
        persistent = self._list(placement.persistent.storage, names)
        scratch = self._list_scratch(placement.scratch.storage, names) if placement.scratch else Listing()
        runs = [_run_of(manifest) for listing in (persistent, scratch) for manifest in listing.manifests.values()]
        newest_run = group.combine(max(runs, default=("", "")), max)
        for tier, listing in zip(placement.tiers, (persistent, scratch), strict=False):
            listing.manifests = {name: each for name, each in listing.manifests.items() if _run_of(each) == newest_run}
            for name, manifest in listing.manifests.items():
                require_alike(self._context.settings, manifest, name, placement.plan, tier.storage.locate(name))

        # That scratch is node-local says nothing of who can read the checkpoint folder.
        in_scratch = {name: replace(each, local_ranks=None) for name, each in scratch.manifests.items()}
        self.manifests = group.combine(in_scratch, or_) | group.combine(persistent.manifests, or_)
        self.unusable_in_scratch = group.combine(scratch.unusable, or_)
        self._damaged = group.combine(persistent.unusable, or_)
        self._drained_by_host = self._by_host(persistent.complete)
        self._whole_in_own_scratch = self._by_host(scratch.complete)[self._host]

    def names_newest_first(self) -> list[str]:
        return sorted(self.manifests | self._damaged, key=lambda name: checkpoint_order(name) or (0, 0), reverse=True)

    def restore_point(self, name: str) -> RestorePoint | None:
        """A collective. None unless every rank can read its part from one tier or the other."""
        if problem := self._damaged.get(name):
            raise CorruptError(problem.message, problem.file)
        context, manifest = self._context, self.manifests[name]
        is_shared = manifest.local_ranks is None and all(name in drained for drained in self._drained_by_host.values())
        # A rank shift stands for hosts that were replaced, and whose scratch is gone with them.
        is_shifted = is_shared and context.settings.checkpoint.recovery_rank_shift
        from_scratch = not is_shifted and context.run(partial(self._is_in_scratch, manifest))
        has_no_part = not self._placement.encoding.own_keys(manifest, context.rank)
        can_read = from_scratch or has_no_part or name in self._drained_by_host[self._host]
        if not context.group.combine(can_read, and_):
            return None
        return RestorePoint(name, manifest, from_scratch, host_bound=not is_shared)

    def _list(self, storage: Storage, names: list[str]) -> Listing:
        if not self._context.leads_host:
            return Listing()
        with refusing():
            return self._context.run(lambda: look_at(storage, names or stored_names(storage), self._context.activity))

    def _list_scratch(self, storage: Storage, names: list[str]) -> Listing:
        listing = self._list(storage, names)
        target = self._context.run(partial(true_location, self._placement.persistent.storage))
        for name, manifest in list(listing.manifests.items()):
            if manifest.drains_to != target:
                listing.unusable[name] = Problem(f"it was written for {manifest.drains_to}, not {target}", name)
                del listing.manifests[name]
        return listing

    def _by_host(self, names: set[str]) -> dict[int, set[str]]:
        return self._context.group.combine({self._host: names} if self._context.leads_host else {}, or_)

    def _is_in_scratch(self, manifest: Manifest) -> bool:
        scratch, encoding = self._placement.scratch, self._placement.encoding
        if not scratch or manifest.name not in self._whole_in_own_scratch:
            return False
        return all(scratch.storage.size(key) is not None for key in encoding.needed_keys(manifest, self._context.rank))


def _run_of(manifest: Manifest) -> tuple[str, str]:
    return manifest.run_started_utc, manifest.recipe.seed
