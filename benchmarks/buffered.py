"""Buffered checkpoints on the disk and on MooseFS, beside IOR, and with more threads. Rates are in GiB/s."""

import os
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.checkpoints import IOR, checkpointing, in_folder, ior_rates, rates_of
from benchmarks.harness import LAB, OURS, RANKS, Bench, Contender, Figures, overrides, summary_of
from dlio_benchmark.io.storage import caches
from dlio_benchmark.units import GIB, MIB

_FULL_RANK_BYTES = 1536 * MIB
_SERVER = "10.77.0.1", 5001  # the far end of the lab's link


def _ours(folder: Path, scale: float, threads: int | None = None, ranks: int = RANKS) -> Figures:
    settings: dict[str, object] = {"run.scale": scale} | ({"streaming.threads": threads} if threads else {})
    return rates_of(checkpointing(folder, 1, settings, ranks=ranks))


def _cold_ior(folder: Path, scale: float, ranks: int = RANKS) -> Figures:
    """Two jobs, with the same eviction between them that ours does."""
    flags = ["-F", "-e", "-t", "1m", "-b", round(_FULL_RANK_BYTES * RANKS * scale / ranks / MIB) * MIB]
    rates = ior_rates(folder, [*flags, "-w", "-k"], ranks)
    for path in folder.glob("ior.0*"):
        with path.open("rb") as file:
            caches.evict(file.fileno(), path.stat().st_size, lambda: None)
    return rates | ior_rates(folder, [*flags, "-r"], ranks)


def _warm_up(folder: Path) -> Figures:
    """A round's first write is slow on a virtual disk, whoever makes it."""
    with open(folder / "warm-up", "wb", buffering=0) as file:
        for _ in range(512):
            file.write(bytes(MIB))
        os.fsync(file.fileno())
    return {}


def _race(bench: Bench, parent: str, contenders: dict[str, Contender | None]) -> dict[str, list[Figures]]:
    return bench.race(contenders, 2 * GIB, in_folder(parent, _warm_up))


def _race_ior(bench: Bench, label: str, parent: str, scale: float) -> None:
    for ranks in (1, RANKS):
        results = _race(
            bench,
            parent,
            {
                "ours": in_folder(parent, partial(_ours, scale=scale, ranks=ranks)),
                "IOR": in_folder(parent, partial(_cold_ior, scale=scale, ranks=ranks)) if IOR else None,
            },
        )
        for figure in ("write", "read"):
            bench.ratio(f"{label} {figure}, {ranks} rank{'s' * (ranks > 1)}", results, figure, "IOR", 1.0)


def _race_threads(bench: Bench, label: str, parent: str, scale: float) -> None:
    counts = (1, 2, 4, 8)
    results = _race(
        bench,
        parent,
        {
            f"{count} threads": in_folder(parent, partial(_ours, scale=scale, threads=count, ranks=1))
            for count in counts
        },
    )
    for count in counts[1:]:
        pair = {"ours": results[f"{count} threads"], "1 thread": results["1 threads"]}
        for figure in ("write", "read"):
            bench.ratio(f"{label} {figure}, {count} threads", pair, figure, "1 thread", 0.9)


def _in_moosefs(bench: Bench, suite: str, **environment: str) -> str | None:
    """The mount, if this process is inside the lab. Otherwise the suite is run again there."""
    if "LAB_SHARED" in os.environ:
        return os.environ["LAB_SHARED"]
    again = [sys.executable, "-m", "benchmarks", suite, "--rounds", str(bench.rounds), "--tmpfs", bench.tmpfs]
    if subprocess.run([LAB / "with-moosefs", *again], env=os.environ | environment).returncode:
        bench.missed.append(suite)
    return None


def disk(bench: Bench) -> None:
    _race_ior(bench, "disk", bench.disk, 1 / 3)


def disk_threads(bench: Bench) -> None:
    _race_threads(bench, "disk", bench.disk, 1 / 3)


