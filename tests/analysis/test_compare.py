import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from fixtures import dlio_run, our_run
from support import SAMPLES

from dlio_benchmark.analysis.compare import matching
from dlio_benchmark.config import limits

STEADY = [10.0, 10.1, 9.9, 10.05, 9.95] * 2
NOISY = [10.0, 13.0, 7.5, 11.0]


def times(factor, rates=STEADY):
    return [factor * rate for rate in rates]


@pytest.mark.parametrize(
    ("base", "new", "flags", "verdict", "status"),
    [
        (STEADY, times(0.85), [], "regressed", 1),
        (STEADY, times(1.2), [], "improved", 0),
        (STEADY, times(0.99), [], "unchanged", 0),
        (STEADY, times(0.96), ["--threshold", "2%"], "regressed", 1),
        (STEADY, times(0.85), ["--metric", "write=20%"], "unchanged", 0),
        (STEADY, times(0.85), ["--metric", "checkpoint time"], "regressed", 1),
        (times(0.85), STEADY, ["--metric", "checkpoint.write.time"], "improved", 0),
        (NOISY, times(4, NOISY), ["--threshold", "50%"], "unchanged", 0),
        ([5.0] * 3, [5.0] * 3, [], "unchanged", 0),
        (NOISY, times(0.9, NOISY), [], "inconclusive", 3),
        ([10.0], [1.0], [], "inconclusive", 3),
    ],
)
def test_verdicts(dlio, tmp_path, base, new, flags, verdict, status):
    done = dlio("compare", our_run(tmp_path / "a", base), our_run(tmp_path / "b", new, at=200), "--json", *flags)
    assert (done.json["verdict"], done.status) == (verdict, status)
    assert (done.json["metrics"][0]["more_samples"] > 0) == (verdict == "inconclusive")


def test_a_metric_that_went_missing_does_not_pass(dlio, tmp_path):
    done = dlio("compare", our_run(tmp_path / "a", STEADY, STEADY), our_run(tmp_path / "b", STEADY, at=200))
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
    dlio("compare", our_run(tmp_path / "a", STEADY), our_run(tmp_path / "b", STEADY, at=200, **changes)).error(2, words)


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
    assert dlio("compare", "theirs", dlio_run(tmp_path / "later", ["save"], at=900)).status == 0


def test_a_version_1_baseline_still_opens(dlio, tmp_path):
    later = (SAMPLES / "result-v1/summary.json").read_text().replace('"started_utc": "20', '"started_utc": "21')
    (tmp_path / "summary.json").write_text(later)
    judged = dlio("compare", "v1", "summary.json", "--baselines", SAMPLES, "--json").json
    assert [metric["change_percent"] for metric in judged["metrics"]] == [0, 0] and not judged["changes"]


def test_a_failed_run_on_the_new_side_keeps_the_gate_shut(tmp_path, dlio):
    for at, side in enumerate(("base", "new")):
        our_run(tmp_path / side / "1", [2.0, 2.001, 2.002], at=at)
    assert dlio("compare", "base", "new").status == 0
    (tmp_path / "new/2").mkdir()
    (tmp_path / "new/2/failure.json").write_text('{"error": {"message": "it broke"}}')
    assert dlio("compare", "base", "new", "--json").json["verdict"] == "inconclusive"
    assert ElementTree.fromstring(dlio("compare", "base", "new", "--junit").out).get("errors") == "1"


def test_an_inconclusive_answer_is_not_green_and_points_to_ab(dlio, tmp_path):
    sides = our_run(tmp_path / "a", NOISY), our_run(tmp_path / "b", times(0.9, NOISY), at=200)
    done = dlio("compare", *sides, "--junit")
    assert done.status == 3 and "dlio ab" in done.out
    assert "could have detected a drop of" in ElementTree.fromstring(done.out).find("*/error").get("message")


