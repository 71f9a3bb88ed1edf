"""A placement decides where a checkpoint goes, and when it counts as durable."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial

from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.streaming import Streamer, Tuning, tune
from dlio_benchmark.measure.statscounter import Stopwatch, Tally, TimedStep
from dlio_benchmark.notices import Notice
from dlio_benchmark.ownership.claim import Claim
from dlio_benchmark.results.outcome import Outcome
from dlio_benchmark.results.schema.checkpointing import CheckpointPhase, CheckpointSection, CheckpointSpan
from dlio_benchmark.runtime.context import RunContext, require_buffer_memory
from dlio_benchmark.runtime.timing import observer_of, pause, time_span
from dlio_benchmark.trust.counters.observer import Observer
from dlio_benchmark.trust.other_host import OtherHosts, Tail
from dlio_benchmark.workloads.checkpoint.encoding import Encoding, Tier, encoding_for
from dlio_benchmark.workloads.checkpoint.folder import CheckpointFolder, stored_checkpoints
from dlio_benchmark.workloads.checkpoint.footprint import Versions
from dlio_benchmark.workloads.checkpoint.manifests import SCOPE
from dlio_benchmark.workloads.checkpoint.plan import Names, Plan


class Placement(ABC):
    """It saves the checkpoints in `names`, in order. A read-only job has none. What does I/O is a collective."""

    # `prepare` sets these.
    persistent: Tier  # the checkpoint folder
    scratch: Tier | None = None
    folder: CheckpointFolder  # the run's checkpoints in the persistent tier, if it writes any
    other_hosts: OtherHosts

    def __init__(self, context: RunContext, plan: Plan, names: Names) -> None:
        self.plan, self.names = plan, names
        self.encoding = encoding_for(context.settings.incremental, plan.engine, context.settings.run.engine_async)
        self.versions = Versions(context.settings, len(names))
        self.is_durable = context.settings.checkpoint.fsync
        self._context = context
        self._saved = 0

    @property
    @abstractmethod
    def name(self) -> str:
        """Its part of the result's `strategy`. It is empty for MLPerf's own way."""

    @abstractmethod
    def prepare(self) -> None:
        """Open the tiers, and refuse if the checkpoints cannot be written there."""

    @abstractmethod
    def save(self) -> None:
        """Write the next checkpoint. It returns when training could go on."""

    def clear_earlier(self) -> None:
        """Remove what earlier runs left under these names."""
        self.folder.clear_earlier()

    def pause(self, seconds: float) -> None:
        """The time before a checkpoint, in which a real job computes."""
        pause(self._context, seconds)

    def finish(self) -> None:
        """After the last save. It returns once every checkpoint is durable."""
        self.versions.end_at(self._saved)

    def add_figures(self, section: CheckpointSection) -> list[Notice]:
        """Add its own figures to the result, and return its warnings."""
        return []

    def save_phase(self, outcome: Outcome) -> CheckpointPhase | None:
        """On rank 0, after the last save."""
        keeps_data = self.persistent.storage.traits.keeps_data
        return self.record.phase(outcome, keeps_data, self._unsynced) if self._saved else None

    @property
    def tiers(self) -> list[Tier]:
        return [self.persistent, self.scratch] if self.scratch else [self.persistent]

    @property
    def location(self) -> str:
        return ", through ".join(tier.storage.locate() for tier in self.tiers)

    def tune_for_reading(self, checkpoint: str) -> None:
        """Once nothing more will be written. A job that wrote nothing learns from a file what the mount needs."""
        context, files = self._context, self.encoding.file_names(self.plan, [self._context.rank])
        if files and not self.names:
            context.run(lambda: self.persistent.storage.try_reading(f"{checkpoint}/{min(files)}"))
        for tier in self.tiers:
            tuning = _tuning_for(context, self.plan, self.encoding, tier.storage, tier.memory_share, writes=False)
            tier.streamer.retune(tuning)

    def _open_tier(self, storage: Storage, memory_share: float = 1.0) -> tuple[Tier, Claim | None]:
        """The claim comes first, as it finds out what the mount can do. It is returned only to a job that writes."""
        context, writes = self._context, bool(self.names)
        claim = context.claim_for_writing(storage, SCOPE, partial(stored_checkpoints, storage)) if writes else None
        if not writes:
            context.claim_for_reading(storage, SCOPE)
        streamer = Streamer(
            _tuning_for(context, self.plan, self.encoding, storage, memory_share, writes), context.activity
        )
        context.group.defer(streamer.close)
        return Tier(storage, streamer, memory_share), claim

    def _open_persistent(self, storage: Storage, memory_share: float = 1.0) -> Claim | None:
        self.persistent, claim = self._open_tier(storage, memory_share)
        self.other_hosts = OtherHosts(self._context.group, self._context.place, storage)
        self.is_shared = not claim or claim.is_shared
        if self._context.is_root:
            from dlio_benchmark.workloads.checkpoint.report import SaveRecord

            self.record = SaveRecord(self._context, self.persistent.streamer.tuning)
        require_encoding_memory(self._context, self.plan, self.encoding, len(self.names))
        self.encoding.start(self._context, self.plan, storage, self.is_shared)
        return claim

    def _prepare_saves(self, claim: Claim, first_tier: Tier) -> None:
        """`claim` is on the persistent tier, and `first_tier` is the one that training waits for."""
        context, storage = self._context, self.persistent.storage
        self.folder = CheckpointFolder(context, storage, claim, self.plan, self.names)
        self.folder.prepare(
            self.versions.most_held,
            self.versions.space_bytes,
            "lower run.scale, run.keep_checkpoints or the number of checkpoints",
        )
        self._writer = self.encoding.writer(first_tier, context.rank, self.is_durable)
        self._threads = first_tier.streamer.tuning.threads
        self._observer = observer_of(context, storage, writes=True, may_pause=first_tier is self.persistent)
        if self._unsynced:
            context.warn("fsync_off", self._unsynced)

    @property
    def _unsynced(self) -> str:
        if self.is_durable or not self.persistent.storage.traits.client_cache:
            return ""
        return "checkpoint.fsync is off, so a write may have counted before it was durable."

    def _label(self, number: int) -> str:
        return f"save {self._context.iterations(len(self.names)).label(number)}"

    def _next_step(self) -> TimedStep:
        self._context.activity.enter(self._label(self._saved))
        return self._context.run(lambda: self._writer(self.folder.manifest(self._saved)))

    def _timed_write(
        self, folder: CheckpointFolder, step: TimedStep, observer: Observer | None
    ) -> tuple[Stopwatch, Tally]:
        number, label = self._saved, self._label(self._saved)
        self._context.activity.enter(label)
        folder.announce(number)
        self._saved += 1
        total_bytes = self.encoding.footprint.work_bytes(number, self.plan.size_bytes)
        return time_span(self._context, label, total_bytes, self._threads, step, observer=observer)

    def _new_span(self, number: int, durable: Tally, written: Tally) -> CheckpointSpan:
        is_full = self.versions.chain_start(number) == number
        return self.record.new_span(self.names[number], durable, written, self.plan.size_bytes, is_full)


class Untiered(Placement):
    """Checkpoints go straight to their folder, and training waits until they are durable there."""

    @property
    def name(self) -> str:
        return ""

    def prepare(self) -> None:
        storage = self._context.open_storage(self._context.settings.checkpoint.checkpoint_folder)
        if claim := self._open_persistent(storage):
            self._prepare_saves(claim, self.persistent)

    def pause(self, seconds: float) -> None:
        self._make_room()  # first, so that the storage can settle in the pause
        super().pause(seconds)

    def save(self) -> None:
        number = self._saved
        self._make_room()
        watch, tally = self._timed_write(self.folder, self._next_step(), self._observer)
        is_confirmed = self._confirm_on_other_hosts(number)
        self.folder.commit(number)
        if self._context.is_root:
            self.record.add(self._label(number), self._new_span(number, tally, tally), watch, tally, is_confirmed)
        self.folder.evict(number)
        self.folder.apply_keep_limit(number)

    def _confirm_on_other_hosts(self, number: int) -> bool | None:
        if not self.is_shared or self._unsynced:
            return None
        manifest, file_bytes = self.folder.manifest(number), self.plan.size_bytes / self.plan.file_count
        return self.other_hosts.confirm_writes(
            lambda rank: map(Tail, self.encoding.own_keys(manifest, rank)), file_bytes
        )

    def _make_room(self) -> None:
        if self.versions.removes_before_writing:
            self.folder.apply_keep_limit(self._saved)


def placement_for(context: RunContext, plan: Plan, names: Names) -> Placement:
    if context.settings.tiering.is_on:
        from dlio_benchmark.workloads.checkpoint.placement.tiered import Tiered

        return Tiered(context, plan, names)
    return Untiered(context, plan, names)


def _tuning_for(
    context: RunContext, plan: Plan, encoding: Encoding, storage: Storage, memory_share: float, writes: bool
) -> Tuning:
    streaming, traits = context.settings.streaming, storage.traits
    if writes and not traits.random_writes:
        if (streaming.threads or 1) > 1:
            finding = "This mount takes only sequential writes, so each rank wrote with one thread."
            context.warn("sequential_writes", finding)
        streaming = replace(streaming, threads=1)
    tuning = tune(
        streaming,
        traits.for_writing() if writes else traits.for_reading(),
        context.place.cpus,
        encoding.footprint.largest_file_bytes(plan),
        memory_share,
        encoding.needs_spare_buffers,
    )
    if tuning.threads < (streaming.threads or 0):
        context.warn("threads_reduced", f"The memory limit holds buffers for only {tuning.threads} threads.")
    require_buffer_memory(context, tuning)
    return tuning


def require_encoding_memory(context: RunContext, plan: Plan, encoding: Encoding, count: int) -> None:
    """A collective, for a job that writes that many checkpoints. A restart needs as much as one."""
    if context.is_root:
        for host in context.cluster.hosts:
            states = [plan.bytes_by_rank[rank] for rank in host.ranks]
            encoding.footprint.require_memory(count, states, host.memory_limit_bytes)
    context.group.barrier()
