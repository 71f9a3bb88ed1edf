"""A result's peak RSS is what that run's ranks held, whatever came before them."""

import sys

from support import TINY, overrides, strict_json

MIB = 2**20


def peak_of(summary):
    return summary["checkpointing"]["save"]["peak_rss_bytes"]


def test_it_is_not_the_launchers(runner):
    launcher = [sys.executable, "-c", "import os, sys; held = b'x' * (300 << 20); os.execvp(sys.argv[1], sys.argv[1:])"]
    assert peak_of(runner.checkpoints(1, 0, {"run.scale": 0.01}, launcher=launcher).summary) < 200 * MIB


def test_it_is_not_an_earlier_runs(runner):
    settings = TINY | {"run.folder": runner.data, "run.scale": 0.01, "streaming.memory_limit": "256MiB"}
    settings |= {"checkpoint.num_checkpoints_write": 1, "checkpoint.num_checkpoints_read": 1, "streaming.threads": 1}
    settings |= {"streaming.chunk_size": "1MiB,200MiB,2MiB"}
    done = runner.benchmark("workload=llama3_8b", "--multirun", *overrides(settings))
    first, large, last = (peak_of(strict_json((done.results / f"{run}/summary.json").read_text())) for run in range(3))
    assert large > first + 150 * MIB and last < first + 30 * MIB
