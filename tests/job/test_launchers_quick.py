"""Launchers, imitated by their variables. tests/cluster/test_launchers.py has the real ones."""

import os
import pty
import subprocess
import sys

import pytest

from dlio_benchmark.mpi.launcher import HYDRA, OPEN_MPI, SRUN, Launch, find_launch

STEP = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"}
LONE_STEP = STEP | {"SLURM_STEP_NUM_TASKS": "1"}
PMI_PORT = {"PMI_ID": "0", "PMI_PORT": "localhost:1", "MPI_LOCALNRANKS": "1"}


@pytest.mark.parametrize(
    ("variables", "launch"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, None),  # a batch script
        (LONE_STEP, None),
        (LONE_STEP | {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.1.0"}, None),
        (LONE_STEP | {"SLURM_HET_SIZE": "2"}, Launch(SRUN, 0, 1)),
        (STEP | {"SLURM_PROCID": "3", "PMI_RANK": "3", "PMI_SIZE": "4"}, Launch(SRUN, 3, 4)),
        (STEP | {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"}, Launch(OPEN_MPI, 0, 1)),
        (STEP | {"SLURM_PROCID": "3", "PALS_RANKID": "3", "PMI_RANK": "3", "PMI_SIZE": "4"}, Launch(SRUN, 3, 4)),
        (LONE_STEP | {"PALS_RANKID": "0", "PMI_RANK": "0", "PMI_SIZE": "1"}, None),
        (LONE_STEP | {"PALS_RANKID": "0", "PMI_SIZE": "2"}, Launch("PALS's mpiexec", 0, 2)),
        (STEP | {"PALS_RANKID": "2"}, Launch("PALS's mpiexec", 2, None)),
        (LONE_STEP | PMI_PORT, Launch(HYDRA, 0, None)),
        (LONE_STEP | {"PMI_RANK": "0", "PMI_SIZE": "2"}, Launch("the launcher", 0, 2)),
        (LONE_STEP | {"PMIX_RANK": "0", "PMIX_NAMESPACE": "prte-1"}, Launch("the launcher", 0, None)),
    ],
)
def test_the_innermost_launcher_counts(monkeypatch, variables, launch):
    monkeypatch.setattr(os, "environ", variables)
    assert find_launch() == launch


@pytest.mark.parametrize("typed", [True, False])
def test_a_command_typed_in_sruns_shell_is_alone_but_one_in_its_script_is_a_task(tmp_path, typed):
    code = "from dlio_benchmark.mpi.launcher import *; print(launcher_rank())"
    command = f"{sys.executable} -c '{code}' > rank; exit\n"
    keyboard, terminal = pty.openpty()
    os.write(keyboard, command.encode())
    task = "sh" if typed else 'sh -c "$0"'
    # The outer shell stands in for the Slurm daemon that starts each task.
    subprocess.run(
        ["slurmstepd: [1.0]", "-c", f"{task}; exit", command],
        executable="sh",
        stdin=terminal,
        cwd=tmp_path,
        env=os.environ | STEP | {"SLURM_PTY_PORT": "1"},
        start_new_session=True,
        timeout=60,
    )
    os.close(keyboard)
    os.close(terminal)
    assert (tmp_path / "rank").read_text().strip() == ("None" if typed else "0")


@pytest.mark.parametrize("variables", [STEP, PMI_PORT, {"PALS_RANKID": "0"}], ids=["srun", "pmi-port", "pals"])
def test_a_launcher_that_does_not_match_the_library(runner, variables):
    runner.checkpoints(env=variables).error(2, "rank 0 of 1", "MPI4PY_LIBMPI")
    assert not list(runner.folder.iterdir())
