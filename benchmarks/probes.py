"""`dlio ior` and `dlio mdtest` beside the tools whose flags they take, on tmpfs."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.checkpoints import IOR, in_folder, ior_rates
from benchmarks.harness import MPIRUN, Bench, Figures, peer, run
from dlio_benchmark.analysis.discover import discover

DLIO = str(Path(sys.executable).with_name("dlio"))
MDTEST = peer("MDTEST", "mdtest")


def _medians(path: Path) -> Figures:
    return {series.operation: median(series.samples) for series in discover([path]).runs[0].series.values()}


def _ours(arguments: Sequence[object], place: str, folder: Path) -> Figures:
    run([*MPIRUN, DLIO, *arguments, place, folder / "data", "--results", folder / "results"])
    return _medians(folder / "results")


def bandwidth(bench: Bench) -> None:
    for label, shape, least in (
        ("1 MiB", "-b 1g -t 1m", 0.9),
        ("16 MiB", "-b 1g -t 16m", 0.9),
        ("4 KiB random", "-b 512m -t 4k -z", 0.7),
    ):
        flags = f"-w -r -F -e -i 3 {shape}".split()
        results = bench.race(
            {
                "ours": in_folder(bench.tmpfs, partial(_ours, ["ior", *flags], "-o")),
                "IOR": in_folder(bench.tmpfs, partial(ior_rates, flags=flags)) if IOR else None,
            }
        )
        for figure in ("write", "read"):
            bench.ratio(f"{label} {figure}", results, figure, "IOR", least)


def metadata(bench: Bench) -> None:
    flags = ["-n", "50000", "-i", "3", "-C", "-T", "-r", "-F"]

    def theirs(folder: Path) -> Figures:
        (folder / "mdtest.txt").write_text(run([*MPIRUN, MDTEST, *flags, "-d", folder / "data"]))
        return _medians(folder / "mdtest.txt")

    results = bench.race(
        {
            "ours": in_folder(bench.tmpfs, partial(_ours, ["mdtest", *flags], "-d")),
            "mdtest": in_folder(bench.tmpfs, theirs) if MDTEST else None,
        }
    )
    for figure in ("file_create", "file_stat", "file_remove"):
        bench.ratio(figure.replace("_", " "), results, figure, "mdtest", 0.9)


SUITES = {suite.__name__: suite for suite in (bandwidth, metadata)}
