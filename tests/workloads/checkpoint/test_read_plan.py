"""Which bytes each rank reads for a restart, or to serve the model."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, settings_of

from dlio_benchmark.config.schema import Parallelism
from dlio_benchmark.workloads.checkpoint.plan import Plan
from dlio_benchmark.workloads.checkpoint.read_plan import ReadPlan, restart_bytes_by_host, size_of

DENSE = settings_of("llama3_8b", TINY | {"model.num_layers": 5})[0].model
MIXTURE = replace(DENSE, transformer=replace(DENSE.transformer, num_experts=4))


def plan_of(model, tensor=1, pipeline=1, data=1, zero=0, expert=1):
    ways = Parallelism(tensor, 1 if zero == 3 else pipeline, None, zero, expert if model is MIXTURE else 1)
    data *= ways.expert
    return Plan(replace(model, parallelism=ways), ways.tensor * ways.pipeline * data, data)


ways = st.fixed_dictionaries(
    {name: st.integers(1, 3) for name in ("tensor", "pipeline", "data")}
    | {"zero": st.integers(0, 3), "expert": st.integers(1, 2)}
)


def files_of(plan):
    return [file for rank in range(plan.ranks) for file in plan.files_of(rank)]


@given(st.sampled_from([DENSE, MIXTURE]), ways, ways)
def test_a_job_of_any_shape_reads_every_byte_that_was_written(model, old, new):
    written, job = plan_of(model, **old), plan_of(model, **new)
    on_one_host = ReadPlan(written, job, "restart").on_host(range(job.ranks))
    assert sorted(on_one_host.files) == sorted(files_of(written))
    assert (sum(on_one_host.distinct_bytes), on_one_host.skipped_bytes) == (written.size_bytes, 0)


@given(ways, ways)
def test_a_rank_reads_as_much_as_it_holds(old, new):
    """What it holds is what it would save as the only replica of its part, with each sharded part divided."""
    written, job = plan_of(MIXTURE, **old), plan_of(MIXTURE, **new)
    reads = ReadPlan(written, job, "restart")
    for rank in range(job.ranks):
        held = sum(
            copies * share.size_bytes
            for part, copies in (("model", 1), ("optim", 3))
            for share in job._shares.held(rank, part)
        )
        assert size_of(reads.extents(rank)) == pytest.approx(held, rel=0.05)


@pytest.mark.parametrize(("zero", "weight_readers", "optimizer_readers"), [(0, 4, 4), (1, 4, 1), (2, 4, 1), (3, 1, 1)])
@pytest.mark.parametrize("pipeline", [1, 2])
def test_in_the_same_job_replicas_read_the_same_whole_files(zero, weight_readers, optimizer_readers, pipeline):
    plan = plan_of(DENSE, 2, pipeline, 4, zero)
    every = [ReadPlan(plan, plan, "restart").extents(rank) for rank in range(plan.ranks)]
    assert all(extents == [range(file.size_bytes)] for own in every for file, extents in own.items())
    assert Counter(file for own in every for file in own) == {
        file: optimizer_readers if "optim" in file.name else weight_readers for file in files_of(plan)
    }


@given(st.sampled_from([DENSE, MIXTURE]), ways, st.integers(1, 3))
def test_each_tensor_parallel_group_serves_all_the_weights_and_nothing_else(model, old, tensor):
    written = plan_of(model, **old)
    reads = ReadPlan(written, plan_of(model, tensor, 2, 2, 1), "serve")
    weights = [file for file in files_of(written) if "optim" not in file.name]
    for group in (range(tensor), range(3 * tensor, 4 * tensor)):
        seen = reads.on_host(group)
        assert (sorted(seen.files), seen.skipped_bytes) == (sorted(weights), 0)
        assert size_of(reads.extents(group[-1])) == pytest.approx(sum(seen.distinct_bytes) / tensor, rel=0.1)


@given(st.sampled_from([DENSE, MIXTURE]), ways, st.integers(1, 4))
def test_the_quick_sum_for_a_plan_is_that_of_the_ranks_extents(model, shape, hosts):
    plan = plan_of(model, **shape)
    reads, hosts = ReadPlan(plan, plan, "restart"), min(hosts, plan.ranks)
    slowly = [sum(reads.on_host(range(host, plan.ranks, hosts)).distinct_bytes) for host in range(hosts)]
    assert restart_bytes_by_host(plan, hosts, shares_cache=True) == pytest.approx(slowly, rel=0.02)
