"""The main job, and its failures, under real Slurm and MPICH."""

import os
import shutil
import subprocess
import sys

import pytest
from mounts import require
from support import TESTS, processes_with, strict_json, wait_until

pytestmark = pytest.mark.cluster

MPICH = TESTS.parent / ".tools/mpich"
MPIEXEC = MPICH / "bin/mpiexec"
WITH_SLURM = TESTS / "lab/with-slurm"
LOOPBACK_ONLY = ["unshare", "--net", "--uts", "sh", "-c", 'hostname localhost; ip link set lo up; exec "$@"', "sh"]
LIBRARIES = {
    "Open MPI": {},
    "MPICH": {"MPI4PY_LIBMPI": str(MPICH / "lib/libmpi.so.12"), "UCX_TLS": "self,sm"},
}
SECOND_SAVE = "step2/.*optim"
UNTIL_NO_JOBS = "while squeue --noheader | grep -q .; do sleep 0.1; done"  # sbatch --wait looks too seldom


@pytest.fixture(autouse=True)
def programs():
    path = f"{os.environ['PATH']}:/usr/sbin"
    needed = ["srun", "slurmctld", "slurmd", "mpirun", "script", "unshare", "ip", str(MPIEXEC)]
    missing = [program for program in needed if not shutil.which(program, path=path)]
    if missing or os.geteuid():
        reason = f"not installed: {', '.join(missing)}" if missing else "private namespaces need root"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def slurm(script):
    """A launcher that runs a shell script on a new Slurm cluster. $JOB is the program's command line."""
    return [WITH_SLURM, "bash", "-c", f'export JOB=$(printf "%q " "$@"); {script}', "bash"]


def srun(*options):
    return [WITH_SLURM, "srun", *options]


def mpiexec(*options):
    return [*LOOPBACK_ONLY, MPIEXEC, *options]


def typed_in(shell, line="$JOB"):
    """A launcher that types a line on the terminal of an interactive shell."""
    return slurm(f'echo "{line}; exit" | SHELL=/bin/bash HISTFILE= script -qec "{shell}" /dev/null; {UNTIL_NO_JOBS}')


def sbatch(line):
    return slurm(f'sbatch -Q -n 3 -o out -e err --wrap "{line}"; {UNTIL_NO_JOBS}; cat err >&2')


def assert_ran(done, ranks, library):
    assert done.status == 0, done.out + done.err
    assert done.summary["num_accelerators"] == ranks
    assert done.summary["environment"]["mpi"].startswith(library)
    assert done.summary["checkpointing"]["load"]["verified"]
    assert not (done.results / "failure.json").exists() and "error" not in done.err


def cases(**by_name):
    return [pytest.param(*case, id=name) for name, case in by_name.items()]


@pytest.mark.parametrize(
    ("launcher", "library"),
    cases(
        srun_pmix=(srun("-n", 3, "--mpi=pmix"), "Open MPI"),
        srun_pmi2=(srun("-n", 3, "--mpi=pmi2"), "MPICH"),
        srun_in_sbatch=(sbatch("srun --mpi=pmix $JOB"), "Open MPI"),
        srun_in_salloc=(typed_in("salloc -n 3", "srun --mpi=pmix $JOB"), "Open MPI"),
        mpirun_in_salloc=(typed_in("salloc -n 3", "mpirun -n 3 $JOB"), "Open MPI"),
        mpiexec_in_sbatch=(sbatch(f"{MPIEXEC} $JOB"), "MPICH"),
        mpiexec=(mpiexec("-n", 3), "MPICH"),
        mpiexec_pmi_port=(mpiexec("-pmi-port", "-n", 3), "MPICH"),
    ),
)
def test_the_main_job(runner, launcher, library):
    assert_ran(runner.checkpoints(2, 2, launcher=launcher, env=LIBRARIES[library]), 3, library)


