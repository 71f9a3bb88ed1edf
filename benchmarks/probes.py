"""`dlio ior` and `dlio mdtest` beside the tools whose flags they take, on tmpfs. A queue beside fio's, on the disk."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.checkpoints import IOR, in_folder, ior_rates
from benchmarks.harness import MPIRUN, OURS, Bench, Contender, Figures, overrides, peer, run, scratch, summary_of
from dlio_benchmark.analysis.discover import discover

DLIO = str(Path(sys.executable).with_name("dlio"))
MDTEST = peer("MDTEST", "mdtest")
FIO = peer("FIO", "fio")


def _medians(path: Path) -> Figures:
    return {series.operation: median(series.samples) for series in discover([path]).runs[0].series.values()}


def _ours(arguments: Sequence[object], place: str, folder: Path) -> Figures:
    run([*MPIRUN, DLIO, *arguments, place, folder / "data", "--results", folder / "results"])
    return _medians(folder / "results")


def bandwidth(bench: Bench) -> None:
    """IOR rewrites one buffer. With `-l random` it makes new data for each transfer, as ours always does."""
    for label, shape in (("1 MiB", "-b 1g -t 1m"), ("16 MiB", "-b 1g -t 16m"), ("4 KiB random", "-b 512m -t 4k -z")):
        flags = f"-w -F -e -i 3 {shape}".split()
        peers = {"IOR": [*flags, "-r"], "IOR with new data": [*flags, "-l", "random"]} if IOR else {}
        results = bench.race(
            {
                "ours": in_folder(bench.tmpfs, partial(_ours, ["ior", *flags, "-r"], "-o")),
                **{name: in_folder(bench.tmpfs, partial(ior_rates, flags=own)) for name, own in peers.items()},
            }
        )
        for figure, other in (("write", "IOR"), ("write", "IOR with new data"), ("read", "IOR")):
            bench.ratio(f"{label} {figure}", results, figure, other, 0.9)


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


def queue(bench: Bench) -> None:
    """Each reads the same file once. A virtual disk's pace drifts within seconds, so there are many short pairs."""
    with scratch(bench.disk) as folder:
        keys = {"run.folder": folder, "bandwidth.block_size": "512MiB", "bandwidth.iterations": 1}
        probe = [OURS, "workload=random_reads", *overrides(keys | {"bandwidth.keep_files": True})]

        def ours(prepare: bool = False) -> Figures:
            with scratch(bench.tmpfs) as results:
                read = summary_of([*probe, f"workload.bandwidth.prepare={prepare}"], results)["bandwidth"]["read"]
            return {"iops": read["iops"], "p50": read["latency_seconds"]["p50"], "p99": read["latency_seconds"]["p99"]}

        def theirs() -> Figures:
            flags = "--name=r --readonly --rw=randread --bs=4k --direct=1 --ioengine=io_uring --iodepth=32"
            output = run([FIO, *flags.split(), f"--filename={folder}/random_reads.00000000", "--output-format=json"])
            read = json.loads(output)["jobs"][0]["read"]
            p50, p99 = (read["clat_ns"]["percentile"][f"{percent}.000000"] / 1e9 for percent in (50, 99))
            return {"iops": read["iops"], "p50": p50, "p99": p99}

        ours(prepare=True)
        contenders: dict[str, Contender | None] = {"ours": ours, "fio": theirs if FIO else None}
        results = replace(bench, rounds=3 * bench.rounds).race(contenders, steady_bytes=1 << 20)
    bench.ratio("4 KiB random direct reads, 32 in flight", results, "iops", "fio", 0.8)


SUITES = {suite.__name__: suite for suite in (bandwidth, metadata, queue)}
