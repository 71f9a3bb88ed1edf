"""The life of a bandwidth probe's files, none of which is timed."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import and_, or_

import numpy as np

from dlio_benchmark.errors import CorruptError, InputError, refusing
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.payload import Fill, Recipe
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.storage.oserrors import wrong_length
from dlio_benchmark.io.streaming import Streamer, Tuning, tune
from dlio_benchmark.measure.statscounter import Stopwatch, TimedStep
from dlio_benchmark.ownership.proof import (
    ALL,
    KnownBytes,
    ListedFile,
    ManifestFiles,
    Usage,
    require_absent,
    require_own_manifest,
)
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.bandwidth import pattern as manifests
from dlio_benchmark.workloads.bandwidth.pattern import BandwidthManifest, Pattern

_REMEDY = "Choose another name or folder."


@dataclass(frozen=True)
class WrittenFiles(ManifestFiles):
    name: str
    written: BandwidthManifest

    @classmethod
    def load(cls, storage: Storage, name: str) -> list["WrittenFiles"]:
        written = manifests.load(storage, name)
        return [cls(name, written)] if written else []

    @property
    def manifest_key(self) -> str:
        return manifests.manifest_key(self.name)

    @property
    def is_finished(self) -> bool:
        return bool(self.written.transfers)

    def store_manifest(self, storage: Storage, is_finished: bool, durable: bool) -> None:
        written = self.written if is_finished else replace(self.written, transfers=(), file_bytes=())
        manifests.store(storage, self.name, written, durable)

    def files(self, share: slice = ALL) -> Iterator[ListedFile]:
        pattern = self.written.pattern
        has_holes = set(self.written.transfers) != {pattern.transfers}  # after a crash, or a deadline
        for number in range(pattern.files)[share]:
            content = partial(KnownBytes, partial(self._fill, number), pattern.file_bytes, has_holes)
            yield ListedFile(pattern.key(self.name, number), content)

    def _fill(self, number: int, out: Buffer, offset: int) -> None:
        """Each transfer holds a run of its rank's payload."""
        pattern, done = self.written.pattern, 0
        while done < len(out):
            rank, position = number, offset + done
            if not pattern.file_per_process:
                block, within = divmod(position, pattern.block_bytes)
                segment, rank = divmod(block, pattern.ranks)
                position = segment * pattern.block_bytes + within
            if position >= pattern.rank_bytes:
                out[done:] = 0
                return
            run_bytes = pattern.transfer_bytes if pattern.random else pattern.block_bytes
            piece = out[done:][: run_bytes - position % run_bytes]
            self.written.payload_of(rank).fill(piece, int(pattern.stream_offsets(rank, np.array([position]))[0]))
            done += len(piece)


