"""`dlio tune` against a full sweep, and the memory of a long soak against that of a short one."""

import json
import time
from pathlib import Path

from benchmarks.harness import INJECT, MPIRUN, OURS, Bench, overrides, run, scratch, summary_of
from dlio_benchmark.analysis.discover import discover
from dlio_benchmark.analysis.sweeps import sweeps_in
from dlio_benchmark.units import MIB

_GRID = {"streaming.threads": "1,2,4,8", "streaming.chunk_size": "64KiB,256KiB,1MiB"}
_KEYS = {"checkpoint.checkpoint_folder": "data", "checkpoint.time_between_checkpoints": 0}


def tune(bench: Bench) -> None:
    """On tests/mock_device.py. The sweep takes the workload's own ten checkpoints at each point."""
    keys = overrides(_KEYS | {"run.scale": 0.00007, "checkpoint.num_checkpoints_read": 0})
    with scratch(bench.disk) as folder:
        device = {"DLIO_DEVICE": json.dumps([str(folder / "queue"), 1000 * MIB])}
        began = time.monotonic()
        sweep = ["--multirun", *overrides(dict(_GRID)), "hydra.run.dir=sweep"]
        run([*INJECT, "dlio_benchmark", "workload=llama3_8b", *keys, *sweep], folder, **device)
        swept = time.monotonic()
        over = [f"--over={key}={values}" for key, values in _GRID.items()]
        found = json.loads(
            run([*INJECT, "dlio", "tune", "workload=llama3_8b", *keys, *over, "--json"], folder, **device)
        )
        bench.judge("tune's time / the sweep's", (time.monotonic() - swept) / (swept - began), most=0.5)
        (result,) = sweeps_in(discover([folder / "sweep"]).runs)
    rates = {point.label: point.rate("checkpoint.write") or 0 for point in result.points}
    label = ", ".join(override.removeprefix("workload.") for override in found["best"])
    bench.judge("the rate of tune's choice / the best", rates.get(label, 0) / max(rates.values()), 0.95, detail=label)


def soak(bench: Bench) -> None:
    def peak_rss_and_size(duration: str, folder: Path) -> tuple[int, int]:
        keys = overrides(
            _KEYS | {"run.scale": 0.00001, "run.duration": duration, "checkpoint.time_between_checkpoints": 0.1}
        )
        section = summary_of([*MPIRUN, OURS, "workload=llama3_8b", *keys], folder)["checkpointing"]
        print(f"    {duration}: {section['save']['count']:,} checkpoints")
        return section["load"]["peak_rss_bytes"], sum(path.stat().st_size for path in folder.glob("results/*"))

    with scratch(bench.disk) as first, scratch(bench.disk) as second:
        (short, _), (long, size_bytes) = peak_rss_and_size("1min", first), peak_rss_and_size("10min", second)
    bench.judge(
        "peak RSS of a 10-minute soak / a 1-minute one", long / short, most=1.02, detail=f"{long / MIB:.1f} MiB"
    )
    bench.judge("MiB in the result of a 10-minute soak", size_bytes / MIB, most=5)


SUITES = {suite.__name__: suite for suite in (tune, soak)}
