"""A run that cannot fit is refused, one that can is not, and a rerun gets past a disk that an earlier job filled."""

import contextlib
import os

import mounts
import pytest
from support import files_in, overrides

from dlio_benchmark import machine
from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.storage.posix import PosixStorage
from dlio_benchmark.ownership.proof import Usage
from dlio_benchmark.ownership.room import Room

SMALL = {"run.scale": 0.001}
MIB = 2**20


@pytest.fixture
def small_disk(runner):
    with contextlib.ExitStack() as stack:
        yield lambda options: stack.enter_context(mounts.small_tmpfs(runner.data, options))


def fill_up(folder):
    with contextlib.suppress(OSError):
        for number in range(1000):
            (folder / f"filler-{number}").write_bytes(bytes(4096))


def test_a_probe_that_filled_the_disk(runner, small_disk):
    small_disk("size=1m")
    runner.dlio("mdtest", "-d", runner.data, "-F", "-n", 1000, "-w", 100).error(2, "needs 3.9")  # a block for each
    runner.dlio("mdtest", "-d", runner.data, "-F", "-n", 1000, "-w", 100, "-W", 60).error(1, "No space")
    fill_up(runner.data)
    fillers = sorted(runner.data.glob("filler-*"))
    assert runner.dlio("mdtest", "-d", runner.data, "-F", "-n", 5, results=runner.data / "results").status == 0
    assert sorted(runner.data.iterdir()) == [*fillers, runner.data / "results"]


@pytest.mark.parametrize("inodes", [30, *(pytest.param(count, marks=pytest.mark.slow) for count in (31, 32, 33))])
def test_checkpoints_that_took_every_inode(runner, small_disk, inodes):
    small_disk(f"nr_inodes={inodes}")
    runner.checkpoints(10, 0, SMALL).error(2, "needs 40 files")
    dies = [{"call": "pwrite", "path": "step5/.*optim", "signal": "SIGKILL"}]
    assert runner.checkpoints(5, 0, SMALL, faults=dies).status != 0
    for path in runner.data.glob(".dlio-lease*"):  # whose inodes would be enough for a new one
        path.unlink()
    fill_up(runner.data)
    assert runner.checkpoints(10, 1, SMALL | {"run.keep_checkpoints": 1}).status == 0


@pytest.mark.slow
def test_whole_checkpoints_on_a_disk_with_no_free_block(runner, small_disk):
    small_disk("size=1m")
    assert runner.checkpoints(3, 0, SMALL).status == 0
    fill_up(runner.data)
    before = files_in(runner.data)
    runner.checkpoints(3, 0, {"run.scale": 0.1}).error(2, "too little free space")
    assert files_in(runner.data) == before
    assert runner.checkpoints(3, 1, SMALL | {"run.keep_checkpoints": 1}).status == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "larger"),
    [
        ("size=2m", {"dataset.record_length_bytes": 1_000_000}),
        ("nr_inodes=40", {"dataset.record_length_bytes": 100, "dataset.num_files_eval": 40}),
    ],
    ids=["bytes", "inodes"],
)
def test_a_dataset_stays_if_its_successor_would_not_fit(runner, small_disk, options, larger):
    small_disk(options)
    assert runner.training({"workflow.train": False}, generate=True).status == 0
    before = files_in(runner.data)
    runner.training(larger, generate=True).error(2, "too little free space")
    assert files_in(runner.data) == before
    assert runner.training({"dataset.record_length_bytes": 140_000}, generate=True).status == 0  # in the old one's room


def test_a_dataset_and_checkpoints_on_one_disk_are_summed(runner, small_disk):
    small_disk("size=2m")
    both = {"workflow.checkpoint": True, "checkpoint.checkpoint_folder": runner.data / "ck"}
    both |= {"model.model_size_bytes": 1_200_000, "checkpoint.checkpoint_after_epoch": 1}
    runner.training(both, generate=True).error(2, "too little free space", runner.data / "ck", "num_files_train")
    assert not os.listdir(runner.data)
    elsewhere = both | {"checkpoint.checkpoint_folder": runner.folder / "ck"}
    assert runner.training(elsewhere, generate=True).status == 0


