import json
import random
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.stats
from fixtures import dlio_run, our_run
from hypothesis import given
from hypothesis import strategies as st
from support import SAMPLES

from dlio_benchmark.analysis.verdict import judge

STEADY = [10.0, 10.1, 9.9, 10.05, 9.95] * 2
NOISY = [10.0, 13.0, 7.5, 11.0]
NOISES = {
    "normal": lambda generator, shape: generator.normal(size=shape),
    "slow tail": lambda generator, shape: 1 - generator.exponential(size=shape),
    "fast tail": lambda generator, shape: generator.exponential(size=shape) - 1,
}


def times(factor, rates=STEADY):
    return [factor * rate for rate in rates]


def verdicts(noise, factor, metrics, runs=1, run_noise=0.0, trials=2000):
    """Ten samples a run with 5% noise. The first metric is multiplied by `factor` on the new side."""
    generator, counts = np.random.default_rng(7), Counter()
    shape = (trials, metrics, 2, runs)
    samples = (1 + 0.05 * NOISES[noise](generator, (*shape, 10))) * (1 + run_noise * generator.normal(size=(*shape, 1)))
    samples[:, 0, 1] *= factor
    for trial in samples.tolist():
        found = {judge(base, new, 0.05, metrics).verdict for base, new in trial}
        counts.update(found | {"alarm"} if found & {"regressed", "improved"} else found)
    return {verdict: counts[verdict] / trials for verdict in ("alarm", "regressed", "unchanged")}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("metrics", [1, 2, 6])
def test_false_alarms_and_power(noise, metrics):
    trials = 1000 // metrics + 300
    assert verdicts(noise, 1, metrics, trials=trials)["alarm"] <= 0.05
    assert verdicts(noise, 0.85, metrics, trials=trials)["regressed"] >= 0.95


def test_noise_between_runs_counts():
    assert verdicts("normal", 1, 1, runs=1, run_noise=0.08, trials=500)["alarm"] > 0.3
    assert verdicts("normal", 1, 1, runs=4, run_noise=0.08, trials=1000)["alarm"] <= 0.05


def test_a_drop_at_the_threshold_is_seldom_called_unchanged():
    assert verdicts("normal", 0.945, 1, trials=1000)["unchanged"] <= 0.05


_SAMPLES = st.lists(st.floats(1, 100), min_size=3, max_size=12).filter(lambda values: np.std(values) > 0.01)


@given(_SAMPLES, _SAMPLES)
def test_the_interval_is_welchs(base, new):
    expected = scipy.stats.ttest_ind(np.log(new), np.log(base), equal_var=False).confidence_interval()
    assert judge([base], [new], 0.05).interval_percent == pytest.approx(100 * np.expm1(expected), rel=1e-6, abs=1e-6)


@pytest.mark.parametrize(
    ("base", "new", "flags", "verdict", "status"),
    [
        (STEADY, times(0.85), [], "regressed", 1),
        (STEADY, times(1.2), [], "improved", 0),
        (STEADY, times(0.97), [], "unchanged", 0),
        (STEADY, times(0.97), ["--threshold", "2%"], "regressed", 1),
        ([5.0] * 3, [5.0] * 3, [], "unchanged", 0),
        (NOISY, times(0.9, NOISY), [], "inconclusive", 3),
        ([10.0], [1.0], [], "inconclusive", 3),
    ],
)
def test_verdicts(dlio, tmp_path, base, new, flags, verdict, status):
    done = dlio("compare", our_run(tmp_path / "a", base), our_run(tmp_path / "b", new), "--json", *flags)
    assert (done.json["verdict"], done.status) == (verdict, status)
    assert (done.json["metrics"][0]["more_samples"] > 0) == (verdict == "inconclusive")


def test_taking_the_samples_asked_for_settles_it():
    more = judge([NOISY], [times(0.9, NOISY)], 0.05).more_samples
    repeats = (len(NOISY) + more) // len(NOISY)
    assert judge([NOISY * repeats], [times(0.9, NOISY) * repeats], 0.05).verdict == "regressed"


def test_a_metric_that_went_missing_does_not_pass(dlio, tmp_path):
    done = dlio("compare", our_run(tmp_path / "a", STEADY, STEADY), our_run(tmp_path / "b", STEADY))
    assert done.status == 3 and "checkpoint.read is in the base" in done.out


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_accelerators": 64}, "ranks is 2 against 64"),
        ({"section": {"mode": "subset"}}, "mode is full against subset"),
        ({"section": {"size_bytes": 5}}, "size_bytes"),
        ({"settings": {"storage.storage_type": "discard"}}, "stores_data"),
    ],
)
def test_unlike_workloads_are_refused(dlio, tmp_path, changes, words):
    dlio("compare", our_run(tmp_path / "a", STEADY), our_run(tmp_path / "b", STEADY, **changes)).error(2, words)


