"""Checkpoints that a real library writes. A tensor's bytes are a payload of its own, however it is split."""

import hashlib
import importlib
import re
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dlio_benchmark.errors import CorruptError, InputError
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.storage.base import FileStatus, Storage
from dlio_benchmark.io.storage.oserrors import explained
from dlio_benchmark.io.tensorfiles.archives import INDEX
from dlio_benchmark.io.tensorfiles.source import TensorReader, TensorSet
from dlio_benchmark.measure.statscounter import Stopwatch, TimedStep
from dlio_benchmark.notices import Notice
from dlio_benchmark.ownership.proof import ListedFile, first_data
from dlio_benchmark.results.schema.checkpointing import CheckpointSection
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.units import KIB, MIB
from dlio_benchmark.workloads.checkpoint.encoding import Encoding, RankWriter, Restore, Tier
from dlio_benchmark.workloads.checkpoint.manifests import Manifest, key_in
from dlio_benchmark.workloads.checkpoint.models.shares import Piece
from dlio_benchmark.workloads.checkpoint.plan import Plan

_MARK_WITHIN_BYTES = 16 * KIB
_CHECKED_BYTES = 4 * MIB
_TEMPORARY_NAME = re.compile(r"\.tmp[0-9A-Za-z]{6}")


@dataclass(frozen=True)
class _Marked:
    """A library's file is ours if it begins with this checkpoint's random mark."""

    mark: str
    cut_off: bool
    size_bytes = 0

    def fill(self, out: Buffer, offset: int) -> None:
        out[:] = 0  # only uploads are made again, and an engine makes none

    def is_in(self, storage: Storage, key: str, status: FileStatus, thorough: bool) -> bool:
        if not status.size_bytes:
            return self.cut_off
        (head,) = storage.read_pieces(key, [range(min(status.size_bytes, _MARK_WITHIN_BYTES))])
        # A library may give the file its length before any of its bytes.
        return self.mark.encode() in head or (self.cut_off and not first_data(storage, key, status.size_bytes))


def mark_of(manifest: Manifest) -> str:
    return hashlib.sha256(f"{manifest.recipe.seed}/{manifest.name}".encode()).hexdigest()[:32]


def _marked(folder: str, manifest: Manifest, names: Iterable[str]) -> list[ListedFile]:
    content = _Marked(mark_of(manifest), cut_off=not manifest.complete)
    return [ListedFile(key_in(folder, name), lambda: content) for name in names]


class RealTensors(Encoding):
    """What concerns stored files needs no library. `start` loads one, for a run."""

    @property
    def name(self) -> str:
        return ""

    def start(self, context: RunContext, plan: Plan, storage: Storage, is_shared: bool) -> None:
        self.engine_name = plan.engine + (" async" if context.settings.run.engine_async else "")
        context.activity.enter("loading PyTorch")
        context.run(lambda: importlib.import_module("torch"))  # it takes seconds, so not on the main thread
        from dlio_benchmark.workloads.checkpoint.engines.libraries import RankState

        self._state = RankState(context, plan, storage)

    def file_names(self, plan: Plan, ranks: Iterable[int]) -> set[str]:
        return plan.file_names(ranks)

    def as_stored(self, manifest: Manifest) -> Encoding:
        return self  # which holds the tensors

    def writer(self, tier: Tier, rank: int, durable: bool) -> RankWriter:
        return lambda manifest: self._state.saving_step(manifest, mark_of(manifest), durable)

    def file_sizes(self, plan: Plan, rank: int, written_bytes: int) -> dict[str, int]:
        return dict(plan.files_of(rank))

    def restore(self, tier: Tier, folder: str, manifest: Manifest, writers: list[int], verify: str) -> Restore:
        return self._state.restore(manifest, writers, verify)

    def reading_steps(self, tier: Tier, folder: str, manifest: Manifest, rank: int, verify: str) -> list[TimedStep]:
        """For `dlio verify`."""
        where, files = Path(tier.storage.locate(folder)), manifest.plan.pieces_of(rank)
        return [partial(_check_file, where / name, pieces, manifest) for name, pieces in files.items()]

    def listed_files(self, folder: str, manifest: Manifest, rank: int) -> list[ListedFile]:
        return _marked(folder, manifest, sorted(self.file_names(manifest.plan, [rank])))

    def temporary_files(self, storage: Storage, folder: str, manifest: Manifest) -> list[ListedFile]:
        """safetensors writes to a hidden file, and then renames it."""
        return _marked(folder, manifest, filter(_TEMPORARY_NAME.fullmatch, storage.list(folder, ".tmp")))

    def add_figures(self, section: CheckpointSection) -> list[Notice]:
        return [Notice("engine", f"These figures are what {section.engine} gets, and the storage may be faster.")]


class DistributedTensors(RealTensors):
    """All ranks write one checkpoint, and the first adds its index."""

    def start(self, context: RunContext, plan: Plan, storage: Storage, is_shared: bool) -> None:
        if not is_shared:
            raise InputError(
                f"run.engine={plan.engine} needs a folder that every host sees. Use another folder or engine."
            )
        super().start(context, plan, storage, is_shared)

    def file_names(self, plan: Plan, ranks: Iterable[int]) -> set[str]:
        ranks = list(ranks)
        return plan.file_names(ranks) | ({INDEX, f"{INDEX}.tmp"} if 0 in ranks else set())

    def own_keys(self, manifest: Manifest, rank: int) -> list[str]:
        return [key for key in super().own_keys(manifest, rank) if not key.endswith(".tmp")]

    def needed_keys(self, manifest: Manifest, rank: int) -> list[str]:
        return self.own_keys(manifest, rank)

    def can_reshard(self, written: Plan, asked: Plan) -> bool:
        return not written.subset and written.has_same_state(asked)

    def reading_steps(self, tier: Tier, folder: str, manifest: Manifest, rank: int, verify: str) -> list[TimedStep]:
        """The first rank's step checks all of it, through the index."""
        if rank:
            return []
        plan = manifest.plan
        pieces = [piece for each in range(plan.ranks) for own in plan.pieces_of(each).values() for piece in own]
        return [partial(_check_file, Path(tier.storage.locate(folder)) / INDEX, pieces, manifest)]


def _check_file(path: Path, pieces: list[Piece], manifest: Manifest, watch: Stopwatch) -> None:
    with explained("read", str(path)), closing(TensorReader()) as reader:
        try:
            stored = TensorSet((path,)).tensors() or {}
        except InputError as error:
            raise CorruptError(error.message, error.file) from None
        first_rows: dict[str, int] = {}  # a stored tensor begins with the first of its pieces
        for piece in sorted(pieces, key=lambda piece: piece.rows.start):
            start, stop = piece.rows.start * piece.row_bytes, piece.rows.stop * piece.row_bytes
            origin, payload = first_rows.setdefault(piece.name, start), manifest.payload_of(piece.name)
            if piece.name not in stored or stored[piece.name].size_bytes < stop - origin:
                raise CorruptError(f"{piece.name} is missing or cut short. Write the checkpoint again.", str(path))
            for offset in range(start, stop, _CHECKED_BYTES):
                found = reader.read(stored[piece.name], offset - origin, min(_CHECKED_BYTES, stop - offset))
                if (wrong := payload.first_difference(np.frombuffer(found, np.uint8), offset)) is not None:
                    raise CorruptError(f"wrong data at byte {wrong} of {piece.name}. Check the storage.", str(path))
