"""Each engine beside a plain script that makes the same calls on tensors of the same shapes. Rates are in GiB/s."""

import json
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.checkpoints import in_folder
from benchmarks.harness import OURS, Bench, Figures, overrides, run, summary_of
from dlio_benchmark.cli.requests import read_request
from dlio_benchmark.units import GIB
from dlio_benchmark.workloads.checkpoint.plan import make_plan

_COUNT = 3
_KEYS = {
    "run.scale": 0.004,
    "checkpoint.checkpoint_folder": "data",
    "checkpoint.time_between_checkpoints": 0,
    "checkpoint.num_checkpoints_write": _COUNT,
    "checkpoint.num_checkpoints_read": _COUNT,
}

_SCRIPT = f"""
import ctypes, json, os, sys, time, torch, safetensors.torch as st, torch.distributed.checkpoint as dcp
engine, files, times = sys.argv[1], json.load(open("shapes.json")), {{"write": [], "read": []}}
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
states = [{{name: torch.rand(shape).to(getattr(torch, kind)) for name, shape, kind in file}} for file in files]
def save(state, path):
    if engine == "dcp": return dcp.save(state, checkpoint_id=path)
    torch.save(state, path) if engine == "torch" else st.save_file(state, path)
    os.fsync(os.open(path, os.O_RDONLY))
def load(state, path):
    if engine == "dcp": return dcp.load(state, checkpoint_id=path)
    return torch.load(path) if engine == "torch" else {{k: v.clone() for k, v in st.load_file(path).items()}}
for phase, call in (("write", save), ("read", load)):
    if phase == "read" and engine != "dcp": states = [None] * len(states)  # as in a job that restarts
    for number in range({_COUNT}):
        if phase == "read": ctypes.CDLL(None).malloc_trim(0)  # which has no pages at hand either
        began, kept = time.perf_counter(), None
        kept = [call(state, f"{{number}}.{{place}}") for place, state in enumerate(states)]
        times[phase].append(time.perf_counter() - began)
        kept = None
print(json.dumps(times))
"""


def _words(engine: str) -> list[str]:
    return ["workload=llama3_8b", *overrides(_KEYS | {"run.engine": engine})]


def _ours(engine: str, folder: Path) -> Figures:
    section = summary_of([OURS, *_words(engine)], folder)["checkpointing"]
    seconds = {"write": section["save"]["durations_seconds"], "read": section["load"]["durations_seconds"]}
    return {phase: section["size_bytes"] / GIB / median(taken) for phase, taken in seconds.items()}


def _script(engine: str, folder: Path) -> Figures:
    plan, _ = make_plan(read_request("", _words(engine), None).settings, 1)
    kinds = {"fp16": "float16", "fp32": "float32"}
    files = [
        [(each.name, each.shape, kinds[each.datatype]) for each in pieces] for pieces in plan.pieces_of(0).values()
    ]
    (folder / "shapes.json").write_text(json.dumps(files))
    seconds = json.loads(run([sys.executable, "-c", _SCRIPT, engine], folder, GLOO_SOCKET_IFNAME="lo"))
    return {phase: plan.size_bytes / GIB / median(taken) for phase, taken in seconds.items()}


def engines(bench: Bench) -> None:
    """On tmpfs and one rank, where any cost of ours shows most."""
    if not find_spec("torch"):
        print("engines: not measured, as PyTorch is not installed")
        return
    for engine in ("torch", "safetensors", "dcp"):
        contenders = {
            name: in_folder(bench.tmpfs, partial(each, engine)) for name, each in (("ours", _ours), ("script", _script))
        }
        results = bench.race(dict(contenders), 3 * GIB)
        for phase in ("write", "read"):
            bench.ratio(f"{engine} {phase}", results, phase, "script", 0.9)


SUITES = {"engines": engines}
