"""A rank that leads nothing does the same, and knows the same, in a job of any size."""

import json
import re
import subprocess
import sys

import pytest
from support import SMALL_DATASET, TESTS, TINY, overrides, tracing


def checkpoints(ranks, workload="workload=llama3_8b"):
    """A write, a write that replaces it and a read, and a read-only job."""
    line = f"{workload} workload.run.scale={ranks * 2e-6} workload.streaming.threads=1"
    line += " workload.streaming.chunk_size=64KiB"
    counts = "workload.checkpoint.num_checkpoints_write={} workload.checkpoint.num_checkpoints_read={}"
    return [f"{line} {counts.format(*each)}" for each in ((1, 0), (1, 1), (0, 1))]


def bandwidth(ranks):
    keys = {"block_size": "512KiB", "transfer_size": "256KiB", "iterations": 1, "keep_files": True, "deadline": 600}
    line = " ".join(overrides({f"bandwidth.{key}": value for key, value in keys.items()}))
    return [f"workload=checkpoint_writes {line} workload.bandwidth.read=true"] * 2


def metadata(ranks):
    return ["workload=small_files workload.metadata.items=4 workload.metadata.iterations=1"]


def training(ranks):
    keys = SMALL_DATASET | {"dataset.num_files_train": 4 * ranks, "dataset.record_length_bytes": 1000}
    keys |= {"reader.read_threads": 0, "reader.transfer_size": "64KiB", "workflow.generate_data": True}
    return [" ".join(["workload=unet3d_b200", *overrides(keys)])]


def simulated(ranks, folder, jobs):
    """`jobs` gives command lines under which each rank has the same work at any size."""
    command = [sys.executable, TESTS / "simulated_job.py", str(ranks), folder / str(ranks), *jobs(ranks)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


JOBS = {
    "increments": lambda ranks: checkpoints(ranks, "workload=llama3_8b workload.incremental.method=list"),
    "experts": lambda ranks: checkpoints(ranks, "workload=mixtral_8x7b workload.model.parallelism.zero_stage=3"),
    "bandwidth": bandwidth,
    "metadata": metadata,
    "training": training,
}


@pytest.mark.parametrize(
    "jobs", [checkpoints, *(pytest.param(jobs, id=name, marks=pytest.mark.slow) for name, jobs in JOBS.items())]
)
@pytest.mark.slow
def test_its_work_and_memory_do_not_grow_with_the_job(tmpfs, jobs):
    small, large = (simulated(ranks, tmpfs, jobs) for ranks in (24, 96))  # two hosts are a case of their own
    assert large["calls"] < 1.01 * small["calls"]
    assert large["received_bytes"] < 1.02 * small["received_bytes"]
    assert large["peak_bytes"] < 1.02 * small["peak_bytes"]


def last_rank_under(runner, wrapper):
    """Three checkpoints are written and read by two ranks, of which the second starts under that command."""
    keys = TINY | {"checkpoint.checkpoint_folder": runner.data}
    keys |= {"checkpoint.num_checkpoints_write": 3, "checkpoint.num_checkpoints_read": 3}
    script = f'if [ "$OMPI_COMM_WORLD_RANK" = 1 ]; then exec {wrapper} "$@"; fi; exec "$@"'
    launcher = ["mpirun", "-n", 2, "--bind-to", "none", "sh", "-c", script, "sh"]
    done = runner.benchmark("workload=llama3_8b", *overrides(keys), launcher=launcher)
    assert done.status == 0, done.err
    return done


def test_it_loads_few_of_our_modules(runner):
    done = last_rank_under(runner, "env PYTHONVERBOSE=1")
    ours = set(re.findall(r"^import '(dlio_benchmark[\w.]*)'", done.err, re.MULTILINE))
    assert "dlio_benchmark.workloads.checkpoint.workload" in ours and len(ours) <= 100
    assert not [name for name in ours if re.search("training\\.|bandwidth|analysis|incremental|tiered|s3", name)]


def test_it_touches_only_its_own_files_and_seldom(runner):
    tracing(runner, "")  # which skips the test without strace
    for _ in ("into an empty folder", "in place of the earlier ones"):
        last_rank_under(runner, "strace -f --seccomp-bpf -e trace=%file -o trace")
        paths = re.findall(rf'"({runner.data}/[^"]*)"', (runner.folder / "trace").read_text())
        assert not [path for path in paths if not re.search(r"step\d(/zero_pp_rank_1_[^/]*)?$", path)]
        assert 12 <= len(paths) <= 8 * 12  # two files in each of three checkpoints, written and read
