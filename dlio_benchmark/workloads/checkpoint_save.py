"""Saving checkpoints straight to their folder: making room, the timed write, and the commit."""

from typing import Any

from dlio_benchmark.checkpoint.contents import RankWriter, Tier
from dlio_benchmark.checkpoint.plan import Plan
from dlio_benchmark.checkpoint.versions import Versions
from dlio_benchmark.results import strategy
from dlio_benchmark.statscounter import Stopwatch, Tally
from dlio_benchmark.workloads.checkpoint_record import Record
from dlio_benchmark.workloads.checkpoint_shelf import Shelf
from dlio_benchmark.workloads.job import Job


class Saver:
    """Saves `names` in order. Every method is a collective."""

    def __init__(self, job: Job, tier: Tier, plan: Plan, names: list[str], first_tier: Tier | None = None) -> None:
        self.record = Record(job, "save", tier.streamer.tuning)
        self.plan, self.names = plan, names
        self.versions = Versions(job.settings, len(names))
        self.shelf = Shelf(job, tier.storage, plan, names)
        self._job, self._saved = job, 0
        self._writer = RankWriter(first_tier or tier, job.group.rank, job.settings.checkpoint.fsync)
        self._threads = (first_tier or tier).streamer.tuning.threads
        self.shelf.require_space(
            self.versions.space_bytes(plan.bytes_by_rank[job.group.rank]),
            "Free some, or lower run.scale, run.keep_checkpoints or the number of checkpoints.",
        )
        if not job.settings.checkpoint.fsync and tier.storage.traits.client_cache:
            job.warn("fsync_off", "checkpoint.fsync is off, so a write may have counted before it was durable.")

    def clear_earlier(self) -> None:
        self.shelf.clear_earlier()

    def make_room(self) -> None:
        """Before the next is written, so that a big model runs on a small disk."""
        if not self._job.settings.has_strategy:
            self.shelf.keep_from(self._saved + 1 - self.versions.keep)

    def pause(self, seconds: float) -> None:
        """The time between two checkpoints, in which a real job computes."""
        self._job.pause(seconds)

    def save(self) -> None:
        number = self._saved
        watch, tally = self._write(self.shelf)
        self.shelf.commit(number)
        self.record.add(self._label(number), self.names[number], watch, tally, self._details(number, tally))
        self.shelf.evict(number)
        self.shelf.keep_from(number + 1 - self.versions.keep)

    def catch_up(self) -> bool:
        """Commit what has become durable in the background, and say whether anything had."""
        return False

    def finish(self) -> None:
        """Return once every checkpoint is durable."""

    def _label(self, number: int) -> str:
        return f"save {number + 1} of {len(self.names)}"

    def _write(self, shelf: Shelf) -> tuple[Stopwatch, Tally]:
        job, number, total = self._job, self._saved, self.plan.size_bytes
        stamp = shelf.stamp(number)
        if stamp.link:  # progress counts what is hashed, and then what is written
            total += self.versions.expected_bytes(number, total)
        job.group.activity.enter(self._label(number))
        step = job.group.run(lambda: self._writer.step(stamp))
        shelf.announce(number)
        self._saved += 1
        return job.timed(self._label(number), total, self._threads, step)

    def _details(self, number: int, written: Tally) -> dict[str, Any]:
        if not self._job.settings.has_strategy:
            return {}
        return strategy.save_figures(written, self.plan.size_bytes, self.versions.chain_start(number) == number)
