"""Checkpoints go straight to their folder, and training waits until they are durable there."""

from dlio_benchmark.trust.other_host import Tail
from dlio_benchmark.workloads.checkpoint.placement.base import Placement


class Untiered(Placement):
    @property
    def name(self) -> str:
        return ""

    def prepare(self) -> None:
        storage = self._context.open_storage(self._context.settings.checkpoint.checkpoint_folder)
        if claim := self._open_persistent(storage):
            self._prepare_saves(claim, self.persistent)

    def pause(self, seconds: float) -> None:
        self._make_room()  # first, so that the storage can settle in the pause
        super().pause(seconds)

    def save(self) -> None:
        number = self._saved
        self._make_room()
        watch, tally = self._timed_write(self.folder, self._next_step(), self._observer)
        self._confirm_on_other_hosts(number)
        self.folder.commit(number)
        self.record.add(self._label(number), self._new_span(number, tally, tally), watch, tally)
        self.folder.evict(number)
        self.folder.apply_keep_limit(number)

    def _confirm_on_other_hosts(self, number: int) -> None:
        if self.is_shared and not self._unsynced:
            manifest = self.folder.manifest(number)
            held = self.other_hosts.confirm_writes(
                lambda rank: map(Tail, self.encoding.own_keys(manifest, rank)),
                self.plan.size_bytes / self.plan.file_count,
            )
            self.record.note_other_host(held)

    def _make_room(self) -> None:
        if self.versions.removes_before_writing:
            self.folder.apply_keep_limit(self._saved)
