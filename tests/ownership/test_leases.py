"""Who may use a folder at the same time, and what a dead, frozen or slow job's lease does."""

import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import mounts
import pytest
from support import SAMPLES, files_in, processes_with, wait_until

from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.storage.posix import PosixStorage
from dlio_benchmark.ownership import lease
from dlio_benchmark.ownership.lease import Holder, Lease, LeaseLost, Terms

SMALL = {"run.scale": 0.01}
AS_ORDINARY_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"]
SHORT = {"DLIO_CONSTANTS": json.dumps({"ownership.lease.LEASE_SECONDS": 3, "ownership.lease.RENEWAL_SECONDS": 0.2})}


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 2)
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)


def new_lease(folder, mode="write", scope="checkpoints", activity=None, dead_jobs=None):
    terms, holder = Terms(scope, mode, os.urandom(16).hex(), 0), Holder("bench", "client1", 1, "now")
    dead_jobs = set() if dead_jobs is None else dead_jobs
    return Lease(PosixStorage(str(folder), Activity()), terms, holder, activity or Activity(), dead_jobs)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def held_at(runner, start, call, path, **more):
    """Starts a job that stops at that call. Returns it, and the file that lets it go on."""
    mark, gate = (runner.folder / f"{name}-{os.urandom(4).hex()}" for name in ("reached", "gate"))
    job = start(faults=[{"call": call, "path": path, "touch": str(mark), "until": str(gate), "times": 1}], **more)
    wait_until(mark.exists)
    return job, gate


@pytest.mark.parametrize(
    ("first", "second", "is_refused"),
    [
        (("write", "checkpoints"), ("write", "checkpoints"), True),
        (("write", "checkpoints"), ("read", "checkpoints"), True),
        (("read", "checkpoints"), ("write", "checkpoints"), True),
        (("read", "checkpoints"), ("read", "checkpoints"), False),
        (("write", "checkpoints"), ("write", "dataset"), False),
        (("read", "dataset"), ("write", lease.EVERYTHING), True),
        (("write", lease.EVERYTHING), ("read", "dataset"), True),
    ],
)
def test_who_may_share_a_folder(tmp_path, short_leases, first, second, is_refused):
    (held := new_lease(tmp_path, *first)).acquire()
    other = new_lease(tmp_path, *second)
    if is_refused:
        with pytest.raises(InputError, match=r"user bench, process 1 on host client1"):
            other.acquire()
    else:
        other.acquire()
    held.confirm()
    held.release()
    other.release()
    assert not os.listdir(tmp_path)


