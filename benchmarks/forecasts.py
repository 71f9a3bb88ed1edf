"""What `dlio plan` predicts from one measurement, against what runs on the cluster then show. It needs root."""

import itertools
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import LAB, Bench, mpirun, overrides, run, summary_of
from dlio_benchmark.units import format_table

_LINKS = {
    "the hosts' links": "set-link clients 100mbit",
    "the storage": "set-link clients 200mbit; set-link uplink 100mbit",
    "either": "set-link clients 100mbit; set-link uplink 200mbit",
}
_RANKS = 4
_SCALE = 0.0004
_PHASES = {"write": "save", "read": "load"}


def _keys(stage: int, count: int = 3) -> list[str]:
    keys = {
        "run.scale": _SCALE,
        "run.folder": f"{os.environ['LAB_SHARED']}/ck",
        "run.restore": "restart",
        "model.parallelism.zero_stage": stage,
        "checkpoint.time_between_checkpoints": 0,
        "checkpoint.num_checkpoints_write": count,
        "checkpoint.num_checkpoints_read": count,
    }
    return ["workload=llama3_8b", *overrides(keys)]


def _truth(stage: int, hosts: int, folder: Path) -> dict[str, float]:
    folder.mkdir()
    launcher = [*mpirun(_RANKS), "--host", ",".join(f"client{each + 1}:{_RANKS // hosts}" for each in range(hosts))]
    phases = summary_of([*launcher, "dlio_benchmark", *_keys(stage)], folder)["checkpointing"]
    # The lab stalls a few spans in a hundred, which no plan can foresee.
    return {name: median(phases[phase]["durations_seconds"]) for name, phase in _PHASES.items()}


def _on_the_cluster() -> None:
    """One line for each prediction."""
    os.chdir(os.environ["TMPDIR"])
    diagnose = ["dlio", "diagnose", f"{os.environ['LAB_SHARED']}/d", "--budget", "80s", "--results", "diagnosis"]
    subprocess.run([*mpirun(_RANKS), *diagnose], stdout=sys.stderr)
    _truth(3, _RANKS, Path("run").absolute())
    for stage, hosts in itertools.product((0, 1, 3), (1, 2, 4)):
        truth = _truth(stage, hosts, Path(f"{stage}-{hosts}").absolute())
        for source in ("diagnosis", "run"):
            shape = ["--ranks", _RANKS, "--hosts", hosts, "--measured", source, "--json"]
            planned = json.loads(run(["dlio", "plan", *_keys(stage), *shape]))
            for name, seconds in truth.items():
                ends = planned[f"{name}_seconds_range"] or [planned[f"{name}_seconds"]]
                print(
                    json.dumps(
                        {
                            "source": source,
                            "case": f"{name}, ZeRO {stage}, {hosts} hosts",
                            "truth": seconds,
                            "ends": ends,
                        }
                    )
                )


def plan(bench: Bench) -> None:
    rows, every = [["what binds", "from a", "figures", "largest error", "ranges", "that held"]], list[dict[str, Any]]()
    for binds, commands in _LINKS.items():
        script = f"{commands}; PYTHONPATH={LAB.parent.parent} {sys.executable} -m benchmarks.forecasts </dev/null"
        output = run([LAB / "with-cluster", "bash", "-c", script], LAB_IDLE_CPUS="1", LAB_STORE_SIZE="6g")
        print(output, file=sys.stderr, flush=True)
        for source in ("diagnosis", "run"):
            own = [found for found in map(json.loads, output.splitlines()) if found["source"] == source]
            errors, held = _errors(own), _held(own)
            rows.append(
                [
                    binds,
                    source,
                    str(len(errors)),
                    f"{max(errors, default=math.nan):.1%}",
                    str(len(held)),
                    str(sum(held)),
                ]
            )
            every += own
    print(format_table(rows))
    bench.judge("the largest error of a figure", max(_errors(every)), most=0.15)
    bench.judge("the share of the ranges that held the truth", sum(_held(every)) / len(_held(every)), least=1)


def _errors(predictions: list[dict[str, Any]]) -> list[float]:
    return [abs(each["ends"][0] / each["truth"] - 1) for each in predictions if len(each["ends"]) == 1]


def _held(predictions: list[dict[str, Any]]) -> list[bool]:
    return [each["ends"][0] <= each["truth"] <= each["ends"][1] for each in predictions if len(each["ends"]) == 2]


SUITES = {"plan": plan}

if __name__ == "__main__":
    _on_the_cluster()
