"""Each figure's trust, from real runs on storage that is honest and on storage that is not."""

import shutil
import subprocess
import time

import pytest

from dlio_benchmark.measure.statscounter import Stopwatch

MIB = 2**20
ONE_READ_A_SAMPLE = {"dataset.format": "npy", "dataset.record_length_bytes": 100, "reader.read_threads": 0}


def refuted(*reasons):
    return {"level": "refuted", "reasons": list(reasons), "proofs": []}


def phases(done):
    return [done.summary["checkpointing"][name] for name in ("save", "load")]


def test_tmpfs_is_refuted(runner, tmpfs):
    done = runner.checkpoints(settings={"checkpoint.checkpoint_folder": tmpfs})
    assert [phase["trust"] for phase in phases(done)] == [refuted("in_memory"), refuted("cached_reads")]
    assert done.summary["trust"] == {"level": "refuted", "reasons": ["cached_reads", "in_memory"]}
    (warning,) = (each for each in done.summary["warnings"] if each["code"] == "cached_reads")
    assert warning["figures"]["cached_fraction"] == 1


def test_discard_is_refuted(runner):
    done = runner.checkpoints(settings={"storage.storage_type": "discard"})
    assert [phase["trust"] for phase in phases(done)] == [refuted("discard")] * 2


def test_reads_that_were_not_checked_and_writes_that_were_not_synced_are_never_proved(runner, disk):
    settings = {"streaming.verify": "none", "checkpoint.fsync": False, "streaming.write_behind": False}
    save, load = phases(runner.checkpoints(settings=settings))
    assert "fsync_off" in save["trust"]["reasons"] and "unverified" in load["trust"]["reasons"]


def test_the_default_check_is_called_sampled(runner, disk):
    (line,) = [line for line in runner.checkpoints().out.splitlines() if "% cached" in line]
    assert " sampled," in line and "verified" not in line


@pytest.mark.parametrize("make", ["truncate -s 8m", "fallocate -l 8m"])
def test_a_read_of_holes_is_named_as_that(runner, disk, make):
    subprocess.run([*make.split(), disk / "holes"], check=True)
    done = runner.dlio("ior", "-r", "-k", "-t", "1m", "-b", "8m", "-o", disk / "holes")
    assert done.summary["bandwidth"]["read"]["trust"] == refuted("holes", "unverified")
    assert "100% of the" in done.warnings["holes"]


def test_time_that_the_main_thread_spends_waiting_is_no_cpu_limit():
    watch, end = Stopwatch(1), time.thread_time() + 0.05
    while time.thread_time() < end:  # as it does at a barrier
        pass
    watch.stop()
    assert watch.tally(0, 0).hosts[0].cpu_seconds < 0.025


def test_random_reads_that_read_ahead_served_are_not_called_cold(runner, disk):
    done = runner.dlio("ior", "-o", runner.data / "f", "-w", "-r", "-e", "-z", "-b", "16m", "-t", "256")
    read = done.summary["bandwidth"]["read"]
    assert read["cached_fraction"] > 0.5 and read["trust"] == refuted("cached_reads")


def test_a_look_up_where_the_item_was_made_is_not_proved(runner, disk):
    done = runner.dlio("mdtest", "-d", runner.data, "-n", "20", "-F", "-N", "1", "-w", "8k", "-e", "8k", ranks=2)
    stat = done.summary["metadata"]["operations"]["file_stat"]
    assert stat["trust"]["level"] != "proved" and "cached_metadata" in stat["trust"]["reasons"]
    assert "witness" not in stat and done.summary["metadata"]["operations"]["file_read"]["rank_shifted"] is False


def test_training_that_read_everything_in_its_first_step_does_not_pass(runner, dlio, disk):
    settings = {"dataset.num_files_train": 1, "dataset.num_samples_per_file": 40, "train.computation_time": 0.01}
    done = runner.training(settings, generate=True, faults=[{"call": "preadv", "sleep": 1}], clock="simulated")
    train = done.summary["training"]["train"]
    assert train["epochs"][0]["au_percent"] > 99 and train["epochs"][0]["counted_io_fraction"] == 0
    assert train["trust"] == refuted("io_uncounted")
    (disk / "spec.yaml").write_text("au: 90%")
    assert dlio("accept", done.results, "--spec", "spec.yaml").status == 3


@pytest.mark.slow
def test_checkpoints_do_not_make_training_look_faster(runner, dlio):
    settings = ONE_READ_A_SAMPLE | {"reader.read_threads": 1, "reader.prefetch_size": 2, "train.epochs": 3}
    saving = {"workflow.checkpoint": True, "checkpoint.checkpoint_folder": runner.folder / "saved"}
    saving |= {"model.model_size": 4_000_000}
    faults = [{"call": "preadv", "path": "img", "sleep": 0.1}, {"call": "pwrite", "path": "states", "sleep": 1}]
    plain, with_checkpoints = (
        runner.training(settings | more, generate=True, faults=faults, clock="simulated")
        for more in ({}, saving | {"checkpoint.steps_between_checkpoints": 2})
    )
    key = "train_throughput_mean_samples_per_second"
    assert with_checkpoints.summary["metric"][key] > 1.3 * plain.summary["metric"][key]
    compared = dlio("compare", plain.results, with_checkpoints.results, "--json").json
    verdicts = {metric["name"]: metric["verdict"] for metric in compared["metrics"]}
    assert verdicts["training.wall_samples"] == "regressed" and "improved" not in verdicts.values()


def test_time_in_the_step_barrier_is_not_a_stall(runner):
    faults = [{"call": "preadv", "rank": 1, "sleep": 0.05}]
    done = runner.training(ONE_READ_A_SAMPLE, generate=True, ranks=2, faults=faults)
    (epoch,) = done.summary["training"]["train"]["epochs"]
    assert epoch["barrier_seconds"] > 0.03 and "slow_barrier" not in done.warnings


@pytest.mark.parametrize("kind", ["npz", "npy", "jpeg", "tfrecord", "hdf5"])
@pytest.mark.slow
def test_a_file_that_holds_another_files_bytes_is_not_verified(runner, kind):
    settings = {"dataset.format": kind}
    assert runner.training(settings, generate=True).summary["training"]["verified"]
    first, second, *_ = sorted((runner.data / "train").glob(f"img*.{kind}"))
    shutil.copy(first, second)
    runner.training(settings).error(1, second.name, "its own bytes")


def test_io_mode_is_that_of_the_training_and_not_of_the_generation(runner, disk):
    done = runner.training({"reader.odirect": True}, generate=True)
    assert done.summary["environment"]["storage"]["io_mode"] == "direct"


def test_sizes_under_a_deadline_are_those_that_were_moved(runner):
    flags = ["-w", "-e", "-F", "-b", "1g", "-t", "1m", "-D", "1"]
    faults = [{"call": "pwrite", "path": "/f", "sleep": 0.25}]
    done = runner.dlio("ior", "-o", runner.data / "f", *flags, faults=faults, clock="simulated")
    (span,) = done.summary["bandwidth"]["write"]["iterations"]
    assert span["bytes"] <= 20 * MIB and f"1 rank x {span['bytes'] // MIB} MiB" in done.out
    assert f"{span['bytes'] // MIB} MiB" in done.warnings["small_data"]