def test_what_changed_is_listed_as_text_in_every_format(dlio, tmp_path):
    hostile = "<b>|x*\x1b[2J]]>"
    our_run(tmp_path / "a", STEADY, STEADY)
    our_run(tmp_path / "b", times(0.5), STEADY, settings={"streaming.threads": 8}, environment={"kernel": hostile})
    found = dlio("compare", "a", "b", "--json").json
    assert [(change["name"], change["new"]) for change in found["changes"]] == [
        ("streaming.threads", "8"),
        ("kernel", hostile),
    ]
    assert "2 things changed" in found["warnings"][0] and "\x1b" not in dlio("compare", "a", "b").out
    assert r"\<b\>\|x\*" in dlio("compare", "a", "b", "--markdown").out
    suite = ElementTree.fromstring(dlio("compare", "a", "b", "--junit").out)
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1") and "<b>|x*" in suite.findtext("system-out")
    assert "-50.0%" in suite.find("testcase[@name='checkpoint.write']/failure").get("message")


def test_baselines(dlio, tmp_path):
    for index in range(3):
        our_run(tmp_path / f"old/{index}", times(1 + index / 200), at=200 * index)
    assert dlio("baseline", "save", "before", "old").status == 0
    (tmp_path / "old").rename(tmp_path / "gone")
    judged = dlio("compare", "before", our_run(tmp_path / "new", times(0.8)), "--json").json
    assert (judged["verdict"], judged["metrics"][0]["noise"]) == ("regressed", "between runs")
    shown = dlio("baseline", "show", "before").out
    assert all(word in shown for word in ("dlio_benchmark workload=", "mpi", "kernel", "storage.mount_options"))
    dlio("baseline", "save", "before", "new").error(2, "--force")
    assert dlio("baseline", "list", "--json").json[0]["runs"] == 3
    assert dlio("baseline", "save", "before", "new", "--force").status == 0
    assert dlio("baseline", "list", "--json").json[0]["runs"] == 1
    dlio("baseline", "save", "../escape", "new").error(2, "cannot name a baseline")
    dlio("compare", "befor", "new").error(2, "are: before")
    (tmp_path / "baselines/mine.baseline.json").write_text(json.dumps({"my": "notes"}))
    dlio("baseline", "save", "mine", "new", "--force").error(2, "not a baseline")


def test_a_baseline_of_dlios_run_holds_no_secret(dlio, tmp_path):
    assert dlio("baseline", "save", "theirs", dlio_run(tmp_path / "run", ["save"])).status == 0
    assert "hunter2" not in (tmp_path / "baselines/theirs.baseline.json").read_text()
    assert dlio("compare", "theirs", "run").status == 0


def test_a_version_1_baseline_still_opens(dlio):
    judged = dlio("compare", "v1", SAMPLES / "result-v1", "--baselines", SAMPLES, "--json").json
    assert [metric["change_percent"] for metric in judged["metrics"]] == [0, 0] and not judged["changes"]


@pytest.mark.parametrize("runs", [1, 3])
def test_a_chains_own_pattern_is_not_taken_for_noise(runs):
    chance = random.Random(runs)

    def judged(factor, increments):
        base, new = (
            [[scale * rate * chance.lognormvariate(0, 0.05) for rate in [1] + [10] * increments] for _ in range(runs)]
            for scale in (1, factor)
        )
        return judge(base, new, 0.05, patterned=True)

    assert sum(judged(0.85, 9).verdict == "regressed" for _ in range(200)) >= 190
    intervals = [judged(1, 2).interval_percent for _ in range(2000)]
    assert sum(not low < 0 < high for low, high in intervals) <= 130  # 5%, and the draw's own noise


def test_runs_that_agree_by_luck_are_no_surer_than_their_samples():
    def side(level):
        return [[level * 0.5, level * 2]] * 3

    assert judge(side(1), side(0.9), 0.05).verdict == "inconclusive"


def test_a_failed_run_on_the_new_side_keeps_the_gate_shut(tmp_path, dlio):
    for side in ("base", "new"):
        our_run(tmp_path / side / "1", [2.0, 2.001, 2.002])
    assert dlio("compare", "base", "new").status == 0
    (tmp_path / "new/2").mkdir()
    (tmp_path / "new/2/failure.json").write_text('{"error": {"message": "it broke"}}')
    assert dlio("compare", "base", "new", "--json").json["verdict"] == "inconclusive"
