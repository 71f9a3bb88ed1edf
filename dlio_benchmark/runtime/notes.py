"""What rank 0 notes while a run lasts. It outlives a failure, and `report` and `score` can show it."""

import math
import time

from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.spanlog import SOAK_SPANS, Reservoir
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.schema.base import Record
from dlio_benchmark.results.schema.soak import Soak
from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.runtime.course import Course

_SOAK_WRITE_SECONDS = 2.0


class Notes:
    def __init__(self, is_soak: bool) -> None:
        self.courses: dict[str, Course] = {}  # by the name of the series
        self.head: Json = {}  # the summary, with no section
        self.outlines: dict[str, Json] = {}  # each section, with no phase
        self._is_soak = is_soak
        self._spans: dict[str, dict[str, Reservoir[Json]]] = {}
        self._unwritten_spans, self._written_at = 0, -math.inf

    def add_span(self, section: str, phase: str, span: Record) -> bool:
        """Returns whether the notes are due to be written.

        They are written whole, so a long list is written only when it has grown by a hundredth.
        """
        spans = self._spans.setdefault(section, {}).setdefault(phase, Reservoir(SOAK_SPANS if self._is_soak else None))
        spans.add(to_json(span))
        self._unwritten_spans += 1
        is_overdue = self._is_soak and time.monotonic() > self._written_at + _SOAK_WRITE_SECONDS
        if is_due := is_overdue or 100 * self._unwritten_spans >= spans.count:
            self._unwritten_spans, self._written_at = 0, time.monotonic()
        return is_due

    def add_rate(self, series: str, unit: str, rate: float, seconds: float) -> None:
        if rate > 0:
            course = self.courses.get(series) or Course(unit)
            course.add(rate, seconds, clock())
            self.courses[series] = course  # only now, as another thread reads them

    @property
    def soaks(self) -> dict[str, Soak] | None:
        return {name: course.as_soak() for name, course in self.courses.items()} if self._is_soak else None

    def as_json(self) -> Json:
        spans = {name: {phase: kept.items for phase, kept in phases.items()} for name, phases in self._spans.items()}
        soaks = {"soak": {name: to_json(soak) for name, soak in soaks.items()}} if (soaks := self.soaks) else {}
        # A probe's name is a word, so it cannot be this key.
        return spans | {"so-far": {"summary": self.head | soaks, "outlines": self.outlines}} if self.head else spans