def test_runs_on_both_sides_are_left_out_of_the_new_one(dlio, tmp_path):
    for day in range(10):
        our_run(tmp_path / f"results/{day}", STEADY, at=86400 * day)
    dlio("baseline", "save", "accepted", "results")
    assert dlio("compare", "accepted", "results").status == 3
    our_run(tmp_path / "results/10", times(0.9), at=864000)
    done = dlio("compare", "accepted", "results")
    assert done.status == 1 and "leaves out 10 runs" in done.out


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        ("read", ["checkpoint.read", "small_files.file_read"]),
        ("checkpoint.write.p99", ["checkpoint.write.p99"]),
        ("write p99 latency", ["checkpoint.write.p99"]),
        ("restore_time", ["checkpoint.read.time"]),
    ],
)
def test_metrics_by_their_words(wanted, names):
    assert matching(wanted, ["checkpoint.write", "checkpoint.read", "small_files.file_read"]) == names


def test_a_baseline_says_what_it_can_detect_and_that_it_is_mixed(dlio, tmp_path):
    for threads in (1, 2):
        our_run(tmp_path / f"runs/{threads}", NOISY, at=200 * threads, settings={"streaming.threads": threads})
    said = dlio("baseline", "save", "mixed", "runs").out
    assert all(words in said for words in ("can detect a drop of about", "dlio ab", "differ in streaming.threads"))


def test_a_baseline_that_could_not_be_read_is_not_written(dlio, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BASELINE_BYTES", replace(limits.BASELINE_BYTES, most=1000))
    dlio("baseline", "save", "big", our_run(tmp_path / "run", STEADY)).error(2, "fewer runs")
    assert not list(tmp_path.glob("baselines/*"))


STALLING = [rate / (2 if at % 3 == 0 else 1) for at, rate in enumerate(STEADY * 3)]


def test_stalls_are_a_metric_of_their_own_and_leave_the_level_alone(dlio, tmp_path):
    sides = our_run(tmp_path / "a", STEADY * 3), our_run(tmp_path / "b", STALLING, at=200)
    done = dlio("compare", *sides, "--json")
    level, stalls = done.json["metrics"]
    assert (done.status, level["verdict"], level["change_percent"]) == (1, "unchanged", pytest.approx(0, abs=0.1))
    assert (stalls["name"], stalls["verdict"], stalls["new"]) == (
        "checkpoint.write.stalls",
        "regressed",
        pytest.approx(33, abs=1),
    )
    assert "0 of 30 samples stalled before, and 10 of 30 samples now" in stalls["reason"]
    assert done.json["advice"].startswith("To find the cause, run: mpirun -n 2 dlio diagnose /")
    assert dlio("compare", *sides, "--metric", "write", "--metric", "stalls=50%").status == 0
    alone = dlio("compare", *sides, "--metric", "write.stalls", "--json").json
    assert [metric["name"] for metric in alone["metrics"]] == ["checkpoint.write.stalls"]
    assert dlio("compare", *reversed(sides), "--json").json["verdict"] == "improved"


@pytest.mark.parametrize(
    ("sync_seconds", "host_seconds", "where"),
    [
        (0.1, [2, 2, 2], {"part": "writing", "hosts": []}),
        (1.1, [1, 2, 1.1], {"part": "syncing", "hosts": ["h1"]}),
        (1.1, [2, 1, 1], {"part": "syncing", "hosts": None}),  # h0 is not the one that comes last
        (0.6, [2], {"part": "writing and syncing", "hosts": None}),
    ],
)
def test_a_regression_says_where_it_lies(dlio, tmp_path, sync_seconds, host_seconds, where):
    def side(name, seconds, sync_seconds, host_seconds, at):
        summary = json.loads((path := our_run(tmp_path / name, times(1 / seconds), at=at) / "summary.json").read_text())
        save = summary["checkpointing"]["save"]
        save["checkpoints"] = [
            save["checkpoints"][0] | {"duration_seconds": seconds, "sync_seconds": sync_seconds, "slowest_host": "h1"}
        ] * 10
        save["hosts"] = [save["hosts"][0] | {"host": f"h{at}", "seconds": each} for at, each in enumerate(host_seconds)]
        path.write_text(json.dumps(summary))
        return path.parent

    sides = side("a", 1, 0.1, [1] * len(host_seconds), 0), side("b", 2, sync_seconds, host_seconds, 200)
    assert dlio("compare", *sides, "--json").json["metrics"][0]["where"] == where
