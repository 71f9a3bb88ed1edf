import json
import os
import shutil

import pytest
from support import SAMPLES, files_in, flip_bit, overwrite

FILE = "global_epoch1_step1/zero_pp_rank_1_mp_rank_0_optim_states.pt"
MANIFEST = "global_epoch1_step1/.manifest.json"
AT = 300 * 4096


@pytest.fixture
def written(runner):
    assert runner.checkpoints(2, 0, {"run.scale": 0.2}, ranks=2).status == 0
    return lambda ranks=2, reads=1, **settings: runner.checkpoints(0, reads, {"run.scale": 0.2} | settings, ranks=ranks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: overwrite(path, AT, bytes(4096)), "offset 1228"),
        (lambda path: overwrite(path, AT, path.read_bytes()[:4096]), "offset 1228"),
        (
            lambda path: overwrite(
                path, AT, (path.parents[1] / FILE.replace("step1", "step2")).read_bytes()[AT:][:4096]
            ),
            "offset 1228",
        ),
        (lambda path: os.truncate(path, AT), f"ends at offset {AT}"),
        (os.unlink, "No such file"),
    ],
    ids=["zeroed", "misplaced", "stale", "short", "missing"],
)
def test_damage_fails_a_later_read(runner, written, damage, words):
    damage(runner.data / FILE)
    done = written()
    done.error(1, FILE, words, "rank 1", os.uname().nodename, "load 1")
    assert done.failure["error"]["rank"] == 1
    checked = runner.dlio("verify", runner.data, "--json")
    assert (checked.status, [finding["verdict"] for finding in checked.json]) == (1, ["corrupt", "ok"])


@pytest.mark.slow
def test_one_flipped_bit(runner, written):
    assert (
        runner.dlio("verify", runner.data).status
        == runner.dlio("verify", runner.data / "global_epoch1_step2").status
        == 0
    )
    flip_bit(runner.data / FILE, AT + 1001)
    written(**{"streaming.verify": "full"}).error(1, f"offset {AT + 1001}")
    checked = runner.dlio("verify", runner.data)
    assert checked.status == 1 and f"{FILE}: wrong data at offset {AT + 1001}" in checked.out
    assert "unverified" in written(**{"streaming.verify": "none"}).warnings


def test_a_write_that_the_storage_dropped(runner):
    faults = [{"call": "pwrite", "path": "optim", "skip": True, "after": 2, "times": 1}]
    runner.checkpoints(settings={"streaming.threads": 1}, faults=faults).error(1, "found zeros")


@pytest.mark.slow
def test_checkpoints_without_a_manifest_are_read_as_unverified_and_replaced_only_if_the_user_says_so(runner, written):
    for path in runner.data.glob("*/.manifest.json"):
        path.unlink()
    done = written()
    assert not done.summary["checkpointing"]["load"]["verified"] and "DLIO" in done.warnings["unverified"]
    assert runner.dlio("verify", runner.data).status == 3
    written(ranks=1).error(2, "another model or rank count")
    written(ranks=3).error(1, "another model or rank count")
    runner.checkpoints(2, 2, ranks=2).error(2, "will not touch it")  # they are not of this run's size
    runner.checkpoints(2, 2, {"run.scale": 0.2}, ranks=2).error(2, "run.replace_unmarked")
    replacing = {"run.scale": 0.2, "run.replace_unmarked": True}
    assert runner.checkpoints(2, 2, replacing, ranks=2).summary["checkpointing"]["load"]["verified"]


@pytest.mark.slow
def test_another_shape_is_named(written):
    written(ranks=3).error(2, "ranks was 2, and is now 3")
    written(**{"model.num_layers": 3}).error(2, "model.num_layers was 2, and is now 3")
    written(reads=3).error(2, "3 reads", "holds 2 checkpoints")


