"""Only what is provably a benchmark's is replaced or removed."""

import io
import json
import os
import pickle
import random
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SAMPLES, Runner, files_in, overwrite, tracing, wait_until

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.io.storage import open_storage
from dlio_benchmark.runtime.ownership.headers import has_real_header

SMALL = {"run.scale": 0.02}
WEIGHTS = "global_epoch1_step1/zero_pp_rank_0_mp_rank_0_model_states.pt"
GENERATE = {"workflow.train": False, "dataset.record_length_bytes": 10_000}


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def zipped(data):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", data)
    return out.getvalue()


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
@settings(max_examples=8)
@given(data=st.data())
def test_foreign_files_under_our_own_names_survive_every_workload(tmp_path, written, workload, data):
    runner = Runner(Path(tempfile.mkdtemp(dir=tmp_path)))
    shutil.copytree(written(workload), runner.data)
    ours = sorted(contents(runner.data))
    manifests = [path for path in ours if path.name.startswith(".")]
    drafts = [path.with_name(f"{path.name}.draft" if path in manifests else f".{path.name}.draft") for path in ours]
    locks = [runner.data / f".dlio-lock{ending}" for ending in ("", "-dataset", "-metadata", "-252f10c8")]
    names = st.sampled_from([path for path in ours if path not in manifests]) | st.sampled_from(
        manifests + drafts + locks
    )
    sizes = {path: path.stat().st_size for path in ours}
    history = data.draw(st.sampled_from(["finished", "cut off", "no manifests", "only manifests"]))
    for path in ours:
        if history == ("no manifests" if path in manifests else "only manifests"):
            path.unlink()
        elif history == "cut off" and path in manifests:
            changes = {"state": "writing", "complete": False, "transfers": [], "file_bytes": []}
            path.write_text(json.dumps(json.loads(path.read_text()) | changes, separators=(",", ":")))
    planted = {}
    for path in data.draw(st.lists(names, min_size=1, max_size=3, unique=True)):
        size = data.draw(st.sampled_from([sizes.get(path, 512), 20, 5000]))
        # Bare bytes of a checkpoint file's planned size would pass for DLIO's.
        header = zipped(b"") if path.suffix == ".pt" else b""
        planted[path] = (header + noise(size, path.name))[: max(size, len(header))]
        plant(path, planted[path])
        if data.draw(st.booleans()):
            os.utime(path, (1e9, 1e9))
    done = WORKLOADS[workload](runner, data.draw(st.integers(1, 2)))
    assert "Traceback" not in done.err and {path: path.read_bytes() for path in planted} == planted
    assert runner.dlio("clean", runner.data, "--yes").status == 0
    assert {path: path.read_bytes() for path in planted} == planted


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


@pytest.mark.slow
def test_dlios_files_are_replaced_but_not_a_real_one_of_the_same_size(runner):
    assert runner.checkpoints(1, 0, SMALL).status == 0
    (runner.data / "global_epoch1_step1/.manifest.json").unlink()
    for number, (name, size) in enumerate(files_in(runner.data).items()):
        plant(runner.data / name, noise(size) if number else bytes(size))
    assert runner.checkpoints(1, 0, SMALL).status == 0
    overwrite(runner.data / WEIGHTS, 0, zipped(b"tensors"))
    runner.checkpoints(1, 0, SMALL).error(2, WEIGHTS)


@pytest.mark.parametrize(
    ("start", "is_real"),
    [
        (zipped(b"tensors"), True),
        (safetensors.numpy.save({"weight": np.ones(3)}), True),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), True),  # how torch.save's older format starts
        *((pickle.dumps({"weight": [1.0, 2.0]}, protocol), True) for protocol in range(6)),
        *((pickle.dumps({"weight": noise(100_000)}, protocol), True) for protocol in range(2, 6)),
        (pickle.dumps(np.ones(20_000)), True),
        (b"PK\3\4", False),
        (b"\x80\x02\xff", False),
        (b"\x80\x04.", False),
        ((100).to_bytes(8, "little") + b"{", False),
        (bytes(70_000), False),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_header_counts_only_if_it_parses(tmp_path, start, is_real):
    size = plant(tmp_path / "file", start + noise(5000)).stat().st_size
    assert has_real_header(open_storage(StorageSettings(), str(tmp_path), Activity()), "file", size) == is_real