@pytest.mark.slow
def test_scratch_and_checkpoints_on_one_disk_are_summed(runner, small_disk):
    small_disk("size=1m")
    settings = {"run.scale": 0.01, "checkpoint.checkpoint_folder": runner.data / "ck"}
    runner.checkpoints(2, 0, settings | {"tiering.scratch_folder": runner.data / "s"}).error(2, "too little free space")
    assert runner.checkpoints(2, 0, settings | {"tiering.scratch_folder": runner.folder / "s"}).status == 0


@pytest.mark.slow
def test_probes_that_remove_their_files_take_turns_at_the_room(runner, small_disk):
    small_disk("size=3m")
    settings = {"run.folder": runner.data, "run.probes": "[checkpoint_writes,large_reads]", "bandwidth.iterations": 1}
    settings |= {"bandwidth.block_size": "2m", "bandwidth.transfer_size": "1m", "bandwidth.direct": False}
    assert runner.benchmark("workload=acceptance", *overrides(settings)).status == 0
    runner.benchmark("workload=acceptance", *overrides(settings | {"bandwidth.keep_files": True})).error(2, "4 MiB")


def fake_statvfs(monkeypatch, free_blocks, free_files):
    found = os.statvfs_result((MIB, MIB, 100, free_blocks, free_blocks, 100, free_files, free_files, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda _: found)


def judged(folder, *stages):
    room = Room()
    for name, needed, replaced in stages:
        room.reserve(PosixStorage(str(folder), Activity()), name, needed, replaced, True, "write less")
    return room.require()


def test_old_files_count_as_room_only_once_they_are_gone(disk, monkeypatch):
    fake_statvfs(monkeypatch, 10, 10)
    dataset, checkpoints = ("dataset", Usage(1, 15 * MIB), Usage()), ("checkpoints", Usage(1, MIB), Usage(1, 20 * MIB))
    assert judged(disk, checkpoints, dataset) == []
    with pytest.raises(InputError, match="needs 15 MiB, and there is room for 10 MiB"):
        judged(disk, dataset, checkpoints)


@pytest.mark.parametrize("no_limit", [-1, 2**64 - 1, 2**63 - 1])
def test_no_limit_refuses_nothing(disk, monkeypatch, no_limit):
    fake_statvfs(monkeypatch, no_limit, no_limit)
    assert judged(disk, ("all", Usage(2**64, 2**90), Usage())) == []
    fake_statvfs(monkeypatch, no_limit, 0)
    with pytest.raises(InputError, match="room for 0 files"):
        judged(disk, ("all", Usage(1, 1), Usage()))


@pytest.mark.parametrize(
    ("source", "kind"),
    [("blobfuse2", "fuse"), ("s3fs", "fuse.s3fs"), ("data", "fuse.gcsfuse"), ("mountpoint-s3", "fuse")],
)
def test_a_bucket_mounts_size_gives_only_a_warning(disk, monkeypatch, source, kind):
    fake_statvfs(monkeypatch, 8, 8)
    monkeypatch.setattr(machine, "mount_of", lambda _: machine.Mount("/", kind, "rw", source))
    assert [notice.code for notice in judged(disk, ("all", Usage(99, 21 * MIB), Usage()))] == ["room_unknown"]
    monkeypatch.setattr(machine, "mount_of", lambda _: machine.Mount("/", "fuse.mfs", "rw", "mfsmaster:9421"))
    with pytest.raises(InputError, match="too little free space"):
        judged(disk, ("all", Usage(1, 21 * MIB), Usage()))


def test_a_hang_while_the_storage_is_described_is_a_stall(runner):
    faults = [{"call": "getxattr", "after": 2, "sleep": 600}]  # the first two are made before the run
    job = runner.start("dlio", ["ior", "-o", runner.data / "f", "--stall-timeout", 1], faults=faults)
    job.finish(60).error(1, "stuck")
