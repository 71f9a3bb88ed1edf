"""The statistics, on checkpoint times that a real disk gave with nothing changed."""

import json
import math
import random
from collections import Counter
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SAMPLES

from dlio_benchmark.analysis.verdict import Goal, drifting_estimate, judge, paired_estimate
from dlio_benchmark.experiments.ab import is_decided, orders

RECORDED = json.loads((SAMPLES / "noisy-disk.json").read_text())
RATES = {name: [1 / milliseconds for milliseconds in RECORDED[name]] for name in ("idle", "loaded")}
TRIALS = 400


def replay_ab(series, factor, most_pairs, metrics):
    """The share of each verdict, and the median number of pairs. A pair is two neighbouring values."""
    rates, outcomes = RATES[series], []
    for seed in range(TRIALS):
        chance = random.Random(seed)
        start, pairs = chance.randrange(len(rates) - 2 * most_pairs), []
        for at, order in zip(range(start, start + 2 * most_pairs, 2), orders(chance), strict=False):
            values = dict(zip(order, rates[at : at + 2], strict=True))
            pairs.append((values["a"], factor * values["b"]))
            if is_decided(found := judge(paired_estimate(pairs, metrics), Goal(5)), Goal(5)):
                break
        outcomes.append((found.verdict, len(pairs)))
    return shares(verdict for verdict, _ in outcomes), median(count for _, count in outcomes)


def shares(verdicts):
    counts = Counter(verdicts)
    counts["alarm"], total = counts["regressed"] + counts["improved"], counts.total()
    return Counter({verdict: count / total for verdict, count in counts.items()})


def runs_of(rates, start, count, factor=1):
    return [[factor * rate for rate in rates[at : at + 10]] for at in range(start, start + 10 * count, 10)]


def replay_compare(rates, runs, factor=1, threshold=5, adjacent=True, gate=False):
    """A run is ten values. A gate looks after each new run, and stops at its first answer."""
    chance, verdicts = random.Random(runs), []
    for _ in range(TRIALS):
        first, second = (chance.randrange(len(rates) - 20 * runs) for _ in range(2))
        base, new = (
            runs_of(rates, first, runs),
            runs_of(rates, (first if adjacent else second) + 10 * runs, runs, factor),
        )
        for count in range(1 if gate else runs, runs + 1):
            verdict = judge(drifting_estimate([base], [new[:count]]), Goal(threshold)).verdict
            if verdict != "inconclusive":
                break
        verdicts.append(verdict)
    return shares(verdicts)


@pytest.mark.slow
def test_ab_raises_few_false_alarms():
    idle, _ = replay_ab("idle", 1, 100, 1)
    loaded, _ = replay_ab("loaded", 1, 150, 1)
    assert idle["alarm"] <= 0.05 and loaded["alarm"] <= 0.05 and idle["unchanged"] >= 0.9


@pytest.mark.parametrize("metrics", [1, 2])
def test_ab_finds_a_drop(metrics):
    idle, pairs = replay_ab("idle", 0.9, 150, metrics)
    loaded, _ = replay_ab("loaded", 0.8, 150, metrics)
    assert idle["regressed"] >= 0.95 and pairs <= 20 and loaded["regressed"] >= 0.9


def test_ab_goes_on_while_a_gain_may_yet_be_established():
    found, _ = replay_ab("idle", 1.2, 100, 1)
    assert found["improved"] >= 0.95


def test_going_first_or_second_favours_neither_side():
    for seed in range(200):
        chance, pairs = random.Random(seed), []
        for _, order in zip(range(20), orders(chance), strict=False):
            values = dict(zip(order, (chance.gauss(1, 0.001), chance.gauss(2, 0.001)), strict=True))
            pairs.append((values["a"], values["b"]))
            assert judge(paired_estimate(pairs), Goal(5)).verdict == "inconclusive"


@pytest.mark.slow
@pytest.mark.parametrize("gate", [False, True], ids=["compare", "gate"])
@pytest.mark.parametrize("runs", [1, 3, 5])
def test_drift_is_not_taken_for_a_change(runs, gate):
    for rates in RATES.values():
        near, far = (replay_compare(rates, runs, adjacent=adjacent, gate=gate)["alarm"] for adjacent in (True, False))
        assert near <= 0.025 and far <= 0.05
    found = replay_compare(RATES["idle"], runs, 1 / 3, gate=gate)
    assert found["regressed"] >= 0.95


@pytest.mark.parametrize("gate", [False, True], ids=["compare", "gate"])
@pytest.mark.parametrize("runs", [1, 3, 5])
def test_a_steady_device_gets_a_tight_verdict(runs, gate):
    chance = random.Random(0)
    steady = [chance.gauss(1, 0.01) for _ in range(2000)]
    assert replay_compare(steady, runs, 0.85, gate=gate)["regressed"] >= 0.95
    assert replay_compare(steady, runs, threshold=10, gate=gate)["unchanged"] >= 0.95


def test_runs_on_several_days_narrow_the_interval_and_those_of_one_sitting_do_not():
    runs = [runs_of(RATES["idle"], start, 1)[0] for start in range(0, 800, 40)]
    one, together = (drifting_estimate([runs[:count]], [runs[10 : 10 + count]]).half_width for count in (1, 10))
    spread = drifting_estimate(*([[run] for run in runs[side::2]] for side in (0, 1))).half_width
    assert spread < together / 3 and together > one / 2


def test_a_chains_own_pattern_is_not_taken_for_noise():
    chance = random.Random(0)
    base, new = ([[[scale * rate * chance.gauss(1, 0.01) for rate in [1] + [10] * 9]]] for scale in (1, 0.85))
    assert judge(drifting_estimate(base, new, patterned=True), Goal(5)).verdict == "regressed"
    assert judge(drifting_estimate(base, new), Goal(5)).verdict == "inconclusive"


samples = st.lists(st.floats(1, 3), min_size=3, max_size=6)


@given(samples, samples, st.floats(0.01, 100), st.floats(1, 60), st.booleans())
def test_a_verdict_never_contradicts_its_interval(base, new, factor, threshold, higher_is_better):
    estimate = drifting_estimate([[base]], [[[factor * sample for sample in new]]])
    found = judge(estimate, Goal(threshold, higher_is_better))
    worst, best = found.interval_percent if higher_is_better else (-end for end in reversed(found.interval_percent))
    assert math.isfinite(found.detectable_percent) and (found.more_samples > 0) == (found.verdict == "inconclusive")
    expected = {"regressed": best < 0, "improved": worst > 0, "unchanged": worst > -threshold}
    assert expected.get(found.verdict, worst <= -threshold)