def test_noise_is_not_taken_for_a_header(tmp_path):
    storage = open_storage(StorageSettings(), str(tmp_path), Activity())
    for seed in range(3000):
        plant(tmp_path / "file", noise(2000, seed))
        assert not has_real_header(storage, "file", 2000)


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


@pytest.mark.slow
@pytest.mark.parametrize("crashed", [False, True])
def test_one_foreign_file_among_many_is_found_without_reading_them_all(runner, crashed):
    many = GENERATE | {"dataset.num_files_train": 3000, "dataset.record_length_bytes": 400, "dataset.format": "npy"}
    assert (
        runner.training(many, generate=True, faults=dies_at("img", 2500) if crashed else None).status != 0
    ) == crashed
    victim = runner.data / "train/img_1234_of_3000.npy"
    ours, times = victim.read_bytes(), victim.stat()
    overwrite(victim, 128, noise(400))
    os.utime(victim, ns=(times.st_atime_ns, times.st_mtime_ns))
    larger = many | {"dataset.record_length_bytes": 900}
    runner.training(larger, generate=True).error(2, victim)
    victim.write_bytes(ours)
    launcher, trace = tracing(runner, "openat")
    assert runner.training(larger, generate=True, launcher=launcher).status == 0
    assert 0 < trace().count('_of_3000.npy", O_RDONLY') < 300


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


def test_what_the_first_release_wrote_is_ours(runner, dlio):
    """Its dataset was generated twice, which left a seed in the manifest that none of the files was made from."""
    for name in ("checkpoint-v1", "incremental-v1", "dataset-v1", "dataset-v1-resumed", "probes-v1"):
        shutil.copytree(SAMPLES / name, runner.data / name, copy_function=shutil.copyfile)
    for path in runner.data.glob("dataset-v1-resumed/.*.json"):
        path.touch()  # git keeps no times, and the manifest is the last to be written
    done = dlio("clean", runner.data, "--yes")
    assert "not ours" not in done.out and not contents(runner.data)


def test_a_file_of_another_size_is_not_taken_for_one_whose_seed_was_lost(runner, dlio):
    shutil.copytree(SAMPLES / "dataset-v1-resumed", runner.data, copy_function=shutil.copyfile)
    theirs = runner.data / "train/img_1_of_2.tfrecord"
    theirs.write_bytes(theirs.read_bytes()[:700])
    for path in runner.data.glob(".*.json"):
        path.touch()
    assert f"not ours: {theirs}" in dlio("clean", runner.data, "--yes").out and theirs.exists()


def test_a_manifest_that_appears_during_the_run_is_not_replaced(runner):
    hold = [{"call": "fsync", "path": "step1/.*optim", "sleep": 1, "touch": str(mark := runner.folder / "reached")}]
    job = runner.start_checkpoints(2, 0, SMALL, faults=hold)
    wait_until(mark.exists)
    theirs = plant(runner.data / "global_epoch1_step2/.manifest.json", b"REAL")
    job.finish().error(1, theirs)
    assert theirs.read_bytes() == b"REAL"


def test_clean_takes_only_our_own_lock_names(runner, dlio):
    for name in (".dlio-lock", ".dlio-lock.1", ".dlio-lock-dataset", ".dlio-lockfile"):
        plant(runner.data / name, b"")
    assert dlio("clean", runner.data, "--yes").status == 0 and os.listdir(runner.data) == [".dlio-lockfile"]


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


def test_clean_refuses_while_a_job_is_writing(runner, dlio):
    hold = [{"call": "fsync", "path": "optim", "sleep": 600, "touch": str(mark := runner.folder / "reached")}]
    job = runner.start_checkpoints(1, 0, SMALL, faults=hold)
    wait_until(mark.exists)
    for folder in (runner.data, runner.data / "global_epoch1_step1"):
        dlio("clean", folder, "--yes").error(2, "another job")
    job.kill()
    job.finish()
    assert dlio("clean", runner.data, "--yes").status == 0 and not os.listdir(runner.data)
