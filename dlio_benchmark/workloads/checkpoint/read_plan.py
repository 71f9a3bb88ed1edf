"""Which bytes of which files a rank reads for a restart, or to serve the model. It does no I/O.

A rank needs some rows of some tensors. A file holds its writer's rows, tensor after tensor.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from dlio_benchmark.config.schema import Parallelism, RunSettings, TensorGroup
from dlio_benchmark.errors import InputError
from dlio_benchmark.units import KIB
from dlio_benchmark.workloads.checkpoint.models.shares import OPTIMIZER, WEIGHTS, Share, Shares, overlap
from dlio_benchmark.workloads.checkpoint.plan import File, Plan

_BLOCK_BYTES = 4 * KIB  # an extent's ends are rounded to it, which suits O_DIRECT and the checksums

Extents = dict[File, list[range]]


class HostReads(NamedTuple):
    """Ranks of one host may share its page cache, so a byte that two of them read need cross only once."""

    files: list[File]
    distinct_bytes: list[int]  # for each rank, those that no earlier one reads
    skipped_bytes: int  # of those files, which read-ahead may fetch all the same


class ReadPlan:
    def __init__(self, written: Plan, job: Plan, restore: str, parts: Sequence[str] = Shares.PARTS) -> None:
        """`restore` is `restart` or `serve`. It raises an InputError if a subset lacks what the job needs."""
        self._written, self._serves = written, restore == "serve"
        self._parts = [WEIGHTS] if self._serves else parts
        ways, replicas = job.model.parallelism, job.data_parallel
        if self._serves:
            ways, replicas = Parallelism(tensor=ways.tensor), 1
        old_ways = written.model.parallelism
        is_as_written = (ways, replicas) == (old_ways, written.data_parallel) and job.ranks <= written.ranks
        has_whole_weights = old_ways.zero_stage < 3 and written.ranks >= written.model_parallel * old_ways.expert
        if written.subset and not (is_as_written or (self._serves and has_whole_weights)):
            raise InputError(f"a subset lacks files that run.restore={restore} needs here. Write the whole checkpoint.")
        groups = _groups_of(written, rows=old_ways.tensor * written.data_parallel * ways.tensor * replicas)
        self._saved = Shares(written.model, written.data_parallel, groups)
        self._needed = Shares(replace(written.model, parallelism=ways), replicas, groups)

    def extents(self, rank: int) -> Extents:
        """In the order in which they are read: the weights first."""
        found: Extents = {}
        if self._written.model.type != "transformer" and not self._written.is_by_tensor:  # a file for each rank
            own = self._written.files_of(rank % self._written.ranks)[:1] or self._written.files_of(0)[:1]
            found |= {file: [range(file.size_bytes)] for file in own if file.name.startswith("model_states-")}
        if self._serves:
            rank %= self._needed.model.parallelism.tensor
        for part in self._parts:
            needed = {share.group: share for share in self._needed.held(rank, part)}
            for writer in sorted({each for share in needed.values() for each in self._saved.savers_of(share, part)}):
                found |= self._from_writer(writer, part, needed)
        return found

    def on_host(self, ranks: Iterable[int]) -> HostReads:
        seen: Extents = defaultdict(list)
        distinct_bytes = []
        for rank in ranks:
            added_bytes = 0
            for file, extents in self.extents(rank).items():
                earlier, seen[file] = seen[file], _joined(sorted(seen[file] + extents, key=lambda each: each.start))
                added_bytes += sum(map(len, seen[file])) - sum(map(len, earlier))
            distinct_bytes.append(added_bytes)
        return HostReads(list(seen), distinct_bytes, sum(file.size_bytes for file in seen) - sum(distinct_bytes))

    def _from_writer(self, writer: int, part: str, needed: dict[TensorGroup, Share]) -> Extents:
        """The writer's files of that part count as one, laid end to end, and scaled as they are."""
        places, whole_bytes = list[range](), 0
        for share in self._saved.saved(writer, part):
            if share.group in needed:
                places += _places(share, needed[share.group], whole_bytes)
            whole_bytes += share.size_bytes
        places = _joined(places)
        files = [file for file in self._written.files_of(writer) if _part_of(file) == part]
        found, stored_bytes, start = {}, sum(file.size_bytes for file in files), 0
        for file in files:
            ends = (
                [
                    _rounded(end * stored_bytes // whole_bytes - start, file.size_bytes)
                    for end in (place.start, place.stop)
                ]
                for place in places
            )
            if extents := _joined(range(*pair) for pair in ends):
                found[file] = extents
            start += file.size_bytes
        return found


def size_of(extents: Extents) -> int:
    return sum(len(extent) for each in extents.values() for extent in each)


def restart_bytes_by_host(plan: Plan, hosts: int, shares_cache: bool) -> list[int]:
    """That cross when the job that wrote restarts, with its ranks dealt to the hosts in turn.

    What ZeRO divides, each rank reads as it wrote. The rest is the same for all ranks in one place of a replica.
    """
    plan = replace(plan, engine=RunSettings.engine)  # a library restarts from as many bytes
    ways = plan.model.parallelism
    parts = [part for part, stage in ((WEIGHTS, 3), (OPTIMIZER, 1)) if ways.zero_stage < stage]
    reads, width, own_bytes = (
        ReadPlan(plan, plan, "restart", parts),
        plan.model_parallel * ways.expert,
        list(plan.bytes_by_rank),
    )
    for rank in range(min(width, plan.ranks)):
        own_bytes[rank] -= sum(file.size_bytes for file in plan.files_of(rank) if _part_of(file) in parts)

    @cache
    def copied_bytes(places: frozenset[int]) -> int:
        return sum(reads.on_host(places).distinct_bytes)

    def of_host(ranks: range) -> int:
        readers = [ranks] if shares_cache else [[rank] for rank in ranks]
        copies = (copied_bytes(frozenset(rank % width for rank in each)) for each in readers)
        return sum(own_bytes[rank] for rank in ranks) + sum(copies)

    return [of_host(range(host, plan.ranks, hosts)) for host in range(hosts)]


def _part_of(file: File) -> str:
    return file.name.removesuffix("_states.pt").rpartition("_")[2]


def _groups_of(plan: Plan, rows: int) -> tuple[TensorGroup, ...]:
    """DLIO's formulas know only layers. Each then stands for one tensor, with rows that both jobs divide evenly."""
    if plan.is_by_tensor:
        return Shares.of(plan.model, plan.data_parallel).groups
    count = plan.model.num_layers
    layers = TensorGroup("{layer}", (rows, max(1, plan.layer_bytes(1))), tuple(range(count)))
    if plan.model.layer_parameters or not count:
        return (layers,)
    last_bytes = plan.layer_bytes(count + 1) + plan.layer_bytes(count + 2)
    return TensorGroup("embedding", (rows, plan.layer_bytes(0))), layers, TensorGroup("head", (rows, last_bytes))


def _places(stored: Share, needed: Share, start: int) -> Iterator[range]:
    """Within the writer's part, in which this share begins at `start`."""
    piece, rows = stored.piece, overlap(stored.piece.rows, needed.piece.rows)
    experts, layers = overlap(stored.experts, needed.experts), set(needed.layers)
    tensor_bytes = len(piece.rows) * piece.row_bytes
    for place, layer in enumerate(stored.layers if rows and experts else ()):
        if layer in layers:
            first = start + (place * len(stored.experts) + experts.start - stored.experts.start) * tensor_bytes
            if len(rows) == len(piece.rows):
                yield range(first, first + len(experts) * tensor_bytes)
                continue
            first += (rows.start - piece.rows.start) * piece.row_bytes
            for offset in range(first, first + len(experts) * tensor_bytes, tensor_bytes):
                yield range(offset, offset + len(rows) * piece.row_bytes)


def _rounded(offset: int, size_bytes: int) -> int:
    """To the nearest block or end of the file, so that two readers who meet there leave no gap."""
    offset = min(max(offset, 0), size_bytes)
    return min((round(offset / _BLOCK_BYTES) * _BLOCK_BYTES, size_bytes), key=lambda end: (abs(end - offset), end))


def _joined(extents: Iterable[range]) -> list[range]:
    """They come in the order of their starts."""
    joined: list[range] = []
    for extent in filter(None, extents):
        if joined and extent.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, extent.stop))
        else:
            joined.append(extent)
    return joined
