"""Rank 0's record of one phase's checkpoints, and its part of the result."""

from statistics import fmean
from typing import Any

from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.measure.statscounter import Stopwatch, Tally
from dlio_benchmark.results import figures
from dlio_benchmark.results.summary import local_stamp
from dlio_benchmark.runtime.job import Job
from dlio_benchmark.units import GIB, format_rate, format_seconds, format_size


class Record:
    def __init__(self, job: Job, phase: str, tuning: Tuning) -> None:
        self.phase = phase
        self.tallies: list[Tally] = []
        self.epoch_stats: dict[str, dict[str, Any]] = {}  # as DLIO keeps them: by rank 0's own clock
        self._job, self._tuning = job, tuning
        self._details: list[dict[str, Any]] = []

    def add(self, label: str, name: str, watch: Stopwatch, tally: Tally, details: dict[str, Any]) -> None:
        job = self._job
        if not job.group.is_root:
            return
        self._details.append({"name": name, **details})
        self.tallies.append(tally)
        self.epoch_stats[f"{self.phase}_ckpt{len(self.tallies)}"] = {
            "start": local_stamp(watch.started_epoch_seconds),
            "end": local_stamp(watch.started_epoch_seconds + watch.seconds),
            "duration": watch.seconds,
            "throughput": tally.size_bytes / GIB / watch.seconds,
        }
        span = figures.span_figures(tally, job.cluster)
        job.keep("checkpointing", self.phase, self._details[-1] | span)
        moved = f"{format_size(tally.size_bytes)} at " if details else ""
        job.say(
            f"{label}: {moved}{format_rate(tally.size_bytes / tally.seconds)} in "
            f"{format_seconds(tally.seconds)} (slowest: rank {span['slowest_rank']} on {span['slowest_host']})"
        )

    def figures(self) -> dict[str, Any]:
        phase = figures.transfer_figures(self.tallies, self._job.cluster, self._tuning, "checkpoints")
        for span, details in zip(phase["checkpoints"], self._details, strict=True):
            span |= details
        phase["rank0_rate_mean_gib_per_second"] = fmean(stats["throughput"] for stats in self.epoch_stats.values())
        return phase
