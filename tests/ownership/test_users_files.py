"""Only what is provably a benchmark's is replaced or removed."""

import json
import os
import random
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import SAMPLES, Runner, files_in, overwrite, tracing, wait_until

SMALL = {"run.scale": 0.02}
WEIGHTS = "global_epoch1_step1/zero_pp_rank_0_mp_rank_0_model_states.pt"
OTHER_FORMATS = ["npz", "jpeg", "tfrecord", "indexed_binary", "png", "hdf5", "parquet"]
GENERATE = {"workflow.train": False, "dataset.record_length_bytes": 10_000}


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plant(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def dies_at(path, after=0, call="pwrite"):
    return [{"call": call, "path": path, "after": after, "signal": "SIGKILL"}]


# Each takes the runner, a size from 1 up, and the runner's options.
WORKLOADS = {
    "checkpoints": lambda runner, size, **options: runner.checkpoints(
        2, 0, {"run.scale": 0.01 * size, "run.keep_checkpoints": 3 - size}, **options
    ),
    "tiered increments": lambda runner, size, **options: runner.checkpoints(
        2,
        0,
        {"run.scale": 0.01 * size, "incremental.method": "list", "tiering.scratch_folder": runner.data / "scratch"},
        **options,
    ),
    "generation": lambda runner, size, **options: runner.training(
        GENERATE | {"dataset.record_length_bytes": 900 * size, "dataset.format": "npy"}, generate=True, **options
    ),
    "training": lambda runner, size, **options: runner.training(
        {"dataset.record_length_bytes": 900, "dataset.keep_files": size == 1, "streaming.verify": "none"},
        generate=size == 1,
        **options,
    ),
    "indexed": lambda runner, size, **options: runner.training(
        GENERATE | {"dataset.record_length_bytes": 9000 * size, "dataset.format": "indexed_binary"},
        generate=True,
        **options,
    ),
    "ior": lambda runner, size, **options: runner.dlio(
        "ior", "-o", runner.data / "f", "-w", "-b", f"{8 * size}k", "-t", "4k", *["-k"] * (size == 1), **options
    ),
    "mdtest": lambda runner, size, **options: runner.dlio(
        "mdtest", "-d", runner.data, "-n", 3, "-F", "-w", 100, *["-C"] * (size == 1), **options
    ),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """What each workload leaves, made once."""
    folders = {}

    def folder_of(workload):
        if workload not in folders:
            runner = Runner(tmp_path_factory.mktemp("written"))
            assert WORKLOADS[workload](runner, 1).status == 0
            folders[workload] = runner.data
        return folders[workload]

    return folder_of


@pytest.mark.parametrize(
    "workload", [pytest.param(name, marks=[pytest.mark.slow] * (name != "checkpoints")) for name in WORKLOADS]
)
@settings(max_examples=int(os.environ.get("DLIO_TEST_EXAMPLES", 8)), phases=[Phase.generate])  # shrinking is slow
@given(data=st.data())
@pytest.mark.slow
def test_a_users_files_under_our_own_names_survive_every_workload(tmp_path, written, workload, data):
    runner = Runner(Path(tempfile.mkdtemp(dir=tmp_path)))
    shutil.copytree(written(workload), runner.data)
    ours = contents(runner.data)
    manifests = sorted(path for path in ours if path.name.startswith("."))
    files = sorted(path for path in ours if path not in manifests)
    drafts = [path.with_name(f"{path.name}.draft") for path in manifests]
    drafts += [path.with_name(name) for path in files for name in (f".{path.name}.draft", ".tmpAbc123")]
    history = data.draw(st.sampled_from(["finished", "cut off", "no manifests", "only manifests"]))
    for path in ours:
        if history == ("no manifests" if path in manifests else "only manifests"):
            path.unlink()
        elif history == "cut off" and path in manifests:
            changes = {"state": "writing", "complete": False, "transfers": [], "file_bytes": []}
            path.write_text(json.dumps(json.loads(path.read_text()) | changes, separators=(",", ":")))
    planted = {}
    names = st.sampled_from(files) | st.sampled_from(manifests + sorted(set(drafts)))
    for path in data.draw(st.lists(names, min_size=1, max_size=3, unique=True)):
        old, sibling = ours.get(path, bytes(512)), ours[data.draw(st.sampled_from(files))]
        own, half = noise(len(old), path.name), len(old) // 2
        kinds = [own, own[:20], own[:half], own[:half] + bytes(half), bytes(half) + own[:half]]
        if path in files and path.suffix != ".idx":
            kinds += [
                own[:half] + old[half:],
                old[:half] + own[half:],
                old + b"appended",
                *[sibling] * (sibling != old),
            ]
        if path.suffix == ".npy":  # real samples of the same shape have our header
            kinds.append(old[:128] + own[128:])
        planted[path] = data.draw(st.sampled_from(kinds))
        plant(path, planted[path])
    # Copying and touching leave any order of times.
    for path in data.draw(st.sampled_from([[], manifests, list(planted)])):
        if path.exists():
            os.utime(path, (moment := data.draw(st.sampled_from([1e9, 4e9])), moment))
    if data.draw(st.booleans()):
        done = WORKLOADS[workload](runner, data.draw(st.integers(1, 2)))
        assert "Traceback" not in done.err and {path: path.read_bytes() for path in planted} == planted
    assert runner.dlio("clean", runner.data, "--yes").status == 0
    assert {path: path.read_bytes() for path in planted} == planted


@pytest.mark.parametrize("edit", [lambda old: old[:100] + noise(len(old) - 100), lambda old: old + b"appended"])
def test_an_unfinished_increment_is_not_ours_for_its_start_alone(runner, edit):
    assert runner.checkpoints(1, 0, {"run.scale": 0.01, "incremental.method": "list"}).status == 0
    (manifest,), (delta,) = runner.data.glob("*/.manifest.json"), runner.data.glob("*/*.delta")
    manifest.write_text(manifest.read_text().replace('"complete"', '"writing"'))
    plant(delta, edited := edit(delta.read_bytes()))
    assert runner.dlio("clean", runner.data, "--yes").status == 0 and delta.read_bytes() == edited


@pytest.mark.slow
def test_real_checkpoints_are_refused_before_any_change_unless_the_user_says_so(runner):
    assert runner.checkpoints(2, 0, SMALL, ranks=2).status == 0
    real = plant(runner.data / WEIGHTS.replace("step1", "step2").replace("rank_0_mp", "rank_1_mp"), b"REAL WEIGHTS")
    before = contents(runner.data)
    runner.checkpoints(2, 0, SMALL, ranks=2).error(2, real, "run.replace_unmarked")
    runner.checkpoints(2, 0, SMALL).error(2, real)  # one rank has no such name, but the old manifest does
    assert contents(runner.data) == before
    assert runner.checkpoints(2, 0, SMALL | {"run.replace_unmarked": True}).status == 0
    assert real.read_bytes() == b"REAL WEIGHTS"  # it was not in the way
    assert runner.checkpoints(2, 1, SMALL | {"run.replace_unmarked": True}, ranks=2).status == 0


@pytest.mark.parametrize("has_manifest", [True, False], ids=["beside our manifest", "as DLIO leaves it"])
def test_a_file_of_the_planned_name_and_size_is_not_ours(runner, has_manifest):
    assert runner.checkpoints(1, 0, SMALL).status == 0
    if not has_manifest:
        (runner.data / "global_epoch1_step1/.manifest.json").unlink()
    plant(runner.data / WEIGHTS, noise(files_in(runner.data)[WEIGHTS]))
    before = contents(runner.data)
    runner.checkpoints(1, 0, SMALL).error(2, WEIGHTS, "run.replace_unmarked")
    assert contents(runner.data) == before
    assert runner.checkpoints(1, 1, SMALL | {"run.replace_unmarked": True}).summary["checkpointing"]["load"]["verified"]


def test_a_folder_of_real_checkpoints_behind_a_link(runner):
    real = plant(runner.folder / "real" / Path(WEIGHTS).name, b"REAL WEIGHTS")
    runner.data.mkdir()
    (runner.data / "global_epoch1_step1").symlink_to(real.parent)
    runner.checkpoints(1, 0, SMALL).error(2, real.name)
    assert os.listdir(real.parent) == [real.name] and real.read_bytes() == b"REAL WEIGHTS"


def test_a_file_replaced_during_the_run_is_not_removed_with_its_checkpoint(runner):
    hold = [{"call": "fsync", "path": "step2/.*optim", "sleep": 1, "touch": str(mark := runner.folder / "reached")}]
    job = runner.start_checkpoints(3, 0, SMALL | {"run.keep_checkpoints": 2}, faults=hold)
    wait_until(mark.exists)
    plant(runner.data / WEIGHTS, b"REAL WEIGHTS")
    job.finish().error(1, WEIGHTS, "not removed")
    assert (runner.data / WEIGHTS).read_bytes() == b"REAL WEIGHTS"


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"storage.storage_type": "direct_fs"},
        {"incremental.method": "tree", "incremental.change_fraction": 0.5},
        {"incremental.method": "basic", "incremental.pattern": "moved", "storage.storage_type": "direct_fs"},
        {"incremental.method": "list", "incremental.chunk_size": 1000, "payload.dedup_ratio": 3},
    ],
)
def test_a_checkpoint_that_a_crash_cut_off_is_ours(runner, disk, more):
    first = more | {"run.scale": 0.1, "streaming.chunk_size": "64KiB", "streaming.threads": 1}
    lost = {"call": "pwrite", "path": "step2/", "skip": True, "times": 0 if "payload.dedup_ratio" in more else 1}
    assert runner.checkpoints(2, 0, first, faults=[lost, *dies_at("step2/", 3)]).status != 0
    assert runner.checkpoints(2, 1, SMALL).status == 0 and len(files_in(runner.data)) == 4


