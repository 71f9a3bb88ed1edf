"""Runs whole jobs of thousands of ranks in one process, and prints what they cost a rank, as JSON.

    simulated_job.py RANKS FOLDER 'OVERRIDE ...' ['OVERRIDE ...' ...]

Each rank is a greenlet that runs the real code on real files, eight to a simulated host. Left out is what depends on
time and not on the job's size: the watchdog's polls and heartbeats, the fences' threads, and pauses.
"""

import gc
import json
import sys
import time
import tracemalloc
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from types import SimpleNamespace
from unittest import mock

import greenlet
from simulated_mpi import Network

from dlio_benchmark.cli.requests import read_request
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.mpi.tree import children_of
from dlio_benchmark.workloads.runner import Runner

RANKS_A_HOST = 8


class CooperativeGroup(Group):
    """Where a real rank would nap, it lets the others run."""

    span_seconds = 0.0

    def run(self, step, computes=False):
        began = time.thread_time()
        result = step()
        if getattr(getattr(step, "func", None), "__name__", "") == "step_and_stop":
            self.span_seconds += time.thread_time() - began
        return result

    def watch(self):
        self._tree.pump()

    def sleep(self, seconds):
        pass

    def start_together(self, spin_seconds=0):
        self.barrier()

    def _nap_until(self, condition):
        self.watch()
        while not condition():
            greenlet.getcurrent().parent.switch()
            self.watch()


class Job:
    def __init__(self, ranks, arguments, traced_rank):
        self.network, self.traced_rank = Network(ranks, CooperativeGroup), traced_rank
        self.cpu_seconds, self.calls, self.peak_bytes = [0.0] * ranks, 0, 0
        self.rank, self._arguments = 0, arguments
        for group in self.network.groups:
            group.host = f"host{group.rank // RANKS_A_HOST}"

    def run(self):
        ready = deque(range(self.network.size))
        self.network.on_send = ready.append
        ranks = [greenlet.greenlet(self._rank) for _ in ready]
        with mock.patch("dlio_benchmark.machine.boot_id", lambda: str(self.rank // RANKS_A_HOST)):
            while ready:
                self.rank = ready.popleft()
                if not ranks[self.rank].dead:
                    self._resume(ranks[self.rank])
        assert all(rank.dead for rank in ranks), "some ranks wait for ever"
        for group in self.network.groups:
            self.cpu_seconds[group.rank] -= group.span_seconds

    def _rank(self):
        group = self.network.groups[self.rank]
        runner, request = (
            Runner("dlio_benchmark", group),
            group.from_root(lambda: read_request("", self._arguments, None)),
        )
        runner.check([request])
        runner.run(request)

    def _resume(self, rank):
        if is_traced := self.rank == self.traced_rank:
            tracemalloc.start()
            sys.setprofile(self._count_call)
        began = time.thread_time()
        rank.switch()
        self.cpu_seconds[self.rank] += time.thread_time() - began
        if is_traced:
            sys.setprofile(None)
            self.peak_bytes = max(self.peak_bytes, tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    def _count_call(self, frame, event, argument):
        self.calls += event in ("call", "c_call")


def costs(ranks, folder, command_lines):
    """Calls, bytes received and memory are the last rank's. The times are means, and leave that traced rank out."""
    jobs = []
    for number, line in enumerate(command_lines):
        words = [*line.split(), f"workload.run.folder={folder}/data", f"hydra.run.dir={folder}/results-{number}"]
        (job := Job(ranks, words, ranks - 1)).run()
        jobs.append(job)
        received_bytes = job.network.received_bytes[ranks - 1]
        job.received_bytes, job.network = received_bytes, None
        gc.collect()

    def mean_seconds(some):
        return fmean(sum(job.cpu_seconds[rank] for job in jobs) for rank in some)

    leaves = [rank for rank in range(2, ranks - 1) if not children_of(rank, ranks)]
    return {
        "calls": sum(job.calls for job in jobs),
        "received_bytes": sum(job.received_bytes for job in jobs),
        "peak_bytes": max(job.peak_bytes for job in jobs),
        "rank_seconds": mean_seconds(rank for rank in leaves if rank % RANKS_A_HOST),
        "host_leader_seconds": mean_seconds(rank for rank in leaves if not rank % RANKS_A_HOST),
        "root_seconds": mean_seconds([0]),
    }


def main(ranks, folder, *command_lines):
    gc.disable()  # a collection would go through the objects of all ranks
    no_pause = SimpleNamespace(sleep=lambda _: None, monotonic=time.monotonic)
    with (
        mock.patch("dlio_benchmark.ownership.claim.Fence", lambda *_, **__: None),
        mock.patch("dlio_benchmark.workloads.runner.forget_earlier_runs", lambda: None),
        mock.patch("dlio_benchmark.trust.counters.observer.time", no_pause),
        mock.patch("dlio_benchmark.io.buffers._HUGE_PAGE_BYTES", 2**16),  # 2 MiB for each rank would not fit
        ThreadPoolExecutor(1) as thread,  # storage refuses the main thread
    ):
        figures = thread.submit(costs, int(ranks), folder, command_lines).result()
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
