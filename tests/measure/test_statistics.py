import pickle
import random
import struct
from functools import reduce
from operator import add

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.machine import describe_lustre_layout
from dlio_benchmark.measure.histogram import Histogram, Timeline
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.mpi.cluster import Cluster, Host, merge_hosts
from dlio_benchmark.mpi.tree import FAN_OUT, children_of
from dlio_benchmark.results import symptoms
from dlio_benchmark.results.figures import transfer_figures
from dlio_benchmark.runtime.rank_shift import shifted_readers

GIB = 2**30


def tally_of(rank, host, seconds, started=0.0, size_bytes=GIB):
    watch = Stopwatch(1)
    watch.meters[0].record(watch.started, watch.started + seconds, size_bytes)
    watch.started, watch.ended = started, started + seconds
    return watch.tally(rank, host)


def cluster_of(host_of_rank):
    sightings = [
        {(f"h{h}", ""): Host(f"h{h}", (r,), 8, GIB, frozenset({0}), 8, "")} for r, h in enumerate(host_of_rank)
    ]
    return Cluster(reduce(merge_hosts, sightings))


@given(st.lists(st.floats(1e-7, 1e3), min_size=1, max_size=200), st.integers(0, 200), st.sampled_from([50, 90, 99]))
def test_merged_percentiles_are_close_to_exact_ones(values, cut, percent):
    parts = Histogram(), Histogram()
    parts[0].add(np.array(values[:cut]))
    parts[1].add(np.array(values[cut:]))
    merged = add(*parts)
    assert merged.percentile(percent) == pytest.approx(np.percentile(values, percent, method="inverted_cdf"), rel=0.011)
    assert (merged.count, merged.most) == (len(values), max(values))


@given(st.lists(st.floats(0, 1e4), min_size=1, max_size=30))
def test_timelines_merge_as_if_recorded_together(moments):
    together, apart = Timeline(), [Timeline() for _ in moments]
    together.add(np.array(moments), np.ones(len(moments)))
    for timeline, moment in zip(apart, moments, strict=True):
        timeline.add(np.array([moment]), np.ones(1))
    assert reduce(add, apart).as_json() == together.as_json()
    assert sum(together.as_json()["bytes"]) == len(moments)


def test_both_means_stand_side_by_side():
    figures = transfer_figures([tally_of(0, 0, 1), tally_of(0, 0, 9)], cluster_of([0]), Tuning(1, 1, 1), "checkpoints")
    assert figures["rate_mean_gib_per_second"] == pytest.approx((1 + 1 / 9) / 2)
    assert figures["aggregate_gib_per_second"] == pytest.approx(0.2)


def test_a_late_start_counts_but_another_hosts_clock_does_not():
    assert (tally_of(0, 0, 1) + tally_of(1, 0, 1, started=0.5) + tally_of(2, 1, 1, started=9999)).seconds == 1.5


@pytest.mark.parametrize("ranks", [1024, pytest.param(16384, marks=pytest.mark.slow)])
def test_gathering_at_scale(ranks):
    hosts, slow, received = ranks // 8, ranks - 3, {}
    generator = random.Random(1)

    def gather(rank):
        own = tally_of(rank, rank % hosts, 30 if rank == slow else generator.uniform(9, 10))
        below = [gather(child) for child in children_of(rank, ranks)]
        received[rank] = [len(pickle.dumps(tally)) for tally in below] if rank == 0 else below and [0] * len(below)
        return reduce(add, below, own)

    total = gather(0)
    figures = transfer_figures([total], cluster_of([rank % hosts for rank in range(ranks)]), Tuning(1, 1, 1), "spans")
    assert len(received) == ranks and max(map(len, received.values())) <= FAN_OUT
    assert sum(received[0]) < 1_200_000 and len(pickle.dumps(total)) < 80 * hosts + 4000
    assert (figures["durations_seconds"], figures["aggregate_gib_per_second"]) == ([30], ranks / 30)
    assert (figures["spans"][0]["slowest_rank"], figures["spans"][0]["slowest_host"]) == (slow, f"h{slow % hosts}")
    assert [host["ranks"] for host in figures["hosts"]] == [8] * hosts
    assert f"h{slow % hosts} " in symptoms.slow_host("write", figures["hosts"])[0].message


@pytest.mark.parametrize(
    ("rates", "position"),
    [
        ([11.3, 11.5, 11.7, 11.6, 10.4, 2.1, 2.0, 2.2, 2.1, 2.1], 5),
        ([2, 2.1, 2, 9, 9.5], 3),
        ([10, 11, 9, 10, 12, 9, 10, 11], None),
        ([10, 10, 10, 2, 10, 10, 10, 10], None),
        ([10, 2, 10, 2, 10, 2, 10, 2], None),
        ([10, 2], None),
    ],
)
def test_steps_are_told_from_noise(rates, position):
    step = symptoms.find_step(rates)
    assert (step and step.position) == position


def test_a_step_within_one_long_write_is_found():
    timeline = {"bin_seconds": 1, "bytes": [100] * 20 + [20] * 30}
    span = {"bytes": 2600, "duration_seconds": 50, "fastest_rank_seconds": 50, "timeline": timeline}
    assert "20 s into the first" in symptoms.rate_step("write", [span])[0].message
    assert not symptoms.rate_step("write", [span | {"fastest_rank_seconds": 20}])  # some ranks had merely finished


@given(st.lists(st.integers(0, 4), min_size=2, max_size=24).filter(lambda hosts: len(set(hosts)) > 1), st.randoms())
def test_shifted_readers_are_on_other_hosts(writers, generator):
    reader_of, notices = shifted_readers(writers, writers)
    balanced = 2 * max(map(writers.count, writers)) <= len(writers)
    assert all(writers[reader] != host for reader, host in zip(reader_of, writers, strict=True))
    assert (sorted(reader_of) == list(range(len(writers)))) == balanced == (not notices)
    moved = generator.sample(writers, len(writers))
    assert all(moved[reader] != host for reader, host in zip(shifted_readers(writers, moved)[0], writers, strict=True))


def test_lustre_striping_is_decoded():
    layout = struct.pack("<II16xIhH", 0x0BD10BD0, 1, 4 << 20, -1, 0)
    assert describe_lustre_layout(layout) == "stripe_count=-1 stripe_size=4194304"
