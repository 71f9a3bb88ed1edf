"""An encoding decides what a rank stores for a checkpoint, and how it gets its state back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from dlio_benchmark.config.schema import IncrementalSettings, RunSettings
from dlio_benchmark.extras import load_named
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.streaming import Streamer, checker
from dlio_benchmark.measure.statscounter import Stopwatch, TimedStep
from dlio_benchmark.notices import Notice
from dlio_benchmark.ownership.proof import Content, KnownBytes, ListedFile
from dlio_benchmark.results.schema.checkpointing import CheckpointSection
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads import checkpoint
from dlio_benchmark.workloads.checkpoint.engines import ENGINES
from dlio_benchmark.workloads.checkpoint.footprint import METHODS, Footprint, footprint_of
from dlio_benchmark.workloads.checkpoint.manifests import Manifest, key_in
from dlio_benchmark.workloads.checkpoint.plan import File, Plan

_BY_METHOD = {"full": "encoding:Full"} | dict.fromkeys(METHODS, "encoding.incremental.encoding:Incremental")


@dataclass(frozen=True)
class Tier:
    """A folder that checkpoints are streamed to or from."""

    storage: Storage
    streamer: Streamer  # with the threads and buffers that suit this storage
    memory_share: float = 1.0  # of streaming.memory_limit


# Given each of a run's manifests in turn, it makes the step that writes one rank's part. Only the step is timed.
RankWriter = Callable[[Manifest], TimedStep]


class Restore(NamedTuple):
    steps: list[TimedStep]
    afterwards: Callable[[], None] = lambda: None  # not timed


class Encoding(ABC):
    needs_spare_buffers = False
    needs_manifest = True  # if not, it can read what DLIO wrote
    engine_name: str | None = None  # for the result; None for the streaming writer

    def __init__(self, settings: IncrementalSettings, footprint: Footprint) -> None:
        self.settings, self.footprint = settings, footprint

    def start(self, context: RunContext, plan: Plan, storage: Storage, is_shared: bool) -> None:
        """A collective, before a run's first save or restore."""
        return

    @property
    @abstractmethod
    def name(self) -> str:
        """Its part of the result's `strategy`. It is empty for MLPerf's own way."""

    @abstractmethod
    def file_names(self, plan: Plan, ranks: Iterable[int]) -> set[str]:
        """What those ranks store in one checkpoint's folder."""

    @abstractmethod
    def writer(self, tier: Tier, rank: int, durable: bool) -> RankWriter: ...

    @abstractmethod
    def file_sizes(self, plan: Plan, rank: int, written_bytes: int) -> dict[str, int]:
        """By name, for a rank that has just written that much."""

    @abstractmethod
    def reading_steps(self, tier: Tier, folder: str, manifest: Manifest, rank: int, verify: str) -> list[TimedStep]:
        """They read a rank's part of the checkpoint in `folder`, and check it as `streaming.verify` says."""

    @abstractmethod
    def listed_files(self, folder: str, manifest: Manifest, rank: int) -> list[ListedFile]:
        """A rank's files, each with what shows that it is the benchmark's."""

    def temporary_files(self, storage: Storage, folder: str, manifest: Manifest) -> list[ListedFile]:
        """What a save that was cut off may have left under other names."""
        return []

    def as_stored(self, manifest: Manifest) -> "Encoding":
        """The encoding with which a run that has this one reads that checkpoint."""
        return encoding_of(manifest)

    def can_reshard(self, written: Plan, asked: Plan) -> bool:
        """Whether a job of another shape can read it. Any of its ranks may then read from any file."""
        return False

    def restore(self, tier: Tier, folder: str, manifest: Manifest, writers: list[int], verify: str) -> Restore:
        """How a rank of a run reads those ranks' parts."""
        return Restore([step for rank in writers for step in self.reading_steps(tier, folder, manifest, rank, verify)])

    def add_figures(self, section: CheckpointSection) -> list[Notice]:
        """Add its own figures to the result, and return its warnings."""
        return []

    def own_keys(self, manifest: Manifest, rank: int) -> list[str]:
        return [f"{manifest.name}/{file}" for file in sorted(self.file_names(manifest.plan, [rank]))]

    def needed_keys(self, manifest: Manifest, rank: int) -> list[str]:
        """All that a restart reads, oldest first."""
        files = sorted(self.file_names(manifest.plan, [rank]))
        return [f"{name}/{file}" for name in manifest.chain for file in files]


class Full(Encoding):
    """Every rank writes the model's files, with DLIO's names and sizes."""

    needs_manifest = False

    @property
    def name(self) -> str:
        return ""

    def file_names(self, plan: Plan, ranks: Iterable[int]) -> set[str]:
        return plan.file_names(ranks)

    def writer(self, tier: Tier, rank: int, durable: bool) -> RankWriter:
        def step_for(manifest: Manifest) -> TimedStep:
            files = [(file, manifest.payload_of(file.name)) for file in manifest.plan.files_of(rank)]

            def write(watch: Stopwatch) -> None:
                for file, payload in files:
                    key = key_in(manifest.name, file.name)
                    tier.streamer.write(tier.storage, key, file.size_bytes, payload.fill, durable, watch)

            return write

        return step_for

    def file_sizes(self, plan: Plan, rank: int, written_bytes: int) -> dict[str, int]:
        return dict(plan.files_of(rank))

    def reading_steps(self, tier: Tier, folder: str, manifest: Manifest, rank: int, verify: str) -> list[TimedStep]:
        steps: list[TimedStep] = []
        for name, size_bytes in manifest.plan.files_of(rank):
            check = checker(manifest.payload_of(name), verify)
            steps.append(partial(tier.streamer.read, tier.storage, key_in(folder, name), size_bytes, check))
        return steps

    def listed_files(self, folder: str, manifest: Manifest, rank: int) -> list[ListedFile]:
        def content_of(file: File) -> Content:
            return KnownBytes(manifest.payload_of(file.name).fill, file.size_bytes, cut_off=not manifest.complete)

        return [
            ListedFile(key_in(folder, file.name), partial(content_of, file)) for file in manifest.plan.files_of(rank)
        ]


def encoding_for(settings: IncrementalSettings, engine: str, is_asynchronous: bool = False) -> Encoding:
    if library := ENGINES.get(engine):
        name = "engines.encoding:DistributedTensors" if library.is_distributed else "engines.encoding:RealTensors"
    else:
        name = _BY_METHOD[settings.method]
    kind: type[Encoding] = load_named(checkpoint.__name__, name)
    return kind(settings, footprint_of(settings, engine, is_asynchronous))


def encoding_of(manifest: Manifest | None) -> Encoding:
    """A checkpoint with no manifest is DLIO's, and so is full."""
    settings = manifest.link.settings if manifest and manifest.link else IncrementalSettings()
    return encoding_for(settings, manifest.plan.engine if manifest else RunSettings.engine)
