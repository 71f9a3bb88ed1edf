"""The checkpoint benchmark: write every checkpoint, then read them back."""

import time
from dataclasses import asdict
from statistics import fmean
from typing import Any

from dlio_benchmark.checkpoint.plan import Plan, checkpoint_name, plan_benchmark
from dlio_benchmark.checkpoint.rules import HostLoad, check_rules
from dlio_benchmark.results import figures, symptoms
from dlio_benchmark.results.summary import Outcome, local_stamp
from dlio_benchmark.units import GIB, counted, format_seconds, format_size, format_table
from dlio_benchmark.workloads.checkpoint_load import Loader, Source, find_sources
from dlio_benchmark.workloads.checkpoint_save import Saver
from dlio_benchmark.workloads.cold import at_risk, read_evidence, small_data
from dlio_benchmark.workloads.job import Job

_LABELS = {"save": "write", "load": "read"}


class Checkpointing:
    def __init__(self, job: Job) -> None:
        options = job.settings.checkpoint
        self._job = job
        self._plan, notices = plan_benchmark(job.settings, job.group.size)
        job.notices += notices
        self._storage = job.open_storage(options.checkpoint_folder)
        self._streamer = job.new_streamer(self._storage, self._plan.largest_file_bytes)
        self._names = [checkpoint_name(step + 1) for step in range(options.num_checkpoints_write)]
        self._saver = Saver(job, self._storage, self._streamer, self._plan, self._names) if self._names else None
        self._sources = [] if self._saver else find_sources(job, self._storage, self._plan)
        self._loader: Loader | None = None

    def run(self) -> Outcome:
        job, options, tuning = self._job, self._job.settings.checkpoint, self._streamer.tuning
        started, pause_seconds = time.time(), 0.0  # the pause is between checkpoints, so none before the first
        job.say(
            f"{self._plan} and {counted(len(job.cluster.hosts), 'host')}\n"
            f"{counted(len(self._names), 'write')} and {counted(options.num_checkpoints_read, 'read')} "
            f"in {self._storage.locate()}\n"
            f"memory: {counted(tuning.threads, 'buffer')} of {format_size(tuning.chunk_bytes)} a rank"
        )
        if saver := self._saver:
            saver.clear_earlier()
            for name in self._names:
                saver.make_room()
                self._pause(pause_seconds)
                saver.save(name)
                pause_seconds = options.time_between_checkpoints
            self._sources = [Source(name, saver.manifest_of(name)) for name in saver.kept]
        if options.num_checkpoints_read:
            job.flush_caches()
            self._loader = Loader(job, self._storage, self._streamer, self._plan, self._sources)
            for number in range(1, options.num_checkpoints_read + 1):
                self._pause(pause_seconds)
                self._loader.make_cold(number)
                self._loader.load(number)
                pause_seconds = options.time_between_checkpoints
        return self._outcome(started) if job.group.is_root else Outcome()

    def _pause(self, seconds: float) -> None:
        self._job.group.activity.enter("the pause between checkpoints")
        self._job.group.sleep(seconds)

    def _outcome(self, started: float) -> Outcome:
        job, plan = self._job, self._plan
        records = [side.record for side in (self._saver, self._loader) if side]
        phases = {record.phase: record.figures() for record in records}
        if loader := self._loader:
            phases["load"] |= figures.read_figures(loader.record.tallies, loader.verification, loader.shifted)
        loads = [
            HostLoad(len(host.ranks), sum(plan.bytes_by_rank[rank] for rank in host.ranks), host.memory_bytes)
            for host in job.cluster.hosts
        ]
        stored = [load.checkpoint_bytes * len(self._sources) for load in loads]
        outcome = checkpoint_outcome(job, plan, phases, self._sources[0])
        outcome.sections["checkpointing"]["rules"] = [
            asdict(rule) for rule in check_rules(job.settings, plan, loads, job.shares_file_system)
        ]
        outcome.sections |= {
            "epochs": 0,
            "num_files_train": 8,  # DLIO's defaults, which its checkpoint runs carry and mlpstorage reads
            "num_files_eval": 0,
            "num_samples_per_file": 1,
            "data_size_per_host_GB": fmean(stored) / GIB,
            "potential_caching": list(map(int, at_risk(job.cluster, stored))),
        }
        if self._storage.traits.keeps_data:
            outcome.notices += small_data(job.cluster, stored)
        spans = {key: stats for record in records for key, stats in record.epoch_stats.items()}
        outcome.epoch_stats = {"1": {"start": local_stamp(started), **spans, "end": local_stamp(time.time())}}
        return outcome


def checkpoint_outcome(job: Job, plan: Plan, phases: dict[str, Any], source: Source) -> Outcome:
    section = {
        "model": plan.model.name,
        "mode": plan.mode,
        "subset": plan.subset,
        "scale": plan.scale,
        "size_bytes": plan.size_bytes,
        "files": plan.file_count,
        "payload": asdict(source.manifest.recipe) if source.manifest else None,
        **phases,
    }
    outcome = Outcome({"checkpointing": section}, {"checkpoint_size_GB": plan.size_bytes / GIB})
    rows = [["", "count", "mean GiB/s", "aggregate GiB/s", "mean time", "p99 call", "peak RSS", ""]]
    for phase, found in phases.items():
        outcome.metric |= figures.checkpoint_metrics(phase, found)
        outcome.notices += symptoms.transfer_symptoms(_LABELS[phase], found, found["checkpoints"])
        rows.append(
            [
                _LABELS[phase],
                str(len(found["checkpoints"])),
                f"{found['rate_mean_gib_per_second']:.4g}",
                f"{found['aggregate_gib_per_second']:.4g}",
                format_seconds(fmean(found["durations_seconds"])),
                format_seconds(found["latency_seconds"]["p99"]),
                format_size(found["peak_rss_bytes"]),
                read_evidence(found) if phase == "load" else "fsync" if job.settings.checkpoint.fsync else "no fsync",
            ]
        )
    outcome.tables.append(f"{plan}\n{format_table(rows)}")
    return outcome
