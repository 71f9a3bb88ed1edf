import json
from dataclasses import asdict

import pytest
from fixtures import ON_A_BUSY_DISK, dlio_run
from support import TESTS, settings_of

from dlio_benchmark.analysis.discover import discover
from dlio_benchmark.cli.compose import workload_files
from dlio_benchmark.cli.requests import read_request, request_again, workload_again
from dlio_benchmark.config.load import flatten, load_settings
from dlio_benchmark.errors import InputError


def taking(seconds):
    return {
        "faults": [{"call": call, "path": "states", "sleep": seconds} for call in ("pwrite", "preadv")],
        "clock": "simulated",
    }


@pytest.mark.slow
def test_from_a_baseline_in_one_command_to_a_verdict(runner, dlio):
    made = runner.checkpoints(2, 2, {"run.scale": 0.001, "run.repeat": 2, "run.label": "firmware 1"}, **taking(1))
    assert sorted(path.parent.name for path in made.results.glob("*/summary.json")) == ["1", "2"]
    assert "checkpoint.write: it can detect a drop" in dlio("baseline", "save", "good", made.results).out

    same = runner.dlio("gate", "good", "--json", *ON_A_BUSY_DISK, **taking(1))
    assert (same.status, same.json["verdict"], same.json["runs"]) == (0, "unchanged", 1)
    slower = runner.dlio("gate", "good", "workload.run.label=firmware 2", "--json", **taking(1.25))
    assert (slower.status, slower.json["metrics"][0]["change_percent"]) == (1, pytest.approx(-20, abs=0.1))
    assert slower.json["changes"] == [
        {"kind": "setting", "name": "run.label", "base": "firmware 1", "new": "firmware 2"}
    ]
    runner.dlio("gate", "good", ranks=2).error(2, "mpirun -n 1")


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