def test_of_jobs_that_all_find_the_folder_free_exactly_one_gets_it(tmp_path, short_leases, monkeypatch):
    everyone, store, has_met = threading.Barrier(6), Lease._store, set()

    def store_together(self):
        if self not in has_met:
            has_met.add(self)
            everyone.wait()
        store(self)

    monkeypatch.setattr(Lease, "_store", store_together)
    leases = [new_lease(tmp_path) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        errors = [outcome.exception() for outcome in [pool.submit(each.acquire) for each in leases]]
    assert errors.count(None) == 1 and all(isinstance(error, InputError) for error in errors if error)
    leases[errors.index(None)].release()


@pytest.mark.parametrize("year", [1971, 2099])
def test_times_on_the_storage_neither_keep_a_lease_nor_end_it(tmp_path, short_leases, monkeypatch, year):
    add = PosixStorage.add

    def add_with_another_clock(self, key, content):
        add(self, key, content)
        os.utime(self.locate(key), ((year - 1970) * 3.2e7,) * 2)

    monkeypatch.setattr(PosixStorage, "add", add_with_another_clock)
    (held := new_lease(tmp_path)).acquire()
    with pytest.raises(InputError):
        new_lease(tmp_path).acquire()
    held._fence.stop()  # as if it had died
    (later := new_lease(tmp_path)).acquire()
    later.release()
    assert not os.listdir(tmp_path)


def test_a_dead_job_is_waited_for_once_and_its_stored_lease_opens(tmp_path, short_leases, monkeypatch, capsys):
    dead_jobs = set()
    for name in ("first", "second"):
        shutil.copytree(SAMPLES / "lease-v1", tmp_path / name)
        (taken := new_lease(tmp_path / name, dead_jobs=dead_jobs)).acquire()
        taken.release()
        assert not os.listdir(tmp_path / name)
    told = capsys.readouterr().err
    assert told.count("seems to have died") == 1 and "user bench, process 4242 on host client1" in told


@pytest.mark.parametrize("is_taken", [False, True])
def test_while_the_storage_holds_up_a_renewal_the_job_changes_nothing(tmp_path, short_leases, is_taken):
    activity, stalled, recovered = Activity(), threading.Event(), threading.Event()
    (held := new_lease(tmp_path, activity=activity)).acquire()
    add = held._storage.add
    held._storage.add = lambda *arguments: (stalled.set(), recovered.wait(), add(*arguments))
    stalled.wait()
    other = new_lease(tmp_path)
    if is_taken:
        other.acquire()
    else:
        other.wait_until_free()
    (tmp_path / "file").touch()
    with ThreadPoolExecutor(1) as pool:
        removal = pool.submit(PosixStorage(str(tmp_path), activity).remove, "file")
        with pytest.raises(TimeoutError):
            removal.result(0.2)
        recovered.set()
        assert isinstance(removal.exception(), LeaseLost) == is_taken == (tmp_path / "file").exists()
    held.release()
    other.release()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "path"), [("pread", "step1/.*optim"), ("pwrite", "step2/.*model"), ("close", "step3")]
)
@pytest.mark.parametrize("ranks", [0, 2])
def test_a_job_that_was_frozen_past_its_lease_touches_nothing_more(runner, ranks, call, path):
    settings = SMALL | {"run.keep_checkpoints": 2}
    frozen, gate = held_at(
        runner, lambda **more: runner.start_checkpoints(4, 0, settings, ranks=ranks, env=SHORT, **more), call, path
    )
    pids = list(processes_with(frozen.token))
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    second = runner.checkpoints(4, 2, settings, ranks=ranks, env=SHORT)
    assert second.summary["checkpointing"]["load"]["verified"]
    before = contents(runner.data)
    gate.touch()
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    frozen.finish().error(1, "lease")
    assert contents(runner.data) == before


@pytest.mark.slow
def test_a_reader_keeps_clean_and_writers_away_but_not_other_readers(runner, dlio):
    start = lambda **more: runner.start_training(generate=True, **more)  # noqa: E731
    reader, gate = held_at(runner, start, "preadv", "img")
    before = files_in(runner.data)
    dlio("clean", runner.data, "--yes").error(2, f"process {reader.process.pid} ", "is reading here")
    runner.training({"dataset.keep_files": False}).error(2, "is reading here")
    assert runner.training().status == 0 and files_in(runner.data) == before
    gate.touch()
    assert reader.finish().summary["training"]["verified"] and not list(runner.data.glob(".dlio-lease*"))


def test_a_reader_whose_lease_was_taken_does_not_blame_the_storage(runner):
    assert runner.checkpoints(1, 0, SMALL).status == 0
    slow = {"DLIO_CONSTANTS": json.dumps({"ownership.lease.RENEWAL_SECONDS": 600})}
    start = lambda **more: runner.start_checkpoints(0, 1, SMALL, env=slow, **more)  # noqa: E731
    reader, gate = held_at(runner, start, "preadv", "model_states")
    for path in (*runner.data.glob(".dlio-lease*"), *runner.data.glob("*/*optim*")):
        path.unlink()
    gate.touch()
    reader.finish().error(1, "another job took over")


@pytest.mark.slow
def test_two_hosts_cannot_share_a_result_folder(runner):
    with mounts.two_hosts(runner.folder) as hosts:
        start = lambda **more: runner.start_checkpoints(1, 0, SMALL, results=hosts.clients[0], **more)  # noqa: E731
        first, gate = held_at(runner, start, "fsync", "optim")
        elsewhere = SMALL | {"checkpoint.checkpoint_folder": runner.folder / "elsewhere"}
        runner.checkpoints(1, 0, elsewhere, results=hosts.clients[1]).error(2, "is writing here", "hydra.run.dir")
        gate.touch()
        assert first.finish().summary and not list(hosts.stored.glob(".dlio-lease*"))