class BandwidthFiles:
    """Making one claims the name, and finds the manifest of what is there. That and every method is a collective."""

    def __init__(
        self, context: RunContext, storage: Storage, name: str, pattern: Pattern, changes: bool, overwrite: bool = False
    ) -> None:
        """With `overwrite`, a file that is empty, or ours and of the same layout, is written into and not replaced."""
        self._context, self._storage, self._name, self._pattern = context, storage, name, pattern
        self._changes, self._overwrite = changes, overwrite
        scope = f"bandwidth_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
        if changes:
            self._claim = context.claim_for_writing(storage, scope, partial(WrittenFiles.load, storage, name))
        else:
            self._claim = context.claim_for_reading(storage, scope)
        self.is_shared = self._claim.is_shared
        self._stored: list[WrittenFiles] = self._claim.read_once(
            self._load, lambda found: [replace(each, written=each.written.without_ranks()) for each in found]
        )
        # Node-local folders may differ, and the ranks must agree on what they read.
        self.written: BandwidthManifest | None = self._stored[0].written if self._stored else None
        if not self._claim.is_shared:
            self.written = self._from_root(self.written)

    def check_for_writing(self, stage: str, needed_bytes: int, is_kept: bool) -> None:
        if not self._pattern.file_per_process and not self._claim.is_shared:
            raise InputError("one shared file needs a folder that every host sees. Use a file per process (-F).")
        with refusing():
            replaced = self._check()
        needed = Usage(int(self._pattern.file_per_process or self._context.is_root), needed_bytes)
        self._claim.reserve(stage, needed, replaced, "lower the block size or run.scale", is_kept)

    def check_for_reading(self, transfers: int) -> None:
        """For a job that writes nothing. Another tool's files may be read, if they are long enough."""
        old, own, where = self.written, self._pattern, self._storage.locate(self._name)
        if old is None:
            key = own.key(self._name, self._context.rank)
            wanted = own.file_bytes
            if transfers < own.transfers and not own.random:  # a deadline cut its write short
                last = own.positions(self._context.rank, transfers - 1, transfers)
                wanted = int(own.offsets(self._context.rank, last)[0]) + own.transfer_bytes
            with refusing():
                found = self._context.run(lambda: self._storage.size(key))
            if found is None:
                raise InputError(
                    "there is nothing to read. Write it first, and keep it (-w -k).", self._storage.locate(key)
                )
            if found < wanted:
                raise wrong_length(self._storage.locate(key), found, wanted)
            return
        if not old.transfers:
            raise CorruptError("the write of this file was cut off, or is still going. Write it again.", where)
        whole = set(old.transfers) == {old.pattern.transfers}
        fits = not old.pattern.random or old.pattern.transfer_bytes % own.transfer_bytes == 0
        free = {"transfer_bytes": own.transfer_bytes, "random": own.random} if whole and fits else {}
        if replace(old.pattern, **free) != own:  # type: ignore[arg-type]
            changes = [f"{key} was {value}" for key, value in vars(old.pattern).items() if vars(own)[key] != value]
            raise InputError(f"it was written otherwise ({'; '.join(changes)}). Read it as it was written.", where)

    def announce(self, pattern: Pattern, recipe: Recipe, durable: bool) -> BandwidthManifest:
        """Remove the earlier files, and record the new ones as ours before they exist. It returns that record."""
        fresh = BandwidthManifest(pattern, recipe, *self._context.layout_for(self._claim))
        self._check()  # again, as an earlier probe or iteration may have taken long
        had_files = self.written is not None
        if self._overwrite and (old := self.written) and old.pattern == fresh.pattern and self._all_hold(old):
            # The same data again: a file that held two writes' bytes could not be shown to be ours.
            fresh = replace(fresh, recipe=old.recipe)
            finding = "The files were overwritten with the bytes that they held, which some storage need not store."
            self._context.warn("same_data", finding)
        else:
            if self._overwrite and self.written:
                finding = (
                    "-E (bandwidth.overwrite) has no effect: the earlier files had another layout, and were replaced."
                )
                self._context.warn("ignored_key", finding)
            self._remove(durable)
        self._context.group.barrier()
        self._claim.announce(self._note(fresh), durable)
        if had_files and self._looks_up_own_name:  # this host may remember a file that another has just removed
            self._context.run(lambda: self._storage.refresh(fresh.pattern.key(self._name, self._context.rank)))
        return fresh

    def refresh_length(self) -> None:
        """Once every rank has closed a shared file. A host that finished early may remember it as shorter."""
        context = self._context
        if not self._pattern.file_per_process and context.place.container_count > 1:
            if context.leads_host:
                context.run(lambda: self._storage.refresh_length(self._name))
            context.group.barrier()

    def commit(self, transfers: int, durable: bool) -> None:
        group, written = self._context.group, self.written
        assert written
        pattern, key = written.pattern, written.pattern.key(self._name, group.rank)
        size_bytes = pattern.file_bytes
        # Rank 0 cannot tell whether a deadline cut another rank's part of a shared file short.
        may_be_short = transfers < pattern.transfers if pattern.file_per_process else group.is_root
        if may_be_short:
            size_bytes = group.run(lambda: self._storage.size(key) or 0)
        done = group.reduce({group.rank: (transfers, size_bytes)}, or_)
        if group.is_root:
            counts, sizes = zip(*(done[rank] for rank in range(group.size)), strict=True)
            written = replace(written, transfers=counts, file_bytes=sizes[: pattern.files])
        final = self._from_root(written)
        assert final
        self._claim.commit(self._note(final), durable)

    def transfers_of(self, writers: list[int]) -> dict[int, int]:
        """How many each of those ranks wrote."""
        assert self.written
        if len(counts := set(self.written.transfers)) == 1:
            return dict.fromkeys(writers, counts.pop())
        return self._context.group.look_up(writers, self.written.transfers)

    def remove(self) -> None:
        """At the end of the run. If one file is not ours, all are left, with a warning."""
        if foreign := self._claim.first_foreign(self._stored):
            message = f"The files were left in place, as the benchmark cannot show that it wrote {foreign}."
            self._context.warn("foreign_files", message)
        else:
            self._remove(durable=False)

    @property
    def _looks_up_own_name(self) -> bool:
        """One rank on each host does that for a shared file."""
        return self._pattern.file_per_process or self._context.leads_host

    def _from_root(self, written: BandwidthManifest | None) -> BandwidthManifest | None:
        """Rank 0's, which only a folder's owner keeps whole."""
        group = self._context.group
        if group.is_root:
            group.broadcast(written and written.without_ranks() if self.is_shared else written)
            return written
        received: BandwidthManifest | None = group.broadcast(None)
        return received if self._claim.is_folder_owner else received and received.without_ranks()

    def _all_hold(self, old: BandwidthManifest) -> bool:
        """Whether no node-local folder has files of another write than rank 0's."""
        own = (each.written for each in self._stored)
        is_alike = all((each.pattern, each.recipe) == (old.pattern, old.recipe) for each in own)
        return self.is_shared or self._context.group.combine(is_alike, and_)

    def _note(self, written: BandwidthManifest) -> WrittenFiles:
        self.written, self._stored = written, [WrittenFiles(self._name, written)]
        return self._stored[0]

    def _remove(self, durable: bool) -> None:
        self._context.activity.enter("removing the files")
        self._claim.remove(self._stored, durable)
        self.written, self._stored = None, []

    def _load(self) -> list[WrittenFiles]:
        if self._changes:
            require_own_manifest(self._storage, manifests.manifest_key(self._name), _REMEDY)
        return WrittenFiles.load(self._storage, self._name)

    def _check(self) -> Usage:
        """This rank's share of the old files must be ours, and its own name must be free or one of theirs."""
        found = self._claim.check(self._stored, _REMEDY)
        if self._looks_up_own_name:
            self._context.run(self._require_free_name)
        return found

    def _require_free_name(self) -> None:
        rank, key = self._context.rank, self._pattern.key(self._name, self._context.rank)
        status = self._storage.status(key) if self._overwrite else None
        if status and status.is_file and not status.size_bytes:  # made beforehand, to give it its striping
            return
        old = self._stored[0].written.pattern if self._stored else None
        if not old or old.key(self._name, min(rank, old.ranks - 1)) != key:
            require_absent(self._storage, [key], self._context.activity, _REMEDY)


