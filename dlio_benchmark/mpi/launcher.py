"""Finds out which launcher started this process, if any, before MPI is loaded."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

OPEN_MPI = "Open MPI's mpirun"
HYDRA = "MPICH's or Intel MPI's mpiexec"
SRUN = "srun"
TORCHRUN = "torchrun"  # or whatever else sets its variables
_OTHER = "the launcher"

AGENT_VARIABLE = "DLIO_AGENT_FD"  # set in a rank that `rendezvous` has forked

_LAUNCHER_PROGRAMS = ("mpirun", "mpiexec", "orterun", "prterun", "prte")
_SHELLS = ("sh", "ash", "bash", "csh", "dash", "fish", "ksh", "tcsh", "zsh")
_TERMINALS = ("/dev/pts/", "/dev/tty")

_THREADS_A_CORE = 2


@dataclass(frozen=True)
class Launch:
    """What the launcher says of this process."""

    launcher: str
    rank: int
    size: int | None  # some launchers tell only the MPI library


def find_launch() -> Launch | None:
    """None for a process that is on its own, even if that is inside a Slurm job."""
    if AGENT_VARIABLE in os.environ:
        return _launch(TORCHRUN, "PMI_RANK", "PMI_SIZE")
    # mpirun and its like come first: within Slurm, the Slurm variables describe their daemons or the user's shell.
    if launch := (
        _launch(OPEN_MPI, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
        or _launch("MVAPICH's launcher", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE")
        or _hydra_launch()
        or _pals_launch()
        or _launch("aprun", "ALPS_APP_PE", "PMI_SIZE")
    ):
        return launch
    if launch := _srun_launch():
        # One task needs no MPI, and Open MPI would abort if srun had no --mpi option.
        is_only_task = launch.size == 1 and "SLURM_HET_SIZE" not in os.environ
        return None if is_only_task or _slurm_step_is_inherited() else launch
    return _launch(_OTHER, "PMI_RANK", "PMI_SIZE") or _launch(_OTHER, "PMI_ID") or _launch(_OTHER, "PMIX_RANK")


def needs_rendezvous() -> bool:
    """Whether torchrun's variables describe this process. An MPI launcher in a pod passes on the pod's own."""
    if os.environ.get("WORLD_SIZE", "").strip() in ("", "1") or AGENT_VARIABLE in os.environ:
        return False
    if not (launch := find_launch()):
        return True
    is_same_job = (launch.rank, launch.size) == (_number("RANK"), _number("WORLD_SIZE"))
    return "TORCHELASTIC_RUN_ID" in os.environ and (launch.launcher == SRUN or not is_same_job)


def launcher_rank() -> int | None:
    """This process's rank by the launcher's word. None without a launcher."""
    launch = find_launch()
    return launch.rank if launch else None


def stderr_reaches_terminal() -> bool:
    """mpirun gives its ranks a pipe, so what counts is where its own stderr goes."""
    if os.isatty(2):
        return True
    parent = Path(f"/proc/{os.getppid()}")
    try:
        is_launcher = (parent / "comm").read_text().startswith(_LAUNCHER_PROGRAMS)
        return is_launcher and os.readlink(parent / "fd/2").startswith(_TERMINALS)
    except OSError:
        return False


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None


def _launch(launcher: str, rank_variable: str, size_variable: str = "") -> Launch | None:
    rank = _number(rank_variable)
    return None if rank is None else Launch(launcher, rank, _number(size_variable))


def _hydra_launch() -> Launch | None:
    if "MPI_LOCALNRANKS" not in os.environ:
        return None
    return _launch(HYDRA, "PMI_ID") or _launch(HYDRA, "PMI_RANK", "PMI_SIZE")  # the first is -pmi-port's


def _pals_launch() -> Launch | None:
    """srun's cray_shasta plug-in gives each of its own tasks PALS's variables."""
    launch, step = _launch("PALS's mpiexec", "PALS_RANKID", "PMI_SIZE"), _srun_launch()
    return None if launch and step and launch.rank == step.rank else launch


def _srun_launch() -> Launch | None:
    """A Slurm step whose PMI variables, if it has any, come from srun and no other launcher."""
    step = _launch(SRUN, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    pmi_is_slurms = (
        step is not None
        and step.size is not None
        and _number("PMI_SIZE") in (None, step.size)
        and "PMI_ID" not in os.environ
        and ("PMIX_RANK" not in os.environ or os.environ.get("PMIX_NAMESPACE", "").startswith("slurm."))
    )
    return step if pmi_is_slurms else None


def _slurm_step_is_inherited() -> bool:
    """Whether the step's variables describe a shell, of which this process is one command.

    The shell of `srun -n 8 --pty bash` passes them to whatever is typed in it, and through sbatch to a batch script.
    The variables are the same as a real task's, so only the process's ancestors can tell.
    """
    with contextlib.suppress(OSError):
        for process in _ancestors():
            program, *arguments = os.fsdecode((process / "cmdline").read_bytes()).rstrip("\0").split("\0")
            name = os.path.basename(program).lstrip("-")
            if program.startswith("slurmstepd"):
                return ".batch]" in program  # its title is "slurmstepd: [JOB.STEP]"
            if name.startswith(_LAUNCHER_PROGRAMS):
                return False
            has_no_script = all(argument.startswith("-") for argument in arguments)
            if name in _SHELLS and has_no_script and os.readlink(process / "fd/0").startswith(_TERMINALS):
                return "SLURM_PTY_PORT" in os.environ
    return False


def _ancestors() -> Iterator[Path]:
    """Their folders in /proc, the parent's first."""
    pid = os.getppid()
    while pid:
        yield (process := Path(f"/proc/{pid}"))
        pid = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])


def cpu_binding() -> str:
    """What this process was bound to when it was started: `none`, `core` or `socket`."""
    if not hasattr(os, "sched_getaffinity"):
        return "none"
    own = os.sched_getaffinity(0)
    try:
        offered = os.sched_getaffinity(os.getppid())
    except OSError:
        offered = own
    return "none" if own >= offered else "core" if len(own) <= _THREADS_A_CORE else "socket"


def launch_line(launcher: str | None, ranks: int) -> str | None:
    """A command that starts that many ranks, bound to CPUs as this one is. None without a launcher."""
    if not launcher:
        return None
    if launcher == TORCHRUN:
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return f"WORLD_SIZE={ranks}"  # in each pod, which has the other variables
        per_node = min(ranks, _number("LOCAL_WORLD_SIZE") or 1)
        meeting = f"--rdzv-backend c10d --rdzv-endpoint {shlex.quote(os.environ['MASTER_ADDR'])}"
        return f"torchrun --nnodes {ranks // per_node} --nproc-per-node {per_node} {meeting} --no-python"
    binding = cpu_binding()
    if launcher == SRUN:
        return f"srun -n {ranks} --cpu-bind={'none' if binding == 'none' else f'{binding}s'}"
    return f"{'mpiexec' if launcher == HYDRA else 'mpirun'} -n {ranks} --bind-to {binding}"
