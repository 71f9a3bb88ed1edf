"""A rank 0 that computes for long stays alive to the others, and heeds signals and dead ranks."""

import json
import os
import signal
import time

import pytest
from simulated_mpi import Network
from support import TINY, overrides, wait_until

from dlio_benchmark.mpi.failure import Stop

KEYS = TINY | {"run.scale": 0.01, "checkpoint.checkpoint_folder": "data", "run.stall_timeout": 1}
KEYS |= {"checkpoint.num_checkpoints_write": 1, "checkpoint.num_checkpoints_read": 0}
WORKLOAD = ["workload=llama3_8b", *overrides(KEYS)]
TUNE = ["tune", *WORKLOAD, "--over", "streaming.threads=1", "--budget", "0.1s"]
# Or the others would take their own long wait for a suspension, and blame nobody.
NEVER_SUSPENDED = {"DLIO_CONSTANTS": json.dumps({"mpi.group._SUSPENDED_SECONDS": 600})}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "arguments", "function"),
    [
        ("dlio", TUNE, "experiments.tune.race"),
        ("dlio", ["ab", *WORKLOAD, "--budget", "0.1s"], "experiments.ab.compare"),
        ("dlio_benchmark", WORKLOAD, "runtime.recorder.new_summary"),
        ("dlio_benchmark", WORKLOAD, "runtime.recorder.worst"),
        ("dlio_benchmark", [*WORKLOAD, "-m", "workload.streaming.threads=1,2"], "cli.multirun.closing_table"),
    ],
    ids=["tune", "ab", "a run's start", "a run's summary", "a sweep's table"],
)
def test_it_is_not_blamed(runner, program, arguments, function):
    busy = {"function": function, "rank": 0, "spin": 3, "touch": str(runner.folder / "busy")}
    done = runner.start(program, arguments, ranks=2, faults=[busy], env=NEVER_SUSPENDED).finish()
    assert (runner.folder / "busy").exists() and "error:" not in done.err
    assert done.status == (3 if arguments[0] == "ab" else 0)  # one pair decides nothing


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "number", "words"),
    [(0, signal.SIGTERM, "SIGTERM"), (1, signal.SIGTERM, "SIGTERM"), (1, signal.SIGKILL, "killed")],
)
def test_it_heeds_what_happens_meanwhile(runner, rank, number, words):
    busy = {"function": "experiments.tune.race", "rank": 0, "spin": 600, "touch": str(runner.folder / "busy")}
    job = runner.start("dlio", [*TUNE, "workload.run.stall_timeout=300"], ranks=2, faults=[busy])
    wait_until((runner.folder / "busy").exists)
    os.kill(job.pid_of_rank(rank), number)
    job.finish(30).error(None, f"error: rank {rank} on host", words)


def test_one_that_hangs_between_runs_is_still_stuck(runner):
    hangs = {"call": "lstat", "path": "search/1$", "sleep": 600}
    runner.start("dlio", TUNE, faults=[hangs]).finish(30).error(1, "rank 0", "stuck")


def test_many_short_steps_do_not_keep_a_rank_from_its_watch():
    network = Network(2)
    network.groups[1]._tree.send(0, "alarm", False)
    with pytest.raises(Stop):
        for _ in range(500):
            network.groups[0].run(lambda: time.sleep(0.002))
