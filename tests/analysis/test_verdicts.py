"""The statistics, on checkpoint times that a real disk gave with nothing changed."""

import json
import math
import random
from collections import Counter
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st
from replays import RecordedStorage, run_of
from support import PUBLIC_DATA, SAMPLES

from dlio_benchmark.analysis.compare import CompareOptions, compare, judge_pairs
from dlio_benchmark.analysis.estimates import drifting_estimate
from dlio_benchmark.analysis.outlook import outlooks
from dlio_benchmark.analysis.verdict import Goal, judge, judge_stalls
from dlio_benchmark.experiments.ab import orders

RECORDED = json.loads((SAMPLES / "noisy-disk.json").read_text())
RATES = {name: [1 / milliseconds for milliseconds in RECORDED[name]] for name in ("idle", "loaded")}
TRIALS = 400
DAY = 86400
WORST_FIRST = ["regressed", "inconclusive", "improved", "unchanged"]


def stall(chance, share, lengths=(1.4, 3)):
    return chance.uniform(*lengths) if share and chance.random() < share else 1


def steady(chance, count, factor=1, stalling=0.03, noise=0.02, lengths=(1.4, 3)):
    return [factor * chance.gauss(1, noise) / stall(chance, stalling, lengths) for _ in range(count)]


def in_tens(rates):
    return [rates[at : at + 10] for at in range(0, len(rates), 10)]


def verdict_of(base, new, gate=False, reads=None, apart=100):
    """Each side is the rates of each of its runs. A gate is offered no more runs than the new side has."""
    runs = [run_of(apart * at, write, reads and reads()) for at, write in enumerate(base + new)]
    if gate:
        return RecordedStorage(runs[len(base) :]).gate(runs[: len(base)])[0].verdict
    return compare(runs[: len(base)], runs[len(base) :], CompareOptions()).verdict


def replay_steady(gate=False, trials=TRIALS, before=None, **after):
    """The reads are judged too, and do not change."""
    chance = random.Random(0)

    def side(**changes):
        return in_tens(steady(chance, 30, **changes))

    return shares(
        verdict_of(side(**before or {}), side(**after), gate, lambda: steady(chance, 10)) for _ in range(trials)
    )


def replay_disk(rates, runs, factor=1, adjacent=True, gate=False):
    chance, verdicts = random.Random(runs), []
    for _ in range(TRIALS):
        first, second = (chance.randrange(len(rates) - 20 * runs) for _ in range(2))
        new = [factor * rate for rate in rates[(first if adjacent else second) + 10 * runs :][: 10 * runs]]
        verdicts.append(verdict_of(in_tens(rates[first:][: 10 * runs]), in_tens(new), gate))
    return shares(verdicts)


def replay_days(every_series, factor):
    """Seven days against the next seven, with one sample a day."""
    weeks = (rates[at : at + 14] for rates in every_series for at in range(0, len(rates) - 14, 5))
    return shares(
        verdict_of([[rate] for rate in days[:7]], [[factor * rate] for rate in days[7:]], apart=DAY) for days in weeks
    )


def replay_ab(rates, factor, most_pairs, metrics=1, stalling=0, trials=TRIALS):
    """The share of each verdict, and the median number of pairs. A pair is two neighbouring values."""
    outcomes = []
    for seed in range(trials):
        chance = random.Random(seed)
        start, pairs = chance.randrange(len(rates) - 2 * most_pairs), []
        for at, order in zip(range(start, start + 2 * most_pairs, 2), orders(chance), strict=False):
            values = dict(zip(order, rates[at : at + 2], strict=True))
            pairs.append((values["a"], factor * values["b"] / stall(chance, stalling)))
            level, (a, b) = judge_pairs(pairs, Goal(5), metrics)
            found = [level, *([judge_stalls(a.stalls, b.stalls, 5, is_paired=True)] if a.stalls else [])]
            verdict = min((each.verdict for each in found), key=WORST_FIRST.index)
            if verdict == "regressed" or all(each.is_decided for each in found):
                break
        outcomes.append((verdict, len(pairs)))
    return shares(verdict for verdict, _ in outcomes), median(count for _, count in outcomes)


