"""Checks stored checkpoints, every byte, from their manifests alone."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dlio_benchmark import machine
from dlio_benchmark.errors import CorruptError, InputError, StorageError
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.streaming import Streamer
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.units import counted, format_size
from dlio_benchmark.workloads.checkpoint import manifests
from dlio_benchmark.workloads.checkpoint.contents import Tier, reading_steps
from dlio_benchmark.workloads.checkpoint.encoding.incremental.memory import require_memory
from dlio_benchmark.workloads.checkpoint.plan import checkpoint_order

_DATA_FILE = re.compile(r"_states(-\d+)?\.pt$|^rank_\d+\.delta$")


@dataclass(frozen=True)
class Verification:
    verdict: str  # ok, corrupt or unverified
    checkpoint: str
    detail: str


def stored_names(storage: Storage) -> list[str]:
    """The checkpoints in a folder, oldest first."""
    orders = {name: order for name in storage.list() if (order := checkpoint_order(name))}
    return sorted(orders, key=orders.__getitem__)


def holds_checkpoint(storage: Storage, name: str) -> bool:
    """A folder may be left with nothing but someone else's files in it."""
    return any(file == manifests.FILE_NAME or _DATA_FILE.search(file) for file in storage.list(name))


def verify_folder(
    storage: Storage, streamer: Streamer, open_folder: Callable[[str], Storage]
) -> Iterator[Verification]:
    """The folder holds checkpoints, or is itself one. An increment's chain is then in the folder above."""
    names = [name for name in stored_names(storage) if holds_checkpoint(storage, name)]
    if not names and not holds_checkpoint(storage, ""):
        raise InputError("no checkpoint is here. Give the folder that holds global_epoch1_step1.", storage.locate())
    with contextlib.suppress(CorruptError):  # reported below
        if not names and (found := manifests.load(storage, "")) and found.link:
            above, _, name = storage.locate().rstrip("/").rpartition("/")
            storage, names = open_folder(above or "/"), [name]
    for name in names or [""]:
        yield from _verify(storage, streamer, name)


def _verify(storage: Storage, streamer: Streamer, name: str) -> Iterator[Verification]:
    where = storage.locate(name)
    try:
        found = manifests.load_whole(storage, name)
    except CorruptError as error:
        yield Verification("corrupt", where, error.message)
        return
    if not found:
        yield Verification("unverified", where, "it has no manifest, so there is nothing to check it against")
        return
    if name and found.name != name:
        yield Verification("corrupt", where, f"it holds {found.name}. It was copied or renamed; write it again.")
        return
    if found.link:
        require_memory(found.link.settings, 1, [max(found.plan.bytes_by_rank)], machine.memory_limit_bytes())
    ranks, sound = found.local_ranks or range(found.plan.ranks), True
    for rank in ranks:
        for key in found.needed_keys(rank):
            with contextlib.suppress(StorageError):  # the read will say what is wrong
                storage.evict(key if name else key.partition("/")[2])
        for step in reading_steps(Tier(storage, streamer), name, found.plan, found, rank, "full"):
            try:
                step(Stopwatch(streamer.tuning.threads))
            except (CorruptError, StorageError) as error:
                sound = False
                yield Verification("corrupt", where, str(error))
    if sound:
        size = format_size(sum(found.plan.bytes_by_rank[rank] for rank in ranks))
        files = counted(sum(len(found.needed_keys(rank)) for rank in ranks), "file")
        what = f"{size}, rebuilt from {files}" if found.link else f"{files}, {size}"
        yield Verification("ok", where, what + (", this host's part of it" if found.local_ranks else ""))
