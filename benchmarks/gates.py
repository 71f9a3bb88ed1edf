"""How often `dlio gate` is right on the cluster, with nothing changed and with its link slowed. It needs root."""

import json
import sys
from collections import Counter
from statistics import median

from benchmarks.harness import LAB, Bench, run

_GATES = 10
_USUAL_RUNS = 3
_JOB = """
cd "$TMPDIR"; set-link uplink 100mbit
mpirun -n 4 dlio gate accepted --record workload=llama3_8b workload.run.scale=0.00025 \
  "workload.run.folder=$LAB_SHARED/ck" workload.checkpoint.time_between_checkpoints=0 >&2 </dev/null
for _ in $(seq {gates}); do for megabits in 100 90; do
  set-link uplink ${{megabits}}mbit
  echo "{{\\"megabits\\": $megabits, \\"answer\\": $(mpirun -n 4 dlio gate accepted --json </dev/null | tr -d '\\n')}}"
done; done
"""


def gate(bench: Bench) -> None:
    script = _JOB.format(gates=_GATES)
    output = run([LAB / "with-cluster", "bash", "-c", script], LAB_IDLE_CPUS="1", LAB_STORE_SIZE="6g")
    every = list(map(json.loads, output.splitlines()))
    for megabits, wanted, label in ((100, "unchanged", "nothing changed"), (90, "regressed", "a link 10% slower")):
        answers = [each["answer"] for each in every if each["megabits"] == megabits]
        for answer in answers:
            changes = ", ".join(f"{each['name']} {each['change_percent']:+.1f}%" for each in answer["metrics"])
            print(f"    {answer['verdict']} after {answer['runs']}: {changes}", file=sys.stderr)
        right = sum(answer["verdict"] == wanted and answer["runs"] <= _USUAL_RUNS for answer in answers)
        counts, runs = (
            dict(Counter(answer["verdict"] for answer in answers)),
            median(answer["runs"] for answer in answers),
        )
        bench.judge(
            f"gates that are right within three runs, with {label}",
            right,
            0.9 * _GATES,
            detail=f"{counts}, in a median of {runs:g} runs",
        )


SUITES = {"gate": gate}
