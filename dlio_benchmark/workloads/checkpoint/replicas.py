"""One rank's part in a restart, or in a model's load, in which several ranks may read the same bytes."""

from functools import partial
from operator import add
from typing import NamedTuple

from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.checkpoint.plan import File, Plan
from dlio_benchmark.workloads.checkpoint.read_plan import Extents, ReadPlan, size_of


class RankReads(NamedTuple):
    extents: Extents
    evicted: list[File]  # its share of the files that its host reads
    distinct_bytes: int  # that no earlier rank of its host reads
    skipped_bytes: int
    job_bytes: int  # that all ranks read


def reads_of_rank(context: RunContext, written: Plan, job: Plan) -> RankReads:
    """A collective."""
    group, ranks = context.group, context.place.host.ranks
    plan, place = ReadPlan(written, job, context.settings.run.restore), ranks.index(context.rank)
    extents = group.compute(partial(plan.extents, context.rank))
    own = group.compute(partial(plan.on_host, ranks)) if place == 0 else None
    host = group.from_first(ranks, lambda: own)
    assert host
    skipped_bytes, job_bytes = 0 if place else host.skipped_bytes, group.combine(size_of(extents), add)
    evicting = context.place.container.ranks  # a pod's mount may have a cache of its own
    evicted = host.files[evicting.index(context.rank) :: len(evicting)]
    return RankReads(extents, evicted, host.distinct_bytes[place], skipped_bytes, job_bytes)
