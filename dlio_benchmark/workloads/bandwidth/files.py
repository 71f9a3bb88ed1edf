"""The life of a bandwidth probe's files. Only files that a manifest shows to be ours are ever removed."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from operator import or_

from dlio_benchmark.errors import CorruptError, InputError
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.storage.oserrors import wrong_length
from dlio_benchmark.runtime.checks import refusing
from dlio_benchmark.runtime.claim import Claim, take_claim
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.runtime.ownership.proof import (
    Coverage,
    Examiner,
    NotOurs,
    remove_manifest,
    require_absent,
    require_own_manifest,
)
from dlio_benchmark.runtime.ownership.uploads import abort_own_uploads
from dlio_benchmark.workloads.bandwidth import pattern as manifests
from dlio_benchmark.workloads.bandwidth.coverage import bandwidth_coverage
from dlio_benchmark.workloads.bandwidth.pattern import BandwidthManifest, Pattern

_REMEDY = "Choose another name or folder."


class BandwidthFiles:
    """Every public method is a collective."""

    def __init__(
        self, context: RunContext, storage: Storage, name: str, pattern: Pattern, overwrite: bool = False
    ) -> None:
        """With `overwrite`, a file that is empty, or ours and of the same layout, is written into and not replaced."""
        self._context, self._storage, self._name, self._pattern = context, storage, name, pattern
        self._overwrite = overwrite
        self.claim: Claim | None = None
        self.written: BandwidthManifest | None = None

    def prepare(self, changes_files: bool) -> None:
        """Find the manifest of what is there. A job that will write or remove files claims their name first."""
        if changes_files:
            lock_name = f".dlio-lock-{hashlib.sha256(self._name.encode(errors='replace')).hexdigest()[:8]}"
            self.claim = take_claim(self._context, self._storage, self._earlier, lock_name)
        with refusing():
            self.written = self._context.group.from_root(self._load)

    def check_for_writing(self, needed_bytes: int) -> None:
        claim, group = self.claim, self._context.group
        assert claim
        if not self._pattern.file_per_process and not claim.is_shared:
            raise InputError("one shared file needs a folder that every host sees. Use a file per process (-F).")
        with refusing():
            replaced_bytes = sum(group.run(self._old_files).values())
            group.run(self._require_free_names)
        claim.require_space(needed_bytes, replaced_bytes, "Free some, or lower the block size or run.scale.")

    def check_for_reading(self, transfers: int) -> None:
        """For a job that writes nothing. Another tool's files may be read, if they are long enough."""
        old, own, where = self.written, self._pattern, self._storage.locate(self._name)
        if old is None:
            key = own.key(self._name, self._context.rank)
            wanted = own.rank_bytes * (1 if own.file_per_process else own.ranks)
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

    def announce(self, fresh: BandwidthManifest, durable: bool) -> BandwidthManifest:
        """Remove the earlier files, and record the new ones as ours before they exist. It returns that record."""
        assert self.claim
        group = self._context.group
        old_files = group.run(self._old_files)  # again, as an earlier probe or iteration may have taken long
        group.run(self._require_free_names)
        group.barrier()
        if self._overwrite and (old := self.written) and old.pattern == fresh.pattern:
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
            self._remove(old_files)
        self.written = fresh
        self.claim.as_folder_owner(lambda: manifests.store(self._storage, self._name, fresh, durable))
        group.run(lambda: self._storage.refresh(fresh.pattern.key(self._name, group.rank)))
        return fresh

    def commit(self, transfers: int, durable: bool) -> None:
        group, written = self._context.group, self.written
        assert self.claim and written
        pattern, key = written.pattern, written.pattern.key(self._name, group.rank)
        has_file = pattern.file_per_process or group.is_root
        own = transfers, group.run(lambda: self._storage.size(key) or 0) if has_file else 0
        done = group.combine({group.rank: own}, or_)
        counts, sizes = zip(*(done[rank] for rank in range(group.size)), strict=True)
        final = self.written = replace(written, transfers=counts, file_bytes=sizes[: len(pattern.keys(""))])
        self.claim.as_folder_owner(lambda: manifests.store(self._storage, self._name, final, durable))

    def remove(self) -> None:
        """At the end of the run. If one file is not ours, all are left, with a warning."""
        group, files, stranger = self._context.group, dict[str, int](), ""
        try:
            files = group.run(self._old_files)
        except NotOurs as error:
            stranger = error.file or ""
        if stranger := group.combine(stranger, max):
            message = f"The files were left in place, as the benchmark cannot show that it wrote {stranger}."
            self._context.warn("foreign_files", message)
        else:
            self._remove(files)

    def _remove(self, files: dict[str, int]) -> None:
        assert self.claim
        group, storage = self._context.group, self._storage

        def remove_files() -> None:
            for key in files:
                group.activity.file = storage.locate(key)
                storage.remove(key)
                group.activity.advance()

        def forget() -> None:
            for coverage in self._earlier():
                abort_own_uploads(storage, coverage)
            remove_manifest(storage, manifests.manifest_key(self._name))

        group.activity.enter("removing the files")
        self.claim.confirm()
        group.run(remove_files)
        group.barrier()
        self.claim.as_folder_owner(forget)
        self.written = None

    def _load(self) -> BandwidthManifest | None:
        if self.claim:
            require_own_manifest(self._storage, manifests.manifest_key(self._name), _REMEDY)
        return manifests.load(self._storage, self._name)

    def _earlier(self) -> Iterator[Coverage]:
        if old := self._load():
            yield bandwidth_coverage(self._name, old)

    def _old_files(self) -> dict[str, int]:
        """The sizes of this rank's share of the files that the stored manifest covers. Each must be ours."""
        assert self.claim
        sizes = {}
        for coverage in self._earlier():
            examiner = Examiner(self._storage, coverage, self._context.activity)
            for file, status in examiner.present(coverage.files(self.claim.share)):
                if not examiner.is_ours(file, status):
                    raise NotOurs(self._storage.locate(file.key), _REMEDY)
                sizes[file.key] = status.size_bytes
        return sizes

    def _require_free_names(self) -> None:
        """This rank's file may exist only if the stored manifest covers it."""
        key, old = self._pattern.key(self._name, self._context.rank), self._load()
        status = self._storage.status(key) if self._overwrite else None
        if status and status.is_file and not status.size_bytes:  # made beforehand, to give it its striping
            return
        if not old or key not in old.pattern.keys(self._name):
            require_absent(self._storage, [key], self._context.activity, _REMEDY)
