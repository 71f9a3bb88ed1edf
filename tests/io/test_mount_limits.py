"""Mounts that can do less than a local disk, and hosts that have less."""

import errno
import fcntl
import os
import re
from contextlib import closing

import mounts
import pytest
from support import files_in, overrides, tracing

from dlio_benchmark import machine
from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StorageSettings, StreamingSettings
from dlio_benchmark.io.payload import Payload, Recipe
from dlio_benchmark.io.storage import open_storage
from dlio_benchmark.io.storage.base import MountAbilities
from dlio_benchmark.io.streaming import Streamer, tune
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.workloads.checkpoint import manifests

KIB, MIB = 2**10, 2**20
SMALL = {"run.scale": 0.02, "streaming.chunk_size": "64KiB"}
NO_RENAME = [{"call": call, "path": "/data/", "errno": "ENOSYS"} for call in ("rename", "replace")]


@pytest.fixture
def bucket_folder(runner):
    with mounts.bucket_mount(runner.folder / "backing", runner.folder / "bucket") as point:
        runner.data = point / "data"
        yield runner.folder / "backing/data"


@pytest.mark.parametrize("kind", ["local_fs", pytest.param("direct_fs", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_checkpoints_on_a_bucket_mount(runner, bucket_folder, kind):
    settings = SMALL | {"storage.storage_type": kind, "run.keep_checkpoints": 1}
    done = runner.checkpoints(2, 1, settings | {"streaming.threads": 3}, ranks=2)
    section, abilities = done.summary["checkpointing"], done.summary["environment"]["storage"]["abilities"]
    assert (abilities["rename"], abilities["random_writes"], "sequential_writes" in done.warnings) == (
        False,
        False,
        True,
    )
    assert [section[phase]["buffers"]["count"] for phase in ("save", "load")] == [1, 3] and section["load"]["verified"]
    assert runner.checkpoints(2, 1, settings | {"incremental.method": "list"}).summary["checkpointing"]["load"][
        "verified"
    ]
    assert not [path for path in bucket_folder.rglob(".*") if path.name != ".manifest.json"]


@pytest.mark.slow
def test_a_dataset_on_a_bucket_mount_is_never_resumed_from_a_partial_file(runner, bucket_folder):
    settings = {"streaming.chunk_size": "32KiB", "streaming.threads": 1, "dataset.num_subfolders_train": 2}
    faults = [{"call": "pwrite", "path": "img", "after": 10, "signal": "SIGKILL"}]
    assert runner.training(settings, generate=True, faults=faults).status != 0
    assert len(set(files_in(bucket_folder).values())) == 2
    assert runner.training(settings, generate=True, ranks=2).summary["training"]["verified"]
    assert runner.training(settings | {"dataset.keep_files": False}).status == 0 and not files_in(bucket_folder)


@pytest.mark.slow
def test_what_a_bucket_mount_cannot_do_is_refused(runner, bucket_folder):
    assert runner.dlio("ior", "-o", runner.data / "f", "-F", ranks=2).summary["bandwidth"]["read"]["verified"]
    runner.dlio("ior", "-o", runner.data / "f", ranks=2).error(2, "only sequential writes")
    with mounts.bucket_mount(runner.folder / "other", runner.folder / "keeps", "--no-delete") as point:
        runner.checkpoints(settings={"checkpoint.checkpoint_folder": point}).error(2, "--allow-delete")


@pytest.mark.parametrize("kind", ["local_fs", "parallel_fs", "direct_fs"])
def test_a_bucket_mount_that_takes_any_write_is_still_written_in_order(tmp_path, monkeypatch, kind):
    """gcsfuse passes the trial of random writes, by turning to a local copy."""
    monkeypatch.setattr(machine, "mount_of", lambda path: machine.Mount(path, "fuse.gcsfuse"))
    storage = open_storage(StorageSettings(kind), str(tmp_path), Activity())
    storage.adapt(MountAbilities())
    assert tune(StreamingSettings(threads=3), storage.traits.for_writing(), 8).threads == 3
    assert tune(StreamingSettings(), storage.traits.for_reading(), 8).threads > 1
    tuning = tune(StreamingSettings(chunk_size=64 * KIB), storage.traits.for_writing(), 8)
    assert tuning.threads == 1

    gaps, write = [], os.pwrite
    monkeypatch.setattr(
        os, "pwrite", lambda fd, data, at: gaps.append(at - os.fstat(fd).st_size) or write(fd, data, at)
    )
    with closing(Streamer(tuning, Activity())) as streamer:
        streamer.write(storage, "file", MIB, Payload(Recipe("s"), "file").fill, True, Stopwatch(1))
    assert gaps == [0] * 16


def test_without_rename_a_crash_between_two_manifests_leaves_the_checkpoint_ours(runner):
    dies = {"call": "open", "path": r"step1/\.manifest\.json$", "after": 1, "signal": "SIGKILL"}
    assert runner.checkpoints(1, 0, SMALL, faults=[*NO_RENAME, dies]).status != 0
    assert [path.name for path in runner.data.glob("*/.*")] == [".manifest.json.draft"]
    assert manifests.load(open_storage(StorageSettings(), str(runner.data), Activity()), "global_epoch1_step1").complete
    assert runner.checkpoints(1, 1, {"run.scale": 0.01}, faults=NO_RENAME).status == 0


def test_a_shared_file_that_another_host_makes_at_the_same_moment(runner):
    raced = [{"call": "open", "path": "/shared$", "errno": "EEXIST", "times": 1, "rank": 1}]
    assert runner.dlio("ior", "-o", runner.data / "shared", "-w", "-R", ranks=2, faults=raced).status == 0


@pytest.mark.parametrize("alignment", [16 * KIB, 64 * KIB])
def test_o_direct_on_a_device_with_large_blocks(disk, monkeypatch, alignment):
    def strict(call):
        def checked(fd, data, offset):
            size = len(data[0] if isinstance(data, list | tuple) else data)
            if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT and (offset | size) % alignment:
                raise OSError(errno.EINVAL, "Invalid argument")
            return call(fd, data, offset)

        return checked

    for name in ("pwrite", "pwritev", "preadv"):
        monkeypatch.setattr(os, name, strict(getattr(os, name)))
    writing, reading = (open_storage(StorageSettings("direct_fs"), str(disk), Activity()) for _ in range(2))
    writing.adapt(writing.try_abilities())
    payload, size_bytes = Payload(Recipe("seed"), "file"), MIB + 5000
    streamer = Streamer(tune(StreamingSettings(memory_limit=900 * KIB), writing.traits, 1), Activity())
    streamer.write(writing, "file", size_bytes, payload.fill, True, Stopwatch(4))
    reading.try_reading("file")
    streamer.read(reading, "file", size_bytes, payload.first_difference, watch := Stopwatch(4))
    assert (writing.traits.alignment, reading.traits.alignment, watch.settled_bytes()) == (
        alignment,
        alignment,
        size_bytes,
    )


@pytest.mark.parametrize("write_behind", [True, False])
def test_write_behind_is_obeyed_and_recorded(runner, disk, write_behind):
    launcher, trace = tracing(runner, "sync_file_range,fsync")
    settings = {"model.num_layers": 5, "streaming.write_behind": write_behind}
    done = runner.checkpoints(1, 0, settings, launcher=launcher)
    assert bool(re.search(r"sync_file_range\(.*, 16777216, ", trace())) == write_behind
    assert len(re.findall(r"fsync\(\d+<.*\.pt>", trace())) == 2
    assert done.summary["environment"]["storage"]["write_behind"] is write_behind


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": "268435456",
                "job/step/memory.max": "max",
                "job/memory.stat": "anon 1000\nfile 9000\nshmem 24",
            },
        ),
        (
            "4:memory:/job\n0::/",
            {
                "memory/job/memory.limit_in_bytes": "268435456",
                "memory/memory.limit_in_bytes": "9223372036854771712",
                "memory/job/memory.stat": "shmem 7\ntotal_rss 1000\ntotal_shmem 24",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_a_containers_memory_limit_is_found(tmp_path, tmpfs, monkeypatch, membership, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    read = machine._text
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_text", lambda path: membership if path == "/proc/self/cgroup" else read(path))
    assert machine.memory_limit_bytes() == 256 * MIB
    free_bytes = min(256 * MIB - 1024, os.statvfs(tmpfs).f_bavail * os.statvfs(tmpfs).f_frsize)
    assert open_storage(StorageSettings(), str(tmpfs), Activity()).free_space().size_bytes == free_bytes


@pytest.mark.slow
def test_what_would_overflow_a_container_is_refused(runner, tmpfs):
    """The job gets a control group's files of its own to read. No real limit is set."""
    mounts.require("unshare")
    script = 'mount -t tmpfs none /sys/fs/cgroup && echo 314572800 > /sys/fs/cgroup/memory.max && exec "$@"'
    contained = {"launcher": ["unshare", "--mount", "sh", "-c", script, "sh"]}
    (host,) = runner.checkpoints(settings=SMALL, **contained).summary["environment"]["hosts"]
    assert host["memory_limit_bytes"] == 300 * MIB < host["memory_bytes"]
    runner.checkpoints(20, 0, {"checkpoint.checkpoint_folder": tmpfs}, **contained).error(2, "room for 300 MiB")
    buffers = {"streaming.memory_limit": "1GiB", "streaming.threads": 4, "streaming.chunk_size": "64MiB"}
    runner.checkpoints(settings=buffers, **contained).error(2, "300 MiB that this host or container allows")
    digests = {"incremental.method": "tree", "incremental.chunk_size": 32}
    runner.checkpoints(settings=digests, **contained).error(2, "digests would take", "300 MiB")


@pytest.mark.slow
@pytest.mark.parametrize("layout", [True, False], ids=["own files", "shared file"])
def test_a_file_for_random_reads_is_prepared_in_large_writes(runner, disk, layout):
    launcher, trace = tracing(runner, "pwrite64")
    settings = {"run.folder": runner.data, "bandwidth.block_size": 8 * MIB + 4 * KIB, "bandwidth.iterations": 1}
    settings |= {"bandwidth.file_per_process": layout, "bandwidth.segments": 2, "bandwidth.deadline": 0.1}
    done = runner.benchmark("workload=random_reads", *overrides(settings), ranks=2, launcher=launcher)
    assert done.summary["bandwidth"]["read"]["verified"] and "foreign_files" not in done.warnings
    assert 0 < len(re.findall(r"pwrite64\(\d+<.*/random_reads", trace())) <= 12
