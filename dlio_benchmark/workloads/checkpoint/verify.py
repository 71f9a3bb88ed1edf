"""Checks stored checkpoints, every byte, from their manifests alone."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from dlio_benchmark import machine
from dlio_benchmark.errors import CorruptError, InputError, StorageError
from dlio_benchmark.io.storage.base import Storage, true_location
from dlio_benchmark.io.streaming import Streamer
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.ownership.lease import SoleLeases
from dlio_benchmark.units import counted, format_size
from dlio_benchmark.workloads.checkpoint import manifests
from dlio_benchmark.workloads.checkpoint.encoding import Tier, encoding_of
from dlio_benchmark.workloads.checkpoint.manifests import SCOPE, Manifest, holds_checkpoint, mark_as_read, stored_names
from dlio_benchmark.workloads.checkpoint.plan import Names, checkpoint_order

_MOST_NAMED = 1000  # for each run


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
            for gap in _find_gaps(sound, set(names)):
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
    if machine.host_name() in found.hosts:
        mark_as_read(storage, [found], is_inside=not name)
    encoding, ranks, sound = encoding_of(found), found.ranks_here, True
    if found.link:
        encoding.footprint.require_memory(1, [found.plan.largest_rank_bytes], machine.memory_limit_bytes())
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


class _Gap(NamedTuple):
    name: str
    is_lost: bool  # or else it may never have been written
    detail: str


def _find_gaps(found: list[Manifest], present: set[str]) -> Iterator[_Gap]:
    """`found` is oldest first. A later run may have removed whatever has one of its names, or was built on that."""
    runs: dict[tuple[str, str], list[Manifest]] = {}
    for manifest in found:
        runs.setdefault((manifest.run_started_utc, manifest.recipe.seed), []).append(manifest)
    later: list[Names] = []
    for _, run in sorted(runs.items(), reverse=True):
        series, footprint = run[-1].series, encoding_of(run[-1]).footprint
        names = series.names if series else _least_names(run)
        numbers = [names.number_of(manifest.name) for manifest in run if manifest.name in names]
        if not numbers:
            continue
        first, last = min(numbers), max(numbers)
        if series and not later:
            # Unless the run got to its end, it may have made room for one more.
            first = min(first, footprint.chain_start(max(0, min(last + 2, len(names)) - series.keep)))
        absent = (name for name in map(names.__getitem__, range(first, last)) if name not in present)
        for name in islice((name for name in absent if not any(name in others for others in later)), _MOST_NAMED):
            yield _Gap(name, True, "its run wrote it, and it is gone. Write the checkpoints again.")
        unwritten = len(names) - last - 1
        may_have_gone_on = series and not later and run[-1].complete and unwritten and not names.is_endless
        if may_have_gone_on and names[last + 1] not in present:
            more = f", and {unwritten - 1:,} more" if unwritten > 1 else ""
            yield _Gap(names[last + 1], False, f"its run was to write it{more}. It is lost, or the run was stopped.")
        later.append(names)


def _least_names(run: list[Manifest]) -> Names:
    """What a run whose manifests give no series must have written. It saved at every multiple of some step."""
    orders = [order for manifest in run if (order := checkpoint_order(manifest.name))]
    epoch = orders[-1][0]
    steps = [order[1] for order in orders if order[0] == epoch]
    return Names(range(min(steps), max(steps) + 1, math.gcd(*steps) or 1), range(epoch, epoch + 1))
