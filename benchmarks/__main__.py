"""make bench ARGS="tmpfs --rounds 7". Peers: the variables IOR, MDTEST, FIO, DLIO, RCLONE and AWS_CLI."""

import argparse
import subprocess
import sys

from benchmarks import (
    buffered,
    checkpoints,
    diagnoses,
    engines,
    forecasts,
    gates,
    launchers,
    objects,
    ownership,
    probes,
    refusals,
    scale,
    strategies,
    training,
    trust,
    tuning,
    verdicts,
)
from benchmarks.harness import LAB, Bench


def long_tests(bench: Bench) -> None:
    if subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "long"], cwd=LAB.parents[1]).returncode:
        bench.missed.append("the long tests")


SUITES = {
    name: suite
    for module in (
        checkpoints,
        buffered,
        strategies,
        engines,
        probes,
        training,
        objects,
        ownership,
        trust,
        verdicts,
        gates,
        forecasts,
        diagnoses,
        launchers,
        tuning,
        refusals,
        scale,
    )
    for name, suite in module.SUITES.items()
} | {"long_tests": long_tests}

parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
parser.add_argument("suites", nargs="*", help=f"default: {' '.join(SUITES)}")
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--tmpfs", default="/dev/shm", help="a folder in memory with 8 GiB free")
parser.add_argument("--disk", default=".", help="a folder on disk with 10 GiB free")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")

bench = Bench(arguments.rounds, arguments.tmpfs, arguments.disk)
for suite in arguments.suites or SUITES:
    SUITES[suite](bench)
raise SystemExit(f"missed: {'; '.join(bench.missed)}" if bench.missed else 0)
