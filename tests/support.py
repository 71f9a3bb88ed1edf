"""Runs the real programs, under the real mpirun, in a test's own folder."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
SAMPLES = TESTS / "samples"
PUBLIC_DATA = TESTS.parent.parent / "shared/data"
PUBLISHED = PUBLIC_DATA / "published"

# About 33 MB a checkpoint.
TINY = {
    "model.num_layers": 2,
    "model.transformer.hidden_size": 256,
    "model.transformer.ffn_hidden_size": 1024,
    "model.transformer.vocab_size": 1024,
    "checkpoint.time_between_checkpoints": 0,
}

SMALL_DATASET = {
    "dataset.num_files_train": 12,
    "dataset.record_length_bytes": 90000,
    "dataset.record_length_bytes_stdev": 0,
    "reader.batch_size": 2,
    "reader.sample_shuffle": "off",
    "train.epochs": 1,
    "train.computation_time": 0.001,
    "checkpoint.epochs_between_checkpoints": 1,
}


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def overrides(settings):
    return [f"++workload.{key}={value}" for key, value in settings.items()]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)


def wait_for_calls(mark, count):
    """Until the faults that `touch` that file have been reached so often."""
    wait_until(lambda: mark.exists() and mark.stat().st_size >= count)


def files_in(folder):
    """Sizes by relative path, hidden files left out."""
    return {
        str(path.relative_to(folder)): path.stat().st_size
        for path in Path(folder).rglob("*")
        if path.is_file() and not path.name.startswith(".")
    }


def overwrite(path, offset, content):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(content)


def flip_bit(path, offset):
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 4]))


def tracing(runner, calls):
    """A launcher that runs the job under strace, and a function that then gives the trace."""
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    launcher = ["strace", "-ff", "--seccomp-bpf", "-y", "-s1", "-o", runner.folder / "trace", "-e", f"trace={calls}"]
    return launcher, lambda: "".join(path.read_text() for path in sorted(runner.folder.glob("trace.*")))


def mpich_extra():
    """Variables under which it is installed. In the tests' own environment, it would take the place of Open MPI."""
    if not (folders := list(TESTS.parent.glob(".tools/wheel/lib/python*/site-packages"))):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("run: pip install --prefix .tools/wheel mpich")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folders[0])]))}


def processes_with(token):
    """The environment of each process whose environment holds the token, by process id."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"DLIO_TEST_JOB={token}\0".encode() in (environment := path.read_bytes()):
                found[int(path.parent.name)] = environment
    return found


@dataclass
class Finished:
    status: int
    out: str
    err: str
    results: Path

    @property
    def summary(self):
        assert self.status == 0, self.err
        return strict_json((self.results / "summary.json").read_text())

    @property
    def json(self):
        return strict_json(self.out)

    @property
    def warnings(self):
        return {warning["code"]: warning["message"] for warning in self.summary["warnings"]}

    @property
    def failure(self):
        assert (self.results / "failure.json").exists(), self.err
        return strict_json((self.results / "failure.json").read_text())

    def error(self, status, *words):
        """Assert the status, and that there is one message, with these words."""
        messages = [line for line in self.err.splitlines() if ": error: " in line]
        assert (self.status == status) if status else (self.status != 0), self.err
        assert len(messages) == 1 and "Traceback" not in self.err, self.err
        for word in words:
            assert str(word) in messages[0]
        assert not (self.results / "summary.json").exists()
        return messages[0]


class Running:
    def __init__(self, command, cwd, environment, results):
        self.results, self.token = results, os.urandom(8).hex()
        self.process = subprocess.Popen(
            [str(word) for word in command],
            cwd=cwd,
            env=os.environ | environment | {"DLIO_TEST_JOB": self.token},
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def pid_of_rank(self, rank):
        mark = f"OMPI_COMM_WORLD_RANK={rank}\0".encode()
        return next(pid for pid, environment in processes_with(self.token).items() if mark in environment)

    def kill(self):
        for pid in processes_with(self.token):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def finish(self, seconds=120):
        out, err = self.process.communicate(timeout=seconds)
        return Finished(self.process.returncode, out, err, self.results)


class Runner:
    def __init__(self, folder):
        self.folder, self.data, self._jobs = folder, folder / "data", []

    def start(self, program, arguments, ranks=0, faults=None, launcher=(), env=None, results=None, clock=None):
        """With no ranks and no launcher, the program runs alone. Then `clock` may be "simulated"."""
        results = results or self.folder / f"results-{len(self._jobs)}"
        is_altered = faults or clock or "DLIO_CONSTANTS" in (env or {})
        command = [sys.executable, TESTS / "inject.py", program] if is_altered else [program]
        launcher = [*launcher, *(["mpirun", "-n", ranks, "--bind-to", "none"] if ranks else [])]
        if program == "dlio_benchmark":
            arguments = [*arguments, f"++hydra.run.dir={results}"]
        elif arguments[0] in ("ior", "mdtest", "ab", "gate", "tune", "diagnose"):
            arguments = [*arguments, "--results", results]
        environment = {"DLIO_INJECT": json.dumps(faults or []), "DLIO_CLOCK": clock or "", **(env or {})}
        self._jobs.append(Running([*launcher, *command, *arguments], self.folder, environment, results))
        return self._jobs[-1]

    def start_checkpoints(self, writes=1, reads=1, settings=None, extra=(), **options):
        counts = {"checkpoint.num_checkpoints_write": writes, "checkpoint.num_checkpoints_read": reads}
        settings = TINY | counts | {"checkpoint.checkpoint_folder": self.data} | (settings or {})
        return self.start("dlio_benchmark", ["workload=llama3_8b", *overrides(settings), *extra], **options)

    def checkpoints(self, *arguments, **options):
        return self.start_checkpoints(*arguments, **options).finish()

    def start_training(self, settings=None, generate=False, **options):
        settings = (
            SMALL_DATASET | {"dataset.data_folder": self.data, "workflow.generate_data": generate} | (settings or {})
        )
        return self.start("dlio_benchmark", ["workload=unet3d_b200", *overrides(settings)], **options)

    def training(self, *arguments, **options):
        return self.start_training(*arguments, **options).finish()

    def benchmark(self, *arguments, **options):
        return self.start("dlio_benchmark", arguments, **options).finish()

    def dlio(self, *arguments, **options):
        return self.start("dlio", arguments, **options).finish()

    def kill_all(self):
        for job in self._jobs:
            if job.process.poll() is None:
                job.kill()
                job.process.communicate()


def settings_of(workload, settings=None, config_dir=None):
    from dlio_benchmark.cli.compose import compose_workload
    from dlio_benchmark.config.load import load_settings

    return load_settings(compose_workload([f"workload={workload}", *overrides(settings or {})], config_dir).workload)
