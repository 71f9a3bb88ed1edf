"""Open MPI over three hosts in network namespaces."""

import re
import shutil

import pytest
from support import files_in

pytestmark = pytest.mark.slow

SHIFT = {"checkpoint.recovery_rank_shift": True, "run.scale": 0.1}


def opened_by_host(runner, network, *arguments, placement=(), **slots):
    """Run with every rank under strace. Gives the hosts that opened each file for writing and for timed reading."""
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    for old in runner.folder.glob("trace.*"):
        old.unlink()
    tracer = 'exec strace -f --seccomp-bpf -y -s0 -e trace=pwrite64,preadv,preadv2 -o trace.$(hostname).$$ "$@"'
    done = runner.checkpoints(*arguments, launcher=[*network.launcher(*placement, **slots), "sh", "-c", tracer, "sh"])
    calls = {"pwrite": {}, "pread": {}}
    for trace in runner.folder.glob("trace.*"):
        for call, name in set(re.findall(r"(pwrite|pread)\w+\(\d+<(.*?\.pt)>", trace.read_text())):
            calls[call].setdefault(name, []).append(trace.name.split(".")[1])
    return done, calls["pwrite"], calls["pread"]


@pytest.mark.parametrize(
    ("slots", "placement"),
    [
        ({"alpha": 2, "beta": 2, "gamma": 1}, ()),
        ({"alpha": 2, "beta": 2, "gamma": 2}, ("--map-by", "node")),
        ({"alpha": 1, "beta": 1, "gamma": 1}, ()),
        ({"alpha": 3, "beta": 1}, ()),
    ],
    ids=["uneven", "round-robin", "one-each", "lopsided"],
)
def test_every_file_is_read_once_on_another_host(runner, network, slots, placement):
    done, writers, readers = opened_by_host(runner, network, 1, 1, SHIFT, placement=placement, **slots)
    summary = done.summary
    assert {host["host"]: host["ranks"] for host in summary["checkpointing"]["save"]["hosts"]} == slots
    assert summary["num_hosts"] == len(summary["host_memory_GB"]) == len(summary["host_cpu_count"]) == len(slots)
    assert readers.keys() == writers.keys() and len(writers) == 2 * sum(slots.values())
    assert all(len(readers[name]) == 1 and readers[name] != writers[name] for name in writers)
    assert summary["checkpointing"]["load"]["verified"]
    # These hosts have one kernel. The tests on real shared file systems see `rank_shifted` come true.
    assert "container" in done.warnings["rank_shift_impossible"]
    assert ("rank_shift_uneven" in done.warnings) == (slots["alpha"] == 3)


def test_a_later_job_shifts_by_where_the_files_were_written(runner, network):
    _, writers, _ = opened_by_host(runner, network, 1, 0, SHIFT, alpha=2, beta=2)
    done, _, readers = opened_by_host(runner, network, 0, 1, SHIFT, placement=("--map-by", "node"), beta=2, alpha=2)
    assert done.status == 0 and all(len(readers[name]) == 1 and readers[name] != writers[name] for name in writers)


def test_one_host_cannot_shift(runner):
    done = runner.checkpoints(settings=SHIFT, ranks=2)
    assert "rank_shift_impossible" in done.warnings and not done.summary["checkpointing"]["load"]["rank_shifted"]


def test_node_local_folders(runner, network):
    runner.data.mkdir()
    options = {"launcher": network.launcher(alpha=2, beta=1, gamma=1), "env": {"NODE_LOCAL": str(runner.data)}}
    for counts in ((2, 2), (0, 2), (2, 1)):
        assert (
            "cannot see each other" in runner.checkpoints(*counts, SHIFT, **options).warnings["rank_shift_impossible"]
        )
    assert [len(files_in(f"{runner.data}.{host}")) for host in ("alpha", "beta", "gamma")] == [8, 4, 4]
    assert runner.dlio("verify", f"{runner.data}.beta").status == 0
    shutil.rmtree(f"{runner.data}.gamma")
    runner.checkpoints(0, 1, SHIFT, **options).error(1, "gamma", "does not hold the checkpoint")


def test_a_folder_that_one_host_cannot_write(runner, network):
    runner.data.mkdir()
    (runner.folder / "data.beta").mkdir()
    (runner.folder / "data.beta/inner").touch()
    options = {"launcher": network.launcher(alpha=1, beta=1), "env": {"NODE_LOCAL": str(runner.data)}}
    runner.checkpoints(settings={"checkpoint.checkpoint_folder": runner.data / "inner"}, **options).error(
        2, "host beta"
    )
    assert not list((runner.folder / "data.alpha").iterdir())


def test_a_slow_host_stands_out(runner, network):
    faults = [{"call": "fsync", "rank": 2, "path": "optim", "sleep": 3}]
    done = runner.checkpoints(
        1, 0, {"run.scale": 0.1}, launcher=network.launcher(alpha=1, beta=1, gamma=1), faults=faults
    )
    assert "gamma was slowest in 1 of 1" in done.warnings["slow_host"]
    assert done.warnings["slow_host"].endswith(f"run: mpirun -n 3 --bind-to none dlio diagnose {runner.data}")
    assert done.summary["checkpointing"]["save"]["checkpoints"][0]["slowest_host"] == "gamma"


def test_a_failure_on_another_host(runner, network):
    faults = [{"call": "pwrite", "rank": 1, "errno": "ENOSPC"}]
    runner.checkpoints(launcher=network.launcher(alpha=1, beta=1, gamma=1), faults=faults).error(
        1, "rank 1 on host beta"
    )
