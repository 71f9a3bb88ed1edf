"""The search for the checkpoints that a job reads."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from operator import and_, or_
from typing import NamedTuple

from dlio_benchmark.activity import CHECKS, Activity
from dlio_benchmark.config.load import flatten
from dlio_benchmark.config.schema import Settings
from dlio_benchmark.errors import CorruptError, InputError, refusing
from dlio_benchmark.io.storage.base import Storage, true_location
from dlio_benchmark.runtime.context import RunContext, warn_if_reducible
from dlio_benchmark.units import counted
from dlio_benchmark.workloads.checkpoint import manifests
from dlio_benchmark.workloads.checkpoint.encoding import (
    encoding_for,
    encoding_of,
)
from dlio_benchmark.workloads.checkpoint.manifests import (
    Manifest,
    holds_checkpoint,
    require_whole,
    stored_names,
)
from dlio_benchmark.workloads.checkpoint.placement import Placement, require_encoding_memory
from dlio_benchmark.workloads.checkpoint.plan import Plan, checkpoint_order


@dataclass(frozen=True)
class RestorePoint:
    name: str
    manifest: Manifest | None  # None for a checkpoint that DLIO wrote
    from_scratch: bool = False  # for this rank
    host_bound: bool = False  # if some rank's part can be read only on its own host


class _Problem(NamedTuple):
    message: str
    file: str | None


@dataclass
class _Listing:
    """One folder's checkpoints by name, as one host sees them. One that has no manifest is in neither table."""

    manifests: dict[str, Manifest] = field(default_factory=dict)
    unusable: dict[str, _Problem] = field(default_factory=dict)

    @property
    def complete(self) -> set[str]:
        return {name for name, manifest in self.manifests.items() if manifest.complete}


def find_restore_points(context: RunContext, placement: Placement) -> list[RestorePoint]:
    """A collective. The reads go round the result.

    A plain run reads checkpoints in the order of their writing, as DLIO does, and fails on one that is not whole.
    With increments or tiers a read stands for a restart, which takes the newest that is whole.
    """
    count, versions = placement.versions.count, placement.versions
    own = [placement.folder.manifest(number) for number in range(count - versions.keep, count)]
    if not context.settings.checkpoints_are_plain:
        points = _newest_whole(context, placement, [manifest.name for manifest in own])
    elif own:
        points = [RestorePoint(manifest.name, manifest) for manifest in own]
    else:
        points = _first_in_order(context, placement.persistent.storage, placement.plan)
    if not own:
        require_encoding_memory(context, placement.plan, encoding_of(points[0].manifest), 1)
    recipes = {point.manifest.recipe for point in points if point.manifest}
    for recipe in recipes:
        warn_if_reducible(context, recipe)
    if len(recipes) > 1:
        context.warn("mixed_checkpoints", f"The checkpoints come from {len(recipes)} different runs.")
    return points


def _first_in_order(context: RunContext, storage: Storage, plan: Plan) -> list[RestorePoint]:
    """A collective. Rank 0 chooses, and each host confirms that it sees the same."""
    context.activity.enter(CHECKS)
    points = context.group.from_first(
        range(context.ranks),
        lambda: _choose(context, storage, plan),
        lambda points: [replace(point, manifest=point.manifest and point.manifest.without_hosts()) for point in points],
    )
    if context.leads_host and not context.is_root:
        context.run(lambda: _confirm(context, storage, points))
    context.group.barrier()
    context.run(lambda: _check_sizes(storage, points, plan, context.rank))
    return points


def _choose(context: RunContext, storage: Storage, plan: Plan) -> list[RestorePoint]:
    wanted = _reads_wanted(context.settings)
    with refusing():
        names = [name for name in stored_names(storage) if holds_checkpoint(storage, name)][:wanted]
    if len(names) < wanted:
        raise _too_few(context.settings, len(names), storage.locate())
    found = _whole_manifests(context, storage, names)
    for name in names:
        if name in found:
            _require_alike(context.settings, found[name], name, plan, storage.locate(name))
        elif encoding_for(context.settings.incremental, plan.engine).needs_manifest:
            raise InputError(
                "it has no manifest, and an engine reads only what it wrote. Write it first.", storage.locate(name)
            )
        elif not plan.subset:
            _require_no_other_files(storage, name, plan)
    return [RestorePoint(name, found.get(name)) for name in names]