@pytest.mark.parametrize(
    "launcher",
    cases(
        salloc=[typed_in("salloc -n 3")],
        srun_pty=[typed_in("srun -n 3 --pty bash")],
        srun_pty_pmix=[typed_in("srun -n 3 --mpi=pmix --pty bash -l", "PATH=$PATH $JOB")],
        srun_pty_pmi2=[typed_in("srun -n 3 --mpi=pmi2 --pty bash")],
        srun_one_task=[srun("-n", 1)],
        sbatch=[sbatch("$JOB")],
        sbatch_from_srun_pty=[typed_in("srun -n 3 --mpi=pmix --pty bash", "sbatch --wrap '$JOB'")],
    ),
)
def test_alone_in_an_allocation_it_is_one_rank(runner, launcher):
    assert_ran(runner.checkpoints(launcher=launcher), 1, "none")


def test_under_pmi2_a_host_may_have_many_addresses(runner):
    """They fill MPICH's messages beyond what Slurm reads of one."""
    script = """for n in $(seq 12); do
          ip link add a$n up type veth peer name b$n; ip link set b$n up
          ip addr add 10.9.$n.1/24 dev a$n; ip addr add 10.9.$n.2/24 dev b$n
        done
        srun -n 2 --mpi=pmi2 $JOB"""
    as_on_two_hosts = {"UCX_TLS": "self,tcp", "MPIR_CVAR_NOLOCAL": "1"}
    job = runner.start_checkpoints(launcher=slurm(script), env=LIBRARIES["MPICH"] | as_on_two_hosts)
    assert_ran(job.finish(60), 2, "MPICH")


def test_one_rank_under_a_launcher_that_tells_no_size(runner):
    assert_ran(runner.checkpoints(launcher=mpiexec("-pmi-port", "-n", 1), env=LIBRARIES["MPICH"]), 1, "MPICH")


@pytest.mark.parametrize(
    ("launcher", "library", "words"),
    cases(
        mpiexec=(mpiexec("-n", 2), "Open MPI", "MPI4PY_LIBMPI"),
        mpiexec_pmi_port=(mpiexec("-pmi-port", "-n", 2), "Open MPI", "MPI4PY_LIBMPI"),
        srun_without_mpi=(srun("-n", 2, "-K", "--mpi=none"), "MPICH", "MPI4PY_LIBMPI"),
        # These libraries end the process themselves, inside MPI_Init.
        srun_pmi2=(srun("-n", 2, "--mpi=pmi2"), "Open MPI", "PMI"),
        mpirun=([*LOOPBACK_ONLY, "mpirun", "-n", 2], "MPICH", "PMI"),
    ),
)
def test_a_mismatch_leaves_no_result(runner, launcher, library, words):
    done = runner.checkpoints(launcher=launcher, env=LIBRARIES[library])
    assert done.status != 0 and words in done.err
    assert not done.results.exists() and not runner.data.exists()


def kill_in_second_save(rank):
    """The other ranks are inside a write, and the killed one has had time to say where it is."""
    return [{"call": "pwrite", "path": SECOND_SAVE, "sleep": 600}] + [
        {"call": "pwrite", "path": SECOND_SAVE, "rank": rank, **effect}
        for effect in ({"signal": "SIGKILL"}, {"sleep": 1})
    ]


def killed_in_second_save(runner, rank, launcher, library):
    job = runner.start_checkpoints(3, 0, launcher=launcher, env=LIBRARIES[library], faults=kill_in_second_save(rank))
    done = job.finish(60)
    assert done.status != 0
    assert_the_first_save_is_on_record(done)
    wait_until(lambda: not processes_with(job.token), 10)
    return done


def assert_the_first_save_is_on_record(done):
    assert [span["name"] for span in done.failure["checkpointing"]["save"]] == ["global_epoch1_step1"]
    assert done.failure["error"]["phase"] == "save 2 of 3"
    assert not (done.results / "unfinished.json").exists() and not (done.results / "summary.json").exists()


