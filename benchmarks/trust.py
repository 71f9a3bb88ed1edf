"""Whether honest runs are proved and cheating ones are not, and what the witness costs. It needs root."""

import json
import os
import sys
import time
from collections import Counter
from typing import Any

from benchmarks.harness import LAB, Bench, run
from dlio_benchmark import machine
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.trust.counters.observer import Observer
from dlio_benchmark.trust.counters.route import over_network, route_to_folder

_LABS: dict[str, list[object]] = {
    "disk": [],
    "cluster": ["env", "LAB_IDLE_CPUS=1", "LAB_STORE_SIZE=6g", LAB / "with-cluster", "fault", "none"],
    "pod": [LAB / "with-moosefs"],
    "CephFS": [LAB / "with-cephfs"],
    "GlusterFS": [LAB / "with-glusterfs"],
    "NFS": [LAB / "with-nfs"],
    "S3": [],
}
# Nothing is wrong with these storages, and nothing else uses them.
_FALSE_ANYWHERE = {"rate_step", "slow_host", "other_traffic", "held_back", "hidden_cache", "cached_reads", "holes"}
# Elsewhere the servers run on the client's own CPUs. The cluster's links are far slower than its CPUs.
_FALSE_AT = {"disk": {"other_cpu_load"}, "cluster": {"other_cpu_load", "client_cpu"}}


def _runs(suite: str, place: str, lab: list[object], bench: Bench) -> list[dict[str, Any]]:
    module = ["env", f"PYTHONPATH={LAB.parent.parent}", sys.executable, "-m", "benchmarks.trust_runs"]
    output = run([*lab, *module, suite, place, os.path.abspath(bench.disk)], LAB_SECONDS="900")
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def honest_runs(bench: Bench) -> None:
    total: Counter[str] = Counter()
    for place, lab in _LABS.items():
        counts: Counter[str] = Counter()
        for found in _runs("honest", place, lab, bench):
            false = found["warnings"].keys() & (_FALSE_ANYWHERE | _FALSE_AT.get(place, set()))
            counts.update({"runs": 1, found["level"]: 1, "false warnings": bool(false)})
            for code in sorted({*found["reasons"], *false}):
                print(f"    {found['job']}: {found['level']}: {found['warnings'][code]}", file=sys.stderr)
        print(f"{place}: {dict(counts)}", flush=True)
        total += counts
    bench.judge("honest runs", total["runs"], least=60)
    bench.judge("share of them that are not refuted", 1 - total["refuted"] / total["runs"], least=1)
    bench.judge("share that are proved", total["proved"] / total["runs"], least=0.95)
    bench.judge("share with a false warning", total["false warnings"] / total["runs"], most=0.05)


def cheats(bench: Bench) -> None:
    labs = {"disk": [], "CephFS": _LABS["CephFS"], "MooseFS": _LABS["pod"]}
    every = [found for place, lab in labs.items() for found in _runs("cheats", place, lab, bench)]
    for found in every:
        print(f"    {found['name']}: {found['level']} {found['reasons']}", file=sys.stderr)
    for kind in dict.fromkeys(found["kind"] for found in every):
        print(f"{kind}: {dict(Counter(found['level'] for found in every if found['kind'] == kind))}")
    bench.judge("cheating set-ups", len(every), least=20)
    bench.judge("share of them that do not pass", 1 - sum(found["passed"] for found in every) / len(every), least=1)


def witness_cost(bench: Bench) -> None:
    """The first and the last reading are made outside the span, so only those within it can cost it time."""
    for label, folder in (("a disk", bench.disk), ("the network", None)):
        route = route_to_folder(os.path.abspath(folder)) if folder else over_network()
        route.counters = route.counters or route.candidates[0]
        observer, cost_seconds = Observer(route, machine.usable_cpus(), writes=True), 0.0
        observer.start()
        watch = Stopwatch(1)
        while time.perf_counter() < watch.started + 5:
            time.sleep(0.02)
            began = time.thread_time()
            observer.sample()
            cost_seconds += time.thread_time() - began
        bench.judge(f"percent of one core that watching {label} takes", 100 * cost_seconds / 5, most=1)


SUITES = {suite.__name__: suite for suite in (honest_runs, cheats, witness_cost)}
