"""A small process that outlives rank 0, and writes failure.json if every rank is killed at once.

MPICH's mpiexec answers one rank's death with SIGKILL for the others' process groups, so no rank can report it.
The reporter sleeps on a pipe from rank 0, which the kernel closes when that rank dies, and ends right afterwards.
"""

import contextlib
import os
import subprocess
import sys
from datetime import datetime, timezone
from pathlib import Path

from dlio_benchmark.errors import EXIT_FAILED
from dlio_benchmark.results.folder import FAILURE, UNFINISHED, ResultFolder

_MESSAGE = (
    "a rank was killed or crashed, and mpiexec killed the others before they could tell which. "
    "Look for an out-of-memory kill in the hosts' kernel logs."
)


class KillReporter:
    """Rank 0's end of the pipe."""

    def __init__(self, program: str, folder: Path, log_name: str) -> None:
        """Returns once the reporter is asleep, so that its start takes no CPU time from a timed span."""
        self._phase = ""
        # subprocess uses vfork, which is safe once MPI has started. mpiexec waits for stderr, and so for the report.
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, program, folder.absolute(), log_name],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[2],  # where -m finds this very copy of the package
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._pipe = self._process.stdin
        os.set_blocking(self._pipe.fileno(), False)
        with self._process.stdout as ready:
            ready.readline()

    def note_phase(self, phase: str) -> None:
        if phase != self._phase:
            self._phase = phase
            with contextlib.suppress(OSError):  # the run does not depend on the reporter
                self._pipe.write(os.fsencode(f"{phase}\n"))

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


def _wait_and_report(program: str, folder: str, log_name: str) -> None:
    print("ready", flush=True)
    phase = ""
    for line in sys.stdin:
        phase = line.strip()
    results, text = ResultFolder(folder, log_name, {}), f"error: during {phase}: {_MESSAGE}"
    error = {"kind": "lost", "message": _MESSAGE, "rank": None, "host": None, "phase": phase, "file": None}
    failure = {
        "failed_utc": datetime.now(timezone.utc).isoformat(timespec="microseconds"),
        "error": error | {"exit_status": EXIT_FAILED},
    }
    with contextlib.suppress(OSError):
        if (results.path / UNFINISHED).exists() and results.fail(failure):
            results.log(text)
            print(f"{program}: {text}\nWhat was timed so far is in {results.path / FAILURE}", file=sys.stderr)


if __name__ == "__main__":
    _wait_and_report(*sys.argv[1:])
