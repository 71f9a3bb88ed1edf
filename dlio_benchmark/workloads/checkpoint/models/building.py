"""The shapes that transformers gives a config.json. `builder.py` does the work, in a process of its own."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dlio_benchmark.config import limits
from dlio_benchmark.config.schema import MAX_EXPERTS, MAX_LAYERS
from dlio_benchmark.workloads.checkpoint.models.families import Shapes

_COUNTS = {r"(\w+_)?(num|n)_(\w+_)?layers?|depth": MAX_LAYERS, r"(\w+_)?(num|n)_(\w+_)?experts": MAX_EXPERTS}
_SIZE_KEY = re.compile(r"layer|depth|hidden_size|d_model|n_embd")
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class CannotBuild(Exception):
    """Gives the cause. The remedy depends on what else the user has."""


def can_build() -> bool:
    return all(map(find_spec, ("torch", "transformers")))


def built_shapes(text: str, file: Path) -> Shapes:
    """`text` is that of the config.json."""
    _check_sizes(json.loads(text))
    if not can_build():
        raise CannotBuild('it needs transformers and torch (in a clone of dlio_benchmark: pip install ".[models]")')
    done = _run_builder(text)
    if done.returncode == -signal.SIGPROF:
        limits.MODEL_BUILD_SECONDS.check(float("inf"), file)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise CannotBuild(f"transformers does not run here ({last_line:.200})")
    answer = json.loads(done.stdout)
    if "out_of_memory" in answer:
        limits.MODEL_BUILD_BYTES.check(float("inf"), file)
    if "unknown_to" in answer:
        raise CannotBuild(f"transformers {answer['unknown_to']} does not know it, and a model's own code is never run")
    if "error" in answer:
        raise CannotBuild(f"transformers refuses it ({' '.join(answer['error'].split()):.250})")
    return {name: tuple(shape) for name, shape in answer["shapes"].items()}


@lru_cache(maxsize=16)  # each run of a sweep asks again
def _run_builder(text: str) -> subprocess.CompletedProcess[str]:
    # By its path: with -m, Python would import from the working directory, which may be the model's folder.
    program = Path(__file__).with_name("builder.py")
    return subprocess.run(
        [sys.executable, program, str(limits.MODEL_BUILD_SECONDS.most), str(limits.MODEL_BUILD_BYTES.most)],
        input=text,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | _ENVIRONMENT | {"PYTHONIOENCODING": "utf-8"},
    )


def _check_sizes(keys: dict[str, Any]) -> None:
    """The usual ways to be too large are refused at once and by name. The builder's limits stop the rest."""
    numbers = list(_numbers_in(keys))
    for key, value in numbers:
        for pattern, most in _COUNTS.items():
            if value > most and re.fullmatch(pattern, key[-64:]):
                raise ValueError(f"{key:.64} is {value!s:.40}: expected at most {most:,}")
    if not any(_SIZE_KEY.search(key) for key, _ in numbers):
        raise CannotBuild("it gives no sizes, and transformers would make them up")


def _numbers_in(keys: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """A multimodal model has a section for each of its parts."""
    for key, value in keys.items():
        if isinstance(value, dict):
            yield from _numbers_in(value)
        elif isinstance(value, int):
            yield key, value