def shares(verdicts):
    counts = Counter(verdicts)
    counts["alarm"], total = counts["regressed"] + counts["improved"], counts.total()
    return Counter({verdict: count / total for verdict, count in counts.items()})


@pytest.mark.slow
def test_ab_raises_few_false_alarms():
    idle, _ = replay_ab(RATES["idle"], 1, 100, 1)
    loaded, _ = replay_ab(RATES["loaded"], 1, 150, 1)
    assert idle["alarm"] <= 0.05 and loaded["alarm"] <= 0.05 and idle["unchanged"] >= 0.9


@pytest.mark.parametrize("metrics", [1, 2])
@pytest.mark.slow
def test_ab_finds_a_drop(metrics):
    idle, pairs = replay_ab(RATES["idle"], 0.9, 150, metrics)
    loaded, _ = replay_ab(RATES["loaded"], 0.8, 150, metrics)
    assert idle["regressed"] >= 0.95 and pairs <= 20 and loaded["regressed"] >= 0.9


def test_ab_goes_on_while_a_gain_may_yet_be_established():
    found, _ = replay_ab(RATES["idle"], 1.2, 100, 1)
    assert found["improved"] >= 0.95


def test_going_first_or_second_favours_neither_side():
    for seed in range(200):
        chance, pairs = random.Random(seed), []
        for _, order in zip(range(20), orders(chance), strict=False):
            values = dict(zip(order, (chance.gauss(1, 0.001), chance.gauss(2, 0.001)), strict=True))
            pairs.append((values["a"], values["b"]))
            assert judge_pairs(pairs, Goal(5), 1)[0].verdict == "inconclusive"


def test_in_ab_rare_stalls_do_not_hold_up_a_verdict_and_more_of_them_are_a_regression():
    rates = steady(random.Random(0), 5000)
    same, pairs = replay_ab(rates, 1, 100, trials=100)
    assert same["unchanged"] >= 0.95 and pairs <= 10
    assert replay_ab(rates, 0.9, 100, trials=100)[0]["regressed"] >= 0.95
    assert (
        replay_ab(steady(random.Random(0), 5000, stalling=0.01), 1, 100, stalling=0.25, trials=100)[0]["regressed"]
        >= 0.8
    )


@pytest.mark.parametrize("gate", [False, True], ids=["compare", "gate"])
def test_steady_storage_with_rare_stalls_passes_and_a_tenth_less_is_found(gate):
    assert replay_steady(gate, 200)["unchanged"] >= 0.93
    assert replay_steady(gate, 200, factor=0.9)["regressed"] >= 0.97


@pytest.mark.slow
@pytest.mark.parametrize("gate", [False, True], ids=["compare", "gate"])
def test_more_stalls_and_longer_ones_are_regressions(gate):
    assert replay_steady(gate, before={"stalling": 0.01}, stalling=0.25)["regressed"] >= 0.82
    assert replay_steady(gate, 100, before={"stalling": 0.25}, stalling=0.25, lengths=(5, 9))["regressed"] >= 0.82


def test_one_very_long_stall_does_not_pass():
    chance = random.Random(0)
    base, new = steady(chance, 30, stalling=0), steady(chance, 30, stalling=0)
    assert verdict_of(in_tens(base), in_tens([new[0] / 30, *new[1:]])) == "inconclusive"


@pytest.mark.parametrize("slow_share", [0.3, 0.5, 0.7])
def test_storage_with_two_speeds_raises_few_false_alarms(slow_share):
    two_speeds = {"stalling": slow_share, "lengths": (2, 2)}
    found = replay_steady(trials=200, before=two_speeds, **two_speeds)
    assert found["regressed"] <= 0.07 and found["improved"] <= 0.07


@pytest.mark.slow
@pytest.mark.parametrize("gate", [False, True], ids=["compare", "gate"])
@pytest.mark.parametrize("runs", [1, 3, 5])
def test_drift_is_not_taken_for_a_change(runs, gate):
    for rates in RATES.values():
        near, far = (replay_disk(rates, runs, adjacent=adjacent, gate=gate)["alarm"] for adjacent in (True, False))
        assert near <= 0.025 and far <= 0.04
    assert replay_disk(RATES["idle"], runs, 1 / 3, gate=gate)["regressed"] >= 0.97


