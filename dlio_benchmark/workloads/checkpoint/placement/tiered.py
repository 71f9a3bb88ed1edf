"""Saving checkpoints through scratch: the write that blocks training, and the account of each drain."""

from functools import partial
from operator import add

from dlio_benchmark.io.storage.base import true_location
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.statscounter import Stopwatch, Tally
from dlio_benchmark.runtime.claim import Claim
from dlio_benchmark.runtime.job import PAUSE, Job
from dlio_benchmark.units import format_seconds, format_size
from dlio_benchmark.workloads.checkpoint.contents import Tier
from dlio_benchmark.workloads.checkpoint.figures import Delay, drain_figures
from dlio_benchmark.workloads.checkpoint.folder import CheckpointFolder
from dlio_benchmark.workloads.checkpoint.placement.direct import Saver
from dlio_benchmark.workloads.checkpoint.placement.drain import Drain, Order
from dlio_benchmark.workloads.checkpoint.plan import Plan

_POLL_SECONDS = 0.05


class TieredSaver(Saver):
    def __init__(
        self, job: Job, persistent: Tier, scratch: Tier, claims: list[Claim], plan: Plan, names: list[str]
    ) -> None:
        """`claims` are those of the two tiers, in that order."""
        super().__init__(job, persistent, claims[0], plan, names, scratch)
        self._settings = job.settings.tiering
        target = job.group.run(partial(true_location, persistent.storage))
        self._scratch = CheckpointFolder(job, scratch.storage, claims[1], plan, names, drains_to=target)
        self._scratch.require_space(
            self.versions.scratch_bytes(plan.bytes_by_rank[job.group.rank]),
            "Free some, or lower run.scale or tiering.scratch_versions.",
        )
        side, durable = job.group.open_background_barrier(), job.settings.checkpoint.fsync
        # Opened again, so that the signs of life within its calls go to the drain's account.
        storage = job.open_storage(job.settings.checkpoint.checkpoint_folder, activity=side.activity)
        storage.adapt(claims[0].abilities)
        self._drain = Drain(side, scratch.storage, Tier(storage, persistent.streamer), self.folder, durable)
        job.group.defer(self._drain.close)
        self._backlog: list[tuple[Tally, Delay]] = []  # whole in scratch, and not yet known to be drained
        self._submitted_bytes = 0  # by this rank
        # When the last save let training go on, and when the pause after it ended. Rank 0's clock decides.
        self._released_at = 0.0
        self._due_at: float | None = None

    @property
    def _drained(self) -> int:
        return self._saved - len(self._backlog)

    def clear_earlier(self) -> None:
        self._scratch.clear_earlier()
        super().clear_earlier()

    def pause(self, seconds: float) -> None:
        """Scratch is cleared within the pause. Beyond it that blocks, as the drain gains by the time."""
        if self._settings.mode == "sync" or not self._saved:
            super().pause(seconds)
            return
        group, self._due_at = self._job.group, self._released_at + seconds
        self._clear_scratch()
        while (left := group.broadcast(self._due_at - clock())) > 0:
            group.activity.enter(PAUSE)
            group.sleep(min(left, _POLL_SECONDS) if self._backlog else left)
            self._catch_up()

    def save(self) -> None:
        job, number, blocks = self._job, self._saved, self._settings.mode == "sync"
        began = clock()
        step = self._prepare()
        asked_at, self._due_at = (self._due_at or began) + clock() - began, None  # a real state changes by itself
        self._catch_up()
        backlog = len(self._backlog), sum(written.size_bytes for written, _ in self._backlog)
        drain_wait_seconds = self._wait_until(number + 1 - self._settings.scratch_versions)
        self._clear_scratch()
        watch, written = self._write(self._scratch, step)
        wait_seconds = job.group.broadcast(0.0 if blocks else max(0.0, watch.started - asked_at))
        self._scratch.commit(number)
        self._submit(number, watch, watch.started - wait_seconds)
        self._released_at = clock()
        blocked_seconds = wait_seconds + max(written.seconds, self._released_at - watch.started)
        self._backlog.append((written, Delay(blocked_seconds, wait_seconds, drain_wait_seconds, *backlog)))
        if blocks:
            self.finish()
        else:
            job.say(f"{self._label(number)}: in scratch, blocked for {format_seconds(blocked_seconds)}")

    def finish(self) -> None:
        self._wait_until(self._saved)
        group, side = self._job.group, self._drain.activity
        with side.awaited():
            group.wait_for_own(self._drain.wait_until_idle)
        group.barrier()
        group.activity.retries, side.retries = group.activity.retries + side.retries, 0

    def _submit(self, number: int, watch: Stopwatch, asked_at: float) -> None:
        manifest, rank = self.folder.manifest(number), self._job.group.rank
        size_bytes = watch.settled_bytes()
        sizes = {f"{manifest.name}/{name}": size for name, size in self.plan.files_of(rank)}
        self._drain.submit(
            Order(number, dict.fromkeys(manifest.own_keys(rank), size_bytes) if manifest.link else sizes, asked_at)
        )
        self._submitted_bytes += size_bytes

    def _clear_scratch(self) -> None:
        """Make room for the next checkpoint. What is not yet drained stays."""
        upcoming = min(self._saved, len(self.names) - 1)
        self._scratch.keep_from(min(upcoming + 1 - self._settings.scratch_versions, self._drained))

    def _catch_up(self) -> None:
        everywhere = self._job.group.combine(self._drain.finished_count, min) if self._backlog else 0
        while self._drained < everywhere:
            self._note_drained()

    def _wait_until(self, count: int) -> float:
        """Until that many checkpoints are drained. Returns the time spent waiting for that."""
        job, drain, seconds = self._job, self._drain, 0.0
        while self._drained < count:
            began = clock()
            job.group.activity.enter(phase := f"the drain of {self._label(self._drained)}")
            job.start_progress(phase, job.group.combine(self._submitted_bytes - drain.activity.done, add), format_size)
            with drain.activity.awaited():
                job.group.wait_for_own(partial(drain.wait_for, self._drained + 1))
            job.group.barrier()
            job.progress.stop()
            seconds += clock() - began
            self._note_drained()
        return seconds

    def _note_drained(self) -> None:
        """The oldest of the backlog, which every rank has finished."""
        job, number = self._job, self._drained
        drained, (written, delay) = self._drain.finished.pop(number), self._backlog.pop(0)
        durable = job.tally(drained.watch).lasting(drained.committed_at - drained.watch.started)
        copied = job.tally(drained.watch.since(drained.copy_started))
        details = self._details(number, written) | drain_figures(copied, durable, delay, self._settings.mode)
        self.record.add(f"{self._label(number)}, until durable", self.names[number], drained.watch, durable, details)
        self._clear_scratch()