def preparation_tuning(context: RunContext, storage: Storage, pattern: Pattern) -> Tuning:
    streaming = replace(context.settings.streaming, threads=None, chunk_size=None)
    return tune(streaming, storage.traits.for_writing(), context.place.cpus, pattern.rank_bytes)


def preparation_step(
    context: RunContext, storage: Storage, streamer: Streamer, name: str, manifest: BandwidthManifest
) -> TimedStep:
    pattern, rank = manifest.pattern, context.rank
    key, fill = pattern.key(name, rank), manifest.payload_of(rank).fill

    def write_own_file(watch: Stopwatch) -> None:
        streamer.write(storage, key, pattern.rank_bytes, fill, True, watch)

    def write_own_blocks(watch: Stopwatch) -> None:
        context.activity.file = storage.locate(key)
        writer = storage.update(key, streamer.tuning.chunk_bytes)
        context.group.defer(writer.abort)
        for position in range(0, pattern.rank_bytes, pattern.block_bytes):
            start = int(pattern.offsets(rank, np.array([position]))[0])
            shifted = partial(_fill_shifted, fill, position - start)
            streamer.write_range(writer, range(start, start + pattern.block_bytes), shifted, watch)
        writer.commit(True)
        writer.close()

    return write_own_file if pattern.file_per_process else write_own_blocks


def _fill_shifted(fill: Fill, distance: int, out: Buffer, offset: int) -> None:
    fill(out, offset + distance)
