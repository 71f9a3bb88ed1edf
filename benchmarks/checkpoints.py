"""Checkpoint targets: 2 ranks, about 3 GiB a checkpoint, default settings. Rates are in GiB/s."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import (
    INJECT,
    MPIRUN,
    OURS,
    RANKS,
    Bench,
    Figures,
    mpirun,
    overrides,
    peer,
    run,
    scratch,
    summary_of,
)
from dlio_benchmark.cli.compose import workload_files
from dlio_benchmark.units import GIB, MIB

RANK_BYTES = 1536 * MIB
IOR, FIO, DLIO = peer("IOR", "ior"), peer("FIO", "fio"), peer("DLIO")

# A shape rather than run.scale, so that DLIO writes the same 3.0 GiB.
_SHAPE: dict[str, object] = {
    "model.num_layers": 7,
    "model.transformer.hidden_size": 1024,
    "model.transformer.vocab_size": 10000,
    "model.transformer.ffn_hidden_size": 8896,
}


def _arguments(folder: Path, count: int, extra: dict[str, object]) -> list[str]:
    settings = _SHAPE | {
        "checkpoint.checkpoint_folder": folder / "data",
        "checkpoint.num_checkpoints_write": count,
        "checkpoint.num_checkpoints_read": count,
        "checkpoint.time_between_checkpoints": 0,
    }
    config_dir = workload_files()["llama3_8b"].parent.parent
    return [f"--config-dir={config_dir}", "workload=llama3_8b", *overrides(settings | extra)]


def checkpointing(
    folder: Path,
    count: int,
    extra: dict[str, object],
    program: Sequence[str] = (OURS,),
    ranks: int = RANKS,
    **environment: str,
) -> dict[str, Any]:
    command = [*mpirun(ranks), *program, *_arguments(folder, count, {"run.keep_checkpoints": 1} | extra)]
    section: dict[str, Any] = summary_of(command, folder, **environment)["checkpointing"]
    return section


def rates_of(section: dict[str, Any]) -> Figures:
    """The kernel serves a page faster the second time. The peers read each file once, so only a first read counts."""
    writes, (read, *rereads) = (section[phase]["durations_seconds"] for phase in ("save", "load"))
    seconds = {"write": median(writes), "read": read} | ({"reread": median(rereads)} if rereads else {})
    return {name: section["size_bytes"] / GIB / taken for name, taken in seconds.items()}


def ior_rates(folder: Path, flags: Sequence[object], ranks: int = RANKS) -> Figures:
    run(
        [
            *mpirun(ranks),
            IOR,
            *flags,
            "-o",
            folder / "ior",
            "-O",
            "summaryFormat=JSON",
            "-O",
            f"summaryFile={folder}/ior.json",
        ]
    )
    results = json.loads((folder / "ior.json").read_text())["tests"][0]["Results"]
    phases = dict.fromkeys(row["access"] for row in results if row["access"] in ("write", "read"))
    return {name: median(row["bwMiB"] for row in results if row["access"] == name) / 1024 for name in phases}


def _ior(folder: Path, count: int, *flags: str) -> Figures:
    return ior_rates(folder, ["-F", "-e", "-w", "-r", "-b", RANK_BYTES, "-i", count, *flags])


def _fio(folder: Path, count: int, *flags: str) -> Figures:
    common = [FIO, "--name=fio", f"--directory={folder}", f"--size={RANK_BYTES}", f"--numjobs={RANKS}", "--bs=1m"]
    common += ["--group_reporting", "--output-format=json", *flags]
    rates: dict[str, list[float]] = {"write": [], "read": []}
    for _ in range(count):
        for name, own in (("write", ["--refill_buffers", "--end_fsync=1"]), ("read", ["--unlink=1"])):
            rates[name].append(json.loads(run([*common, f"--rw={name}", *own]))["jobs"][0][name]["bw_bytes"] / GIB)
    return {name: median(values) for name, values in rates.items()}


def _dlio(folder: Path) -> Figures:
    """With rank_sync, so that it too is timed by its slowest rank."""
    metric = summary_of([*MPIRUN, DLIO, *_arguments(folder, 1, {"checkpoint.rank_sync": True})], folder)["metric"]
    return {
        name: metric[f"{key}_checkpoint_io_mean_GB_per_second"] for name, key in (("write", "save"), ("read", "load"))
    }


def in_folder(parent: str, trial: Callable[[Path], Figures]) -> Callable[[], Figures]:
    def contender() -> Figures:
        with scratch(parent) as folder:
            return trial(folder)

    return contender


def tmpfs(bench: Bench) -> None:
    in_memory = partial(in_folder, bench.tmpfs)
    results = bench.race(
        {
            "fio": in_memory(lambda folder: _fio(folder, 1, "--fallocate=none")) if FIO else None,
            "IOR": in_memory(lambda folder: _ior(folder, 3, "-t", "1m")) if IOR else None,
            "ours": in_memory(lambda folder: rates_of(checkpointing(folder, 3, {}))),
            "unverified": in_memory(lambda folder: rates_of(checkpointing(folder, 3, {"streaming.verify": "none"}))),
            "DLIO": in_memory(_dlio) if DLIO else None,
        }
    )
    for other, least in (("fio", 1.2), ("IOR", 0.9), ("DLIO", 1)):
        bench.ratio("tmpfs write", results, "write", other, least)
    for other, least in (("IOR", 0.95), ("DLIO", 1), ("unverified", 0.9)):
        bench.ratio("tmpfs read", results, "read", other, least)
    bench.ratio("tmpfs read again", results, "reread", "unverified", 0.9)  # where checking weighs the most


def direct(bench: Bench) -> None:
    on_disk = partial(in_folder, bench.disk)
    uring = ("--direct=1", "--ioengine=io_uring", "--iodepth=8")
    results = bench.race(
        {
            "IOR": on_disk(lambda folder: _ior(folder, 1, "-t", "16m", "--posix.odirect")) if IOR else None,
            "ours": on_disk(lambda folder: rates_of(checkpointing(folder, 1, {"storage.storage_type": "direct_fs"}))),
            "fio": on_disk(lambda folder: _fio(folder, 1, *uring)) if FIO else None,
        }
    )
    for figure in ("write", "read"):
        bench.ratio(f"O_DIRECT {figure}", results, figure, "IOR", 1.0)
        bench.ratio(f"O_DIRECT {figure}", results, figure, "fio", 0.95)


def latency(bench: Bench) -> None:
    faults = json.dumps([{"call": call, "sleep": 0.002} for call in ("pwrite", "preadv")])

    def trial(threads: int, folder: Path) -> Figures:
        return rates_of(
            checkpointing(folder, 1, {"streaming.threads": threads}, [*INJECT, "dlio_benchmark"], DLIO_INJECT=faults)
        )

    in_memory = partial(in_folder, bench.tmpfs)
    results = bench.race({"ours": in_memory(partial(trial, 4)), "1 thread": in_memory(partial(trial, 1))})
    for figure in ("write", "read"):
        bench.ratio(f"2 ms a call, {figure}: 4 threads", results, figure, "1 thread", 3)


_GENERATE = """
import os, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
{setup}
started = time.perf_counter()
for offset in range(0, 4 << 30, len(chunk)):
    {fill}
