"""What a job of 16,384 ranks costs each of them. The ranks are simulated, and run the real code on real files."""

import json
import sys
from statistics import median

from benchmarks.harness import LAB, Bench, Figures, run, scratch

_FEW, _MANY = 16, 16_384
_SCALE_A_RANK = 2e-6  # two files of about 100 kB


def _costs(bench: Bench, ranks: int) -> Figures:
    """Two jobs: one writes a checkpoint, and the other replaces it and reads it."""
    line = (
        f"workload=llama3_8b workload.run.scale={ranks * _SCALE_A_RANK} workload.streaming.threads=1 "
        "workload.streaming.chunk_size=64KiB workload.checkpoint.num_checkpoints_write=1"
    )
    lines = [f"{line} workload.checkpoint.num_checkpoints_read={reads}" for reads in (0, 1)]
    with scratch(bench.tmpfs) as folder:
        printed = run([sys.executable, LAB.parent / "simulated_job.py", ranks, folder, *lines])
    figures: Figures = json.loads(printed.splitlines()[-1])
    return figures


def ranks(bench: Bench) -> None:
    """The large job takes minutes, so it runs once, between the rounds of the small one."""
    few = [_costs(bench, _FEW) for _ in range(bench.rounds)]
    many = _costs(bench, _MANY)
    few += [_costs(bench, _FEW) for _ in range(bench.rounds)]
    for label, figure, most in (
        ("a rank's CPU time outside the spans", "rank_seconds", 1.5),
        ("that of a host's first rank", "host_leader_seconds", 1.5),
        ("that of rank 0", "root_seconds", _MANY / _FEW),
        ("the bytes that a rank is sent", "received_bytes", 1.05),
        ("the most memory that it takes in one step", "peak_bytes", 1.05),
    ):
        base = median(costs[figure] for costs in few)
        detail = f"{many[figure]:.4g} against {base:.4g}"
        bench.judge(f"{label}, {_MANY:,} ranks over {_FEW}", many[figure] / base, most=most, detail=detail)


SUITES = {"ranks": ranks}