def node_local_hosts(runner):
    """Each sees a folder of its own, `a` or `b`, as `runner.data`."""
    mounts.require("unshare")
    for name in ("a", "b", "data"):
        (runner.folder / name).mkdir()
    return mounts.TwoHosts(
        runner.data, runner.data, [], {"LAB_MOUNTS": str(runner.folder), "LAB_SHARED": str(runner.data)}
    )


@pytest.mark.slow
def test_node_local_datasets_keep_to_one_seed_when_a_host_is_replaced(runner):
    hosts = node_local_hosts(runner)
    for replaced in ("a", "b", "a"):
        shutil.rmtree(runner.folder / replaced)
        (runner.folder / replaced).mkdir()
        assert runner.training(generate=True, **hosts.options()).summary["training"]["verified"]


@pytest.mark.slow
def test_an_overwrite_replaces_a_node_local_file_of_another_run(runner):
    hosts = node_local_hosts(runner)

    def ior(flags):
        done = runner.dlio("ior", "-o", runner.data / "f", "-t", "16k", "-F", "-w", *flags.split(), **hosts.options())
        assert done.status == 0, done.err

    ior("-b 256k -k")
    shutil.copytree(runner.folder / "b", runner.folder / "earlier")
    ior("-b 128k -k")
    shutil.copytree(runner.folder / "earlier", runner.folder / "b", dirs_exist_ok=True)
    ior("-b 128k -k -E")
    assert (runner.folder / "b/f.00000001").stat().st_size == 128 * 1024
    ior("-b 128k")


@pytest.mark.slow
def test_clean_and_verify_refuse_while_a_job_writes_and_need_not_wait_once_it_is_killed(runner, dlio):
    job, _ = held_at(runner, lambda **more: runner.start_checkpoints(1, 0, SMALL, **more), "fsync", "optim")
    (runner.folder / "latest").symlink_to(runner.data / "global_epoch1_step1")
    for folder in (runner.data, runner.data / "global_epoch1_step1", runner.folder / "latest"):
        dlio("clean", folder, "--yes").error(2, "another job")
        dlio("verify", folder).error(2, "another job")
    job.kill()
    job.finish()
    done = dlio("clean", runner.data, "--yes")
    assert (done.status, done.err, os.listdir(runner.data)) == (0, "", [])


def test_clean_without_yes_leaves_a_silent_jobs_lease(tmp_path, short_leases, dlio):
    shutil.copytree(SAMPLES / "lease-v1", tmp_path / "data")
    (theirs := tmp_path / "data" / Terms("dataset", "read", "f" * 32, 0).key).write_text("a user's")
    assert "has 1 file" in dlio("clean", "data").out and len(os.listdir("data")) == 2
    assert "Removed 1 file" in dlio("clean", "data", "--yes").out and list((tmp_path / "data").iterdir()) == [theirs]


@pytest.mark.slow
def test_reading_needs_no_right_to_write(runner):
    mounts.require("unshare")
    assert runner.checkpoints(1, 0, SMALL).status == 0
    script = f'mount -o bind,ro {runner.data} {runner.data} && exec "$@"'
    read_only = ["unshare", "--mount", "sh", "-c", script, "sh"]
    assert runner.checkpoints(0, 1, SMALL, launcher=read_only).summary["checkpointing"]["load"]["verified"]
    assert runner.dlio("verify", runner.data, launcher=read_only).status == 0
    runner.checkpoints(1, 0, SMALL, launcher=read_only).error(2, "Mount the file system for writing")


@pytest.mark.slow
@pytest.mark.parametrize("mode", [0o777, 0o1777], ids=["open", "sticky"])
def test_another_users_dead_lease(runner, mode):
    mounts.require("setpriv")
    shutil.copytree(SAMPLES / "lease-v1", runner.data)
    runner.data.chmod(mode)
    for path in (runner.data, *runner.data.iterdir()):
        os.chown(path, 23456, 23456)
    assert runner.checkpoints(1, 1, SMALL, launcher=AS_ORDINARY_USER, env=SHORT).status == 0
    assert len(list(runner.data.glob(".*"))) == (mode != 0o777)
