"""Keeps MPICH's start-up messages short enough for `srun --mpi=pmi2`.

Slurm allows values of 1,024 bytes, but reads only 1,024 bytes of the line that carries one. MPICH fills its values with
network addresses, so with long ones the job would hang in MPI_Init. It has no setting for their length.
"""

import contextlib
import os
import select
import signal
import socket
from collections.abc import Iterator
from pathlib import Path

_SLURMS_LIMIT = b" vallen_max=1024"
_SAFE_LIMIT = b" vallen_max=900"  # leaves room for the command, the step's name and a key of 64 bytes


@contextlib.contextmanager
def short_pmi_values() -> Iterator[None]:
    """Within it, PMI_FD leads to Slurm through a relay. That is a process, since mpi4py holds the GIL in MPI_Init."""
    fd = os.environ.get("PMI_FD", "")
    if not Path("/proc/self/fd", fd).is_socket():
        yield
        return
    slurm = os.dup(int(fd))
    ours, librarys = socket.socketpair()
    if not (relay := os.fork()):
        try:
            librarys.close()
            _relay(ours.fileno(), slurm)
        finally:
            os._exit(0)
    with ours, librarys:
        os.dup2(librarys.fileno(), int(fd))
    try:
        yield
    finally:
        os.kill(relay, signal.SIGKILL)
        os.waitpid(relay, 0)
        os.dup2(slurm, int(fd))
        os.close(slurm)


def _relay(library: int, slurm: int) -> None:
    while True:
        source = select.select([library, slurm], [], [])[0][0]
        if not (message := os.read(source, 65536)):
            return
        os.write(slurm if source == library else library, message.replace(_SLURMS_LIMIT, _SAFE_LIMIT))
