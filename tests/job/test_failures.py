"""Faults in real MPI ranks: the status, the one message, and what is left on disk."""

import json
import os
import random
import shutil
import signal
import subprocess

import pytest
from support import files_in, processes_with, wait_for_calls, wait_until

HOST = os.uname().nodename
SECOND = "step2/.*optim"
FOREVER = 600


def assert_only_the_first_counts(runner, done):
    assert [span["name"] for span in done.failure["checkpointing"]["save"]] == ["global_epoch1_step1"]
    assert [finding["verdict"] for finding in runner.dlio("verify", runner.data, "--json").json] == ["ok", "corrupt"]
    assert not (done.results / "unfinished.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        ("pwrite", "ENOSPC", "Free some space"),
        ("pwrite", "EDQUOT", "quota"),
        ("pwrite", "EIO", "write at offset"),
        ("fsync", "EIO", "fsync failed"),
        ("close", "EIO", "close failed"),
        ("open", "EACCES", "Permission denied"),
    ],
)
def test_storage_errors(runner, call, code, words):
    done = runner.checkpoints(3, 1, ranks=3, faults=[{"call": call, "rank": 2, "path": SECOND, "errno": code}])
    done.error(1, "rank 2", HOST, "save 2 of 3", "zero_pp_rank_2_mp_rank_0_optim_states.pt", words)
    assert_only_the_first_counts(runner, done)
    assert not list(runner.data.glob(".dlio-lease*"))


def test_an_error_on_every_rank_is_reported_once(runner):
    runner.checkpoints(ranks=4, faults=[{"call": "preadv", "errno": "EIO"}]).error(1, "load 1", "read at offset")


@pytest.mark.slow
def test_an_error_does_not_wait_for_a_rank_that_is_busy(runner):
    faults = [{"call": "pwrite", "rank": 0, "sleep": FOREVER}, {"call": "pwrite", "rank": 1, "errno": "EIO"}]
    runner.start_checkpoints(ranks=2, faults=faults).finish(60).error(1, "rank 1", "Input/output error")


def held_in_second_save(runner, settings=None, ranks=3):
    """A job whose ranks are all inside a write."""
    marks = [runner.folder / f"reached-{rank}" for rank in range(ranks or 1)]
    faults = [
        {"call": "pwrite", "path": SECOND, "rank": n, "sleep": FOREVER, "touch": str(m), "told": True}
        for n, m in enumerate(marks)
    ]
    job = runner.start_checkpoints(3, 0, settings, ranks=ranks, faults=faults)
    wait_until(lambda: all(mark.exists() for mark in marks))
    return job


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_a_killed_rank(runner, rank):
    job = held_in_second_save(runner)
    os.kill(job.pid_of_rank(rank), signal.SIGKILL)
    done = job.finish(60)
    done.error(None, f"rank {rank} on host {HOST}", "save 2 of 3", f"zero_pp_rank_{rank}_mp_rank_0_optim", "killed")
    assert_only_the_first_counts(runner, done)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "number"),
    [
        ("mpirun", signal.SIGTERM),
        ("mpirun", signal.SIGINT),
        ("one rank", signal.SIGTERM),
        ("no launcher", signal.SIGINT),
        ("no launcher", signal.SIGUSR1),
    ],
)
def test_signals(runner, target, number):
    job = held_in_second_save(runner, ranks=0 if target == "no launcher" else 2)
    os.kill(job.pid_of_rank(1) if target == "one rank" else job.process.pid, number)
    done = job.finish(60)
    error = done.failure["error"]
    assert (done.status != 0, error["kind"], error["phase"]) == (True, "signal", "save 2 of 3")
    if target != "mpirun" or not shutil.which("prterun"):  # once signalled, Open MPI 5's mpirun passes on no output
        done.error(None, "ended by SIG", HOST, "save 2 of 3", "optim_states.pt")
    assert_only_the_first_counts(runner, done)
    wait_until(lambda: not processes_with(job.token))


@pytest.mark.slow
def test_a_rank_stuck_in_a_system_call(runner):
    faults = [{"call": "fsync", "rank": 1, "path": SECOND, "sleep": FOREVER}]
    done = runner.checkpoints(3, 0, {"run.stall_timeout": 3}, ranks=2, faults=faults)
    done.error(1, "rank 1", HOST, "save 2 of 3", "optim_states.pt", "stuck", "run.stall_timeout")
    assert_only_the_first_counts(runner, done)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.slow
def test_a_suspended_rank(runner, rank):
    done = runner.checkpoints(3, 0, {"run.stall_timeout": 3}, ranks=3, faults=frozen_in_second_save(rank))
    done.error(1, f"rank {rank} on host {HOST}", "save 2 of 3", "stopped answering")
    assert_only_the_first_counts(runner, done)


def frozen_in_second_save(rank):
    return [
        {"call": "pwrite", "rank": rank, "path": SECOND, "times": 1, **effect}
        for effect in ({"signal": "SIGSTOP"}, {"sleep": 0.5})
    ]


