"""Jobs whose processes start on their own with torchrun's variables, on hosts in network namespaces."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
from namespaces import HOSTS
from support import mpich_extra, processes_with, wait_for_calls, wait_until

from dlio_benchmark.mpi.launcher import needs_rendezvous

PORT, FIRST_PORT = 29500, 29600
JOB = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "localhost", "MASTER_PORT": str(PORT)}
WORKER = JOB | {"TORCHELASTIC_RUN_ID": "none"}
SECOND_SAVE = "step2/.*optim"
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, False),
        (JOB, True),
        (JOB | {"WORLD_SIZE": "1"}, False),
        (JOB | {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, True),  # a batch script
        (JOB | {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "8"}, False),  # mpirun in a pod
        (JOB | {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4"}, False),
        (WORKER | {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4"}, True),  # srun torchrun
        (WORKER | {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, True),  # mpirun torchrun
    ],
)
def test_the_innermost_launcher_counts(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert needs_rendezvous() is expected


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (JOB, 'pip install ".[mpich]"'),
        (JOB | {"MASTER_ADDR": ""}, "needs MASTER_ADDR"),
        (JOB | {"RANK": "4"}, "RANK is '4'"),
        (JOB | {"DLIO_JOIN_TIMEOUT": "soon"}, "DLIO_JOIN_TIMEOUT is 'soon'"),
    ],
)
def test_it_never_runs_as_separate_jobs(runner, variables, words):
    runner.checkpoints(env=variables).error(2, words)
    assert not runner.data.exists()


class Pods:
    """One job. `hosts` has each rank's."""

    def __init__(self, runner, network, hosts, name="job"):
        self.runner, self.network, self.hosts, self.name, self.ranks = runner, network, hosts.split(), name, {}
        self.results, self.data = runner.folder / f"{name}-results", runner.folder / f"{name}-data"

    def start(self, *ranks, env=None, settings=None, dlio=(), wrapper=(), **options):
        for rank in ranks or range(len(self.hosts)):
            host = self.hosts[rank]
            variables = {"RANK": rank, "WORLD_SIZE": len(self.hosts), "MASTER_ADDR": HOSTS[self.hosts[0]]}
            variables |= {"LOCAL_RANK": self.hosts[:rank].count(host)} | (env(host) if callable(env) else env or {})
            options |= {
                "env": JOB | mpich_extra() | {name: str(value) for name, value in variables.items()},
                "launcher": [*self.network.on(host), *wrapper],
                "results": self.results,
            }
            keys = {"checkpoint.checkpoint_folder": self.data} | (settings or {})
            self.ranks[rank] = (
                self.runner.start("dlio", dlio, **options)
                if dlio
                else self.runner.start_checkpoints(2, 1, keys, **options)
            )
        return self

    def start_and_hold(self, **options):
        """Returns once every rank is in its second save, where it stays until `release`."""
        marks = {"touch": str(self.runner.folder / "reached"), "until": str(self.runner.folder / "released")}
        self.start(faults=[{"call": "pwrite", "path": SECOND_SAVE, "times": 1, "told": True, **marks}], **options)
        wait_for_calls(self.runner.folder / "reached", len(self.hosts))
        return self

    def release(self):
        (self.runner.folder / "released").touch()

    def wait_for_members(self, count):
        wait_until(lambda: len(self.sockets("state", "established", f"sport = {FIRST_PORT}")) >= count)

    def sockets(self, *words):
        command = [*self.network.on(self.hosts[0]), "ss", "-Htn", *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()

    def finish(self, status, but=()):
        done = {rank: job.finish(90) for rank, job in sorted(self.ranks.items())}
        statuses = {each.status for rank, each in done.items() if rank not in but}
        assert statuses == {status}, [each.err for each in done.values()]
        wait_until(lambda: not any(processes_with(job.token) for job in self.ranks.values()), 10)
        assert not any("Traceback" in each.err for each in done.values()), [each.err for each in done.values()]
        return done

    def assert_ran(self):
        summary = self.finish(0)[0].summary
        assert summary["num_accelerators"] == len(self.hosts) and summary["checkpointing"]["load"]["verified"]
        return summary


@pytest.fixture
def pods(runner, network):
    return lambda *arguments: Pods(runner, network, *arguments)


def ranks_by_host(summary):
    return {host["host"]: host["ranks"] for host in summary["checkpointing"]["save"]["hosts"]}


def test_ranks_come_in_any_order_and_make_one_job(pods):
    job = pods("alpha alpha beta gamma").start(3).start(0)
    job.wait_for_members(2)
    summary = job.start(2, 1).assert_ran()
    assert ranks_by_host(summary) == {"alpha": 2, "beta": 1, "gamma": 1}
    assert summary["environment"]["mpi"].startswith("MPICH")


@slow
def test_a_name_that_does_not_resolve_yet_is_waited_for(pods, tmp_path):
    (names := tmp_path / "hosts").write_text("")
    wrapper = ["unshare", "--mount", "sh", "-c", f'mount --bind {names} /etc/hosts && exec "$@"', "sh"]
    env = {"MASTER_ADDR": "job-0.job", "DLIO_CONSTANTS": '{"mpi.rendezvous.joining._NOTE_SECONDS": 0.5}'}
    job = pods("alpha beta").start(env=env, wrapper=wrapper)
    assert "the name does not resolve" in job.ranks[1].process.stderr.readline()
    names.write_text(f"{HOSTS['alpha']} job-0.job\n")
    job.assert_ran()


@slow
def test_a_rank_that_never_comes_is_named(pods):
    job = pods("alpha beta gamma gamma").start(2).start(0, env={"DLIO_JOIN_TIMEOUT": "6s"})
    for done in job.finish(1).values():
        done.error(1, "ranks 1, 3 of 4 did not come within 6 s")
    assert not job.data.exists()


@slow
def test_a_rank_0_that_never_comes_is_named(pods):
    done = pods("alpha beta").start(1, env={"DLIO_JOIN_TIMEOUT": 1}).finish(1)[1]
    done.error(1, "did not meet rank 0 within 1 s", HOSTS["alpha"], FIRST_PORT)


@slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_pod_that_dies_before_the_start_may_come_again(pods, victim):
    job = pods("alpha beta gamma").start(0, 1)
    job.wait_for_members(2)
    job.ranks[victim].kill()
    job.ranks[victim].finish()
    job.start(victim, 2).assert_ran()


@slow
def test_sigterm_ends_the_wait(pods):
    job = pods("alpha beta").start(0)
    job.wait_for_members(1)
    job.ranks[0].process.terminate()
    job.finish(1)[0].error(1, "stopped while it waited")


@slow
@pytest.mark.parametrize(
    "difference",
    [
        {"env": {"DLIO_JOB_SECRET": "a-guess"}},
        {"env": {"TORCHELASTIC_RUN_ID": "other"}},
        {"settings": {"run.flush_command": "'touch intruded'"}},
    ],
)
def test_a_process_of_another_job_is_not_let_in(pods, runner, difference):
    job = pods("alpha beta").start(0)
    job.wait_for_members(1)
    stranger = pods("alpha gamma")
    stranger.start(1, **difference | {"env": difference.get("env", {}) | {"DLIO_JOIN_TIMEOUT": 2}})
    assert "a-guess" not in stranger.finish(1)[1].error(1, "another job answers")
    assert ranks_by_host(job.start(1).assert_ran()) == {"alpha": 1, "beta": 1}


@slow
def test_an_old_attempt_does_not_mix_with_the_new_one(pods):
    job, new = pods("alpha beta"), {"TORCHELASTIC_RESTART_COUNT": 1}
    old = pods("alpha gamma").start(1, env={"TORCHELASTIC_RESTART_COUNT": 0})
    job.start(0, env=new).wait_for_members(2)
    assert ranks_by_host(job.start(1, env=new).assert_ran()) == {"alpha": 1, "beta": 1}
    assert old.ranks[1].process.poll() is None


@slow
def test_a_new_pod_that_counts_its_attempts_from_0_gets_in_later(pods):
    env = {"TORCHELASTIC_RESTART_COUNT": 1, "DLIO_CONSTANTS": '{"mpi.rendezvous.server._OTHER_ATTEMPT_SECONDS": 1}'}
    pods("alpha beta").start(0, env=env).start(1).assert_ran()


@slow
def test_two_jobs_at_once_with_one_address_and_port(pods):
    first, second = pods("alpha beta", "first").start(0), pods("alpha gamma", "second")
    first.wait_for_members(1)
    second.start()
    assert ranks_by_host(second.assert_ran()) == {"alpha": 1, "gamma": 1}
    assert ranks_by_host(first.start(1).assert_ran()) == {"alpha": 1, "beta": 1}


_JUNK = r"""
import contextlib, random, socket, sys
draw, held = random.Random(1), []
for port in sys.argv[3:]:
    address = sys.argv[1], int(port)
    for junk in (b"", b"GET / HTTP/1.1\r\n\r\n", bytes(4096), b"\xff" * 4096, draw.randbytes(1 << 22)):
        with contextlib.suppress(OSError), socket.create_connection(address, 1) as line:
            line.sendall(junk)
    held += [socket.create_connection(address) for _ in range(int(sys.argv[2]))]
print(flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def junk_sent(network, ports, held):
    command = [*network.on("gamma"), sys.executable, "-c", _JUNK, HOSTS["alpha"], *map(str, [held, *ports])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sender:
        assert sender.stdout.readline()
        yield


@slow
def test_junk_and_idle_connections_do_not_keep_a_rank_out(pods, network):
    job = pods("alpha beta").start(0)
    job.wait_for_members(1)
    with junk_sent(network, [FIRST_PORT], held=600):
        wait_until(lambda: len(job.sockets("state", "established", f"sport = {FIRST_PORT}")) < 300, 8)
        job.start(1).assert_ran()


@slow
def test_junk_on_mpis_own_ports_does_not_end_a_job(pods, network):
    job = pods("alpha beta").start_and_hold()
    ports = [int(line.split()[3].rpartition(":")[2]) for line in job.sockets("-l")]
    assert ports and FIRST_PORT not in ports
    with junk_sent(network, ports, held=3):
        job.release()
        job.assert_ran()


def assert_reported(done, reporter, rank, host, words):
    error = done[reporter].failure["error"]
    assert (error["kind"], error["rank"], error["host"], error["phase"]) == ("lost", rank, host, "save 2 of 2")
    done[reporter].error(1, f"rank {rank} on host {host}", words)
    assert len(done[reporter].failure["checkpointing"]["save"]) == 1


@slow
@pytest.mark.parametrize(
    ("victims", "reporter", "fan_out"), [((0, 1), 2, 32), ((2, 3), 0, 32), ((4,), 0, 2), ((0, 1), 2, 1)]
)
def test_a_killed_pod_ends_the_job_with_a_report(pods, victims, reporter, fan_out):
    job = pods("alpha alpha beta beta gamma")
    job.start_and_hold(env={"DLIO_CONSTANTS": f'{{"mpi.tree.FAN_OUT": {fan_out}}}'})
    for rank in victims:
        job.ranks[rank].process.kill()  # the agent, whose rank must not outlive it
    done = job.finish(1, but=victims)
    assert_reported(done, reporter, victims[0], job.hosts[victims[0]], "it was killed")


@slow
@pytest.mark.parametrize(("victim", "reporter"), [(0, 1), (2, 0)])
def test_a_rank_that_is_killed_for_its_memory_ends_the_job_with_a_report(pods, victim, reporter):
    job = pods("alpha beta gamma").start_and_hold()
    (rank,) = processes_with(job.ranks[victim].token).keys() - {job.ranks[victim].process.pid}
    os.kill(rank, signal.SIGKILL)
    assert_reported(job.finish(1), reporter, victim, job.hosts[victim], "it was killed")


@slow
def test_a_partition_ends_the_job_on_both_sides(pods, network):
    job = pods("alpha beta gamma").start_and_hold(env={"DLIO_CONSTANTS": '{"mpi.rendezvous.wire.BEAT_SECONDS": 1}'})
    with network.cut_off("beta"):
        assert_reported(job.finish(1), 0, 1, "beta", "it stopped answering")


@slow
def test_a_policy_that_lets_only_the_meeting_through_is_named(pods, network):
    rules = "add table ip t; add chain ip t c { type filter hook input priority 0; }; add rule ip t c "
    rules += f"iifname eth0 tcp dport != {FIRST_PORT} tcp flags & (syn | ack) == syn drop"
    subprocess.run([*network.on("alpha"), "nft", rules], check=True)
    try:
        env = {"DLIO_CONSTANTS": '{"mpi.rendezvous.job.CONNECT_SECONDS": 2}'}
        assert any(
            "Allow all TCP ports" in done.err for done in pods("alpha alpha beta").start(env=env).finish(1).values()
        )
    finally:
        subprocess.run([*network.on("alpha"), "nft", "delete table ip t"], check=True)


@slow
def test_ranks_that_sit_out_a_run_of_tune_meet_the_others_again(pods, runner):
    words = ["tune", "workload=large_reads", f"workload.run.folder={runner.data}", "--budget", "20s", "--json"]
    words += ["workload.run.scale=0.0001", "--over", "workload.streaming.threads=1,2"]
    assert len(pods("alpha beta gamma").start(dlio=words).finish(0)[0].json["scaling"]) > 1


@slow
def test_a_deleted_pod_leaves_a_report(pods):
    job = pods("alpha beta").start_and_hold()
    job.ranks[1].process.terminate()
    done = job.finish(1)
    assert (done[0].failure["error"]["kind"], done[0].failure["error"]["rank"]) == ("signal", 1)
    assert "Rank 0's output says why" in done[1].err


@slow
def test_a_rank_that_is_slow_to_load_mpi_is_waited_for(pods):
    late = [{"function": "mpi.messenger._load_mpi", "spin": 6, "rank": 1}]
    pods("alpha beta").start(
        env={"DLIO_CONSTANTS": '{"mpi.rendezvous.job.CONNECT_SECONDS": 4}'}, faults=late
    ).assert_ran()


@slow
def test_every_process_ends_with_the_jobs_status(pods, runner):
    pods("alpha beta").start(settings={"run.scale": 7}).finish(2)[0].error(2, "run.scale")
    words = ["diagnose", str(runner.data), "--budget", "1s"]
    assert "not settled" in pods("alpha beta").start(dlio=words).finish(3)[0].out.lower()


@slow
def test_a_pod_whose_library_does_not_load_ends_the_job(pods):
    done = pods("alpha beta").start(0).start(1, env={"MPI4PY_LIBMPI": "/nowhere/libmpi.so"}).finish(1)
    assert "MPI cannot be loaded" in done[1].err and "Rank 1 went first" in done[0].err


@slow
@pytest.mark.parametrize(
    ("nodes", "hosts"),
    [({"alpha": "n1", "beta": "n2", "gamma": "n1"}, {"n1": 2, "n2": 1}), (dict.fromkeys(HOSTS, ""), {"alpha": 3})],
)
def test_pods_on_one_node_are_one_host(pods, nodes, hosts):
    job = pods("alpha beta gamma").start(env=lambda host: {"KUBERNETES_SERVICE_HOST": "::1", "NODE_NAME": nodes[host]})
    summary = job.assert_ran()
    assert ranks_by_host(summary) == hosts and summary["num_hosts"] == len(hosts)