@pytest.mark.parametrize(
    ("rank", "launcher", "library"),
    cases(
        srun_pmix_rank_0=(0, srun("-n", 4, "--mpi=pmix"), "Open MPI"),
        srun_pmix_rank_3=(3, srun("-n", 4, "--mpi=pmix"), "Open MPI"),
        srun_pmi2_rank_0=(0, srun("-n", 3, "--mpi=pmi2"), "MPICH"),
        srun_pmi2_rank_1=(1, srun("-n", 3, "--mpi=pmi2"), "MPICH"),
        srun_kill_on_bad_exit=(2, srun("-n", 3, "--mpi=pmi2", "--kill-on-bad-exit"), "MPICH"),
    ),
)
def test_a_killed_rank_is_named(runner, rank, launcher, library):
    done = killed_in_second_save(runner, rank, launcher, library)
    error = done.failure["error"]
    assert (error["kind"], error["rank"], error["host"]) == ("lost", rank, "localhost")
    assert f"zero_pp_rank_{rank}_" in error["file"]
    assert done.err.count("error: rank ") == done.err.count(f"error: rank {rank} on host localhost") == 1


@pytest.mark.parametrize("rank", [0, 2])
def test_mpiexec_kills_every_rank_at_once_and_there_is_still_a_report(runner, rank):
    done = killed_in_second_save(runner, rank, mpiexec("-n", 3), "MPICH")
    done.error(None, "save 2 of 3", "a rank was killed")
    assert (done.failure["error"]["kind"], done.failure["error"]["rank"]) == ("lost", None)


def test_mpiexec_without_auto_cleanup_leaves_a_report_too(runner):
    """It kills the other ranks at a moment that varies, so the report may or may not name the rank."""
    done = killed_in_second_save(runner, 2, mpiexec("-disable-auto-cleanup", "-n", 3), "MPICH")
    assert done.failure["error"]["rank"] in (2, None)


def test_a_storage_error_under_mpiexec_is_reported_once(runner):
    faults = [{"call": "pwrite", "path": SECOND_SAVE, "rank": 2, "errno": "EIO"}]
    done = runner.checkpoints(3, 0, launcher=mpiexec("-n", 3), env=LIBRARIES["MPICH"], faults=faults)
    done.error(1, "rank 2", "Input/output error")
    assert_the_first_save_is_on_record(done)


def on_four_hosts(*launcher):
    """One rank on each client of the lab's cluster. The runner's data folder leads to each client's own mount."""
    script = """ln -s "$LAB_SHARED" data; "$@"; status=$?
        # The hosts end with this script, and a report can come after the launcher has gone.
        timeout 10 sh -c 'while [ -e results-0/unfinished.json ]; do sleep 0.1; done'; exit $status"""
    return [TESTS / "lab/with-cluster", "bash", "-c", script, "bash", *launcher]


CLIENTS = [f"client{number}" for number in range(1, 5)]
MPIEXEC_ACROSS = [MPIEXEC, "-launcher", "rsh", "-launcher-exec", TESTS / "lab/on-host", "-hosts", ",".join(CLIENTS)]
# With shared memory, UCX would take hosts that have one kernel for one host.
OVER_TCP = {"UCX_TLS": "self,tcp", "UCX_NET_DEVICES": "mgmt0"}


def start_on_four_hosts(runner, launcher, library, writes, reads, faults=None, settings=None):
    require("mfsmaster", "mfschunkserver", "mfsmount")
    options = {"launcher": on_four_hosts(*launcher), "env": LIBRARIES[library] | OVER_TCP, "faults": faults}
    return runner.start_checkpoints(writes, reads, settings, **options)


@pytest.mark.parametrize(
    ("launcher", "library"),
    cases(
        srun_pmix=(srun("-N", 4, "--mpi=pmix"), "Open MPI"),
        srun_pmi2=(srun("-N", 4, "--mpi=pmi2"), "MPICH"),
        mpiexec=(MPIEXEC_ACROSS, "MPICH"),
    ),
)
def test_the_main_job_on_four_hosts(runner, launcher, library):
    done = start_on_four_hosts(runner, launcher, library, 2, 2).finish()
    assert_ran(done, 4, library)
    assert done.summary["num_hosts"] == 4
    assert [done.summary["checkpointing"][phase]["trust"]["level"] for phase in ("save", "load")] == ["proved"] * 2


