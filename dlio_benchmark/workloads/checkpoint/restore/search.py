"""The search for the checkpoints that a job reads."""

from dlio_benchmark.runtime.checks import warn_if_reducible
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.checkpoint.encoding.choice import encoding_of
from dlio_benchmark.workloads.checkpoint.placement.base import Placement
from dlio_benchmark.workloads.checkpoint.placement.memory import require_encoding_memory
from dlio_benchmark.workloads.checkpoint.restore.in_order import first_in_order
from dlio_benchmark.workloads.checkpoint.restore.listing import RestorePoint
from dlio_benchmark.workloads.checkpoint.restore.newest import newest_whole


def find_restore_points(context: RunContext, placement: Placement) -> list[RestorePoint]:
    """A collective. The reads go round the result.

    A plain run reads checkpoints in the order of their writing, as DLIO does, and fails on one that is not whole.
    With increments or tiers a read stands for a restart, which takes the newest that is whole.
    """
    count, versions = placement.versions.count, placement.versions
    own = [placement.folder.manifest(number) for number in range(count - versions.keep, count)]
    if not context.settings.checkpoints_are_plain:
        points = newest_whole(context, placement, [manifest.name for manifest in own])
    elif own:
        points = [RestorePoint(manifest.name, manifest) for manifest in own]
    else:
        points = first_in_order(context, placement.persistent.storage, placement.plan)
    if not own:
        require_encoding_memory(context, placement.plan, encoding_of(points[0].manifest), 1)
    recipes = {point.manifest.recipe for point in points if point.manifest}
    for recipe in recipes:
        warn_if_reducible(context, recipe)
    if len(recipes) > 1:
        context.warn("mixed_checkpoints", f"The checkpoints come from {len(recipes)} different runs.")
    return points
