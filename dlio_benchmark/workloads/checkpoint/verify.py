"""Checks stored checkpoints, every byte, from their manifests alone."""

import contextlib
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dlio_benchmark import machine
from dlio_benchmark.errors import CorruptError, InputError, StorageError
from dlio_benchmark.io.storage.base import Storage, true_location
from dlio_benchmark.io.streaming import Streamer
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.ownership.lease import SoleLeases
from dlio_benchmark.units import counted, format_size
from dlio_benchmark.workloads.checkpoint import manifests
from dlio_benchmark.workloads.checkpoint.encoding.choice import encoding_of
from dlio_benchmark.workloads.checkpoint.gaps import find_gaps
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.read_marks import mark_as_read
from dlio_benchmark.workloads.checkpoint.stored import SCOPE, holds_checkpoint, stored_names
from dlio_benchmark.workloads.checkpoint.tier import Tier


@dataclass(frozen=True)
class Verification:
    verdict: str  # ok, corrupt, missing or unverified
    checkpoint: str
    detail: str


def verify_folder(
    storage: Storage, streamer: Streamer, open_folder: Callable[[str], Storage]
) -> Iterator[Verification]:
    """The folder holds checkpoints, or is itself one. An increment's chain is then in the folder above."""
    names = [name for name in stored_names(storage) if holds_checkpoint(storage, name)]
    if not names and not holds_checkpoint(storage, ""):
        raise InputError("no checkpoint is here. Give the folder that holds global_epoch1_step1.", storage.locate())
    is_one, above, own_name = not names, *true_location(storage).rstrip("/").rpartition("/")[::2]
    parent = open_folder(above or "/") if is_one and not above.endswith(":/") else storage
    with SoleLeases(streamer.activity, SCOPE, "read").holding(parent):
        with contextlib.suppress(CorruptError):  # reported below
            if is_one and (found := manifests.load(storage, "")) and found.link:
                storage, names = parent, [own_name]
        sound: list[Manifest] = []
        for name in names or [""]:
            yield from _verify(storage, streamer, name, sound.append)
        if not is_one:
            for gap in find_gaps(sound, set(names)):
                yield Verification("missing" if gap.is_lost else "unverified", storage.locate(gap.name), gap.detail)


def _verify(
    storage: Storage, streamer: Streamer, name: str, note: Callable[[Manifest], None]
) -> Iterator[Verification]:
    where = storage.locate(name)
    try:
        if found := manifests.load(storage, name):
            if found.name == name:
                note(found)
            manifests.require_whole(found, where)
    except CorruptError as error:
        yield Verification("corrupt", where, error.message)
        return
    if not found:
        yield Verification("unverified", where, "it has no manifest, so there is nothing to check it against")
        return
    if name and found.name != name:
        yield Verification("corrupt", where, f"it holds {found.name}. It was copied or renamed; write it again.")
        return
    if socket.gethostname() in found.hosts:
        mark_as_read(storage, [found], is_inside=not name)
    encoding, ranks, sound = encoding_of(found), found.ranks_here, True
    if found.link:
        encoding.footprint.require_memory(1, [max(found.plan.bytes_by_rank)], machine.memory_limit_bytes())
    for rank in ranks:
        for key in encoding.needed_keys(found, rank):
            with contextlib.suppress(StorageError):  # the read will say what is wrong
                storage.evict(key if name else key.partition("/")[2])
        for step in encoding.reading_steps(Tier(storage, streamer), name, found, rank, "full"):
            try:
                step(Stopwatch(streamer.tuning.threads))
            except (CorruptError, StorageError) as error:
                sound = False
                yield Verification("corrupt", where, str(error))
    if sound:
        size = format_size(sum(found.plan.bytes_by_rank[rank] for rank in ranks))
        files = counted(sum(len(encoding.needed_keys(found, rank)) for rank in ranks), "file")
        what = f"{files}, {size}" if encoding.footprint.has_model_files else f"{size}, rebuilt from {files}"
        yield Verification("ok", where, what + (", this host's part of it" if found.local_ranks else ""))
