import struct
from functools import reduce
from operator import add

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulated_mpi import cluster_of, log_of, tally_of

from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.machine import describe_lustre_layout
from dlio_benchmark.measure.histogram import ByteSlices, Histogram
from dlio_benchmark.results.figures import transfer_phase
from dlio_benchmark.results.schema import phases
from dlio_benchmark.results.schema.probes import BandwidthPhase
from dlio_benchmark.trust import symptoms
from dlio_benchmark.trust.other_host import shifted_readers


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
    together, apart = ByteSlices(), [ByteSlices() for _ in moments]
    together.add(np.array(moments), np.ones(len(moments)))
    for timeline, moment in zip(apart, moments, strict=True):
        timeline.add(np.array([moment]), np.ones(1))
    merged = reduce(add, apart)
    assert (merged.bin_seconds, merged.bytes_by_slice()) == (together.bin_seconds, together.bytes_by_slice())
    assert sum(together.bytes_by_slice()) == len(moments)


def test_both_means_stand_side_by_side():
    phase = transfer_phase(
        BandwidthPhase, log_of(tally_of(0, 0, 1), tally_of(0, 0, 9)), cluster_of([0]), Tuning(1, 1, 1)
    )
    assert phase.rate_mean_gib_per_second == pytest.approx((1 + 1 / 9) / 2)
    assert phase.aggregate_gib_per_second == pytest.approx(0.2) == phase.hosts[0].gib_per_second


def test_a_late_start_counts_but_another_hosts_clock_does_not():
    assert (tally_of(0, 0, 1) + tally_of(1, 0, 1, started=0.5) + tally_of(2, 1, 1, started=9999)).seconds == 1.5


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
    def notices(fastest_rank_seconds):
        timeline = phases.Timeline(1, [100] * 20 + [20] * 30)
        span = phases.TransferSpan(
            bytes=2600, duration_seconds=50, fastest_rank_seconds=fastest_rank_seconds, witness_timeline=timeline
        )
        phase = BandwidthPhase(durations_seconds=[50], aggregate_gib_per_second=1, iterations=[span])
        return symptoms.rate_step("write", phase)

    assert "20 s into the first" in notices(50)[0].message
    assert not notices(20)  # some ranks had merely finished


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
