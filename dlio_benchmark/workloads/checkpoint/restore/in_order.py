"""The choice of a plain read-only job: the folder's first checkpoints, ours or DLIO's."""

from dlio_benchmark.activity import CHECKS
from dlio_benchmark.errors import CorruptError, InputError, refusing
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.checkpoint.manifests import Manifest, require_whole
from dlio_benchmark.workloads.checkpoint.plan import Plan
from dlio_benchmark.workloads.checkpoint.restore.listing import (
    RestorePoint,
    look_at,
    reads_wanted,
    require_alike,
    too_few,
)
from dlio_benchmark.workloads.checkpoint.stored import holds_checkpoint, stored_names


def first_in_order(context: RunContext, storage: Storage, plan: Plan) -> list[RestorePoint]:
    """A collective. Rank 0 chooses, and each host confirms that it sees the same."""
    context.activity.enter(CHECKS)
    points = context.group.from_root(lambda: _choose(context, storage, plan))
    if context.leads_host and not context.is_root:
        context.run(lambda: _confirm(context, storage, points))
    context.group.barrier()
    context.run(lambda: _check_sizes(storage, points, plan, context.rank))
    return points


def _choose(context: RunContext, storage: Storage, plan: Plan) -> list[RestorePoint]:
    wanted = reads_wanted(context.settings)
    with refusing():
        names = [name for name in stored_names(storage) if holds_checkpoint(storage, name)][:wanted]
    if len(names) < wanted:
        raise too_few(context.settings, len(names), storage.locate())
    found = _whole_manifests(context, storage, names)
    for name in names:
        if name in found:
            require_alike(context.settings, found[name], name, plan, storage.locate(name))
        elif plan.engine != "stream":
            raise InputError(
                "it has no manifest, and an engine reads only what it wrote. Write it first.", storage.locate(name)
            )
        elif not plan.subset:
            _require_no_other_files(storage, name, plan)
    return [RestorePoint(name, found.get(name)) for name in names]


def _whole_manifests(context: RunContext, storage: Storage, names: list[str]) -> dict[str, Manifest]:
    listing = look_at(storage, names, context.activity)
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
