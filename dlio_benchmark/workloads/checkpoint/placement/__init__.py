"""Where a checkpoint goes. Only a run with tiers loads their code."""

from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.checkpoint.placement.base import Placement, Untiered
from dlio_benchmark.workloads.checkpoint.plan import Names, Plan


def placement_for(context: RunContext, plan: Plan, names: Names) -> Placement:
    if context.settings.tiering.is_on:
        from dlio_benchmark.workloads.checkpoint.placement.tiered import Tiered

        return Tiered(context, plan, names)
    return Untiered(context, plan, names)
