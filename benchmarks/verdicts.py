"""How often `dlio compare` cries wolf on real runs of one unchanged command."""

import random
from collections import Counter

from benchmarks.harness import MPIRUN, OURS, Bench, overrides, scratch, summary_of
from dlio_benchmark.analysis.compare import compare
from dlio_benchmark.results.run import Run

_RUNS = 24
_DRAWS = 500


def same_against_same(bench: Bench) -> None:
    runs = []
    for _ in range(_RUNS):
        with scratch(bench.disk) as folder:
            settings: dict[str, object] = {
                "run.scale": 0.0005,
                "checkpoint.checkpoint_folder": "data",
                "checkpoint.time_between_checkpoints": 0,
            }
            runs.append(
                Run(folder, summary_of([*MPIRUN, OURS, "workload=llama3_8b", *overrides(settings)], folder), folder)
            )
    generator = random.Random(0)
    for each in (1, 3, 5):
        draws = (generator.sample(runs, 2 * each) for _ in range(_DRAWS))
        outcomes = [
            {metric.judgement.verdict for metric in compare(draw[:each], draw[each:], 5).metrics} for draw in draws
        ]
        counts = Counter("alarm" if found & {"regressed", "improved"} else min(found) for found in outcomes)
        shares = ", ".join(f"{name} {counts[name] / _DRAWS:.1%}" for name in ("alarm", "inconclusive", "unchanged"))
        print(f"same against same, {each} of {_RUNS} runs a side: {shares}", flush=True)


SUITES = {"same_against_same": same_against_same}
