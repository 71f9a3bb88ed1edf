"""What a run does unless it is told otherwise: where its data goes, how large it is, and that it is synced."""

import pytest
import yaml
from support import SMALL_DATASET, TESTS, TINY, files_in, overrides

from dlio_benchmark.analysis.discover import discover
from dlio_benchmark.cli.compose import workload_files
from dlio_benchmark.cli.requests import read_request, request_again
from dlio_benchmark.errors import InputError

CHECKPOINTS, DATASET = "checkpoint.checkpoint_folder", "dataset.data_folder"


def request_for(workload, settings=None, config_dir=None):
    return read_request("", [f"workload={workload}", *overrides(settings or {})], config_dir)


def folders_of(request):
    return request.settings.dataset.data_folder, request.settings.checkpoint.checkpoint_folder


def own_workload(folder, content):
    (folder / "workload").mkdir()
    (folder / "workload/mine.yaml").write_text(yaml.safe_dump(content))
    return str(folder)


def stored(name):
    (run,) = discover([TESTS / "golden/results" / name]).runs
    return run.summary


@pytest.mark.parametrize("name", sorted(workload_files()))
@pytest.mark.slow
def test_every_packaged_workload_loads_silently_and_syncs_its_writes(name):
    request = request_for(name)
    assert not request.notices
    assert request.settings.checkpoint.fsync and all(probe.fsync for probe in request.probes)


def test_the_users_own_probes_sync_their_writes(tmp_path):
    config_dir = own_workload(tmp_path, {"bandwidth": {"read": False}, "metadata": {"write_size": 10}})
    assert [probe.fsync for probe in request_for("mine", {}, config_dir).probes] == [True, True]


@pytest.mark.parametrize(
    ("words", "section"), [(["ior", "-o", "f"], "bandwidth"), (["mdtest", "-n", "2", "-w", "9"], "metadata")]
)
def test_the_peers_flags_sync_only_when_asked(runner, words, section):
    assert runner.dlio(*words).summary[section]["fsync"] is False


def test_a_stored_result_is_run_again_as_it_was():
    settings = request_again("", stored("training_with_checkpoints"), {"run.folder": "/ignored"}, [], None).settings
    assert (settings.checkpoint.fsync, settings.checkpoint.checkpoint_folder) == (False, "checkpoints/unet3d")


def test_run_folder_moves_a_stored_result():
    request = request_again("", stored("training_with_checkpoints"), {}, ["workload.run.folder=/mnt"], None)
    assert folders_of(request) == ("/mnt", "/mnt")


def test_run_folder_takes_the_place_of_a_packaged_folder():
    request = request_for("llama3_8b", {"run.folder": "/mnt"})
    assert folders_of(request) == ("./data/", "/mnt") and not request.notices
    saved = yaml.safe_load(request.config_files[".hydra/config.yaml"])
    assert saved["workload"]["checkpoint"]["checkpoint_folder"] == "/mnt"


def test_run_folder_in_a_file_beats_the_folder_of_the_workload_that_it_builds_on(tmp_path):
    config_dir = own_workload(tmp_path, {"defaults": ["unet3d_datagen", "_self_"], "run": {"folder": "/mnt"}})
    assert request_for("mine", {}, config_dir).settings.dataset.data_folder == "/mnt"


@pytest.mark.parametrize("folder", ["/own", "checkpoints/llama_8b"])
def test_dlios_key_beats_run_folder(folder):
    request = request_for("llama3_8b", {"run.folder": "/mnt", CHECKPOINTS: folder})
    assert folders_of(request)[1] == folder
    assert [notice.finding for notice in request.notices] == [
        f"run.folder has no effect: this run works in {CHECKPOINTS}."
    ]


def test_run_folder_takes_only_what_is_left():
    request = request_for("unet3d_v100", {"run.folder": "/mnt", DATASET: "/own"})
    assert folders_of(request) == ("/own", "/mnt") and not request.notices


def test_a_dataset_and_its_checkpoints_share_run_folder(runner):
    settings = SMALL_DATASET | {"workflow.generate_data": True, "workflow.checkpoint": True, "run.folder": runner.data}
    settings |= {"checkpoint.checkpoint_after_epoch": 1, "model.model_size_bytes": 9000}
    for _ in range(2):
        assert runner.benchmark("workload=unet3d_b200", *overrides(settings)).summary["training"]["verified"]
    assert {name.partition("/")[0].partition("_step")[0] for name in files_in(runner.data)} == {
        "train",
        "global_epoch1",
    }


def test_run_folder_breaks_no_rule_of_mlperfs(runner):
    plan = runner.dlio("plan", "workload=llama3_8b", "workload.run.folder=/mnt", "--ranks", "8", "--json").json
    assert [rule["ok"] for rule in plan["rules"] if rule["id"] == "4.6.3"] == [True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "key"),
    [
        ("llama3_8b", CHECKPOINTS),
        ("llama3_8b", "run.folder"),
        ("llama3_8b", "storage.storage_root"),
        ("unet3d_b200", DATASET),
        ("acceptance", "run.folder"),
    ],
)
def test_an_empty_folder_is_refused(workload, key):
    with pytest.raises(InputError, match=rf"{key} is empty.* write {key}=\. "):
        request_for(workload, {key: ""})


def test_an_empty_folder_is_refused_before_any_file_is_made(runner):
    runner.benchmark("workload=llama3_8b", *overrides(TINY | {CHECKPOINTS: ""})).error(2, "is empty")
    runner.dlio("mdtest", "-n", "1", "-d", "").error(2, "-d is empty")
    assert not list(runner.folder.iterdir())


def test_an_empty_value_that_leaves_no_doubt_is_taken():
    assert not request_for("unet3d_b200", {"storage.storage_root": "/mnt", DATASET: ""}).notices  # as mlpstorage does
    assert folders_of(request_for("llama3_8b", {"storage.storage_root": "", CHECKPOINTS: "/mnt"}))[1] == "/mnt"
    assert [notice.code for notice in request_for("llama3_8b", {"tiering.scratch_folder": ""}).notices] == [
        "empty_folder"
    ]


@pytest.mark.parametrize(("scale", "meant"), [(2, "0.5"), (100, "0.01")])
def test_a_scale_above_one_is_refused_with_the_value_to_write(scale, meant):
    with pytest.raises(InputError, match=rf"run\.scale is {scale}: expected at most 1.* write {meant}\.$"):
        request_for("llama3_8b", {"run.scale": scale})
