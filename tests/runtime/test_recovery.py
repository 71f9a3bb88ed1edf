"""A rerun gets past what an earlier job left behind: a full disk, or a dead lock."""

import contextlib
import json
import os

import mounts
import pytest
from support import files_in

SMALL = {"run.scale": 0.001}
AS_ORDINARY_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"]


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
    runner.dlio("mdtest", "-d", runner.data, "-F", "-n", 1000, "-w", 100).error(1, "No space")
    fill_up(runner.data)
    fillers = sorted(runner.data.glob("filler-*"))
    assert runner.dlio("mdtest", "-d", runner.data, "-F", "-n", 5, results=runner.data / "results").status == 0
    assert sorted(runner.data.iterdir()) == [*fillers, runner.data / "results"]


@pytest.mark.parametrize("inodes", [30, *(pytest.param(count, marks=pytest.mark.slow) for count in (31, 32, 33))])
def test_checkpoints_that_took_every_inode(runner, small_disk, inodes):
    small_disk(f"nr_inodes={inodes}")
    runner.checkpoints(10, 0, SMALL).error(1, "No space")
    assert runner.checkpoints(10, 1, SMALL | {"run.keep_checkpoints": 1}).status == 0


def test_whole_checkpoints_on_a_disk_with_no_room_for_the_lock(runner, small_disk):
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


@pytest.mark.parametrize("mode", [0o777, 0o1777], ids=["open", "sticky"])
def test_another_users_dead_lock(runner, mode):
    mounts.require("setpriv")
    runner.data.mkdir()
    (runner.data / ".dlio-lock").write_bytes(json.dumps(["a dead run", 0, "elsewhere"]).encode().ljust(512))
    runner.data.chmod(mode)
    for path in (runner.data, runner.data / ".dlio-lock"):
        os.chown(path, 23456, 23456)
    assert runner.checkpoints(1, 1, SMALL, launcher=AS_ORDINARY_USER).status == 0
    assert [path.name for path in runner.data.glob(".*")] == [".dlio-lock"] * (mode != 0o777)


def test_a_hang_while_the_storage_is_described_is_a_stall(runner):
    faults = [{"call": "getxattr", "after": 2, "sleep": 600}]  # the first two are made before the run
    job = runner.start("dlio", ["ior", "-o", runner.data / "f", "--stall-timeout", 1], faults=faults)
    job.finish(60).error(1, "stuck")
