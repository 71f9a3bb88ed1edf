"""Incremental and tiered checkpoints, on 2 ranks. Rates are in GiB/s of the logical state."""

import json
import sys
from functools import partial
from pathlib import Path
from statistics import fmean, median

from benchmarks.checkpoints import checkpointing, in_folder
from benchmarks.harness import INJECT, MPIRUN, RANKS, Bench, Figures, run, scratch
from dlio_benchmark.units import GIB

_WRITE_ONLY = {"checkpoint.num_checkpoints_read": 0}

# Ten versions of the default state are made, and as many bytes hashed in a warm buffer, one after the other.
_GENERATE_THEN_HASH = """
import time
from mpi4py import MPI
from xxhash import xxh3_128_digest
from dlio_benchmark.io import buffers, payload
from dlio_benchmark.config.schema import IncrementalSettings
from dlio_benchmark.workloads.checkpoint.encoding.incremental.state import State
window, state = buffers.allocate(1, 1 << 20)[0], State(payload.Recipe("seed"), 0, 1 << 30, IncrementalSettings())
chunks, seconds = [chunk.data for chunk in window.reshape(-1, 64 << 10)], 0
for number in range(10):
    state.evolve_to(number)
    MPI.COMM_WORLD.barrier()
    started = time.perf_counter()
    for offset in range(0, 1 << 30, len(window)):
        state.fill(window, offset)
    for offset in range(0, 1 << 30, len(window)):
        list(map(xxh3_128_digest, chunks))
    seconds += MPI.COMM_WORLD.allreduce(time.perf_counter() - started, MPI.MAX)
if not MPI.COMM_WORLD.rank:
    print(10 / seconds)
"""


def scan(bench: Bench) -> None:
    def trial(method: str, folder: Path) -> Figures:
        extra = {"incremental.method": method, "storage.storage_type": "discard"} | _WRITE_ONLY
        section = checkpointing(folder, 10, extra)
        return {"rate": section["size_bytes"] / GIB / section["totals"]["hash_mean_seconds"]}

    def alone() -> Figures:
        return {"rate": RANKS * float(run([*MPIRUN, sys.executable, "-c", _GENERATE_THEN_HASH]))}

    for method in ("basic", "list", "tree"):
        results = bench.race({"ours": in_folder(bench.tmpfs, partial(trial, method)), "generating and hashing": alone})
        bench.ratio(f"scan, {method}", results, "rate", "generating and hashing", 0.7)


def increments(bench: Bench) -> None:
    def trial(extra: dict[str, object], folder: Path) -> Figures:
        section = checkpointing(folder, 4 if extra else 2, extra | _WRITE_ONLY)
        return {"rate": section["size_bytes"] / GIB / median(section["save"]["durations_seconds"][1:])}

    sparse = {"incremental.method": "tree", "incremental.change_fraction": 0.01}
    on_disk = partial(in_folder, bench.disk)
    results = bench.race({"ours": on_disk(partial(trial, sparse)), "full": on_disk(partial(trial, {}))})
    bench.ratio("save to disk, 1% changed", results, "rate", "full", 4)


def compaction(bench: Bench) -> None:
    """No target: this is what the docs may claim for `tree`."""
    for pattern in ("scattered", "contiguous", "moved"):
        for chunk_size in ("256", "64KiB"):
            found = []
            for method in ("list", "tree"):
                extra = {"incremental.method": method, "incremental.pattern": pattern, "run.scale": 0.1}
                extra |= {"incremental.chunk_size": chunk_size, "storage.storage_type": "discard"}
                with scratch(bench.tmpfs) as folder:
                    found.append(checkpointing(folder, 2, extra | _WRITE_ONLY)["save"]["checkpoints"][1])
            metadata, moved = (found[1][key] / found[0][key] for key in ("metadata_bytes", "bytes"))
            print(f"tree / list, {pattern}, chunks of {chunk_size}: metadata {metadata:.3g}, all bytes {moved:.4g}")


def tiers(bench: Bench) -> None:
    """The drain takes several pauses, so it runs beside the second and the third write to scratch."""
    slow = json.dumps([{"call": "pwrite", "path": "/slow/", "sleep": 0.005}])
    common = {"run.scale": 0.5, "run.keep_checkpoints": 3, "checkpoint.time_between_checkpoints": 0.5} | _WRITE_ONLY

    def saves(folder: Path, extra: dict[str, object]) -> list[dict[str, float]]:
        section = checkpointing(folder, 3, common | extra, [*INJECT, "dlio_benchmark"], DLIO_INJECT=slow)
        return list(section["save"]["checkpoints"])

    def tiered(folder: Path) -> Figures:
        with scratch(bench.disk) as persistent:
            extra = {"tiering.scratch_folder": folder / "data", "tiering.scratch_versions": 3}
            found = saves(folder, extra | {"checkpoint.checkpoint_folder": persistent / "slow"})
        return {name: fmean(save[f"{name}_seconds"] for save in found) for name in ("blocked", "wait", "duration")}

    def alone(folder: Path) -> Figures:
        return {"blocked": fmean(save["duration_seconds"] for save in saves(folder, {}))}

    results = bench.race({"ours": in_folder(bench.tmpfs, tiered), "tmpfs alone": in_folder(bench.tmpfs, alone)})
    bench.ratio("blocked time", results, "blocked", "tmpfs alone", most=1.25)


SUITES = {suite.__name__: suite for suite in (scan, increments, compaction, tiers)}
