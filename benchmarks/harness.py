"""Runs contenders in turn, round after round, and judges the medians of their paired ratios."""

import json
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

Figures = dict[str, float]
Contender = Callable[[], Figures]

_STEADY_BYTES = 7 << 30

RANKS = 2
OURS = str(Path(sys.executable).with_name("dlio_benchmark"))
LAB = Path(__file__).parent.parent / "tests/lab"
INJECT = [sys.executable, str(Path(__file__).parent.parent / "tests/inject.py")]


def mpirun(ranks: int) -> list[str]:
    return ["mpirun", "-n", str(ranks), "--bind-to", "none"]


MPIRUN = mpirun(RANKS)


def peer(variable: str, program: str | None = None) -> str | None:
    """The program that an environment variable points at, else the one on PATH."""
    return os.environ.get(variable) or (program and shutil.which(program))


def run(command: Sequence[object], cwd: Path | None = None, **environment: str) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(
            f"{' '.join(words)}\nexited with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
        )
    return done.stdout


@contextmanager
def scratch(parent: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="dlio-bench.", dir=parent) as folder:
        yield Path(folder).resolve()


def overrides(settings: dict[str, object]) -> list[str]:
    return [f"++workload.{key}={value}" for key, value in settings.items()]


def summary_of(command: Sequence[object], folder: Path, **environment: str) -> dict[str, Any]:
    run([*command, f"++hydra.run.dir={folder}/results"], folder, **environment)
    summary: dict[str, Any] = json.loads((folder / "results/summary.json").read_text())
    return summary


@contextmanager
def steady_memory(tmpfs: str, size_bytes: int) -> Iterator[None]:
    """Keep that much free memory touched, for every contender alike.

    A virtual machine hands whole free 2 MiB blocks back to its host, and the next touch is several times
    slower, which would swamp what is being compared. Holding one page in every 128 keeps the blocks here,
    though not for long, so each round does it anew.
    """
    with scratch(tmpfs) as folder, open(folder / "pins", "w+b", buffering=0) as file:
        for _ in range(size_bytes >> 20):
            file.write(bytes(1 << 20))
        with mmap.mmap(file.fileno(), size_bytes) as pages:
            for start in range(0, size_bytes, 128 * mmap.PAGESIZE):
                pages.madvise(mmap.MADV_REMOVE, start + mmap.PAGESIZE, 127 * mmap.PAGESIZE)
        yield


@dataclass
class Bench:
    rounds: int
    tmpfs: str
    disk: str
    missed: list[str] = field(default_factory=list)

    def race(
        self, contenders: dict[str, Contender | None], steady_bytes: int = _STEADY_BYTES, warm_up: Contender = dict
    ) -> dict[str, list[Figures]]:
        """The order turns round each round, so that no contender always follows the same one."""
        present = [(name, contender) for name, contender in contenders.items() if contender]
        results: dict[str, list[Figures]] = {name: [] for name, _ in present}
        for number in range(self.rounds):
            with steady_memory(self.tmpfs, steady_bytes):
                warm_up()
                for name, contender in present[:: -1 if number % 2 else 1]:
                    results[name].append(figures := contender())
                    os.sync()  # freeing its files is no part of the next one's time
                    print(f"    {name}: " + ", ".join(f"{k} {v:.4g}" for k, v in figures.items()), file=sys.stderr)
        return results

    def ratio(
        self, label: str, results: dict[str, list[Figures]], figure: str, other: str, least: float = 0, most: float = 0
    ) -> None:
        """Ours over another's, paired by round."""
        if other not in results:
            print(f"{label} / {other}: not measured, as no such peer was given")
            return
        ours, theirs = ([figures[figure] for figures in results[name]] for name in ("ours", other))
        ratios = [mine / their for mine, their in zip(ours, theirs, strict=True)]
        detail = f"{min(ratios):.2f} to {max(ratios):.2f}; {median(ours):.4g} against {median(theirs):.4g}"
        self.judge(f"{label} / {other}", median(ratios), least, most, detail)

    def judge(self, label: str, value: float, least: float = 0, most: float = 0, detail: str = "") -> None:
        met = value >= least and (not most or value <= most)
        self.missed += [] if met else [label]
        target = " and ".join([f"at least {least:g}"] * bool(least) + [f"at most {most:g}"] * bool(most))
        print(
            f"{label}: {value:.3g}, target {target}: {'met' if met else 'MISSED'}  {detail and f'({detail})'}",
            flush=True,
        )