def tmpfs_threads(bench: Bench) -> None:
    _race_threads(bench, "tmpfs", bench.tmpfs, 1 / 3)


def moosefs(bench: Bench) -> None:
    if mount := _in_moosefs(bench, "moosefs"):
        _race_ior(bench, "MooseFS", mount, 1 / 6)


def moosefs_threads(bench: Bench) -> None:
    if mount := _in_moosefs(bench, "moosefs_threads"):
        _race_threads(bench, "MooseFS", mount, 1 / 6)


_STREAM_SERVER = f"""
import socket, sys
size = int(sys.argv[1])
with socket.create_server({_SERVER}) as listener:
    print(flush=True)
    with listener.accept()[0] as peer:
        left = size
        while left:
            left -= len(peer.recv(min(left, 1 << 20)))
        peer.sendall(b"!")
        peer.recv(1)
        for _ in range(size >> 20):
            peer.sendall(bytes(1 << 20))
"""


def _tcp_stream(size_bytes: int) -> Figures:
    """What one plain TCP stream carries across the lab's link, each way."""
    command = ["nsenter", "--net=/run/netns/server", sys.executable, "-c", _STREAM_SERVER, str(size_bytes)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        assert server.stdout and server.stdout.readline()
        with socket.create_connection(_SERVER) as peer:
            started = time.perf_counter()
            for _ in range(size_bytes // MIB):
                peer.sendall(bytes(MIB))
            peer.recv(1)
            turned = time.perf_counter()
            peer.sendall(b"!")
            while peer.recv(MIB):
                pass
            ended = time.perf_counter()
    return {"write": size_bytes / GIB / (turned - started), "read": size_bytes / GIB / (ended - turned)}


def slow_link(bench: Bench) -> None:
    if mount := _in_moosefs(bench, "slow_link", LAB_RATE="400mbit"):
        results = bench.race(
            {"ours": in_folder(mount, partial(_ours, scale=1 / 12)), "TCP": partial(_tcp_stream, 256 * MIB)}, GIB
        )
        for figure in ("write", "read"):
            bench.ratio(f"MooseFS at 400 Mbit/s, {figure}", results, figure, "TCP", 0.95, 1.0)


def discard(bench: Bench) -> None:
    def trial(threads: int, folder: Path) -> Figures:
        settings = {"storage.storage_type": "discard", "streaming.threads": threads}
        return rates_of(checkpointing(folder, 5, dict[str, object](settings), ranks=1))

    results = bench.race(
        {name: in_folder(bench.tmpfs, partial(trial, count)) for name, count in (("ours", 2), ("1 thread", 1))}, MIB
    )
    for figure in ("write", "read"):
        bench.ratio(f"discard {figure}, 2 threads", results, figure, "1 thread", 1.6)


def preparation(bench: Bench) -> None:
    """An odd scale, which leaves the file no multiple of any large size."""

    def prepared(folder: Path) -> Figures:
        settings = {
            "run.folder": folder / "data",
            "run.scale": 0.2501,
            "bandwidth.deadline": 0.1,
            "bandwidth.iterations": 1,
        }
        section = summary_of([OURS, "workload=random_reads", *overrides(settings)], folder)["bandwidth"]
        return {"write": section["block_bytes"] / GIB / section["preparation_seconds"]}

    def sequential(folder: Path) -> Figures:
        return rates_of(checkpointing(folder, 1, {"run.scale": 1 / 3, "storage.storage_type": "direct_fs"}, ranks=1))

    results = _race(
        bench, bench.disk, {"ours": in_folder(bench.disk, prepared), "a checkpoint": in_folder(bench.disk, sequential)}
    )
    bench.ratio("preparing the file for random reads", results, "write", "a checkpoint", 0.9)


SUITES = {
    suite.__name__: suite
    for suite in (disk, disk_threads, tmpfs_threads, moosefs, moosefs_threads, slow_link, discard, preparation)
}