def _whole_manifests(context: RunContext, storage: Storage, names: list[str]) -> dict[str, Manifest]:
    listing = _look_at(storage, names, context.activity)
    for problem in listing.unusable.values():
        raise CorruptError(problem.message, problem.file)
    for name, manifest in listing.manifests.items():
        require_whole(manifest, storage.locate(name))
    return listing.manifests


def _confirm(context: RunContext, storage: Storage, points: list[RestorePoint]) -> None:
    found = _whole_manifests(context, storage, [point.name for point in points])
    for point in points:
        here = found.get(point.name)
        if (here and here.recipe) != (point.manifest and point.manifest.recipe):
            raise CorruptError(
                "this host does not hold the checkpoint that rank 0 sees. Mount the same folder everywhere; "
                "with node-local folders, place the ranks as they were placed for writing.",
                storage.locate(point.name),
            )


def _require_no_other_files(storage: Storage, name: str, plan: Plan) -> None:
    stored = {file for file in storage.list(name) if file.endswith("_states.pt")}
    if extra := sorted(stored - plan.file_names(range(plan.ranks))):
        message = f"it holds {extra[0]}, so it was written with another model or rank count. Read it as it was written."
        raise InputError(message, storage.locate(name))


def _check_sizes(storage: Storage, points: list[RestorePoint], plan: Plan, rank: int) -> None:
    """With no manifest, only names and sizes can show that a checkpoint has another shape."""
    for name in (point.name for point in points if not point.manifest):
        for file in plan.files_of(rank):
            key = f"{name}/{file.name}"
            if (size_bytes := storage.size(key)) != file.size_bytes:
                found = "is missing" if size_bytes is None else f"has {size_bytes} bytes, not {file.size_bytes}"
                raise CorruptError(
                    f"the file {found}. It is damaged, or was written with another model or rank count.",
                    storage.locate(key),
                )


def _newest_whole(context: RunContext, placement: Placement, names: list[str]) -> list[RestorePoint]:
    """A collective. Only the newest run's checkpoints count. If `names` are given, only those are looked at."""
    where, wanted = placement.persistent.storage.locate(), _reads_wanted(context.settings)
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
        raise _too_few(context.settings, len(points), where)
    if skipped:
        context.warn(
            "restart_skipped", f"{skipped[0]} is not whole on every rank, so the restart took {points[0].name}."
        )
    return points


class _Survey:
    """What all hosts hold in both tiers. The first rank on each host looks."""

    def __init__(self, context: RunContext, placement: Placement) -> None:
        self._context, self._placement = context, placement

    def take(self, names: list[str]) -> None:
        """A collective."""
        group, placement = self._context.group, self._placement
        persistent = self._list(placement.persistent.storage, names)
        scratch = self._list_scratch(placement.scratch.storage, names) if placement.scratch else _Listing()
        runs = [_run_of(manifest) for listing in (persistent, scratch) for manifest in listing.manifests.values()]
        newest_run = group.combine(max(runs, default=("", "")), max)
        for tier, listing in zip(placement.tiers, (persistent, scratch), strict=False):
            listing.manifests = {name: each for name, each in listing.manifests.items() if _run_of(each) == newest_run}
            for name, manifest in listing.manifests.items():
                _require_alike(self._context.settings, manifest, name, placement.plan, tier.storage.locate(name))

        # That scratch is node-local says nothing of who can read the checkpoint folder.
        in_scratch = {name: replace(each, local_ranks=None) for name, each in scratch.manifests.items()}
        found = group.reduce(in_scratch, or_) | group.reduce(persistent.manifests, or_)
        self.manifests = group.from_first(
            range(group.size), lambda: found, lambda found: {name: each.without_hosts() for name, each in found.items()}
        )
        self.unusable_in_scratch = group.combine(scratch.unusable, or_)
        self._damaged = group.combine(persistent.unusable, or_)
        self._drained_here, self._whole_in_own_scratch = group.from_first(
            self._context.place.container.ranks, lambda: (persistent.complete, scratch.complete)
        )
        self._drained_everywhere = group.combine(self._drained_here, and_)

    def names_newest_first(self) -> list[str]:
        return sorted(self.manifests | self._damaged, key=lambda name: checkpoint_order(name) or (0, 0), reverse=True)

    def restore_point(self, name: str) -> RestorePoint | None:
        """A collective. None unless every rank can read its part from one tier or the other."""
        if problem := self._damaged.get(name):
            raise CorruptError(problem.message, problem.file)
        context, manifest = self._context, self.manifests[name]
        is_shared = manifest.local_ranks is None and name in self._drained_everywhere
        # A rank shift stands for hosts that were replaced, and whose scratch is gone with them.
        is_shifted = is_shared and context.settings.checkpoint.recovery_rank_shift
        from_scratch = not is_shifted and context.run(partial(self._is_in_scratch, manifest))
        has_no_part = not self._placement.encoding.own_keys(manifest, context.rank)
        can_read = from_scratch or has_no_part or name in self._drained_here
        if not context.group.combine(can_read, and_):
            return None
        return RestorePoint(name, manifest, from_scratch, host_bound=not is_shared)

    def _list(self, storage: Storage, names: list[str]) -> _Listing:
        if not self._context.leads_host:
            return _Listing()
        with refusing():
            return self._context.run(lambda: _look_at(storage, names or stored_names(storage), self._context.activity))

    def _list_scratch(self, storage: Storage, names: list[str]) -> _Listing:
        listing = self._list(storage, names)
        if not listing.manifests:
            return listing
        target = self._context.run(partial(true_location, self._placement.persistent.storage))
        for name, manifest in list(listing.manifests.items()):
            if manifest.drains_to != target:
                listing.unusable[name] = _Problem(f"it was written for {manifest.drains_to}, not {target}", name)
                del listing.manifests[name]
        return listing

    def _is_in_scratch(self, manifest: Manifest) -> bool:
        scratch, encoding = self._placement.scratch, self._placement.encoding
        if not scratch or manifest.name not in self._whole_in_own_scratch:
            return False
        return all(scratch.storage.size(key) is not None for key in encoding.needed_keys(manifest, self._context.rank))


