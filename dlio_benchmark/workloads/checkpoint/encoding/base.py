"""An encoding decides what a rank stores for a checkpoint, and how it gets its state back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from dlio_benchmark.config.schema import IncrementalSettings
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.streaming import Streamer
from dlio_benchmark.measure.statscounter import TimedStep
from dlio_benchmark.notices import Notice
from dlio_benchmark.ownership.proof import ListedFile
from dlio_benchmark.results.schema.checkpointing import CheckpointSection
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.checkpoint.footprint import Footprint
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.plan import Plan


@dataclass(frozen=True)
class Tier:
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
