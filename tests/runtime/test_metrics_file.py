"""The metrics file shows a failed job as failed, whoever dies and whenever."""

import os
import re
import signal
from pathlib import Path

import pytest
from support import TINY, overrides, processes_with, wait_until

RUNNING, ENDED, FAILED = (1, 0), (0, 0), (0, 1)
KEYS = {"run.scale": 0.01, "run.metrics_file": "live.prom"}
SOAK = KEYS | {"run.duration": "10min"}


@pytest.fixture
def state(runner):
    def read():
        text = path.read_text() if (path := runner.folder / "live.prom").exists() else ""
        return tuple(map(int, re.findall(r"(?m)^dlio_(?:running|failed)\{.*\} (\d)$", text)))

    return read


def ended(job):
    done = job.finish(60)
    wait_until(lambda: not processes_with(job.token))
    return done


def soaking(runner, ranks):
    job = runner.start_checkpoints(2, 0, SOAK, ranks=ranks)
    wait_until(lambda: (job.results / "dlio.log").exists() and "save 1" in (job.results / "dlio.log").read_text())
    return job


def kill_reporters(job):
    return [pid for pid in processes_with(job.token) if b"kill_reporter" in Path(f"/proc/{pid}/cmdline").read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("victims", [[0], [1], [0, 1]], ids=str)
def test_killed_ranks(runner, state, victims):
    job = soaking(runner, 2)
    assert state() == RUNNING
    for pid in [job.pid_of_rank(rank) for rank in victims]:
        os.kill(pid, signal.SIGKILL)
    assert ended(job).status != 0 and state() == FAILED


@pytest.mark.slow
def test_rank_1_marks_it_if_nothing_of_rank_0_is_left(runner, state):
    job = soaking(runner, 2)
    for pid in [*kill_reporters(job), job.pid_of_rank(0)]:
        os.kill(pid, signal.SIGKILL)
    assert ended(job).failure["error"]["rank"] == 0 and state() == FAILED


def test_a_lone_rank_that_is_killed(runner, state):
    job = soaking(runner, 0)
    job.process.kill()
    ended(job)
    assert state() == FAILED and "dlio_progress_total" in (runner.folder / "live.prom").read_text()


def test_a_rank_that_is_killed_before_its_run_begins(runner, state):
    ended(runner.start_checkpoints(1, 0, KEYS, faults=[{"call": "mkdir", "path": "/data", "signal": "SIGKILL"}]))
    assert state() == FAILED


@pytest.mark.parametrize("counts", [(1, 2), (0, 2)], ids=["by its settings", "by the storage"])
def test_a_refused_job_does_not_pass_for_the_success_before_it(runner, state, counts):
    assert ended(runner.start_checkpoints(1, 0, KEYS)).status == 0 and state() == ENDED
    ended(runner.start_checkpoints(*counts, KEYS)).error(2)
    assert state() == FAILED


def test_a_refused_job_leaves_a_running_jobs_file_alone(runner, state):
    job = soaking(runner, 0)
    job.process.send_signal(signal.SIGSTOP)  # so that it cannot put the file right
    ended(runner.start_checkpoints(1, 2, KEYS)).error(2)
    assert state() == RUNNING


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_between_the_runs_of_an_experiment(runner, state, number):
    busy = {"function": "experiments.tune.race", "spin": 600, "touch": str(runner.folder / "busy")}
    keys = overrides(TINY | KEYS | {"checkpoint.checkpoint_folder": "data"})
    job = runner.start("dlio", ["tune", "workload=llama3_8b", *keys, "--over", "streaming.threads=1"], faults=[busy])
    wait_until((runner.folder / "busy").exists)
    assert state() == RUNNING
    job.process.send_signal(number)
    assert ended(job).status != 0 and state() == FAILED


def test_a_later_run_of_a_sweep_that_is_refused(runner, state):
    done = runner.checkpoints(1, 0, KEYS, ["-m", "workload.checkpoint.checkpoint_folder=data,/proc/nowhere"])
    assert (done.status, (done.results / "0/summary.json").exists(), state()) == (2, True, FAILED)


@pytest.mark.parametrize("content", ["node_load1 1\n", "# HELP dlio_cost_dollars Mine.\n", ""])
def test_a_file_that_is_not_ours_is_left_alone(runner, content):
    (runner.folder / "live.prom").write_text(content)
    ended(runner.start_checkpoints(settings=KEYS)).error(2, "live.prom", "did not write")
    assert {path.name: path.read_text() for path in runner.folder.iterdir()} == {"live.prom": content}
