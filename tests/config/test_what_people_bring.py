"""Older layouts, DLIO's own workloads, and the rule that a setting is obeyed or named."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import SMALL_DATASET, TINY, files_in, flip_bit, overrides

from dlio_benchmark.cli.requests import read_request
from dlio_benchmark.config.load import known_keys
from dlio_benchmark.config.usage import unused_key_notices
from dlio_benchmark.errors import InputError

TRAINING = ["workload=unet3d_b200", *overrides(SMALL_DATASET), "workload.workflow.generate_data=true"]
CHECKPOINTS = ["workload=llama3_8b", *overrides(TINY), "workload.run.scale=0.001"]
WORKLOADS = {
    "checkpoints": CHECKPOINTS,
    "generation": [*TRAINING, "workload.workflow.train=false"],
    "training": TRAINING,
    "training with checkpoints": [
        *TRAINING,
        *overrides({"workflow.checkpoint": True, "checkpoint.checkpoint_after_epoch": 1, "model.model_size": 9}),
    ],
    "bandwidth": ["workload=checkpoint_writes", "workload.run.scale=0.0001", "workload.bandwidth.read=true"],
    "metadata": ["workload=small_files", "workload.run.scale=0.001"],
}
# They describe the run in its result. Storage options are judged one by one.
ALWAYS_IN_EFFECT = {"model.name", "framework", "reader.data_loader", "run.label", "storage.storage_options"}


@pytest.mark.parametrize("arguments", WORKLOADS.values(), ids=WORKLOADS)
@pytest.mark.slow
def test_every_key_is_read_by_the_run_or_named_in_a_warning(tmp_path, arguments):
    subprocess.run([sys.executable, Path(__file__).with_name("note_reads.py"), *arguments], cwd=tmp_path, check=True)
    request, read = read_request("", arguments, None), set((tmp_path / "keys-read").read_text().split())
    unread = {key for key, member in known_keys().items() if not isinstance(member, type)} - read - ALWAYS_IN_EFFECT
    assert len(unread) > 20
    assert not sorted(key for key in unread if not unused_key_notices([key], request.settings, request.probes))


def findings(*arguments, config_dir=None):
    return [notice.finding for notice in read_request("", list(arguments), config_dir).notices]


def test_a_key_that_only_mlpstorage_needs_is_not_named():
    assert findings("workload=unet3d_b200", "++workload.dataset.num_files_generated=9") == []


@pytest.mark.parametrize(
    ("workload", "cause", "keys"),
    [
        ("llama3_8b", "checkpoint.checkpoint_folder=/mnt/a", "storage.storage_root=/mnt/b"),
        ("llama3_8b", "checkpoint.num_checkpoints_read=0", "checkpoint.recovery_rank_shift=true streaming.verify=full"),
        ("llama3_8b", "storage.storage_type=direct_fs", "streaming.write_behind=true"),
        ("checkpoint_writes", "bandwidth.read=false", "bandwidth.rank_shift=true run.flush_command=true"),
        ("unet3d_b200", "dataset.record_dims=[8,8]", "dataset.record_length_bytes=9"),
        ("unet3d_b200", "reader.data_loader=synthetic", "reader.odirect=true reader.transfer_size=4096"),
        ("small_files", "metadata.stat=false", "metadata.random_stat=true"),
        ("small_files", "metadata.read=false", "metadata.read_size=10"),
        ("small_files", "metadata.depth=0", "metadata.branching=4"),
    ],
)
def test_a_key_that_another_makes_idle_is_named(workload, cause, keys):
    named = " ".join(findings(f"workload={workload}", *(f"++workload.{word}" for word in [cause, *keys.split()])))
    assert [word for word in keys.split() if word.partition("=")[0] not in named] == []


def test_a_root_that_holds_the_folder_is_in_use():
    keys = {"checkpoint.checkpoint_folder": "/mnt/a/llama", "storage.storage_root": "/mnt/a/"}
    assert findings("workload=llama3_8b", *overrides(keys)) == []


def test_small_files_say_that_they_are_not_direct(tmp_path):
    words = overrides({"run.scale": 0.001, "storage.storage_type": "direct_fs"})
    subprocess.run(["dlio_benchmark", "workload=small_files", *words, "hydra.run.dir=r"], cwd=tmp_path, check=True)
    summary = json.loads((tmp_path / "r/summary.json").read_text())
    assert "not_direct" in [warning["code"] for warning in summary["warnings"]]
    assert summary["environment"]["storage"]["io_mode"] == "buffered"


def test_a_shortened_key_is_matched_in_its_own_section():
    with pytest.raises(InputError, match=r"Did you mean checkpoint\.checkpoint_folder\?"):
        findings("workload=llama3_8b", "++workload.checkpoint.folder=/mnt")


def test_older_names_count_wherever_they_are_given(tmp_path):
    (tmp_path / "workload").mkdir()
    old = "model: tiny\ndataset: {record_length: 5}\ncheckpoint: {model_size: 77, tensor_parallelism: 2}\n"
    (tmp_path / "workload/old.yaml").write_text(old + "evaluation: {epochs_between_evals: 0}")
    settings = read_request("", ["workload=old", "workload.dataset.record_length_bytes=6"], str(tmp_path)).settings
    model = settings.model
    assert (model.name, model.model_size_bytes, model.parallelism.tensor) == ("tiny", 77, 2)
    assert (settings.dataset.record_length_bytes, settings.evaluation.epochs_between_evals) == (6, 1)
    words = [
        "workload=unet3d_h100",
        "workload.model=x",
        *overrides({"checkpoint.model_size": 8, "dataset.record_length": 9}),
    ]
    settings = read_request("", words, None).settings
    assert (settings.model.name, settings.model.model_size_bytes, settings.dataset.record_length_bytes) == ("x", 8, 9)


@pytest.mark.parametrize(
    ("root", "kind"), [("s3://b/p", "s3"), ("file:///d", "local_fs"), ("direct:///d", "direct_fs")]
)
def test_s3dlio_goes_by_the_roots_scheme(root, kind):
    words = overrides({"storage.storage_type": "s3dlio", "storage.storage_root": root})
    settings = read_request("", words, None).settings
    assert (settings.storage.storage_type, settings.dataset.data_folder) == (kind, "data/default")


def test_a_run_need_not_repeat_the_spread_of_generation(runner):
    assert runner.training({"workflow.train": False}, generate=True).status == 0 and (runner.data / "valid").is_dir()
    assert "stdev was 0" in runner.training({"dataset.record_length_bytes_stdev": 99}).warnings["generated_otherwise"]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "shuffle"), [("indexed_binary", "off"), ("mmap_indexed_binary", "seed")])
def test_indexed_files_are_made_read_checked_and_removed(runner, dlio, format, shuffle):
    keys = {"dataset.format": format, "reader.sample_shuffle": shuffle, "dataset.num_files_train": 1}
    keys |= {"dataset.num_samples_per_file": 9000, "dataset.record_length_bytes": 64, "reader.batch_size": 1000}
    assert runner.training(keys, generate=True, ranks=2).summary["training"]["verified"]
    file = runner.data / f"train/img_0_of_1.{format}"
    assert np.array_equal(np.fromfile(f"{file}.off.idx", "<u8"), 64 * np.arange(9000))
    assert np.fromfile(f"{file}.sz.idx", "<u8").tolist() == [64] * 9000
    flip_bit(file, 64 * 4000 + 20)
    runner.training(keys).error(1, "checksum")
    flip_bit(file, 64 * 4000 + 20)
    assert dlio("clean", runner.data, "--yes").status == 0 and not files_in(runner.data)
