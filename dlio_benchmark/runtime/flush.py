"""The user's own command for flushing caches."""

import os
import shlex
import shutil
import signal
import tempfile
import time

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.secrets import redact_output
from dlio_benchmark.errors import BenchmarkError, InputError
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.terminal import tell

_POLL_SECONDS = 0.01
_SHOWN_BYTES = 2**20


def require_flush_command(context: RunContext) -> None:
    """Before the run, on each host."""
    words = shlex.split(context.settings.run.flush_command)
    if words and context.leads_host and not context.run(lambda: shutil.which(words[0])):
        raise InputError(
            f"run.flush_command cannot start: {context.group.host} has no such program. Correct it; no shell is used.",
            words[0],
        )


def flush_caches(context: RunContext) -> None:
    """A collective. It runs `run.flush_command` once on each host, without a shell."""
    line = context.settings.run.flush_command
    context.activity.enter("the flush command")
    if shlex.split(line) and context.leads_host:
        context.run(lambda: _run(line, context.activity))
    context.group.barrier()


def _run(line: str, activity: Activity) -> None:
    """Its output may repeat a secret, so it goes through us. A file needs no reader while the command runs."""
    with tempfile.TemporaryFile() as output:
        try:
            _spawn(shlex.split(line), output.fileno(), activity)
        finally:
            output.seek(0)
            tell(redact_output(line, output.read(_SHOWN_BYTES).decode(errors="replace")), end="")


def _spawn(words: list[str], output_fd: int, activity: Activity) -> None:
    """posix_spawn, as a fork is not safe once MPI has started. With no terminal, the command cannot prompt."""
    redirections = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_DUP2, output_fd, 1),
        (os.POSIX_SPAWN_DUP2, output_fd, 2),
    ]
    try:
        pid = os.posix_spawnp(words[0], words, os.environ, file_actions=redirections, setsid=True)
    except OSError as error:
        raise BenchmarkError(f"run.flush_command cannot start: {error.strerror}. Correct it.", words[0]) from None
    while True:
        ended_pid, wait_status = os.waitpid(pid, os.WNOHANG)
        if ended_pid:
            break
        time.sleep(_POLL_SECONDS)
        if activity.cancelled:
            os.killpg(pid, signal.SIGKILL)
    if status := os.waitstatus_to_exitcode(wait_status):
        raise BenchmarkError(f"run.flush_command exited with status {status}. Correct it.", words[0])
