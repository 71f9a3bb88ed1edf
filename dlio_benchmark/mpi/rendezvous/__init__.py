"""Makes one MPI job of processes that something else started, such as torchrun or Kubernetes.

Each process forks. The child is the rank. The parent is its agent, which does what a launcher's daemon would: it
meets the other agents at rank 0's, passes on MPI's addresses, tells its rank of a lost one, and ends with the job.
"""

import ctypes
import os
import signal
import socket
import sys
import traceback
from importlib import metadata

from dlio_benchmark.errors import EXIT_FAILED, InputError
from dlio_benchmark.mpi.launcher import AGENT_VARIABLE
from dlio_benchmark.mpi.rendezvous.job import Job

_PR_SET_PDEATHSIG = 1
# The job's own messages are few and small. TCP needs no device and no shared memory, and connects only on first use.
_MPICH_SETTINGS = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "MPIR_CVAR_SUPPRESS_ABORT_MESSAGE": "1"}


def fork_rank(program: str) -> None:
    """It returns in the child, whose environment is then that of a rank under a launcher."""
    job, library, parent = Job.from_environment(program), _mpich_library(), os.getpid()
    (pmi, rank_pmi), (news, rank_news) = socket.socketpair(), socket.socketpair()
    if pid := os.fork():
        try:
            from dlio_benchmark.mpi.rendezvous.agent import run_agent

            rank_pmi.close()
            rank_news.close()
            os._exit(run_agent(job, pid, pmi, news))
        except BaseException:  # the callers' handlers are the rank's
            traceback.print_exc()
            os._exit(EXIT_FAILED)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit(EXIT_FAILED)
    pmi.close()
    news.close()
    for name in [name for name in os.environ if name.startswith(("PMI_", "PMIX_"))]:  # of a launcher around torchrun
        del os.environ[name]
    os.environ.update(
        _MPICH_SETTINGS,
        MPI4PY_LIBMPI=library,
        PMI_RANK=str(job.rank),
        PMI_SIZE=str(job.size),
        PMI_FD=str(rank_pmi.detach()),
        **{AGENT_VARIABLE: str(rank_news.detach())},
    )


def _mpich_library() -> str:
    if chosen := os.environ.get("MPI4PY_LIBMPI"):
        return chosen
    for package in metadata.distributions(name="mpich"):
        for file in package.files or ():
            if file.name == "libmpi.so.12":
                return str(file.locate())
    raise InputError(
        "RANK and WORLD_SIZE ask for one job of several processes, which needs MPICH's library. "
        'In a clone of dlio_benchmark, run: pip install ".[mpich]"'
    )
