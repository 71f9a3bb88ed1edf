"""How long it takes to refuse an oversized input of each kind, with 1 GiB of memory."""

import time
from statistics import median

from benchmarks.harness import Bench, scratch
from tests.oversized import CASES, run_capped

_MOST_SECONDS = 5


def refusals(bench: Bench) -> None:
    for name, make in CASES.items():
        with scratch(bench.disk) as folder:
            command, _, limit = make(folder)
            seconds = []
            for _ in range(bench.rounds):
                started = time.monotonic()
                done = run_capped(command, folder)
                seconds.append(time.monotonic() - started)
        if done.returncode != 2 or str(limit) not in done.stderr:
            bench.missed.append(f"{name} was not refused for its limit: {done.stderr[-300:]}")
        bench.judge(f"seconds to refuse {name}", median(seconds), most=_MOST_SECONDS)


SUITES = {"refusals": refusals}
