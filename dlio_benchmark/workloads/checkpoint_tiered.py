"""Saving checkpoints through scratch: the write that blocks training, the drain, and the commit in each tier."""

from dataclasses import dataclass
from functools import partial
from operator import add

from dlio_benchmark.checkpoint.contents import Tier
from dlio_benchmark.checkpoint.drain import Drain
from dlio_benchmark.checkpoint.plan import Plan
from dlio_benchmark.clock import clock
from dlio_benchmark.results import strategy
from dlio_benchmark.statscounter import Tally
from dlio_benchmark.units import format_seconds, format_size
from dlio_benchmark.workloads.checkpoint_save import Saver
from dlio_benchmark.workloads.checkpoint_shelf import Shelf
from dlio_benchmark.workloads.job import PAUSE, Job

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class _Undrained:
    """A checkpoint that is whole in scratch, as rank 0 saw it."""

    written: Tally
    delay: strategy.Delay


class TieredSaver(Saver):
    """The drains run by themselves. Ranks compare notes, and commit, whenever the main threads are together."""

    def __init__(self, job: Job, persistent: Tier, scratch: Tier, plan: Plan, names: list[str]) -> None:
        super().__init__(job, persistent, plan, names, scratch)
        self._settings = job.settings.tiering
        self._scratch = Shelf(job, scratch.storage, plan, names)
        self._scratch.require_space(
            self.versions.scratch_bytes(plan.bytes_by_rank[job.group.rank]),
            "Free some, or lower run.scale or tiering.scratch_versions.",
        )
        self._drain = Drain(scratch.storage, persistent, job.group.activity, job.settings.checkpoint.fsync)
        job.group.defer(self._drain.close)
        self._backlog: list[_Undrained] = []
        self._submitted_bytes = 0  # by this rank
        # On rank 0's clock: when the last save let training go on, and when the pause after it ended.
        self._released_at = 0.0
        self._due_at: float | None = None

    @property
    def _committed(self) -> int:
        return self._saved - len(self._backlog)

    def clear_earlier(self) -> None:
        self._scratch.clear_earlier()
        super().clear_earlier()

    def make_room(self) -> None:
        """In scratch, for the next checkpoint. What is not yet drained stays."""
        upcoming = min(self._saved, len(self.names) - 1)
        self._scratch.keep_from(min(upcoming + 1 - self._settings.scratch_versions, self._committed))

    def pause(self, seconds: float) -> None:
        """Commits and removals happen within the pause. Beyond it they block, as the drain gains by that time."""
        if self._settings.mode == "sync" or not self._saved:
            super().pause(seconds)
            return
        group, self._due_at = self._job.group, self._released_at + seconds
        while (left := group.broadcast(self._due_at - clock())) > 0:
            group.activity.enter(PAUSE)
            group.sleep(min(left, _POLL_SECONDS) if self._backlog else left)
            self.catch_up()

    def save(self) -> None:
        job, number, blocks = self._job, self._saved, self._settings.mode == "sync"
        asked_at, self._due_at = self._due_at or clock(), None
        self.catch_up()
        backlog = len(self._backlog), sum(each.written.size_bytes for each in self._backlog)
        drain_wait_seconds = self._wait_until(number + 1 - self._settings.scratch_versions)
        watch, written = self._write(self._scratch)
        wait_seconds = job.group.broadcast(0.0 if blocks else max(0.0, watch.started - asked_at))
        self._released_at = watch.started + written.seconds
        self._backlog.append(_Undrained(written, strategy.Delay(wait_seconds, drain_wait_seconds, *backlog)))
        self._submitted_bytes += sum(meter.size_bytes for meter in watch.meters)
        self._scratch.commit(number)
        self.shelf.announce(number)
        keys = self.shelf.stamp(number).own_keys(job.group.rank)
        self._drain.submit(self.names[number], keys, watch.started - wait_seconds)
        if blocks:
            self._wait_until(self._saved)
        else:
            job.say(f"{self._label(number)}: in scratch, blocked for {format_seconds(wait_seconds + written.seconds)}")

    def catch_up(self) -> bool:
        everywhere = self._job.group.combine(self._drain.finished_count, min) if self._backlog else 0
        drained = range(self._committed, everywhere)
        for _ in drained:
            self._commit()
        return bool(drained)

    def finish(self) -> None:
        self._wait_until(self._saved)
        for number in range(self._saved):
            self.shelf.evict(number)

    def _wait_until(self, count: int) -> float:
        """Until that many checkpoints are durable. Returns the time that took."""
        job, drain, began = self._job, self._drain, clock()
        if self._committed >= count:
            return 0.0
        while self._committed < count:
            job.group.activity.enter(phase := f"the drain of {self._label(self._committed)}")
            left_bytes = job.group.combine(self._submitted_bytes - drain.activity.done, add)
            job.start_progress(phase, left_bytes, format_size)
            with drain.activity.awaited():
                job.group.wait_for_own(partial(drain.wait_for, self._committed + 1))
            job.group.barrier()
            job.progress.stop()
            self._commit()
        return clock() - began

    def _commit(self) -> None:
        """The oldest of the backlog, which every rank has drained."""
        job, number = self._job, self._committed
        phase, drained = job.group.activity.phase, self._drain.finished.pop(number)
        job.group.activity.enter(f"the drain of {self._label(number)}")
        self.shelf.commit(number)
        durable = job.tally(drained.watch)
        copied = job.tally(drained.watch.since(drained.copy_started))
        undrained = self._backlog.pop(0)
        details = self._details(number, undrained.written)
        details |= strategy.drain_figures(undrained.written, copied, durable, undrained.delay, self._settings.mode)
        self.record.add(f"{self._label(number)}, until durable", self.names[number], drained.watch, durable, details)
        self.shelf.keep_from(number + 1 - self.versions.keep)
        self.make_room()
        job.group.activity.enter(phase)
