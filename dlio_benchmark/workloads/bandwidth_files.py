"""The life of a bandwidth probe's files. Only files that a manifest shows to be ours are ever removed."""

import hashlib
from dataclasses import replace
from operator import or_

import numpy as np

from dlio_benchmark.errors import CorruptError, InputError
from dlio_benchmark.probe import pattern as manifests
from dlio_benchmark.probe.pattern import Pattern, Written
from dlio_benchmark.storage.base import Storage
from dlio_benchmark.storage.oserrors import wrong_length
from dlio_benchmark.workloads.claim import Claim, refusing
from dlio_benchmark.workloads.job import Job


class BandwidthFiles:
    """Every method is a collective."""

    def __init__(self, job: Job, storage: Storage, name: str, pattern: Pattern, changes: bool) -> None:
        self._job, self._storage, self._name, self._pattern = job, storage, name, pattern
        lock_name = f".dlio-lock-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
        self.claim = Claim(job, storage, lock_name) if changes else None
        with refusing():
            looks = self.claim.is_keeper if self.claim else job.group.is_root
            self._here = job.group.run(lambda: manifests.load(storage, name)) if looks else None
        self.written: Written | None = job.group.broadcast(self._here)

    def check_for_writing(self, needed_bytes: int) -> None:
        claim, group = self.claim, self._job.group
        assert claim
        if not self._pattern.file_per_process and not claim.is_shared:
            raise InputError("one shared file needs a folder that every host sees. Use a file per process (-F).")
        with refusing():
            replaced_bytes = group.run(self._earlier_bytes) if claim.is_keeper else 0
        claim.require_space(needed_bytes, replaced_bytes, "Free some, or lower the block size or run.scale.")

    def check_for_reading(self) -> None:
        """For a job that writes nothing. Another tool's files may be read, if they are long enough."""
        old, own, where = self.written, self._pattern, self._storage.locate(self._name)
        if old is None:
            key = own.key(self._name, self._job.group.rank)
            wanted = own.rank_bytes * (1 if own.file_per_process else own.ranks)
            with refusing():
                found = self._job.group.run(lambda: self._storage.size(key))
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

    def announce(self, fresh: Written, durable: bool) -> None:
        """Remove the earlier files, and record the new ones as ours before they exist."""
        assert self.claim
        self.remove()
        self.written = self._here = fresh
        self.claim.as_keeper(lambda: manifests.store(self._storage, self._name, fresh, durable))

    def commit(self, transfers: int, durable: bool) -> None:
        group, written = self._job.group, self.written
        assert self.claim and written
        pattern, key = written.pattern, written.pattern.key(self._name, group.rank)
        has_file = pattern.file_per_process or group.is_root
        own = transfers, group.run(lambda: self._storage.size(key) or 0) if has_file else 0
        done = group.combine({group.rank: own}, or_)
        counts, sizes = zip(*(done[rank] for rank in range(group.size)), strict=True)
        final = self.written = self._here = replace(
            written, transfers=counts, file_bytes=sizes[: len(pattern.keys(""))]
        )
        self.claim.as_keeper(lambda: manifests.store(self._storage, self._name, final, durable))

    def remove(self) -> None:
        assert self.claim
        group, storage, old = self._job.group, self._storage, self._here

        def remove_files(keys: list[str]) -> None:
            for key in keys:
                group.activity.file = storage.locate(key)
                storage.remove(key)
                group.activity.advance()

        def remove_the_rest() -> None:
            if old:
                remove_files(old.pattern.keys(self._name))
                storage.remove(manifests.manifest_key(self._name))

        group.activity.enter("removing the files")
        if old and old.recipe.seed.startswith(self._job.run_id) and old.pattern.file_per_process:
            group.run(lambda: remove_files([old.pattern.key(self._name, group.rank)]))  # in parallel, where we can
        group.barrier()
        self.claim.as_keeper(remove_the_rest)
        self.written = self._here = None

    def check_unchanged(self) -> None:
        """Before a read-only job removes the files."""
        if self.claim and self.claim.is_keeper:
            self._job.group.run(self._earlier_bytes)

    def _earlier_bytes(self) -> int:
        old = self._here
        ours = dict.fromkeys(old.pattern.keys(self._name)) if old else {}
        if old and old.file_bytes:
            ours = dict(zip(ours, old.file_bytes, strict=True))
        total = 0
        for key in {*ours, *self._pattern.keys(self._name)}:
            size = self._storage.size(key)
            if size is not None and not (key in ours and ours[key] in (None, size) and self._starts_as_written(key)):
                message = "the benchmark did not leave this file so, and will not touch it. Choose another name."
                raise InputError(message, self._storage.locate(key))
            total += size or 0
            self._job.group.activity.advance()
        return total

    def _starts_as_written(self, key: str) -> bool:
        """A manifest can outlive its files, and another program can then make one of the same name and size."""
        assert self._here
        pattern, found = self._here.pattern, self._storage.get(key, min(16, self._here.pattern.transfer_bytes)) or b""
        rank = int(key.rpartition(".")[2]) if pattern.file_per_process else 0
        wanted = np.empty(len(found), np.uint8)
        self._here.payload_of(rank).fill(wanted, int(pattern.stream_offsets(rank, np.zeros(1, np.int64))[0]))
        may_be_a_hole = set(self._here.transfers) != {pattern.transfers}
        return found == wanted.tobytes() or (may_be_a_hole and not any(found))
