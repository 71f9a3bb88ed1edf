"""The checkpoint benchmark: write every checkpoint, then read them back."""

import time

from dlio_benchmark.config.schema import Settings
from dlio_benchmark.results.outcome import Outcome, local_stamp
from dlio_benchmark.runtime.cold import flush_caches, report_data_size
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.runtime.timing import pause
from dlio_benchmark.units import counted
from dlio_benchmark.workloads.base import Workload
from dlio_benchmark.workloads.checkpoint.engines import require_engine
from dlio_benchmark.workloads.checkpoint.placement import placement_for
from dlio_benchmark.workloads.checkpoint.plan import ENDLESS, Names, as_subset, plan_benchmark
from dlio_benchmark.workloads.checkpoint.restore import CheckpointReader, require_readable
from dlio_benchmark.workloads.checkpoint.restore_points import find_restore_points


class Checkpointing(Workload):
    def check(self, ranks: int) -> None:
        plan_benchmark(self.settings, ranks)
        require_engine(self.settings.run.engine)

    def rate_names(self) -> list[str]:
        options = self.settings.checkpoint
        names = []
        if options.num_checkpoints_write:
            names += ["write"] if self.settings.checkpoints_are_plain else ["write", "effective"]
        if options.num_checkpoints_read:
            names.append("read")
        return [f"checkpoint.{name}" for name in names]

    def for_fewer_ranks(self, ranks: int) -> Settings:
        return as_subset(self.settings, ranks)

    def prepare(self, context: RunContext) -> None:
        self._context = context
        self._writes = self.settings.checkpoint.num_checkpoints_write
        self._reads = self.settings.checkpoint.num_checkpoints_read
        # A run of a set duration spends it on the writes, if it has any.
        self._saves = context.iterations(self._writes, share=1 if self._writes else 0)
        self._loads = context.iterations(self._reads, share=0 if self._writes else 1)
        self._plan, notices = context.group.from_root(
            lambda: plan_benchmark(self.settings, context.ranks), computes=True
        )
        context.warn_of(notices)
        names = Names(range(1, ENDLESS if self._saves.is_open_ended else self._writes + 1))
        self._placement = placement_for(context, self._plan, names)
        self._placement.prepare()
        # A read-only job looks now, so that it can still refuse.
        self._points = [] if self._writes else find_restore_points(context, self._placement)
        self._reader: CheckpointReader | None = None
        if self._writes and self._reads:
            require_readable(context, self._plan, self._plan, self._placement.is_shared)
        for manifest in (point.manifest for point in self._points if point.manifest):
            require_readable(context, manifest.plan, self._plan, manifest.local_ranks is None)

    def run(self) -> None:
        self._started = time.time()
        if self._context.is_root:
            from dlio_benchmark.workloads.checkpoint.report import outline_checkpoints

            self._context.say(self._introduction())
            outline_checkpoints(self._context, self._placement)
        if self._writes:
            self._save_all()
        if self._reads:
            self._load_all()

    def report(self, outcome: Outcome) -> None:
        from dlio_benchmark.workloads.checkpoint.report import report_checkpoints
        from dlio_benchmark.workloads.checkpoint.rules import HostLoad, check_rules

        placement, reader, cluster = self._placement, self._reader, self._context.cluster
        loads = [
            HostLoad(len(host.ranks), sum(self._plan.bytes_by_rank[rank] for rank in host.ranks), host.memory_bytes)
            for host in cluster.hosts
        ]
        manifest = placement.folder.manifest(0) if self._writes else self._points[0].manifest
        section = report_checkpoints(
            outcome, self.settings, placement, manifest, reader.phase(outcome) if reader else None
        )
        section.rules = check_rules(self.settings, self._plan, loads, outcome.shares_file_system)
        stored_bytes = [self._stored_bytes(load.checkpoint_bytes) for load in loads]
        report_data_size(outcome, cluster, stored_bytes, placement.persistent.storage.traits.keeps_data)
        # DLIO's defaults, which its checkpoint runs carry and mlpstorage reads.
        summary = outcome.summary
        summary.epochs, summary.num_files_train, summary.num_files_eval, summary.num_samples_per_file = 0, 8, 0, 1
        spans = placement.record.epoch_stats | (reader.record.epoch_stats if reader else {})
        outcome.epoch_stats["1"] = {"start": local_stamp(self._started), **spans, "end": summary.end}

    def _save_all(self) -> None:
        self._placement.clear_earlier()
        for number in self._saves:
            self._placement.pause(self.settings.checkpoint.time_between_checkpoints if number > 0 else 0)
            self._placement.save()
        self._placement.finish()

    def _load_all(self) -> None:
        context = self._context
        self._points = self._points or find_restore_points(context, self._placement)
        self._placement.tune_for_reading(self._points[0].name)
        flush_caches(context)
        self._reader = CheckpointReader(context, self._placement, self._points)
        self._reader.prepare()
        for number in self._loads:
            follows_another = number > 0 or self._writes > 0
            pause(context, self.settings.checkpoint.time_between_checkpoints if follows_another else 0)
            self._reader.load(number, f"load {self._loads.label(number)}")

    def _introduction(self) -> str:
        placement, footprint = self._placement, self._placement.encoding.footprint
        memory = f"memory: {' and '.join(str(tier.streamer.tuning) for tier in placement.tiers)} a rank"
        if self._writes and (more := footprint.describe_memory(self._writes, self._plan.largest_rank_bytes)):
            memory += f", and {more}"
        hosts = counted(len(self._context.cluster.hosts), "host")
        return (
            f"{self._plan.describe(footprint.has_model_files)} and {hosts}\n"
            f"{self._saves.describe('write')} and {self._loads.describe('read')} in {placement.location}\n{memory}"
        )

    def _stored_bytes(self, checkpoint_bytes: int) -> int:
        """What lies on the storage for a host that has this much of each checkpoint."""
        if self._writes:
            return self._placement.versions.kept_bytes(checkpoint_bytes)
        share_their_data = not self._placement.encoding.footprint.has_model_files
        return checkpoint_bytes if share_their_data else checkpoint_bytes * len(self._points)
