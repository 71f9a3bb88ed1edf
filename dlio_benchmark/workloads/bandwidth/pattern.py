"""Where each of a rank's transfers goes, in IOR's layouts, and the manifest that records it.

A rank's k-th write carries the k-th piece of its payload stream, wherever it lands. So even random writes
make their data in long runs, and a reader works back from an offset to the piece that belongs there.
"""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

import msgspec
import numpy as np

from dlio_benchmark.config import fields
from dlio_benchmark.config.fields import Flag, Positive
from dlio_benchmark.config.load import load_section
from dlio_benchmark.config.schema import BandwidthSettings, Ways
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.payload import Payload, Recipe
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.storage.documents import Count, Format, check_hosts, checked_recipe
from dlio_benchmark.io.streaming import least_chunk_bytes
from dlio_benchmark.permutation import Indices, Permutation
from dlio_benchmark.units import format_size


@dataclass(frozen=True)
class Pattern:
    ranks: Ways
    block_bytes: Annotated[int, fields.size(1)]
    transfer_bytes: Annotated[int, fields.size(1)]
    segments: Positive
    file_per_process: Flag
    random: Flag

    @property
    def rank_bytes(self) -> int:
        return self.block_bytes * self.segments

    @property
    def transfers(self) -> int:
        return self.rank_bytes // self.transfer_bytes

    @property
    def files(self) -> int:
        return self.ranks if self.file_per_process else 1

    @property
    def file_bytes(self) -> int:
        return self.rank_bytes * self.ranks // self.files

    def key(self, name: str, rank: int) -> str:
        return f"{name}.{rank:08d}" if self.file_per_process else name

    def positions(self, rank: int, first: int, end: int) -> Indices:
        """Where transfers first .. end - 1 fall, among the rank's own bytes laid end to end."""
        order = np.arange(first, end)
        return (Permutation(self.transfers, rank).apply(order) if self.random else order) * self.transfer_bytes

    def offsets(self, rank: int, positions: Indices) -> Indices:
        """In a shared file, a segment holds one block of every rank."""
        if self.file_per_process:
            return positions
        segment, within = np.divmod(positions, self.block_bytes)
        offsets: Indices = (segment * self.ranks + rank) * self.block_bytes + within
        return offsets

    def stream_offsets(self, rank: int, positions: Indices) -> Indices:
        """Which of the rank's payload bytes a write in this pattern put at each position."""
        if not self.random:
            return positions
        piece, within = np.divmod(positions, self.transfer_bytes)
        offsets: Indices = Permutation(self.transfers, rank).invert(piece) * self.transfer_bytes + within
        return offsets


def make_pattern(options: BandwidthSettings, ranks: int, scale: float) -> Pattern:
    block, transfer = options.block_size, options.transfer_size
    if block % transfer:
        raise InputError(f"the block size ({block}) must be a multiple of the transfer size ({transfer}). Change one.")
    if block * options.segments * ranks > 2**62:
        raise InputError("the blocks add up to more than any file can hold. Lower the block size or the segments.")
    if not (options.write or options.read or options.check_write):
        raise InputError("nothing to do. Turn on bandwidth.write or bandwidth.read.")
    if options.status_file and options.write and options.deadline and not options.wear_out:
        raise InputError("a status file holds one count for all ranks. Turn on wear-out (-O stoneWallingWearOut=1).")
    if options.background_writes and (options.write or not options.read):
        raise InputError(
            "bandwidth.background_writes goes with reads alone. Set bandwidth.write=false and prepare=true."
        )
    if options.fsync_each_write and options.queue_depth > 1:
        raise InputError("an fsync after each write (-Y) leaves no queue. Set the queue's depth to 1, or leave it out.")
    if (options.queue_batch or 1) > options.queue_depth > 1:
        raise InputError(
            f"a batch of {options.queue_batch} does not fit in a queue of {options.queue_depth}. "
            "Lower bandwidth.queue_batch (--aio.granularity), or raise bandwidth.queue_depth (--aio.max-pending)."
        )
    block = transfer * max(1, round(block * scale / transfer))
    return Pattern(ranks, block, transfer, options.segments, options.file_per_process, options.random)


class NeedsRandomWrites(InputError):
    """Every rank raises it alike, as it follows from what all the hosts' mounts can do."""


def check_order_of_writes(options: BandwidthSettings, pattern: Pattern, storage: Storage, in_flight: int) -> None:
    """An object is written once, by one rank, in parts. Some mounts pass that limit on."""
    least_bytes = least_chunk_bytes(storage.traits, pattern.rank_bytes)
    is_in_order = pattern.file_per_process and not (options.write and options.random)
    if least_bytes and not is_in_order:
        raise NeedsRandomWrites(
            "an object cannot be shared, or written at random offsets. Use a file per process, written in order."
        )
    if not storage.traits.random_writes and not (is_in_order and (in_flight == 1 or not options.write)):
        raise NeedsRandomWrites(
            "this mount takes only sequential writes. "
            "Use a file per process, written in order by one thread at a queue depth of 1.",
            storage.locate(),
        )
    if options.write and options.transfer_size < min(least_bytes, pattern.rank_bytes):
        raise InputError(
            f"each write is one part, which must be {format_size(least_bytes)} or more. Raise the transfer size."
        )


@dataclass(frozen=True)
class BandwidthManifest:
    """The manifest of a bandwidth probe's files. It marks them as ours, to replace or remove."""

    pattern: Pattern
    recipe: Recipe
    hosts: tuple[str, ...]
    host_of_rank: tuple[int, ...]
    transfers: tuple[int, ...] = ()  # how many each rank wrote; empty until all ranks have finished
    file_bytes: tuple[int, ...] = ()  # the length of each file then

    def payload_of(self, rank: int) -> Payload:
        return Payload(self.recipe, str(rank))

    def without_ranks(self) -> "BandwidthManifest":
        """For a rank that stores no manifest. Of `transfers` only the least and the most are left."""
        extremes = (min(self.transfers), max(self.transfers)) if self.transfers else ()
        return BandwidthManifest(self.pattern, self.recipe, (), (), extremes)


def manifest_key(name: str) -> str:
    return f".{name}.manifest.json"


def store(storage: Storage, name: str, written: BandwidthManifest, durable: bool) -> None:
    assert written.hosts
    storage.put(manifest_key(name), _FORMAT.encode(asdict(written)), durable)


def load(storage: Storage, name: str) -> BandwidthManifest | None:
    return _FORMAT.load(storage, manifest_key(name))


class _BandwidthJson(msgspec.Struct):
    pattern: dict[str, Any]
    recipe: Recipe
    hosts: tuple[str, ...]
    host_of_rank: tuple[Count, ...]
    transfers: tuple[Count, ...]
    file_bytes: tuple[Count, ...]


def _convert(stored: _BandwidthJson) -> BandwidthManifest:
    pattern, recipe = load_section(Pattern, stored.pattern, "", []), checked_recipe(stored.recipe)
    check_hosts(stored.hosts, stored.host_of_rank, pattern.ranks)
    if (len(stored.transfers), len(stored.file_bytes)) not in ((0, 0), (pattern.ranks, pattern.files)):
        raise ValueError("its fields disagree")
    return BandwidthManifest(pattern, recipe, stored.hosts, stored.host_of_rank, stored.transfers, stored.file_bytes)


_FORMAT = Format("dlio_benchmark bandwidth files", 1, _BandwidthJson, _convert)
