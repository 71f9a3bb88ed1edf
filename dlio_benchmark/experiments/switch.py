"""Runs the user's commands that switch a tunable, and sees to it that side A is left in force.

The commands are run by a small process in a session of its own. It reads the wanted side from a pipe, and switches
back to A when that pipe closes. The kernel closes it even if the launcher kills the rank outright.
"""

import contextlib
import json
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from dlio_benchmark.config.secrets import redact_output, start_redacting
from dlio_benchmark.errors import BenchmarkError, InputError

_SHOWN_CHARACTERS = 300


@dataclass(frozen=True)
class SwitchCommands:
    by_side: dict[str, str]
    on_each_host: bool
    timeout_seconds: float


class Switch:
    """A rank's end of the pipe."""

    def __init__(self, commands: SwitchCommands) -> None:
        self.side: str | None = None
        for side, line in commands.by_side.items():
            if not shutil.which(program := shlex.split(line)[0]):
                raise InputError(f"--switch-{side} cannot start: there is no such program. No shell is used.", program)
        # subprocess uses vfork, which is safe once MPI has started. -c keeps the user's working folder.
        code = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); import {__name__} as m; m.serve()"
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-c", code],
            text=True,
            bufsize=1,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._ask(json.dumps([commands.by_side, commands.timeout_seconds]))

    def set(self, side: str) -> None:
        if problem := self._ask(side):
            raise BenchmarkError(f"--switch-{side} {problem}. Correct the command.")
        self.side = side

    def close(self) -> None:
        """Returns once side A is in force."""
        assert self._process.stdin
        self._process.stdin.close()
        self._process.wait()

    def _ask(self, line: str) -> str:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(line, file=self._process.stdin)
        answer = self._process.stdout.readline()
        return answer.strip() if answer else "could not be run, as the process that runs it has died"


def serve() -> None:
    start_redacting([])
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # Slurm signals every process of a job
        signal.signal(number, lambda *_: None)
    commands, timeout_seconds = json.loads(sys.stdin.readline())
    must_switch_back = False
    with contextlib.suppress(OSError):
        print(flush=True)
        for side in map(str.strip, sys.stdin):
            problem = _run(commands[side], timeout_seconds)
            must_switch_back = side == "b" or (must_switch_back and bool(problem))
            print(problem, flush=True)
    if must_switch_back and (problem := _run(commands["a"], timeout_seconds)):
        print(f"dlio: side B may still be in force: --switch-a {problem}. Run it yourself.", file=sys.stderr)


def _run(line: str, timeout_seconds: float) -> str:
    """Returns what went wrong, if anything. The output is caught, since the launcher's pipes may be gone."""
    try:
        done = subprocess.run(
            shlex.split(line),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout_seconds,
        )
    except OSError as error:
        return f"cannot start: {error.strerror}"
    except subprocess.TimeoutExpired:
        return f"did not end within run.stall_timeout, which is {timeout_seconds:g} s"
    printed = redact_output(line, done.stdout.decode(errors="replace"))  # before it is cut, perhaps through a secret
    output = " ".join(printed.encode("ascii", errors="replace").decode().split())[-_SHOWN_CHARACTERS:]
    return f"exited with status {done.returncode}{output and f' ({output})'}" if done.returncode else ""
