import json
import random
from dataclasses import asdict, replace

import pytest
from fixtures import ON_A_BUSY_DISK, dlio_run
from replays import RecordedStorage, run_of
from support import SAMPLES, TESTS, TINY, overrides, settings_of

from dlio_benchmark.analysis.compare import CompareOptions
from dlio_benchmark.analysis.discover import discover
from dlio_benchmark.analysis.outlook import outlooks
from dlio_benchmark.cli.compose import workload_files
from dlio_benchmark.cli.requests import read_request, request_again, workload_again
from dlio_benchmark.config.load import flatten, load_settings
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.schema.phases import Trust


def taking(seconds):
    return {
        "faults": [{"call": call, "path": "states", "sleep": seconds} for call in ("pwrite", "preadv")],
        "clock": "simulated",
    }


@pytest.mark.slow
def test_from_a_baseline_in_one_command_to_a_verdict(runner, dlio):
    made = runner.checkpoints(2, 2, {"run.scale": 0.001, "run.repeat": 2, "run.label": "firmware 1"}, **taking(1))
    assert sorted(path.parent.name for path in made.results.glob("*/summary.json")) == ["1", "2"]
    assert "checkpoint.write: the baseline can detect a drop" in dlio("baseline", "save", "good", made.results).out

    same = runner.dlio("gate", "good", "--json", *ON_A_BUSY_DISK, **taking(1))
    assert (same.status, same.json["verdict"], same.json["runs"]) == (0, "unchanged", 1)
    slower = runner.dlio("gate", "good", "workload.run.label=firmware 2", "--json", **taking(1.25))
    assert (slower.status, slower.json["metrics"][0]["change_percent"]) == (1, pytest.approx(-20, abs=0.1))
    assert slower.json["changes"] == [
        {"kind": "setting", "name": "run.label", "base": "firmware 1", "new": "firmware 2"}
    ]
    runner.dlio("gate", "good", ranks=2).error(2, "mpirun -n 1")


@pytest.mark.slow
def test_a_baseline_is_recorded_added_to_and_judged_against(runner, dlio):
    counts = {f"checkpoint.num_checkpoints_{phase}": 2 for phase in ("write", "read")}
    words = ["workload=llama3_8b", *overrides(TINY | counts | {"run.scale": 0.001, "run.folder": runner.data})]
    first = runner.dlio("gate", "good", "--record", *words, "--json", **taking(1))
    assert (first.status, first.json["runs"], "starting run 3: about " in first.err) == (0, 3, True)
    assert [(each["name"], each["detectable_percent"] < 5) for each in first.json["metrics"]] == [
        ("checkpoint.write", True),
        ("checkpoint.read", True),
    ]
    before = dlio("baseline", "show", "good", "--json").json
    assert "which has 6 in 1 sitting" in runner.dlio("gate", "good", "--record", **taking(1)).out
    runner.dlio("gate", "good", "--record", *words, "workload.run.scale=0.002").error(2, "run.scale was 0.001")
    runner.dlio("gate", "good", "--record", "workload.streaming.threads=3").error(2, "streaming.threads", "leave out")
    after = dlio("baseline", "show", "good", "--json").json
    assert len(after) == 6 and after[:3] == before

    late_sync = {"call": "fsync", "path": "states", "sleep": 1}
    slower = runner.dlio("gate", "good", faults=[*taking(1)["faults"], late_sync], clock="simulated")
    assert slower.status == 1 and "past the threshold; in syncing" in slower.out
    assert "checkpoint.write: the baseline can detect a drop of about" in slower.err.splitlines()[0]
    assert slower.out.splitlines()[-1] == f"To find the cause, run: dlio diagnose {runner.data}"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["new", "--record"], "Name its workload"),
        (["../new", "--record", "workload=llama3_8b"], "cannot name a baseline"),
        (["new", "--record", "workload=llama3_8b", "--baselines", "/dev/null/baselines"], "cannot be written"),
        (["new", "--record", "workload=llama3_8b", "--junit"], "gives no verdict"),
    ],
)
def test_a_recording_that_cannot_work_is_refused_before_any_run(runner, words, message):
    done = runner.dlio("gate", *words)
    assert done.error(2, message) and not done.results.exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.scale=0.5", "run.scale was"),
        ("model.num_layers=3", "model.num_layers was"),
        ("incremental.method=tree", "incremental.method was"),
        ("storage.storage_type=discard", "storing the data was true"),
        ("checkpoint.num_checkpoints_read=0", "would not measure"),
    ],
)
@pytest.mark.slow
def test_an_unlike_workload_is_refused_before_any_run(runner, override, message):
    done = runner.dlio("gate", SAMPLES / "v1.baseline.json", f"workload.{override}", ranks=2)
    assert done.error(2, message) and not done.results.exists()


def noisy_runs(noise, count, factor=1, seed=0):
    chance = random.Random(seed)
    return [run_of(1000 * seed + at, [factor * chance.gauss(1, noise) for _ in range(10)]) for at in range(count)]


