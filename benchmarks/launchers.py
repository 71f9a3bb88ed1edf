"""A job under torchrun against the same under mpirun, on the cluster. It needs root, torch and the mpich extra."""

import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import LAB, Bench, Figures, overrides, run, summary_of

_WITH_MPICH = ["env", f"MPI4PY_LIBMPI={LAB.parent.parent}/.tools/wheel/lib/libmpi.so.12", "with-torchrun"]


def _workload(scale: float, count: int) -> list[str]:
    keys = {"run.scale": scale, "run.folder": f"{os.environ['LAB_SHARED']}/ck", "run.keep_checkpoints": count}
    keys |= {f"checkpoint.num_checkpoints_{name}": count for name in ("write", "read")}
    return ["workload=llama3_8b", *overrides(keys | {"checkpoint.time_between_checkpoints": 0})]


def _job(launcher: list[str], scale: float, count: int) -> Figures:
    began = time.monotonic()
    summary = summary_of([*launcher, "dlio_benchmark", *_workload(scale, count)], Path(tempfile.mkdtemp()))
    phases = summary["checkpointing"]
    return {
        "seconds": time.monotonic() - began,
        "proved": summary["trust"]["level"] == "proved" and summary["num_hosts"] == 4,
        **{name: phases[phase]["aggregate_gib_per_second"] for name, phase in (("write", "save"), ("read", "load"))},
    }


def _on_the_cluster(bench: Bench) -> None:
    os.chdir(os.environ["TMPDIR"])
    for ranks in (1, 2):
        launchers = {"ours": [*_WITH_MPICH, str(ranks)], "mpirun": ["mpirun", "-n", str(4 * ranks)]}
        results = bench.race({name: partial(_job, each, 0.001, 3) for name, each in launchers.items()}, 1 << 20)
        for name in ("write", "read"):
            bench.ratio(f"{name} under torchrun, {ranks} to a host", results, name, "mpirun", least=0.95, most=1.05)
        bench.judge("share that is proved", sum(each["proved"] for each in results["ours"]) / bench.rounds, least=1)
        under_torchrun = [*launchers["ours"], "dlio"]
        run([*under_torchrun, "gate", f"b{ranks}", "--record", *_workload(0.0005, 4), "--budget", "1min"])
        gate = json.loads(run(["sh", "-c", '"$@"; true', "sh", *under_torchrun, "gate", f"b{ranks}", "--json"]))
        folder = f"{os.environ['LAB_SHARED']}/d"
        found = json.loads(run([*under_torchrun, "diagnose", folder, "--budget", "1min", "--json"]))
