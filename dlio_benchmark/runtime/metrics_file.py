"""Live figures, in the text format that Prometheus' textfile collector reads."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from dlio_benchmark.errors import InputError
from dlio_benchmark.results.course import Course
from dlio_benchmark.units import GIB

_INTERVAL_SECONDS = 2.0
_CLOSING_SECONDS = 0.3
_MARK = "# HELP dlio_"
_HELP = {
    "running": "1 while the run lasts.",
    "failed": "1 if the run failed or was stopped.",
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


class MetricsFile:
    """Rank 0 has one. A thread of its own writes it, so that a slow disk under it cannot hold the run up."""

    def __init__(self, path: str, labels: dict[str, str], courses: Mapping[str, Course]) -> None:
        """It refuses a file that is not ours. `courses` is looked at afresh each time."""
        self.progress = 0
        self._path, self._labels, self._courses = Path(path).expanduser(), labels, courses
        self._has_ended, self._has_failed = threading.Event(), False
        try:
            self._require_ours()
            self._write()
        except OSError as error:
            raise InputError(f"run.metrics_file cannot be written: {error.strerror}. Choose another.", path) from None
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def close(self, has_failed: bool) -> None:
        self._has_failed = has_failed
        self._has_ended.set()
        self._thread.join(_CLOSING_SECONDS)

    def _require_ours(self) -> None:
        if os.path.lexists(self._path):
            is_plain = self._path.is_file() and not self._path.is_symlink()
            with self._path.open("rb") if is_plain else contextlib.nullcontext() as file:
                if not file or file.read(len(_MARK)) not in (_MARK.encode(), b""):
                    message = "run.metrics_file names a file that the benchmark did not write. Choose another."
                    raise InputError(message, str(self._path))

    def _keep_writing(self) -> None:
        has_ended = False
        while not has_ended:
            has_ended = self._has_ended.wait(_INTERVAL_SECONDS)
            with contextlib.suppress(OSError, InputError):  # the run does not depend on it
                self._require_ours()
                self._write()

    def _write(self) -> None:
        samples, lines = list(self._samples()), []
        for name, meaning in _HELP.items():
            if own := [(labels, value) for each, labels, value in samples if each == name]:
                kind = "counter" if name.endswith("_total") else "gauge"
                lines += [f"{_MARK}{name} {meaning}", f"# TYPE dlio_{name} {kind}"]
                lines += [f"dlio_{name}{{{_label_text(self._labels | labels)}}} {value!r}" for labels, value in own]
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}.draft")  # the collector reads only *.prom
        try:
            draft.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="replace")
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)

    def _samples(self) -> Iterator[Sample]:
        yield "running", {}, int(not self._has_ended.is_set())
        yield "failed", {}, int(self._has_failed)
        yield "updated_timestamp_seconds", {}, time.time()
        yield "progress_total", {}, self.progress
        for name, course in list(self._courses.items()):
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


def _label_text(labels: dict[str, str]) -> str:
    escaped = {ord("\\"): r"\\", ord('"'): r"\"", ord("\n"): r"\n"}
    return ",".join(f'{name}="{value.translate(escaped)}"' for name, value in labels.items())