def test_a_gate_that_cannot_be_decided_says_so_and_stops_at_once():
    storage = RecordedStorage(noisy_runs(0.15, 10, seed=1))
    comparison, runs = storage.gate(noisy_runs(0.15, 3))
    assert (comparison.verdict, runs) == ("inconclusive", 1) and "more could not decide" in comparison.warnings[-1]
    assert "may not settle a threshold of 5%" in storage.said[0]


def test_a_gate_goes_on_while_more_runs_can_decide():
    found = [RecordedStorage(noisy_runs(0.025, 10, seed=seed)).gate(noisy_runs(0.025, 3)) for seed in range(1, 21)]
    assert sum(comparison.verdict == "unchanged" for comparison, _ in found) >= 18
    assert max(runs for _, runs in found) > 1


def test_a_spent_budget_is_named():
    comparison, _ = RecordedStorage(noisy_runs(0.02, 1, 0.97, seed=1)).gate(noisy_runs(0.02, 3))
    assert comparison.verdict == "inconclusive" and "Raise --budget" in comparison.warnings[-1]


def test_a_recording_lasts_until_it_is_good_enough_or_cannot_get_so():
    assert [RecordedStorage(noisy_runs(noise, 10)).record()[1] for noise in (0.01, 0.15)] == [3, 3]
    recorded = [RecordedStorage(noisy_runs(0.023, 10, seed=seed)).record() for seed in range(20)]
    assert any(count > 3 and outlooks(runs, CompareOptions())[0].is_enough for runs, count in recorded)


@pytest.mark.slow
def test_a_gate_that_never_reaches_the_storage_stays_shut(runner, tmpfs):
    keys = {"run.scale": 0.001, "checkpoint.checkpoint_folder": tmpfs}
    baseline = runner.checkpoints(3, 0, keys, **taking(1)).results
    shut = runner.dlio("gate", baseline, "--json", **taking(1))
    assert (shut.status, shut.json["runs"], shut.json["metrics"][0]["doubts"]) == (3, 1, ["in_memory"])
    waived = runner.dlio("gate", baseline, "--json", "--allow", "in_memory", **taking(1))
    assert (waived.status, waived.json["waived"]) == (0, ["in_memory"])


def test_another_tools_baseline_is_refused(runner, tmp_path):
    runner.dlio("gate", dlio_run(tmp_path / "theirs", ["save"])).error(2, "dlio compare")


def as_recorded(settings):
    return json.loads(json.dumps(flatten(asdict(settings))))


@pytest.mark.parametrize("name", sorted(workload_files(None)))
@pytest.mark.slow
def test_recorded_settings_give_the_same_run(name):
    settings, _ = settings_of(name, {"evaluation.eval_time": "{type:gamma,shape:2,scale:0.1}"})
    recorded = as_recorded(settings)
    endpoints = {key: value for key, value in recorded.items() if key.endswith("endpoint_url")}
    assert load_settings(workload_again(recorded, endpoints)) == (settings, [])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("run.flush_command", "touch owned"),
        ("run.replace_unmarked", True),
        ("storage.endpoint_uris", ["http://127.0.0.1:1"]),
        ("storage.storage_options.endpoint_url", "127.0.0.1:1"),
        ("storage.storage_options.secret_access_key", "REDACTED"),
    ],
)
def test_what_acts_or_reaches_out_must_be_given_again(key, value):
    recorded = as_recorded(settings_of("llama3_8b")[0]) | {key: value}
    with pytest.raises(InputError, match=f"workload.{key}="):
        workload_again(recorded, {})
    assert flatten(workload_again(recorded, {key: "mine"}))[key] == "mine"


def test_a_baseline_cannot_read_the_environment_or_choose_where_results_go():
    (run,) = discover([TESTS / "golden/results/full"]).runs
    changes = {"model.name": "${oc.env:HOME}", "output.folder": "/elsewhere"}
    settings = request_again("", run.summary, changes, [], None).settings
    assert (settings.model.name, settings.output.folder) == ("${oc.env:HOME}", "")


@pytest.mark.slow
def test_a_suite_is_run_again_as_it_was(runner):
    words = ["workload=acceptance", "workload.run.scale=0.001", "workload.bandwidth.direct=false"]
    (run,) = discover([runner.benchmark(*words).results]).runs
    assert request_again("", run.summary, {}, [], None).probes == read_request("", words, None).probes


def test_a_recording_says_that_its_budget_ended_it_and_a_gate_that_its_baseline_is_in_doubt():
    storage = RecordedStorage([run_of(0, [1, 1.01] * 5)])
    (run,), _ = storage.record()
    assert "Raise --budget" in storage.said[-1]
    run.series["checkpoint.write"] = replace(
        run.series["checkpoint.write"], given_trust=Trust("unproved", ["unverified"])
    )
    (storage := RecordedStorage([run_of(9, [1, 1.01] * 5)])).gate([run])
    assert "--allow unverified" in storage.said[1] and storage.said[2].startswith("starting")