def _run_of(manifest: Manifest) -> tuple[str, str]:
    return manifest.run_started_utc, manifest.recipe.seed


def _look_at(storage: Storage, names: Iterable[str], activity: Activity) -> _Listing:
    listing = _Listing()
    for name in names:
        try:
            if manifest := manifests.load(storage, name):
                listing.manifests[name] = manifest
            elif any(file.endswith(".delta") for file in storage.list(name)):
                message = "this increment's manifest is missing. Restore it, or write the checkpoints again."
                listing.unusable[name] = _Problem(message, storage.locate(f"{name}/{manifests.FILE_NAME}"))
        except CorruptError as error:
            listing.unusable[name] = _Problem(error.message, error.file)
        activity.advance()
    return listing


def _reads_wanted(settings: Settings) -> int:
    """How many different checkpoints."""
    reads = settings.checkpoint.num_checkpoints_read
    return min(reads, settings.run.keep_checkpoints or reads)


def _too_few(settings: Settings, found: int, where: str) -> InputError:
    return InputError(
        f"{counted(settings.checkpoint.num_checkpoints_read, 'read')} asked for, but the folder holds "
        f"{counted(found, 'checkpoint')}. Write more first, lower checkpoint.num_checkpoints_read, or go round "
        "them with run.keep_checkpoints.",
        where,
    )


def _require_alike(settings: Settings, found: Manifest, name: str, plan: Plan, where: str) -> None:
    if found.name != name:
        raise CorruptError(f"it holds {found.name}. It was copied or renamed; write it again.", where)
    if found.method != settings.incremental.method:
        raise InputError(f"it was written with incremental.method={found.method}. Read it as it was written.", where)
    if found.plan.engine != plan.engine:
        raise InputError(f"it was written with run.engine={found.plan.engine}. Read it as it was written.", where)
    is_restart = settings.run.restores_replicas and found.plan.has_same_state(plan)
    if not (is_restart or found.plan.has_same_files(plan) or encoding_of(found).can_reshard(found.plan, plan)):
        written, asked = flatten(asdict(found.plan)), flatten(asdict(plan))
        changes = "; ".join(
            f"{key} was {written[key]!s:.60}, and is now {asked[key]!s:.60}"
            for key in asked
            if written[key] != asked[key]
        )
        can_restart = found.plan.has_same_state(plan) and not plan.library and settings.checkpoints_are_plain
        remedy = "Read it as it was written" + (", or set run.restore=restart." if can_restart else ".")
        raise InputError(f"it was written with another model or rank count ({changes}). {remedy}", where)
