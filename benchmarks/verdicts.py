"""How often `dlio ab` is right on the disk, with nothing changed and with a slow-down put in."""

import json
import subprocess
import sys
from collections import Counter
from statistics import median

from benchmarks.harness import INJECT, MPIRUN, Bench, overrides, scratch

_JOBS = 20
# Other traffic on the disk is part of the noise that this measures.
_FLAGS = ["--budget", "20s", "--allow", "other_traffic", "--json"]


def _ab(bench: Bench, slowdown: float) -> tuple[str, int]:
    """Each rank's write of a checkpoint to side B is stretched, so that its rate falls by that fraction."""
    with scratch(bench.disk) as folder:
        faults = [{"call": "fsync", "path": r"/b/.*optim_states", "stretch": slowdown / (1 - slowdown)}]
        words = overrides({"run.scale": 0.0005, "checkpoint.num_checkpoints_read": 0})
        for side in "ab":
            words += [f"--{side}", f"workload.checkpoint.checkpoint_folder={folder}/{side}"]
        program = ["env", f"DLIO_INJECT={json.dumps(faults)}", *INJECT, "dlio"]
        command = [*MPIRUN, *program, "ab", "workload=llama3_8b", *words, *_FLAGS]
        answer = json.loads(subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout)
    change = answer["metrics"][0]["change_percent"]
    print(f"    {answer['verdict']} after {answer['pairs']} pairs: {change:+.1f}%", file=sys.stderr)
    return answer["verdict"], answer["pairs"]


def ab(bench: Bench) -> None:
    for slowdown in (0, 0.1):
        jobs = [_ab(bench, slowdown) for _ in range(_JOBS)]
        counts = Counter(verdict for verdict, _ in jobs)
        detail = f"{dict(counts)}, in a median of {median(pairs for _, pairs in jobs):g} pairs"
        if slowdown:
            bench.judge("ab finds a 10% slow-down", counts["regressed"] / _JOBS, least=0.9, detail=detail)
        else:
            bench.judge(
                "ab's false alarms", (counts["regressed"] + counts["improved"]) / _JOBS, most=0.05, detail=detail
            )


SUITES = {"ab": ab}