@pytest.mark.slow
def test_a_year_of_daily_runs_on_production_file_systems():
    if not (path := PUBLIC_DATA / "year-of-runs/runs.json").exists():
        pytest.skip("the public recording is not here")
    every = [[rate for _, rate in days] for days in json.loads(path.read_text())["series"].values()]
    assert replay_days(every, 1)["regressed"] <= 0.06 and replay_days(every, 0.8)["regressed"] >= 0.8


def test_days_that_other_users_slowed_hide_no_drop_and_make_none_up():
    days = [steady(random.Random(0), 1000, stalling=0.3, noise=0.03, lengths=(1.1, 2.5))]
    assert replay_days(days, 1)["regressed"] <= 0.06 and replay_days(days, 0.8)["regressed"] >= 0.8


def test_good_days_do_not_cover_for_more_bad_ones():
    good = [[rate] for rate in steady(random.Random(0), 14, stalling=0, noise=0.005)]
    assert verdict_of(good[:7], good[7:], apart=DAY) == "unchanged"
    assert verdict_of(good[:7], good[7:11] + [[0.5]] * 3, apart=DAY) == "inconclusive"


def test_runs_on_several_days_narrow_the_interval_and_those_of_one_sitting_do_not():
    runs = [list(map(math.log, rates)) for rates in in_tens(RATES["idle"])[::4]]
    together = drifting_estimate([runs[:10]], [runs[10:]]).half_width
    spread = drifting_estimate(*([[run] for run in runs[side::2]] for side in (0, 1))).half_width
    assert spread < together / 2


def test_a_baselines_own_history_gives_its_drift():
    """The noise within the runs is the same for both. Only one of them wanders from day to day."""
    chance = random.Random(0)
    calm, wandering = (
        [steady(chance, 10, chance.gauss(1, drift), noise=0.01) for _ in range(8)] for drift in (0.003, 0.1)
    )
    slower = [steady(chance, 10, 0.9, noise=0.01)]
    assert [verdict_of(base, slower, apart=DAY) for base in (calm, wandering)] == ["regressed", "inconclusive"]


def test_what_a_baseline_says_it_can_detect_is_found_four_times_out_of_five():
    chance, found = random.Random(0), []
    for _ in range(100):
        base = in_tens(steady(chance, 30, noise=0.04))
        (outlook,) = outlooks([run_of(at, rates) for at, rates in enumerate(base)], CompareOptions())
        found.append(verdict_of(base, in_tens(steady(chance, 30, 1 - outlook.detectable_percent / 100, noise=0.04))))
    assert shares(found)["regressed"] >= 0.8


def test_a_chains_own_pattern_is_not_taken_for_noise():
    chance = random.Random(0)
    base, new = ([[[math.log(scale * rate * chance.gauss(1, 0.01)) for rate in [1] + [10] * 9]]] for scale in (1, 0.85))
    assert judge(drifting_estimate(base, new, patterned=True), Goal(5)).verdict == "regressed"
    assert judge(drifting_estimate(base, new), Goal(5)).verdict == "inconclusive"


samples = st.lists(st.floats(1, 3), min_size=3, max_size=6)


@given(samples, samples, st.floats(0.01, 100), st.floats(1, 60), st.booleans())
def test_a_verdict_never_contradicts_its_interval(base, new, factor, threshold, higher_is_better):
    goal = Goal(threshold, higher_is_better)
    estimate = drifting_estimate([[list(map(goal.score, base))]], [[[goal.score(factor * sample) for sample in new]]])
    found = judge(estimate, goal)
    worst, best = found.interval_percent if higher_is_better else (-end for end in reversed(found.interval_percent))
    assert math.isfinite(found.detectable_percent) and (found.more_samples > 0) == (found.verdict == "inconclusive")
    expected = {"regressed": best < 0, "improved": worst > 0, "unchanged": worst > -threshold}
    assert expected.get(found.verdict, worst <= -threshold)
