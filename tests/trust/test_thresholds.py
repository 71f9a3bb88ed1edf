"""Each threshold of the rules, the limit and the symptoms, from both sides."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulated_mpi import cluster_of, tally_of
from support import TESTS

from dlio_benchmark.measure.statscounter import CounterSample, LinkLoad
from dlio_benchmark.results.schema.phases import HostTransfers, Phase, Timeline, TransferSpan
from dlio_benchmark.results.schema.probes import BandwidthPhase
from dlio_benchmark.runtime.cold import small_data
from dlio_benchmark.trust import symptoms
from dlio_benchmark.trust.levels import trust_table
from dlio_benchmark.trust.rules import RULES, Evidence, judge

KIB, MIB, GIB = 2**10, 2**20, 2**30


def judged(kind="read", seen=1.0, size=GIB, calls=1, seconds=1.0, cpu=0.0, phase=None, totals=(), sample=None, **facts):
    """One span on one host with 8 CPUs and one thread. `seen` is the share of its bytes that the counters saw."""
    tally = tally_of(0, 0, seconds, size_bytes=size)
    tally.hosts[0] = replace(tally.hosts[0], calls=calls, cpu_seconds=cpu * seconds, program_cpu_seconds=0)
    tally.counter_samples[0] = CounterSample(size_bytes=round(seen * size))._replace(**sample or {})
    tally.totals.update(dict(totals))
    phase = Phase(io_calls=calls, **phase or {})
    notices = judge(phase, [tally], cluster_of([0]), Evidence("span", kind, **facts))
    return phase, [notice.code for notice in notices]


def link(share, line=None):
    return {"link": LinkLoad("eth0", round(share * GIB), round(share * GIB), line)}


PROVED, COVERED, UNSEEN = "proved", "unproved (other_traffic)", "unproved (unwitnessed)"
HIDDEN, CACHED = "refuted (hidden_cache)", "refuted (cached_reads)"
RANDOM = {"is_random_and_buffered": True, "calls": 1000, "phase": {"cached_fraction": 0.0}}
ON_DISK = {"sample": {"is_disk": True}}
BLIND = {"seen": 0, "sample": {"counts": False, "unavailable_reason": "none counts"}}


@pytest.mark.parametrize(
    ("facts", "trust"),
    [
        ({"seen": 0.951}, PROVED),
        ({"seen": 0.949}, HIDDEN),
        ({"seen": 0.949, "kind": "write"}, "refuted (held_back)"),
        ({"seen": 0.949, "kind": "write", "unsynced": "so"}, "refuted (fsync_off)"),
        ({"kind": "write", "unsynced": "so"}, "unproved (fsync_off)"),
        ({"seen": 0, "unchecked": "so"}, "refuted (hidden_cache, unverified)"),
        ({"seen": 0.949, "is_reducible": True}, "unproved (reducible_payload)"),
        ({"seen": 0.851, "sample": {"lag_seconds": 0.1}}, UNSEEN),
        ({"seen": 0.849, "sample": {"lag_seconds": 0.1}}, HIDDEN),
        ({"seen": 1.5}, PROVED),
        ({"seen": 1.502}, COVERED),
        ({"seen": 4.5, "kind": "write", "sample": {"copies": 3}}, PROVED),
        ({"seen": 2.99, "calls": GIB // (4 * KIB)}, PROVED),
        ({"seen": 3.01, "calls": GIB // (4 * KIB)}, COVERED),
        ({"seen": 2.5, "size": MIB}, PROVED),
        ({"seen": 2.52, "size": MIB}, COVERED),
        ({"seen": 1.2, "sample": {"other_bytes": 0.249 * GIB}}, PROVED),
        ({"seen": 1.2, "sample": {"other_bytes": 0.251 * GIB}}, COVERED),
        (BLIND, UNSEEN),
        (BLIND | {"other_host": True}, PROVED),
        ({"seen": 9, "other_host": True}, PROVED),
        ({"seen": 0.5, "other_host": True}, HIDDEN),
        ({"kind": "write", "other_host": False}, "unproved (held_back)"),
        ({"other_host": False}, PROVED),
        ({"other_host": True, "unchecked": "so"}, "unproved (unverified)"),
        ({"phase": {"cached_fraction": 0.0099}}, PROVED),
        ({"phase": {"cached_fraction": 0.0101}}, CACHED),
        (RANDOM | {"sample": {"read_requests": 901}}, PROVED),
        (RANDOM | {"sample": {"read_requests": 899}}, CACHED),
        (RANDOM, "unproved (cache_unknown)"),
        ({"seen": 0.5, "totals": {"probed_bytes": 1000, "hole_bytes": 49}}, HIDDEN),
        ({"seen": 0.5, "totals": {"probed_bytes": 1000, "hole_bytes": 51}}, "refuted (holes)"),
        ({"totals": {"probed_bytes": 1000, "hole_bytes": 500}}, PROVED),  # a server sends them as zeros
        (ON_DISK | {"totals": {"probed_bytes": 2 * GIB, "hole_bytes": 1.049 * GIB}}, PROVED),  # outside what was read
        (ON_DISK | {"totals": {"probed_bytes": 2 * GIB, "hole_bytes": 1.051 * GIB}}, "refuted (holes)"),
        (ON_DISK | {"totals": {"probed_bytes": GIB, "hole_bytes": GIB}}, "refuted (holes)"),
        ({"counted_share": 0.501}, PROVED),
        ({"counted_share": 0.499}, "unproved (io_uncounted)"),
        ({"counted_share": 0.901, "reader_ratio": 2}, PROVED),
        ({"counted_share": 0.899, "reader_ratio": 1.099}, PROVED),
        ({"counted_share": 0.899, "reader_ratio": 1.101}, "refuted (io_uncounted)"),
        ({"kind": "change", "calls": GIB // 16, "sample": link(1)}, PROVED),
        ({"kind": "change", "calls": GIB // 16, "sample": link(0.99)}, "unproved (cached_metadata)"),
        ({"kind": "change", "sample": link(1) | {"other_link_bytes": GIB}}, "unproved (cached_metadata)"),
        ({"kind": "change", "sample": link(1) | {"counts": False}}, "unproved (cached_metadata)"),
        ({"kind": "change", "other_host": True}, PROVED),
        ({"kind": "look-up", "sample": link(1), "on_makers_host": True}, "unproved (cached_metadata)"),
    ],
)
def test_trust(facts, trust):
    assert str(judged(**facts)[0].trust) == trust


@given(
    kind=st.sampled_from(["write", "read", "change", "look-up"]),
    seen=st.sampled_from([0, 0.5, 0.96, 1, 1.4, 9]),
    sample=st.fixed_dictionaries(
        {"counts": st.booleans(), "other_bytes": st.sampled_from([0, GIB]), "lag_seconds": st.sampled_from([0, 1])}
    ),
    other_host=st.sampled_from([None, True, False]),
    is_reducible=st.booleans(),
)
def test_nothing_is_proved_without_a_proof_and_no_blind_counter_refutes(kind, seen, sample, other_host, is_reducible):
    sample = sample | {"unavailable_reason": "" if sample["counts"] else "none counts"}
    phase, codes = judged(kind, seen, sample=sample, other_host=other_host, is_reducible=is_reducible)
    assert phase.trust.proofs if phase.trust.level == "proved" else phase.trust.reasons
    assert set(phase.trust.reasons) <= set(codes)
    assert sample["counts"] or (phase.trust.level != "refuted" and "counters" not in phase.trust.proofs)


def test_the_manual_has_each_rule_in_its_order():
    rows = re.findall(r"(?m)^\|.*\| `(refuted|unproved)` \| `(\w+)` \|$", (TESTS.parent / "docs/trust.md").read_text())
    assert rows == [(rule.level, rule.code) for rule in RULES]


def cpus(busy, program=0.0):
    return {"busy_cpu_seconds": busy, "program_cpu_seconds": program, "all_cpu_seconds": 1}


@pytest.mark.parametrize(
    ("facts", "limit"),
    [
        ({"sample": link(1, GIB / 0.849)}, "storage"),
        ({"sample": link(1, GIB / 0.851)}, "client_link"),
        ({"sample": link(1)}, "unknown"),
        ({"sample": link(0.501, 9 * GIB)}, "storage"),
        ({"sample": link(0.499, 9 * GIB)}, "unknown"),
        ({"cpu": 0.849}, "storage"),
        ({"cpu": 0.851}, "client_cpu"),
        ({"sample": cpus(0.949)}, "storage"),
        ({"sample": cpus(0.951)}, "unknown"),  # the job itself needed little
        ({"sample": cpus(1), "seconds": 0.499}, "storage"),
        ({"sample": cpus(1), "seconds": 0.501}, "unknown"),
        (BLIND, "unknown"),
    ],
)
def test_the_limit(facts, limit):
    assert judged(**facts)[0].limit == limit


@pytest.mark.parametrize(
    ("facts", "codes"),
    [
        ({"sample": cpus(0.5, 0.249)}, []),
        ({"sample": cpus(0.5, 0.251)}, ["other_cpu_load"]),
        ({"seen": 1.3, "sample": {"other_bytes": 0.249 * GIB}}, []),
        ({"seen": 1.3, "sample": {"other_bytes": 0.251 * GIB}}, ["other_traffic"]),
        ({"size": MIB, "seen": 20, "other_host": True, "sample": {"other_bytes": 15.9 * MIB}}, []),
        ({"size": MIB, "seen": 20, "other_host": True, "sample": {"other_bytes": 16.1 * MIB}}, ["other_traffic"]),
        ({"seen": 3, "other_host": True, "sample": link(3)}, []),  # the client's own read-ahead
    ],
)
def test_other_work(facts, codes):
    assert judged(**facts)[1] == codes


def has_step(rates, seconds=1.0, **span):
    spans = [TransferSpan(bytes=rate * seconds, duration_seconds=seconds, **span) for rate in rates]
    phase = BandwidthPhase(durations_seconds=[seconds] * len(spans), aggregate_gib_per_second=1, iterations=spans)
    return bool(symptoms.rate_step("write", phase))


@pytest.mark.parametrize(
    ("rates", "is_step"),
    [
        ([1.81] * 3 + [1] * 3, True),
        ([1.79] * 3 + [1] * 3, False),
        ([9] * 4 + [1] * 2, False),  # two stalls
        ([9, 1.26, 9, 1, 1, 1], True),
        ([9, 1.24, 9, 1, 1, 1], False),
        ([9, 1, 9, 9, 9] + [1] * 5, True),  # one stray in five
        ([9, 1, 9, 9] + [1] * 4, False),
    ],
)
def test_steps_between_spans(rates, is_step):
    assert has_step(rates) == is_step


def test_spans_must_be_long_enough_to_step():
    assert [has_step([9] * 3 + [1] * 3, seconds) for seconds in (0.099, 0.101)] == [False, True]


@pytest.mark.parametrize(
    ("slice_seconds", "fast_slices", "is_step"), [(0.025, 80, True), (0.0249, 80, False), (1, 12, True), (1, 9, False)]
)
def test_a_step_within_a_span_must_last(slice_seconds, fast_slices, is_step):
    timeline = Timeline(slice_seconds, [900] * fast_slices + [100] * fast_slices)
    assert has_step([1], fastest_rank_seconds=99, witness_timeline=timeline) == is_step


def test_writes_that_fill_the_clients_buffers_are_no_step():
    calls, flat = Timeline(1, [900] * 20 + [100] * 20), Timeline(1, [500] * 40)
    assert not has_step([1], fastest_rank_seconds=40, timeline=calls, witness_timeline=flat)
    assert not has_step([1], fastest_rank_seconds=40, timeline=calls)


@pytest.mark.parametrize(
    ("usual_seconds", "last_seconds", "is_slow"),
    [(1, 1.49, False), (1, 1.51, True), (0.1, 0.199, False), (0.1, 0.201, True)],
)
def test_a_slow_host(usual_seconds, last_seconds, is_slow):
    hosts = [
        HostTransfers(host="h", ranks=1, seconds=seconds, cpu_fraction=0, bytes=GIB, gib_per_second=1)
        for seconds in (usual_seconds, usual_seconds, last_seconds)
    ]
    assert bool(symptoms.slow_host("write", Phase(hosts=hosts))) == is_slow


def test_data_that_a_cache_could_hold():
    assert [bool(small_data(cluster_of([0]), [round(times * GIB)])) for times in (2.99, 3.01)] == [True, False]


def test_a_result_names_16_devices_and_the_terminal_3():
    phase, _ = judged(sample={"devices": tuple(f"d{number:02}" for number in range(20))})
    assert len(phase.witness.devices) == 16 and trust_table({"read": phase}, True).endswith("seen on d00, d01, d02")


@pytest.mark.parametrize(("count", "splits"), [(199, 194), (200, 98)])
def test_a_long_series_is_split_at_fewer_places(monkeypatch, count, splits):
    sides = []
    monkeypatch.setattr(symptoms, "median", lambda rates: sides.append(len(rates)) or 1)
    assert symptoms.find_step([1] * count, 3) is None and len(sides) == 4 * splits
