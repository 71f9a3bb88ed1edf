"""Incremental checkpoints: every rank writes one `.delta` file, which holds what changed since the last one."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial

import numpy as np

from dlio_benchmark.io.buffers import MOST_ALIGNMENT, Buffer
from dlio_benchmark.io.storage.base import FileStatus, Storage
from dlio_benchmark.io.streaming import checker
from dlio_benchmark.measure.statscounter import Stopwatch, TimedStep
from dlio_benchmark.notices import Notice
from dlio_benchmark.ownership.proof import LEAST_PROOF_BYTES, Content, KnownBytes, ListedFile
from dlio_benchmark.permutation import Indices
from dlio_benchmark.results.schema.checkpointing import CheckpointSection, IncrementalFigures
from dlio_benchmark.results.strategies import curve_of
from dlio_benchmark.workloads.checkpoint.encoding import Encoding, RankWriter, Tier
from dlio_benchmark.workloads.checkpoint.encoding.incremental.chain import Increments, gather, identity_of, restart
from dlio_benchmark.workloads.checkpoint.encoding.incremental.delta import HEADER_BYTES, MAGIC, Delta, decode
from dlio_benchmark.workloads.checkpoint.encoding.incremental.state import State
from dlio_benchmark.workloads.checkpoint.manifests import Manifest, key_in
from dlio_benchmark.workloads.checkpoint.plan import Plan
from dlio_benchmark.workloads.checkpoint.report import dedup_ratio

_MOST_ENTRY_BYTES = 8  # for a chunk, or for a version that is referred to
_QUICK_NUMBERS = 64  # making the data again replays the run, so late in a soak it is done only where there is doubt


class Incremental(Encoding):
    """A rank that holds no state, as under ZeRO stage 0, has no file."""

    needs_spare_buffers = True

    @property
    def name(self) -> str:
        return f"incremental {self.settings.method}"

    def file_names(self, plan: Plan, ranks: Iterable[int]) -> set[str]:
        return {f"rank_{rank}.delta" for rank in ranks if plan.bytes_of(rank)}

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
        return State(manifest.recipe, rank, manifest.plan.bytes_of(rank), self.settings)


def _place_of(manifest: Manifest) -> tuple[int, int]:
    """A checkpoint's number in its run, and its version in its chain."""
    assert manifest.link
    return manifest.link.number, len(manifest.link.earlier)


def _write_nothing(watch: Stopwatch) -> None:
    pass


class DeltaContent:
    """`version` is the file's place in its chain, and `number` its place in the run."""

    size_bytes = 0

    def __init__(self, state: State, version: int, number: int, cut_off: bool) -> None:
        self._state, self._version, self._number, self._cut_off = state, version, number, cut_off

    def fill(self, out: Buffer, offset: int) -> None:
        """The chunks that changed, which is what every method stores unless chunks repeat. Then zeros."""
        self._fill_with(self._changed, self._data_bytes, out, offset)

    def is_in(self, storage: Storage, key: str, status: FileStatus, thorough: bool) -> bool:
        """A whole file ends in a header that names the run. One that was cut off has only its data to show."""

        def read(offset: int, size_bytes: int) -> bytes:
            return b"".join(storage.read_pieces(key, [range(offset, offset + size_bytes)]))

        try:
            delta = decode(read, status.size_bytes, identity_of(self._state, self._version, self._number))
        except ValueError:
            pass
        else:
            needs_data = thorough or self._cut_off or self._number < _QUICK_NUMBERS
            return not needs_data or self._holds_data(storage, key, status, delta, thorough)
        if not self._cut_off or not status.size_bytes:
            return self._cut_off
        if status.size_bytes < LEAST_PROOF_BYTES:
            return False
        if self._goes_past_its_end(read, status.size_bytes):
            return False
        if self._state.may_repeat:  # then which chunks follow the first is in the entries, which were not written
            self.fill(start := np.empty(LEAST_PROOF_BYTES, np.uint8), 0)
            if start.any() and read(0, LEAST_PROOF_BYTES) == start.tobytes():
                return True
        # The entries that follow the data cannot be made again, so they are left out.
        data = status._replace(size_bytes=min(status.size_bytes, self._data_bytes or status.size_bytes))
        return KnownBytes(self.fill, self._data_bytes, cut_off=True).is_in(storage, key, data, thorough)

    def _goes_past_its_end(self, read: Callable[[int, int], bytes], size_bytes: int) -> bool:
        """Whether something was added after the header, or after where the header would be at the latest."""
        most_bytes = _MOST_ENTRY_BYTES * (self._state.chunk_count + self._version + 1) + HEADER_BYTES + MOST_ALIGNMENT
        if (rest_bytes := size_bytes - self._data_bytes) > most_bytes:
            return True
        _, _, after_magic = read(self._data_bytes, rest_bytes).partition(MAGIC) if rest_bytes > 0 else (b"",) * 3
        return any(after_magic[HEADER_BYTES - len(MAGIC) :])

    def _holds_data(self, storage: Storage, key: str, status: FileStatus, delta: Delta, thorough: bool) -> bool:
        self._state.evolve_to(self._number)
        size_bytes = delta.stored_bytes(self._state.chunk_bytes, self._state.size_bytes)
        data = KnownBytes(partial(self._fill_with, delta.stored_chunks, size_bytes), size_bytes, self._cut_off)
        return data.is_in(storage, key, status._replace(size_bytes=size_bytes), thorough)

    def _fill_with(self, chunks: Indices, size_bytes: int, out: Buffer, offset: int) -> None:
        data, chunk_bytes = out[: max(0, size_bytes - offset)], self._state.chunk_bytes
        out[len(data) :] = 0
        if len(data):
            gather(data, offset, chunks * chunk_bytes, chunk_bytes, self._state.fill, np.empty(len(data) + 1, np.uint8))

    @cached_property
    def _changed(self) -> Indices:
        if self._version:
            return self._state.evolve_and_list_changes(self._number)
        self._state.evolve_to(self._number)
        return np.arange(self._state.chunk_count)

    @cached_property
    def _data_bytes(self) -> int:
        state = self._state
        has_tail = state.chunk_count - 1 in self._changed[-1:]
        return len(self._changed) * state.chunk_bytes - (-state.size_bytes % state.chunk_bytes if has_tail else 0)
