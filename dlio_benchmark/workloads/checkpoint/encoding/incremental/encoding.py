"""Incremental checkpoints: every rank writes one `.delta` file, which holds what changed since the last one."""

from collections.abc import Iterable
from functools import partial

from dlio_benchmark.io.streaming import checker
from dlio_benchmark.measure.statscounter import Stopwatch, TimedStep
from dlio_benchmark.notices import Notice
from dlio_benchmark.ownership.proof import Content, ListedFile
from dlio_benchmark.results.schema.checkpointing import CheckpointSection, IncrementalFigures
from dlio_benchmark.results.strategies import curve_of
from dlio_benchmark.workloads.checkpoint.encoding.base import Encoding, RankWriter, Tier, key_in
from dlio_benchmark.workloads.checkpoint.encoding.incremental.content import DeltaContent
from dlio_benchmark.workloads.checkpoint.encoding.incremental.restart import restart
from dlio_benchmark.workloads.checkpoint.encoding.incremental.save import Increments, identity_of
from dlio_benchmark.workloads.checkpoint.encoding.incremental.state import State
from dlio_benchmark.workloads.checkpoint.figures import dedup_ratio
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.plan import Plan


class Incremental(Encoding):
    """A rank that holds no state, as under ZeRO stage 0, has no file."""

    needs_spare_buffers = True

    @property
    def name(self) -> str:
        return f"incremental {self.settings.method}"

    def file_names(self, plan: Plan, ranks: Iterable[int]) -> set[str]:
        return {f"rank_{rank}.delta" for rank in ranks if plan.bytes_by_rank[rank]}

    def writer(self, tier: Tier, rank: int, durable: bool) -> RankWriter:
        increments: Increments | None = None  # it keeps the digests from one save to the next

        def step_for(manifest: Manifest) -> TimedStep:
            nonlocal increments
            if not (keys := self.own_keys(manifest, rank)):
                return _write_nothing
            if not increments:
                state = self.first_state(manifest, rank)
                increments = Increments(state, self.settings.method, tier.storage, tier.streamer, durable)
            number, version = _place_of(manifest)
            increments.state.evolve_to(number)
            return partial(increments.save, keys[0], version)

        return step_for

    def file_sizes(self, plan: Plan, rank: int, written_bytes: int) -> dict[str, int]:
        return dict.fromkeys(self.file_names(plan, [rank]), written_bytes)

    def reading_steps(self, tier: Tier, folder: str, manifest: Manifest, rank: int, verify: str) -> list[TimedStep]:
        if not (keys := self.needed_keys(manifest, rank)):
            return []
        (number, version), state = _place_of(manifest), self.first_state(manifest, rank)
        state.evolve_to(number, tier.streamer.activity.advance)
        target = identity_of(state, version, number)
        return [partial(restart, tier.storage, keys, target, tier.streamer, checker(state, verify))]

    def listed_files(self, folder: str, manifest: Manifest, rank: int) -> list[ListedFile]:
        def content() -> Content:
            number, version = _place_of(manifest)
            return DeltaContent(self.first_state(manifest, rank), version, number, cut_off=not manifest.complete)

        return [ListedFile(key_in(folder, name), content) for name in self.file_names(manifest.plan, [rank])]

    def add_figures(self, section: CheckpointSection) -> list[Notice]:
        settings = self.settings
        section.incremental = figures = IncrementalFigures(
            method=settings.method,
            chunk_bytes=settings.chunk_size,
            pattern=settings.pattern,
            change_fraction=settings.changed_share,
            full_every=settings.full_every,
        )
        if section.saves:
            increments = [save for save in section.saves if not save.full]
            figures.increment_dedup_ratio = dedup_ratio(increments) if increments else None
            figures.break_even_change_fraction = curve_of("", [section.saves]).break_even
        return [Notice("incremental", "The rates are of the bytes really moved, over a time that includes other work.")]

    def first_state(self, manifest: Manifest, rank: int) -> State:
        """As it was at the run's first checkpoint."""
        return State(manifest.recipe, rank, manifest.plan.bytes_by_rank[rank], self.settings)


def _place_of(manifest: Manifest) -> tuple[int, int]:
    """A checkpoint's number in its run, and its version in its chain."""
    assert manifest.link
    return manifest.link.number, len(manifest.link.earlier)


def _write_nothing(watch: Stopwatch) -> None:
    pass
