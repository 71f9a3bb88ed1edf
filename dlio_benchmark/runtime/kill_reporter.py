"""A small process that outlives rank 0, and reports the failure if no rank can.

It marks the metrics file, which only rank 0's host may have. It also writes failure.json with MPICH, whose
mpiexec answers one rank's death with SIGKILL for the others, and whose ranks can crash on it under srun. The reporter
sleeps on a pipe from rank 0, which the kernel closes when that rank dies, and ends right afterwards.
"""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from dlio_benchmark.errors import EXIT_FAILED
from dlio_benchmark.results.folder import FAILURE, UNFINISHED, ResultFolder
from dlio_benchmark.runtime.metrics_file import mark_failed, mark_failed_to_start

_MESSAGE = (
    "a rank was killed or crashed, and the others were ended before they could tell which. "
    "Look for an out-of-memory kill in the hosts' kernel logs."
)


@dataclass(frozen=True)
class _State:
    """What to report if rank 0 dies now. An empty path means that there is nothing to do there."""

    metrics_path: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    has_written_metrics: bool = False
    result_folder: str = ""
    log_name: str = ""
    phase: str = ""


class KillReporter:
    """Rank 0's end of the pipe."""

    def __init__(self, program: str) -> None:
        """Returns once the reporter is asleep, so that its start takes no CPU time from a timed span."""
        self._state = _State()
        # subprocess uses vfork, which is safe once MPI has started. mpiexec waits for stderr, and so for the report.
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, program],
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

    def update(self, **changes: Any) -> None:
        """It takes the fields of `_State`."""
        if (state := replace(self._state, **changes)) != self._state:
            self._state = state
            with contextlib.suppress(OSError):  # the run does not depend on the reporter
                self._pipe.write(f"{json.dumps(asdict(state))}\n".encode())

    def note_phase(self, phase: str) -> None:
        if self._state.result_folder:  # or else nothing needs it, and the reporter can sleep on
            self.update(phase=phase)

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


def _wait_and_report(program: str) -> None:
    print("ready", flush=True)
    state = _State()
    for line in sys.stdin:
        with contextlib.suppress(ValueError):  # a full pipe cut it short
            state = _State(**json.loads(line))
    if state.has_written_metrics:
        mark_failed(Path(state.metrics_path))
    elif state.metrics_path:
        mark_failed_to_start(Path(state.metrics_path), state.labels)
    if state.result_folder:
        _write_failure(program, state)


def _write_failure(program: str, state: _State) -> None:
    results, text = ResultFolder(state.result_folder, state.log_name, {}), f"error: during {state.phase}: {_MESSAGE}"
    error = {"kind": "lost", "message": _MESSAGE, "rank": None, "host": None, "phase": state.phase, "file": None}
    failure = {
        "failed_utc": datetime.now(timezone.utc).isoformat(timespec="microseconds"),
        "error": error | {"exit_status": EXIT_FAILED},
    }
    with contextlib.suppress(OSError):
        if (results.path / UNFINISHED).exists() and results.fail(failure):
            results.log(text)
            print(f"{program}: {text}\nWhat was timed so far is in {results.path / FAILURE}", file=sys.stderr)


if __name__ == "__main__":
    _wait_and_report(sys.argv[1])
