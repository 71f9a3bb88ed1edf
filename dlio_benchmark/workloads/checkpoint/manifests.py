"""The small file that says how a checkpoint was made, and whether it is whole.

It is stored as `writing` before any data, and replaced by `complete` only once every rank is durable. So a
checkpoint with data and no manifest is another tool's, never one of ours that was cut off.

A second file beside it marks a checkpoint that has been read, so that no later job takes its own read for the first.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from dlio_benchmark import machine
from dlio_benchmark.activity import Activity
from dlio_benchmark.config.load import load_section
from dlio_benchmark.config.schema import MAX_RANKS, IncrementalSettings, Model, RunSettings
from dlio_benchmark.errors import BenchmarkError, CorruptError, StorageError
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.payload import Payload, Recipe
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.storage.documents import Count, Format, check_hosts, checked_recipe
from dlio_benchmark.io.storage.posix import PosixStorage
from dlio_benchmark.ownership.proof import KnownBytes, ListedFile
from dlio_benchmark.workloads.checkpoint.footprint import footprint_of
from dlio_benchmark.workloads.checkpoint.plan import ENDLESS, Names, Plan, check_limits, checkpoint_order

FILE_NAME = ".manifest.json"
SCOPE = "checkpoints"  # of the lease on their folder
_DATA_FILE = re.compile(r"_states(-\d+)?\.pt$|^rank_\d+\.delta$")
_READ_MARK_NAME = ".dlio-read"
_READ_MARK = b'{"format":"dlio_benchmark read mark","version":1}\n'


@dataclass(frozen=True)
class ChainLink:
    """The encoding of a checkpoint that is not full, and its place in its chain."""

    settings: IncrementalSettings
    number: int  # among the run's checkpoints, from 0
    earlier: tuple[str, ...]  # the checkpoints that it builds on, from the full one on


@dataclass(frozen=True)
class PlannedCheckpoints:
    """The checkpoints that a run set out to write, so that a lost one can be named."""

    names: Names
    keep: int


@dataclass(frozen=True)
class Manifest:
    name: str
    plan: Plan
    recipe: Recipe
    hosts: tuple[str, ...]
    host_of_rank: tuple[int, ...]
    local_ranks: tuple[int, ...] | None = None  # in a node-local folder, the ranks whose files are here
    complete: bool = False
    run_started_utc: str = ""
    link: ChainLink | None = None
    drains_to: str | None = None  # in scratch, the checkpoint folder that this belongs to
    series: PlannedCheckpoints | None = None  # None in scratch, and before version 3

    @property
    def method(self) -> str:
        return self.link.settings.method if self.link else "full"

    @property
    def chain(self) -> tuple[str, ...]:
        """The checkpoints that a restart from this one reads, oldest first."""
        return (*self.link.earlier, self.name) if self.link else (self.name,)

    @property
    def ranks_here(self) -> Sequence[int]:
        """The ranks whose files belong in this manifest's folder."""
        return self.local_ranks or range(self.plan.ranks)

    def payload_of(self, file_name: str) -> Payload:
        return Payload(self.recipe, f"{self.name}/{file_name}")

    def without_hosts(self) -> "Manifest":
        """For a rank that neither stores manifests nor chooses readers. The rest does not grow with the job."""
        return dataclasses.replace(self, hosts=(), host_of_rank=())


def key_in(folder: str, name: str) -> str:
    """`folder` is empty where the storage is itself one checkpoint."""
    return f"{folder}/{name}" if folder else name


def store(storage: Storage, name: str, manifest: Manifest, durable: bool) -> None:
    assert manifest.hosts
    content = {
        "state": "complete" if manifest.complete else "writing",
        "name": manifest.name,
        "size_bytes": manifest.plan.size_bytes,
        "files": manifest.plan.file_count,
        "layout": dataclasses.asdict(manifest.plan),
        "payload": dataclasses.asdict(manifest.recipe),
        "hosts": manifest.hosts,
        "host_of_rank": manifest.host_of_rank,
        "local_ranks": manifest.local_ranks,
        "run_started_utc": manifest.run_started_utc,
        "drains_to": manifest.drains_to,
        "incremental": manifest.link and dataclasses.asdict(manifest.link),
        "series": manifest.series and _series_of(manifest.series),
    }
    storage.put(key_in(name, FILE_NAME), _FORMAT.encode(content), durable)


def _series_of(series: PlannedCheckpoints) -> dict[str, Any]:
    steps, epochs = ((each.start, each.stop, each.step) for each in (series.names.steps, series.names.epochs))
    return {"steps": steps, "epochs": epochs, "keep": series.keep}


def load(storage: Storage, name: str) -> Manifest | None:
    return _FORMAT.load(storage, key_in(name, FILE_NAME))


def require_whole(manifest: Manifest, where: str) -> None:
    if not manifest.complete:
        message = "this checkpoint was cut off before every rank had finished, or is still being written."
        raise CorruptError(f"{message} Write it again.", where)


