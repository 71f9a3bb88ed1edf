"""A --multirun's two ends: passing over the points that are done, and the closing table."""

import json
import sys
from dataclasses import replace
from pathlib import Path

from dlio_benchmark.analysis.discover import discover
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.sweeps import sweeps_in
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.folder import SUMMARY
from dlio_benchmark.results.schema.summary import Sweep
from dlio_benchmark.runtime.recorder import recorded_settings
from dlio_benchmark.runtime.request import Request


def without_done(requests: list[Request], ranks: int) -> tuple[list[Request], list[Run]]:
    """The requests that are left, which join the sweep of the runs that are done; and those runs."""
    if requests[0].folder_is_default:
        raise InputError("--skip-done needs the folder of the earlier sweep. Give hydra.run.dir=FOLDER.")
    found = [_finished_run(request, ranks) for request in requests]
    done = [run for run in found if run]
    left = [request for request, run in zip(requests, found, strict=True) if not run]
    print(f"{len(done):,} of {len(requests):,} runs are already done.", file=sys.stderr)
    if done and (earlier := done[0].summary.sweep):
        left = [
            replace(request, sweep=request.sweep and Sweep(earlier.id, request.sweep.number, request.sweep.values))
            for request in left
        ]
    return left, done


def closing_table(runs: list[Run]) -> str:
    in_order = sorted(runs, key=lambda run: run.summary.sweep.number if run.summary.sweep else 0)
    return "\n\n".join(sweep.as_text() for sweep in sweeps_in(in_order))


def _finished_run(request: Request, ranks: int) -> Run | None:
    """Only one with the very same settings counts."""
    folder = Path(request.result_folder)
    runs = discover([folder]).runs if (folder / SUMMARY).is_file() else []
    wanted = json.loads(json.dumps(recorded_settings(request.settings)))
    return next((run for run in runs if (run.path, run.ranks, run.settings) == (folder, ranks, wanted)), None)