@pytest.mark.parametrize(
    ("launcher", "library", "named"),
    cases(
        srun_pmix=(srun("-N", 4, "--mpi=pmix", "--kill-on-bad-exit"), "Open MPI", (2, "client3")),
        mpiexec=(MPIEXEC_ACROSS, "MPICH", (None, None)),
    ),
)
def test_a_killed_rank_that_was_alone_on_its_host(runner, launcher, library, named):
    done = start_on_four_hosts(runner, launcher, library, 3, 0, kill_in_second_save(2)).finish()
    assert done.status != 0
    assert_the_first_save_is_on_record(done)
    error = done.failure["error"]
    assert (error["kind"], error["rank"], error["host"]) == ("lost", *named)


def test_under_pmi2_a_lone_ranks_death_is_reported_after_the_stall_timeout(runner):
    """MPICH would crash if rank 0 then sent to it."""
    faults = [{"call": "pwrite", "path": SECOND_SAVE, "rank": 2, "told": True, "signal": "SIGKILL"}]
    launcher = srun("-N", 4, "--mpi=pmi2")
    done = start_on_four_hosts(runner, launcher, "MPICH", 3, 0, faults, {"run.stall_timeout": 5}).finish()
    assert_the_first_save_is_on_record(done)
    error = done.failure["error"]
    assert done.status != 0 and (error["kind"], error["rank"], error["host"]) == ("lost", 2, "client3")


def test_scancel(runner):
    faults = [{"call": "pwrite", "path": SECOND_SAVE, "sleep": 600, "touch": str(runner.folder / "reached")}]
    script = f"""job=$(sbatch --parsable -n 3 -o out --wrap "srun --mpi=pmix $JOB")
        until [ -e reached ]; do sleep 0.1; done
        scancel $job
        {UNTIL_NO_JOBS}"""
    done = runner.checkpoints(3, 0, launcher=slurm(script), faults=faults)
    assert_the_first_save_is_on_record(done)
    assert done.failure["error"]["kind"] == "signal"


def test_a_host_reports_in_a_result_folder_that_it_has_cached_as_missing(tmp_path):
    """As rank 1 does for a dead rank 0, on real NFS."""
    if not shutil.which("linux.uml"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("not installed: user-mode-linux")
    (script := tmp_path / "two_hosts.py").write_text(_TWO_HOSTS)
    ran = subprocess.run([TESTS / "lab/with-nfs", sys.executable, script], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    for found in map(strict_json, ran.stdout.splitlines()):
        assert found == {
            "names": ["dlio.log", "failure.json", "summary.json.withdrawn"],
            "failure": _NOTES | {"spans": [1], "error": {"rank": 0}},
        }
    assert len(ran.stdout.splitlines()) == 2


_NOTES = {"schema_version": 1, "tool": {"name": "dlio_benchmark"}, "started_utc": "now"}
_TWO_HOSTS = (
    f"NOTES = {_NOTES}"
    + """
import json, os
from pathlib import Path
from dlio_benchmark.results.folder import FAILURE, SUMMARY, UNFINISHED, ResultFolder

os.makedirs("/mnt/a/old/results")
for folder in ("old/results", "new/results"):
    rank0, rank1 = (ResultFolder(f"/mnt/{host}/{folder}", "", {}) for host in "ab")
    assert not any((rank1.path / name).exists() for name in (FAILURE, SUMMARY, UNFINISHED))
    rank0.open(lambda _: None)
    rank0.note_progress(NOTES | {"spans": [1]})
    (rank0.path / SUMMARY).write_text('{"start": "2026-01-01T00:00:00", "metric": {}, "num_accelerators": 1}')
    rank1.fail(NOTES | {"error": {"rank": 0}})
    stored = Path("/mnt/server", folder)
    print(json.dumps({"names": sorted(os.listdir(stored)), "failure": json.loads((stored / FAILURE).read_text())}))
"""
)