print(4 / (time.perf_counter() - started))
"""


def payload(bench: Bench) -> None:
    ours = _GENERATE.format(
        setup="from dlio_benchmark.io import buffers, payload\n"
        "chunk, stream = buffers.allocate(1, 1 << 20)[0], payload.Payload(payload.Recipe('seed'), 'name')",
        fill="stream.fill(chunk, offset)",
    )
    dgen = _GENERATE.format(
        setup="import dgen_py\nchunk, stream = bytearray(1 << 20), dgen_py.Generator(size=4 << 30, max_threads=1)",
        fill="stream.fill_chunk(chunk)",
    )
    python = DLIO and Path(DLIO).with_name("python")  # DLIO depends on dgen-py
    results = bench.race(
        {
            "ours": lambda: {"rate": float(run([sys.executable, "-c", ours]))},
            "dgen-py": (lambda: {"rate": float(run([python, "-c", dgen]))}) if python else None,
        }
    )
    bench.ratio("payload on one core", results, "rate", "dgen-py", 4)


def memory(bench: Bench) -> None:
    def peak_mib(parent: str, extra: dict[str, object]) -> float:
        with scratch(parent) as folder:
            peak: float = checkpointing(folder, 1, extra)["load"]["peak_rss_bytes"] / MIB
            return peak

    for storage_type in ("local_fs", "direct_fs"):
        small, large = (
            peak_mib(bench.disk, {"storage.storage_type": storage_type, "run.scale": scale}) for scale in (0.1, 1)
        )
        bench.judge(f"peak RSS of a rank in MiB, {storage_type}", large, most=96)
        bench.judge(f"peak RSS at ten times the size, {storage_type}", large / small, most=1.05)


def start_up(bench: Bench) -> None:
    def first_byte(program: str, folder: Path) -> Figures:
        extra: dict[str, object] = {"checkpoint.time_between_checkpoints": 0.001, "checkpoint.num_checkpoints_read": 0}
        command, launched = [*MPIRUN, program, *_arguments(folder, 1, extra)], time.perf_counter()
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
            while not any(path.stat().st_size for path in folder.glob("data/*/*.pt")):
                if job.poll() is not None:
                    raise SystemExit(f"{program} ended without writing")
                time.sleep(0.01)
            return {"seconds": time.perf_counter() - launched}

    results = bench.race(
        {
            "ours": in_folder(bench.tmpfs, partial(first_byte, OURS)),
            "DLIO": in_folder(bench.tmpfs, partial(first_byte, DLIO)) if DLIO else None,
        }
    )
    bench.ratio("launch to first byte", results, "seconds", "DLIO", most=0.2)


def restart(bench: Bench) -> None:
    """Under ZeRO 1, where both ranks read the same weights. The rates are of the bytes that the ranks read."""

    def reading(extra: dict[str, object]) -> Figures:
        with scratch(bench.disk) as folder:
            load = checkpointing(folder, 1, {"model.parallelism.zero_stage": 1} | extra)["load"]
        return {"read": load["aggregate_gib_per_second"], "memory": load["peak_rss_bytes"]}

    as_restart: dict[str, object] = {"run.restore": "restart"}
    kinds = {"ours": as_restart, "own": {}, "mmap": as_restart | {"run.restore_access": "mmap"}}
    results = bench.race({name: partial(reading, extra) for name, extra in kinds.items()})
    bench.ratio("a restart's read", results, "read", "own", least=0.95)
    bench.ratio("a restart's peak memory", results, "memory", "own", most=1.01)
    bench.ratio("a restart's read", results, "read", "mmap")


SUITES = {suite.__name__: suite for suite in (tmpfs, direct, latency, payload, memory, restart, start_up)}