@pytest.mark.parametrize(("rank", "ranks"), [(0, 4), (1, 4), (2, 6)])
@pytest.mark.slow
def test_a_suspended_rank_anywhere_in_a_deep_tree(runner, rank, ranks):
    """The launcher wakes it before killing it. Heartbeats have piled up for it by then, and hide the last messages."""
    tuning = {"mpi.tree.FAN_OUT": 2, "mpi.group._HEARTBEAT_SECONDS": 0.002}
    done = runner.checkpoints(
        3,
        0,
        {"run.stall_timeout": 4},
        ranks=ranks,
        faults=frozen_in_second_save(rank),
        env={"DLIO_CONSTANTS": json.dumps(tuning)},
    )
    done.error(1, f"rank {rank} on host {HOST}", "save 2 of 3", "stopped answering")
    assert done.failure["error"]["rank"] == rank
    assert_only_the_first_counts(runner, done)


@pytest.mark.parametrize("rank", [0, 1])
def test_an_error_just_after_a_pause_is_still_reported(runner, rank):
    """A busy host, or a library that holds Python's lock, looks like a suspension."""
    always_paused = {"DLIO_CONSTANTS": json.dumps({"mpi.group._SUSPENDED_SECONDS": 0})}
    faults = [{"call": "fsync", "rank": rank, "path": SECOND, "errno": "EIO"}]
    done = runner.checkpoints(3, 0, ranks=2, faults=faults, env=always_paused)
    done.error(1, f"rank {rank}", "fsync failed")
    assert done.failure["error"]["rank"] == rank


@pytest.mark.slow
def test_a_signal_to_rank_0_does_not_put_the_blame_on_a_suspended_ranks_parent(runner):
    effects = ({"signal": "SIGTERM"}, {"sleep": 1.5})
    faults = [{"call": "pwrite", "rank": 0, "path": SECOND, "times": 1, **effect} for effect in effects]
    chain = {"DLIO_CONSTANTS": json.dumps({"mpi.tree.FAN_OUT": 1})}
    done = runner.checkpoints(3, 0, ranks=3, faults=faults + frozen_in_second_save(2), env=chain)
    done.error(1, f"rank 2 on host {HOST}", "stopped answering")


@pytest.mark.slow
@pytest.mark.parametrize("generating", [False, True])
def test_a_stuck_thread_names_its_own_file(runner, generating):
    """The other threads go on to later files, and then run out of work."""
    settings = {"run.stall_timeout": 1, "reader.read_threads": 3, "streaming.threads": 3, "reader.file_shuffle": "off"}
    faults = [{"call": "pwrite" if generating else "preadv", "path": "_0?4_of_12", "sleep": FOREVER}]
    runner.training(settings, generate=True, faults=faults).error(1, "stuck", "4_of_12.npz")


@pytest.mark.slow
def test_slow_storage_and_long_pauses_are_not_stalls(runner):
    settings = {"run.stall_timeout": 2, "checkpoint.time_between_checkpoints": 3.5, "streaming.threads": 1}
    done = runner.checkpoints(1, 1, settings, ranks=2, faults=[{"call": "pwrite", "rank": 1, "sleep": 0.3}])
    assert done.summary["checkpointing"]["save"]["durations_seconds"][0] > 4


@pytest.mark.slow
def test_an_earlier_summary_is_moved_aside(runner):
    first = runner.checkpoints()
    earlier = (first.results / "summary.json").read_text()
    runner.checkpoints(results=first.results, faults=[{"call": "pwrite", "errno": "EIO"}]).error(1)
    assert (first.results / "summary.json.earlier-1").read_text() == earlier
    assert runner.checkpoints(results=first.results).status == 0 and not (first.results / "failure.json").exists()


@pytest.mark.slow
def test_a_second_job_is_refused_and_a_killed_one_leaves_no_obstacle(runner):
    first = held_in_second_save(runner, ranks=2)
    before = files_in(runner.data)
    runner.checkpoints().error(2, "another job", HOST)
    elsewhere = {"checkpoint.checkpoint_folder": runner.folder / "elsewhere"}
    runner.checkpoints(settings=elsewhere, results=first.results).error(2, "is writing here", "hydra.run.dir")
    assert files_in(runner.data) == before
    first.kill()
    assert (first.finish().results / "unfinished.json").exists()
    wait_until(lambda: not processes_with(first.token))
    assert runner.checkpoints(2, 2).status == 0