def test_a_copied_checkpoint_does_not_pass_for_another(runner, written):
    shutil.copytree(runner.data / "global_epoch1_step2", runner.data / "global_epoch1_step1", dirs_exist_ok=True)
    written().error(1, "holds global_epoch1_step2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (lambda text: text[:50], 1, "damaged"),
        (lambda text: "[" * 100_000, 1, "damaged"),
        (lambda text: text.replace('"num_layers":2', '"num_layers":99999999'), 1, "damaged"),
        (lambda text: text.replace("complete", "writing"), 1, "cut off"),
        (lambda text: json.dumps(json.loads(text) | {"version": 99}), 2, "newer release"),
    ],
)
def test_bad_manifests(runner, change, status, words):
    assert runner.checkpoints(1, 0, {"run.scale": 0.01}).status == 0
    (runner.data / MANIFEST).write_text(change((runner.data / MANIFEST).read_text()))
    runner.checkpoints(0, 1, {"run.scale": 0.01}).error(status, words, "global_epoch1_step1")
    assert runner.dlio("verify", runner.data).status == status


def test_a_rerun_replaces_its_own_files_and_touches_nothing_else(runner, written):
    strangers = [
        "notes.txt",
        "global_epoch1_step1/notes.pt",
        "global_epoch1_step9/zero_pp_rank_0_mp_rank_0_optim_states.pt",
    ]
    for name in strangers:
        (runner.data / name).parent.mkdir(exist_ok=True)
        (runner.data / name).write_text("mine")
    assert runner.checkpoints(2, 1, {"run.keep_checkpoints": 1}).status == 0
    ours = [f"global_epoch1_step2/zero_pp_rank_0_mp_rank_0_{kind}_states.pt" for kind in ("model", "optim")]
    assert sorted(files_in(runner.data)) == sorted(strangers + ours)
    assert all((runner.data / name).read_text() == "mine" for name in strangers)
    assert runner.checkpoints(0, 1).summary["checkpointing"]["load"]["checkpoints"][0]["name"] == "global_epoch1_step2"


@pytest.mark.slow
def test_a_later_read_warns_of_the_data_that_it_finds(runner):
    assert runner.checkpoints(2, 0, {"payload.compress_ratio": 4}).status == runner.checkpoints(1, 0).status == 0
    assert {"reducible_payload", "mixed_checkpoints"} <= runner.checkpoints(0, 2).warnings.keys()


@pytest.mark.slow
def test_a_link_in_place_of_a_file_is_not_written_through(runner):
    (runner.folder / "precious").write_text("mine")
    (runner.data / "global_epoch1_step1").mkdir(parents=True)
    (runner.data / FILE.replace("rank_1", "rank_0")).symlink_to(runner.folder / "precious")
    runner.checkpoints().error(2, "optim_states.pt", "will not touch it")
    assert runner.checkpoints(settings={"run.replace_unmarked": True}).status == 0
    assert (runner.folder / "precious").read_text() == "mine"


def test_a_version_1_checkpoint_still_opens(runner):
    assert [finding["verdict"] for finding in runner.dlio("verify", SAMPLES / "checkpoint-v1", "--json").json] == ["ok"]


def verdicts_of(dlio, folder):
    done = dlio("verify", folder, "--json")
    return done.status, {found["checkpoint"].rpartition("step")[2]: found["verdict"] for found in done.json}


def test_verify_names_a_checkpoint_that_is_missing_from_a_run(runner, dlio):
    assert runner.checkpoints(6, 0, {"run.scale": 0.001, "run.keep_checkpoints": 4}).status == 0
    whole = dict.fromkeys("3456", "ok")
    assert verdicts_of(dlio, runner.data) == (0, whole)
    for step, status, verdict in (("3", 1, "missing"), ("5", 1, "missing"), ("6", 3, "unverified")):
        (folder := runner.data / f"global_epoch1_step{step}").rename(runner.folder / "away")
        assert verdicts_of(dlio, runner.data) == (status, whole | {step: verdict})
        (runner.folder / "away").rename(folder)
    assert runner.checkpoints(4, 0, {"run.scale": 0.001, "run.keep_checkpoints": 1}).status == 0
    assert verdicts_of(dlio, runner.data) == (0, dict.fromkeys("456", "ok"))


def test_verify_finds_a_gap_in_what_an_earlier_release_wrote(tmp_path, dlio):
    shutil.copytree(SAMPLES / "incremental-v1", tmp_path / "data")
    shutil.rmtree(tmp_path / "data/global_epoch1_step2")
    assert verdicts_of(dlio, "data")[1]["2"] == "missing"
