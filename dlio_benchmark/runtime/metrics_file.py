"""Live figures, in the text format that Prometheus' textfile collector reads."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dlio_benchmark.errors import InputError
from dlio_benchmark.io.output_files import write_atomically
from dlio_benchmark.results.folder import is_foreign
from dlio_benchmark.units import GIB

if TYPE_CHECKING:  # the kill reporter uses this module, and must stay small
    from dlio_benchmark.runtime.soak import RateHistory

_INTERVAL_SECONDS = 2.0
_STALE_SECONDS = 3 * _INTERVAL_SECONDS
_CLOSING_SECONDS = 5.0
_SIGNATURE = re.compile(rb"# HELP dlio_running 1 while the (job|run) lasts\.\n")
_HELP = {
    "running": "1 while the job lasts.",
    "failed": "1 if the job failed, or was refused or stopped.",
    "updated_timestamp_seconds": "When this file was written.",
    "progress_total": "The bytes or items that all ranks have got through, also within a span.",
    "spans_total": "The checkpoints, iterations or epochs that were timed.",
    "timed_seconds_total": "The time that those spans took.",
    "last_span_seconds": "The time of the newest span.",
    "bytes_total": "The bytes that those spans moved.",
    "last_bytes_per_second": "The rate of the newest span.",
    "items_total": "The operations or samples of those spans.",
    "last_items_per_second": "The rate of the newest span.",
    "last_utilisation_ratio": "The accelerator utilisation of the newest epoch.",
}

Sample = tuple[str, dict[str, str], float]


def require_usable(path: Path) -> None:
    if is_foreign(path, _SIGNATURE):
        raise InputError("run.metrics_file names a file that the benchmark did not write. Choose another.", str(path))
    if not os.path.isdir(path.parent):
        raise InputError("the folder of run.metrics_file does not exist. Make it, or choose another.", str(path))


def mark_failed(path: Path) -> None:
    """In the place of a writer that has died. Its figures stay."""
    with contextlib.suppress(OSError, InputError):
        if _value_of("running", text := _read(path)):
            for name, _, value in _state(is_running=False, has_failed=True):
                text = _line_of(name).sub(rf"\g<1>{value!r}", text)
            _store(path, text)


def mark_failed_to_start(path: Path, labels: dict[str, str]) -> None:
    """Unless a running job has the file, which may be the very reason why this one was refused."""
    with contextlib.suppress(OSError, InputError):
        text = _read(path)
        age_seconds = time.time() - _value_of("updated_timestamp_seconds", text)
        if not _value_of("running", text) or age_seconds > _STALE_SECONDS:
            _store(path, _as_text(_state(is_running=False, has_failed=True), labels))


class MetricsFile:
    """Rank 0 has one. A thread of its own writes it, so that a slow disk under it cannot hold the run up."""

    def __init__(self, path: Path, labels: dict[str, str], courses: "Mapping[str, RateHistory]") -> None:
        self.progress = 0
        self._path, self._has_ended, self._has_failed = path, threading.Event(), False
        self.show(labels, courses)
        try:
            self._write()
        except OSError as error:
            message = f"run.metrics_file cannot be written: {error.strerror}. Choose another."
            raise InputError(message, str(path)) from None
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def show(self, labels: dict[str, str], courses: "Mapping[str, RateHistory]") -> None:
        """A run's figures. `courses` is looked at afresh each time."""
        self._run = labels, courses

    def close(self, has_failed: bool) -> None:
        self._has_failed = has_failed
        self._has_ended.set()
        self._thread.join(_CLOSING_SECONDS)

    def _keep_writing(self) -> None:
        has_ended = False
        while not has_ended:
            has_ended = self._has_ended.wait(_INTERVAL_SECONDS)
            with contextlib.suppress(OSError, InputError):  # the run does not depend on it
                self._write()

    def _write(self) -> None:
        labels, courses = self._run
        state = _state(not self._has_ended.is_set(), self._has_failed)
        _store(self._path, _as_text([*state, *self._figures(courses)], labels))

    def _figures(self, courses: "Mapping[str, RateHistory]") -> Iterator[Sample]:
        yield "progress_total", {}, self.progress
        for name, course in list(courses.items()):
            labels = {"metric": name}
            if course.unit == "%":
                yield "last_utilisation_ratio", labels, course.last_rate / 100
                continue
            what, factor = ("bytes", GIB) if course.unit == "GiB/s" else ("items", 1)
            yield "spans_total", labels, course.rates.count
            yield "timed_seconds_total", labels, course.timed_seconds
            yield "last_span_seconds", labels, course.last_seconds
            yield f"{what}_total", labels, round(course.amount * factor)
            yield f"last_{what}_per_second", labels, course.last_rate * factor


def _state(is_running: bool, has_failed: bool) -> list[Sample]:
    values = {"running": int(is_running), "failed": int(has_failed), "updated_timestamp_seconds": time.time()}
    return [(name, {}, value) for name, value in values.items()]


def _as_text(samples: Sequence[Sample], common_labels: dict[str, str]) -> str:
    lines = []
    for name, meaning in _HELP.items():
        if own := [(labels, value) for each, labels, value in samples if each == name]:
            kind = "counter" if name.endswith("_total") else "gauge"
            lines += [f"# HELP dlio_{name} {meaning}", f"# TYPE dlio_{name} {kind}"]
            lines += [f"dlio_{name}{{{_label_text(common_labels | labels)}}} {value!r}" for labels, value in own]
    return "\n".join(lines) + "\n"


def _store(path: Path, text: str) -> None:
    require_usable(path)
    write_atomically(path, text.encode(errors="replace"))  # the collector reads only *.prom, and so no draft


def _read(path: Path) -> str:
    require_usable(path)
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def _line_of(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?m)^(dlio_{name}\{{.*\}} )(\d+(?:\.\d+)?)$")


def _value_of(name: str, text: str) -> float:
    return float(found[2]) if (found := _line_of(name).search(text)) else 0


def _label_text(labels: dict[str, str]) -> str:
    escaped = {ord("\\"): r"\\", ord('"'): r"\"", ord("\n"): r"\n"}
    return ",".join(f'{name}="{value.translate(escaped)}"' for name, value in labels.items())
