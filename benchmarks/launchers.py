"""A job under torchrun against the same under mpirun, on the cluster. It needs root, torch and the mpich extra."""

import json
import os
import sys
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
        found = json.loads(
            run([*under_torchrun, "diagnose", f"{os.environ['LAB_SHARED']}/d", "--budget", "1min", "--json"])
        )
        print(f"gate: {gate['verdict']} after {gate['runs']}; diagnose: {found['causes'][0]['code']}", flush=True)
    launchers = {"ours": [*_WITH_MPICH, "none"], "mpirun": ["mpirun", "-n", "4"]}
    results = bench.race({name: partial(_job, each, 0.00001, 1) for name, each in launchers.items()}, 1 << 20)
    extra = [ours["seconds"] - theirs["seconds"] for ours, theirs in zip(*results.values(), strict=True)]
    detail = " ".join(f"{each:+.2f}" for each in extra)
    bench.judge("the most seconds that joining added to a job", max(0, *extra), most=3, detail=detail)


def torchrun(bench: Bench) -> None:
    script = (
        f"set-link clients 100mbit; {sys.executable} -m benchmarks.launchers {bench.rounds} {bench.tmpfs} </dev/null"
    )
    output = run([LAB / "with-cluster", "bash", "-c", script], LAB_IDLE_CPUS="1", LAB_STORE_SIZE="6g")
    print(output, end="")
    bench.missed += [line.partition(":")[0] for line in output.splitlines() if "MISSED" in line]


SUITES = {"torchrun": torchrun}

if __name__ == "__main__":
    _on_the_cluster(Bench(int(sys.argv[1]), sys.argv[2], "."))