def stored_names(storage: Storage) -> list[str]:
    """The names that are those of checkpoints, oldest first."""
    orders = {name: order for name in storage.list() if (order := checkpoint_order(name))}
    return sorted(orders, key=orders.__getitem__)


def holds_checkpoint(storage: Storage, name: str) -> bool:
    """A folder may be left with nothing but someone else's files in it."""
    return any(file == FILE_NAME or _DATA_FILE.search(file) for file in storage.list(name))


def mark_as_read(storage: Storage, found: Iterable[Manifest], is_inside: bool = False) -> set[str]:
    """Returns the first checkpoint of each chain that had no mark. `is_inside` if the storage is one checkpoint.

    Only a shared checkpoint of several hosts can be read on another. Before version 3, readers left no mark.
    """
    unread = set()
    for name in {each.chain[0] for each in found if len(each.hosts) > 1 and each.series and not each.local_ranks}:
        key = _READ_MARK_NAME if is_inside else key_in(name, _READ_MARK_NAME)
        with contextlib.suppress(StorageError):  # on read-only storage, nothing is known of earlier reads
            storage.refresh(key)
            if not storage.status(key):
                storage.add(key, _READ_MARK)
                unread.add(name)
    return unread


def mark_files_as_read(paths: Iterable[Path]) -> None:
    """For a tool that reads any files on this host. Only a checkpoint that this host helped to write gets a mark."""
    for folder in {path.parent for path in paths}:
        storage = PosixStorage(str(folder), Activity())
        with contextlib.suppress(BenchmarkError):
            if (found := load(storage, "")) and machine.host_name() in found.hosts:
                mark_as_read(storage, [found], is_inside=True)


def read_mark_in(folder: str) -> ListedFile:
    def fill(out: Buffer, offset: int) -> None:
        out[:] = np.frombuffer(_READ_MARK, np.uint8)[offset:][: len(out)]

    return ListedFile(key_in(folder, _READ_MARK_NAME), lambda: KnownBytes(fill, len(_READ_MARK), cut_off=True))


_Ranks = Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]


class _StoredLayout(msgspec.Struct):
    model: dict[str, Any]
    ranks: _Ranks
    data_parallel: _Ranks
    scale: Annotated[float, msgspec.Meta(ge=1e-12, le=1)]
    subset: bool
    engine: str | None = None


class _StoredLink(msgspec.Struct):
    settings: dict[str, Any]
    number: Annotated[int, msgspec.Meta(ge=0, le=ENDLESS)]
    earlier: tuple[str, ...]


_Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]


class _StoredSeries(msgspec.Struct):
    steps: tuple[_Positive, _Positive, _Positive]
    epochs: tuple[_Positive, _Positive, _Positive]
    keep: _Positive


class _Stored(msgspec.Struct):
    state: str
    name: str
    size_bytes: int
    layout: _StoredLayout
    payload: Recipe
    hosts: tuple[str, ...]
    host_of_rank: tuple[Count, ...]
    local_ranks: tuple[Count, ...] | None
    run_started_utc: str = ""
    drains_to: str | None = None
    incremental: _StoredLink | None = None
    series: _StoredSeries | None = None


# A folder's manifests share one plan, whose sizes are worked out once.
_checked = lru_cache(maxsize=4)(check_limits)


def _convert(stored: _Stored) -> Manifest:
    layout, recipe = stored.layout, checked_recipe(stored.payload)
    model = load_section(Model, layout.model, "model.", [])
    engine = load_section(RunSettings, {"engine": layout.engine}, "run.", []).engine
    plan = _checked(Plan(model, layout.ranks, layout.data_parallel, layout.scale, layout.subset, engine))
    check_hosts(stored.hosts, stored.host_of_rank, plan.ranks)
    if stored.size_bytes != plan.size_bytes or max(stored.local_ranks or [0]) >= plan.ranks:
        raise ValueError("its fields disagree")
    return Manifest(
        stored.name,
        plan,
        recipe,
        stored.hosts,
        stored.host_of_rank,
        stored.local_ranks or None,
        stored.state == "complete",
        stored.run_started_utc,
        _link(stored.incremental) if stored.incremental else None,
        stored.drains_to,
        _series(stored.series, stored.name) if stored.series else None,
    )


def _series(stored: _StoredSeries, name: str) -> PlannedCheckpoints:
    names = Names(range(*stored.steps), range(*stored.epochs))
    if name not in names or len(names.steps) * len(names.epochs) > 2**62:
        raise ValueError("it is not one of its own series")
    return PlannedCheckpoints(names, stored.keep)


def _link(stored: _StoredLink) -> ChainLink:
    settings = load_section(IncrementalSettings, stored.settings, "incremental.", [])
    chain_length = stored.number - footprint_of(settings).chain_start(stored.number)
    if not settings.is_on or len(stored.earlier) != chain_length or not all(map(checkpoint_order, stored.earlier)):
        raise ValueError("its chain is not one")
    return ChainLink(settings, stored.number, stored.earlier)


_FORMAT = Format("dlio_benchmark checkpoint", 3, _Stored, _convert)