def test_a_job_whose_lease_is_removed_commits_nothing_more(runner):
    mark = runner.folder / "reached"
    job = runner.start_checkpoints(faults=[{"call": "fsync", "path": "optim", "sleep": 2, "touch": str(mark)}])
    wait_until(mark.exists)
    min(runner.data.glob(".dlio-lease*")).unlink()
    job.finish().error(1, "another job took over")
    assert runner.dlio("verify", runner.data).status == 1


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_no_checkpoint_cut_off_at_a_random_moment_is_accepted(runner, seed):
    """O_DIRECT preallocates, so a cut-off file has its full length and only the manifest can tell."""
    generator, mark = random.Random(seed), runner.folder / "reached"
    settings = {"run.scale": 0.2, "streaming.chunk_size": "256KiB"}
    if seed % 2 and "tmpfs" not in subprocess.getoutput(f"stat -fc %T {runner.folder}"):
        settings["storage.storage_type"] = "direct_fs"
    assert runner.checkpoints(2, 0, settings, ranks=2).status == 0
    faults = [
        {"call": call, "path": "global_epoch", "sleep": 0.02, "touch": str(mark)}
        for call in ("pwrite", "unlink", "fsync", "replace")
    ]
    job = runner.start_checkpoints(2, 0, settings, ranks=2, faults=faults)
    wait_for_calls(mark, generator.randint(1, 60))
    job.kill()
    job.finish()
    wait_until(lambda: not processes_with(job.token))
    checked = runner.dlio("verify", runner.data, "--json")
    findings = checked.json if checked.status != 2 else []
    for finding in findings:  # whatever is marked whole is right in every byte
        assert finding["verdict"] == "ok" or "cut off" in finding["detail"] or not files_in(finding["checkpoint"])
    read = runner.checkpoints(0, 1, settings | {"streaming.verify": "none"}, ranks=2)
    assert (read.status == 0) == (bool(findings) and findings[0]["verdict"] == "ok")


@pytest.mark.parametrize(
    ("counts", "settings", "words"),
    [
        ((1, 1), {"checkpoint.fsnyc": True}, "Did you mean checkpoint.fsync"),
        ((1, 1), {"model.parallelism.tensor": 2}, "2 or 4 ranks"),
        ((1, 2), {}, "only 1 checkpoint"),
        ((0, 0), {}, "nothing to do"),
        ((0, 1), {}, "holds 0 checkpoints"),
        ((1, 1), {"model.num_layers": 9000, "model.transformer.hidden_size": 900000}, "too little free space"),
        ((1, 1), {"checkpoint.checkpoint_folder": "/proc/nowhere"}, "/proc/nowhere"),
        ((1, 1), {"run.flush_command": "echo 'open"}, "run.flush_command"),
    ],
)
@pytest.mark.slow
def test_bad_input_is_refused_and_leaves_nothing(runner, counts, settings, words):
    runner.checkpoints(*counts, settings, ranks=3).error(2, words)
    assert not list(runner.folder.iterdir())


def test_an_unwritable_result_folder_is_refused_before_old_checkpoints_go(runner):
    assert runner.checkpoints(1, 0).status == 0
    runner.checkpoints(results=runner.data / "global_epoch1_step1/.manifest.json/x").error(2, "hydra.run.dir")
    assert runner.dlio("verify", runner.data).status == 0


@pytest.mark.slow
def test_free_space_counts_what_is_kept_and_what_is_replaced(runner):
    runner.data.mkdir()
    if (
        not shutil.which("mount")
        or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "none", runner.data]).returncode
    ):
        pytest.skip("a small tmpfs cannot be mounted here")
    try:
        runner.checkpoints(2, 0).error(2, "too little free space")
        assert runner.checkpoints(2, 0, {"run.keep_checkpoints": 1}).status == 0
        assert runner.checkpoints(2, 0, {"run.keep_checkpoints": 1}).status == 0
    finally:
        subprocess.run(["umount", runner.data], check=True)


@pytest.mark.slow
def test_a_tree_of_more_than_one_level(runner):
    faults = [{"call": "pwrite", "rank": 34, "path": SECOND, "errno": "EIO"}]
    done = runner.checkpoints(2, 0, {"run.scale": 0.1}, ranks=35, faults=faults)
    done.error(1, "rank 34", "save 2 of 2")
    assert done.failure["checkpointing"]["save"][0]["bytes"] == sum(
        files_in(runner.data / "global_epoch1_step1").values()
    )


@pytest.mark.slow
def test_mpi_missing_on_one_rank_is_no_silent_hang(runner):
    script = '[ $OMPI_COMM_WORLD_RANK = 1 ] && export MPI4PY_LIBMPI=/none.so; exec "$@"'
    runner.checkpoints(launcher=["mpirun", "-n", 2, "sh", "-c", script, "sh"]).error(
        None, "rank 1", "MPI cannot be loaded", "MPI4PY_LIBMPI is /none.so"
    )


def test_a_signal_while_the_summary_is_written_leaves_none(runner):
    faults = [{"call": "replace", "path": "summary", **effect} for effect in ({"sleep": 0.2}, {"signal": "SIGTERM"})]
    done = runner.checkpoints(faults=faults)
    assert (done.status == 0) == (done.results / "summary.json").exists() != (done.results / "failure.json").exists()


@pytest.mark.slow
def test_only_result_files_are_moved_aside(runner):
    (runner.folder / "mine/configs").mkdir(parents=True)
    (runner.folder / "mine/configs/notes").touch()
    assert runner.checkpoints(extra=["hydra.output_subdir=configs"], results=runner.folder / "mine").status == 0
    assert (runner.folder / "mine/configs/notes").exists()
    runner.checkpoints(settings={"output.log_file": "../log"}).error(2, "without a folder")
