"""Saving checkpoints straight to their folder: making room, the timed write, and the commit."""

from typing import Any

from dlio_benchmark.measure.statscounter import Stopwatch, Tally, TimedStep
from dlio_benchmark.runtime.claim import Claim
from dlio_benchmark.runtime.job import Job
from dlio_benchmark.workloads.checkpoint.contents import RankWriter, Tier
from dlio_benchmark.workloads.checkpoint.figures import save_figures
from dlio_benchmark.workloads.checkpoint.folder import CheckpointFolder
from dlio_benchmark.workloads.checkpoint.plan import Plan
from dlio_benchmark.workloads.checkpoint.record import Record


class Saver:
    """Saves `names` in order. Every method is a collective."""

    def __init__(
        self, job: Job, tier: Tier, claim: Claim, plan: Plan, names: list[str], first_tier: Tier | None = None
    ) -> None:
        self.record = Record(job, "save", tier.streamer.tuning)
        self.plan, self.names = plan, names
        self.folder = CheckpointFolder(job, tier.storage, claim, plan, names)
        self.versions = self.folder.versions
        self._job, self._saved = job, 0
        self._writer = RankWriter(first_tier or tier, job.group.rank, job.settings.checkpoint.fsync)
        self._threads = (first_tier or tier).streamer.tuning.threads
        self.folder.require_space(
            self.versions.space_bytes(plan.bytes_by_rank[job.group.rank]),
            "Free some, or lower run.scale, run.keep_checkpoints or the number of checkpoints.",
        )
        if not job.settings.checkpoint.fsync and tier.storage.traits.client_cache:
            job.warn("fsync_off", "checkpoint.fsync is off, so a write may have counted before it was durable.")

    def clear_earlier(self) -> None:
        self.folder.clear_earlier()

    def pause(self, seconds: float) -> None:
        """The time between two checkpoints, in which a real job computes."""
        self._make_room()
        self._job.pause(seconds)

    def save(self) -> None:
        number = self._saved
        self._make_room()
        watch, tally = self._write(self.folder, self._prepare())
        self.folder.commit(number)
        self.record.add(self._label(number), self.names[number], watch, tally, self._details(number, tally))
        self.folder.evict(number)
        self.folder.retire_before(number)

    def finish(self) -> None:
        """Return once every checkpoint is durable."""

    def _label(self, number: int) -> str:
        return f"save {number + 1} of {len(self.names)}"

    def _make_room(self) -> None:
        """A plain run removes the oldest before it writes the next, so that a big model runs on a small disk."""
        if not self._job.settings.has_strategy:
            self.folder.retire_before(self._saved)

    def _prepare(self) -> TimedStep:
        self._job.group.activity.enter(self._label(self._saved))
        return self._job.group.run(lambda: self._writer.step(self.folder.manifest(self._saved)))

    def _write(self, folder: CheckpointFolder, step: TimedStep) -> tuple[Stopwatch, Tally]:
        job, number, total = self._job, self._saved, self.plan.size_bytes
        if job.settings.incremental.is_on:  # progress counts what is hashed, and then what is written
            total += self.versions.expected_bytes(number, total)
        job.group.activity.enter(self._label(number))
        folder.announce(number)
        self._saved += 1
        return job.timed(self._label(number), total, self._threads, step)

    def _details(self, number: int, written: Tally) -> dict[str, Any]:
        if not self._job.settings.has_strategy:
            return {}
        return save_figures(written, self.plan.size_bytes, self.versions.chain_start(number) == number)
