"""Runs with chosen rates that cost next to nothing to make, and a storage that gives them to the gate in turn."""

import copy
from dataclasses import replace
from datetime import timedelta
from functools import cache
from pathlib import Path

from support import TESTS

from dlio_benchmark.analysis.compare import CompareOptions
from dlio_benchmark.analysis.discover import discover
from dlio_benchmark.config.schema import Settings
from dlio_benchmark.experiments import gate
from dlio_benchmark.results.schema.phases import Phase, Trust
from dlio_benchmark.runtime.request import Request

_REQUEST = Request(Settings(), "", "")


@cache
def _template():
    (run,) = discover([TESTS / "golden/results/full"]).runs
    run.settings, run.environment, run.warnings, run.ended = {}, {}, [], run.started + timedelta(seconds=1)
    blank = {"phase": Phase(), "durations_seconds": [], "given_trust": Trust("proved", [])}
    run.series = {name: replace(series, **blank) for name, series in run.series.items()}
    return run


def run_of(at, write, read=None):
    """It starts `at` seconds after the others' zero, and takes one."""
    run = copy.copy(_template())
    run.started, run.ended = (moment + timedelta(seconds=at) for moment in (run.started, run.ended))
    rates = {"checkpoint.write": write, "checkpoint.read": read}
    run.series = {name: replace(run.series[name], samples=rates[name]) for name in rates if rates[name]}
    return run


class RecordedStorage:
    """It stands for the experiment and for the budget, which holds as many runs as there are."""

    def __init__(self, runs):
        self.left, self.said = list(runs), []

    @property
    def left_seconds(self):
        return len(self.left)

    def run(self, request, folder):
        return self.left.pop(0)

    def say(self, text):
        self.said.append(text)

    def gate(self, baseline):
        return gate.run_against(self, baseline, _REQUEST, CompareOptions(), self, Path("/nonexistent"))

    def record(self):
        kept = []

        def keep(run):
            kept.append(run)
            return kept

        return gate.record(self, [], _REQUEST, CompareOptions(), self, Path("/nonexistent"), keep)