def test_a_refused_generation_leaves_no_claim_on_the_files(runner):
    for index in range(1, 12):
        plant(runner.data / f"train/img_{index:02d}_of_12.npz", b"REAL")
    before = contents(runner.data)
    for size in (1_000_000, 20_000):
        runner.training({"dataset.record_length_bytes": size}, generate=True).error(2, "_of_12.npz", "not generated")
    assert contents(runner.data) == before


@pytest.mark.slow
def test_a_manifest_that_outlived_its_files_does_not_speak_for_another_layout(runner):
    assert runner.training(GENERATE, generate=True).status == 0
    shutil.rmtree(runner.data / "train")
    for index in range(12):
        (runner.data / f"train/{index % 2}").mkdir(parents=True, exist_ok=True)
        np.savez(runner.data / f"train/{index % 2}/img_{index:02d}_of_12.npz", x=np.ones((100, 100, 1), np.uint8))
    theirs = {"dataset.record_length_bytes": 10_000, "dataset.num_subfolders_train": 2}
    assert "foreign_files" in runner.training(theirs | {"dataset.keep_files": False}).warnings
    runner.training(theirs, generate=True).error(2, "not generated")
    assert len(files_in(runner.data)) == 12


@pytest.mark.parametrize("crashed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_sample_of_the_users_among_many_is_found_whatever_its_time(runner, dlio, crashed):
    many = GENERATE | {"dataset.num_files_train": 1000, "dataset.record_length_bytes": 400, "dataset.format": "npy"}
    done = runner.training(many, generate=True, faults=dies_at("img", 800) if crashed else None)
    assert (done.status != 0) == crashed
    victim = runner.data / "train/img_0345_of_1000.npy"
    overwrite(victim, 128, noise(400))
    for path in (*runner.data.glob("train/img_000*"), *runner.data.glob(".*.json")):
        os.utime(path, (4e9, 4e9))  # as after a copy that came to these last
    runner.training(many | {"dataset.record_length_bytes": 900}, generate=True).error(2, victim)
    assert dlio("clean", runner.data, "--yes").status == 0 and list(contents(runner.data)) == [victim]


@pytest.mark.slow
def test_the_ranks_share_one_small_read_of_each_file_and_only_one_reads_the_manifest(runner):
    many = GENERATE | {"dataset.num_files_train": 300, "dataset.format": "npy"}
    assert runner.training(many, generate=True).status == 0
    launcher, _ = tracing(runner, "openat,pread64")
    assert runner.training(many, generate=True, ranks=3, launcher=launcher).status == 0
    traces = [path.read_text() for path in runner.folder.glob("trace.*")]
    reads = [re.findall(r"pread64\(\d+<.*/img_.*= (\d+)", trace) for trace in traces]
    assert sorted(filter(None, reads)) == [["10128"] * 100] * 3
    assert sum('.npy.json", O_RDONLY' in trace for trace in traces) == 1


@pytest.mark.parametrize(
    "name", ["npy", "csv", *(pytest.param(each, marks=pytest.mark.slow) for each in OTHER_FORMATS)]
)
def test_a_users_edits_stay_though_the_manifest_is_newer(runner, dlio, name):
    settings = GENERATE | {"dataset.format": name, "dataset.record_length_bytes": 160_000}
    assert runner.training(settings, generate=True).status == 0
    grown, rewritten = (runner.data / f"train/img_0{number}_of_12.{name}" for number in (3, 4))
    overwrite(grown, grown.stat().st_size, b"1,2,3\n" * 1000)
    if name not in ("csv", "png", "hdf5", "parquet"):
        overwrite(rewritten, 20_000, noise(120_000))
    for path in runner.data.glob(".*.json"):
        os.utime(path, (4e9, 4e9))
    assert dlio("clean", runner.data, "--yes").status == 0
    left = {path for path in contents(runner.data) if path.suffix != ".idx"}
    assert left == ({grown} if name in ("csv", "png", "hdf5", "parquet") else {grown, rewritten})


def test_a_link_to_another_folders_checkpoint_is_not_followed(runner):
    assert runner.checkpoints(1, 0, SMALL).status == 0
    (runner.folder / "other").mkdir()
    (runner.folder / "other/global_epoch1_step1").symlink_to(runner.data / "global_epoch1_step1")
    before = contents(runner.data)
    runner.checkpoints(1, 0, SMALL | {"checkpoint.checkpoint_folder": runner.folder / "other"}).error(2, "is a link")
    assert contents(runner.data) == before


def test_a_file_in_the_way_of_a_larger_tree_is_refused_before_the_old_one_goes(runner):
    assert runner.dlio("mdtest", "-d", runner.data, "-n", 5, "-F", "-C").status == 0
    theirs = plant(runner.data / "metadata.tree/iteration.0/shared/file.0.7", b"REAL")
    before = contents(runner.data)
    runner.dlio("mdtest", "-d", runner.data, "-n", 10, "-F", "-C").error(2, theirs)
    assert contents(runner.data) == before and runner.dlio("mdtest", "-d", runner.data, "-n", 7, "-F").status == 0


def test_an_index_stays_with_the_users_data_file(runner, dlio):
    assert runner.training(GENERATE | {"dataset.format": "indexed_binary"}, generate=True).status == 0
    theirs = plant(runner.data / "train/img_03_of_12.indexed_binary", noise(10_000))
    assert dlio("clean", runner.data, "--yes").status == 0
    assert sorted(map(str, contents(runner.data))) == [f"{theirs}{ending}" for ending in ("", ".off.idx", ".sz.idx")]


def test_data_among_the_holes_of_an_unfinished_checkpoint_is_looked_for(runner, dlio):
    assert runner.checkpoints(1, 0, SMALL, faults=dies_at("optim")).status != 0
    size = files_in(runner.data)[WEIGHTS]
    theirs = plant(runner.data / WEIGHTS, bytes(size // 2) + b"a disk image" + bytes(size // 3))
    assert dlio("clean", runner.data, "--yes").status == 0 and list(contents(runner.data)) == [theirs]


def test_a_file_replaced_before_a_timed_removal_stays(runner):
    mark, gate = runner.folder / "reached", runner.folder / "gate"
    hold = [{"call": "open", "path": "file.0.2", "touch": str(mark), "until": str(gate), "times": 1}]
    job = runner.start("dlio", ["mdtest", "-d", runner.data, "-n", 3, "-F", "-C", "-T", "-r"], faults=hold)
    wait_until(mark.exists)
    theirs = plant(runner.data / "metadata.tree/iteration.0/shared/file.0.1", b"REAL")
    gate.touch()
    job.finish().error(1, theirs, "not removed")
    assert theirs.read_bytes() == b"REAL"


@pytest.mark.parametrize("command", ["clean", pytest.param("rerun", marks=pytest.mark.slow)])
def test_a_librarys_temporary_files_go_only_if_they_are_ours(runner, dlio, command):
    shutil.copytree(SAMPLES / "checkpoint-v2", runner.data, copy_function=shutil.copyfile)
    step = runner.data / "global_epoch1_step1"
    (manifest := step / ".manifest.json").write_text(manifest.read_text().replace('"complete"', '"writing"'))
    next(step.glob("*optim*")).rename(step / ".tmpOurs01")
    plant(step / ".tmpOurs02", bytes(5000))  # safetensors gives the file its length first
    theirs = plant(step / ".tmpTheirs", noise(5000))
    done = dlio("clean", runner.data, "--yes") if command == "clean" else runner.checkpoints(1, 0, SMALL)
    assert done.status == 0 and list(step.glob(".tmp*")) == [theirs] and not list(step.glob("*.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["npz", "npy", "jpeg", "png", "tfrecord", "parquet", "hdf5", "csv", "synthetic"])
def test_each_format_is_recognised_even_as_a_copy(runner, dlio, name):
    own = GENERATE | {"dataset.format": name, "dataset.record_length_bytes": 200_000}
    own |= {"dataset.record_length_bytes_stdev": 5000, "dataset.num_files_eval": 2}
    if name == "parquet":
        own |= {
            "dataset.parquet.columns": "[{name:a,dtype:int8,size:900},{name:b,dtype:string}]",
            "dataset.compression": "zstd",
        }
    assert runner.training(own, generate=True).status == 0
    shutil.copytree(runner.data, copy := runner.folder / "copy")
    victim = copy / f"train/img_05_of_12.{name}"
    overwrite(victim, victim.stat().st_size // 2, b"mine")
    assert dlio("clean", copy, "--yes").status == 0 and list(files_in(copy)) == [f"train/{victim.name}"]
    assert dlio("clean", runner.data, "--yes").status == 0 and not os.listdir(runner.data)


def test_what_the_releases_wrote_is_ours(runner, dlio):
    for sample in SAMPLES.glob("*-v[0-9]"):
        if not sample.name.startswith(("result", "unfinished", "lease")):
            shutil.copytree(sample, runner.data / sample.name, copy_function=shutil.copyfile)
    shutil.rmtree(runner.data / "diagnose-v1/results")  # which dlio clean leaves alone
    done = dlio("clean", runner.data, "--yes")
    assert "not ours" not in done.out and not contents(runner.data)


def test_a_dataset_whose_seed_was_lost_cannot_be_shown_to_be_ours(runner, dlio):
    """The first release generated it twice, which left a seed in the manifest that none of the files was made from."""
    shutil.copytree(SAMPLES / "dataset-v1-resumed", runner.data, copy_function=shutil.copyfile)
    for path in runner.data.glob(".*.json"):
        path.touch()
    before = files_in(runner.data)
    assert dlio("clean", runner.data, "--yes").out.count("not ours") == 6 and files_in(runner.data) == before


def test_a_manifest_that_appears_during_the_run_is_not_replaced(runner):
    hold = [{"call": "fsync", "path": "step1/.*optim", "sleep": 1, "touch": str(mark := runner.folder / "reached")}]
    job = runner.start_checkpoints(2, 0, SMALL, faults=hold)
    wait_until(mark.exists)
    theirs = plant(runner.data / "global_epoch1_step2/.manifest.json", b"REAL")
    job.finish().error(1, theirs)
    assert theirs.read_bytes() == b"REAL"


def test_clean_lists_before_it_removes_and_leaves_the_rest(runner, dlio):
    assert runner.checkpoints(1, 0, SMALL).status == 0
    assert runner.dlio("mdtest", "-d", runner.data / "deeper", "-n", 3, "-C", "-u", "-z", 1).status == 0
    mine = plant(runner.data / WEIGHTS, b"REAL WEIGHTS")
    before = contents(runner.data)
    listed = dlio("clean", runner.data)
    assert contents(runner.data) == before and "--yes" in listed.out and f"not ours: {mine}" in listed.out
    assert {line for line in listed.out.splitlines() if line.startswith("/")} == set(map(str, before.keys() - {mine}))
    assert "Removed 5 files" in dlio("clean", "data", "--yes").out
    assert set(runner.data.rglob("*")) == {mine, mine.parent, runner.data / "deeper"}
    dlio("clean", "bucket/prefix").error(2, "no such folder", "s3://")
