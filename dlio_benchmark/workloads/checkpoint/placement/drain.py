"""The background copy from scratch to the checkpoint folder: one checkpoint at a time, with all ranks in step.

It does all of the work in that folder, manifests and removals too, so training never waits on the slow tier.
"""

import queue
import threading
from contextlib import closing
from dataclasses import dataclass

from dlio_benchmark.errors import BenchmarkError, Cancelled
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.mpi.background import BackgroundBarrier
from dlio_benchmark.trust.observer import Observer
from dlio_benchmark.workloads.checkpoint.encoding import Tier
from dlio_benchmark.workloads.checkpoint.folder import CheckpointFolder


@dataclass(frozen=True)
class DrainOrder:
    number: int
    sizes: dict[str, int]  # of this rank's files, by key
    asked_at: float


@dataclass(frozen=True)
class Drained:
    watch: Stopwatch  # from when the checkpoint was asked for, until this rank's copy was durable
    copy_started: float
    committed_at: float


class Drain:
    """Its failure is raised on the main thread."""

    def __init__(
        self,
        barrier: BackgroundBarrier,
        scratch: Storage,
        persistent: Tier,
        folder: CheckpointFolder,
        durable: bool,
        observer: Observer,
    ) -> None:
        self.activity = barrier.activity
        self.finished: dict[int, Drained] = {}  # by number, until the caller takes them
        self.finished_count = self._submitted_count = 0
        self._barrier, self._scratch, self._durable = barrier, scratch, durable
        self._observer = observer
        self._folder = folder.worked_by(barrier, persistent.storage)
        self._storage, self._streamer = persistent.storage, persistent.streamer.reporting_to(barrier.activity)
        self._orders: queue.SimpleQueue[DrainOrder | None] = queue.SimpleQueue()
        self._progress = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, order: DrainOrder) -> None:
        with self._progress:
            self._submitted_count += 1
            self._barrier.is_busy = True
        self._orders.put(order)

    def wait_for(self, count: int, timeout: float) -> bool:
        with self._progress:
            return self._progress.wait_for(lambda: self.finished_count >= count, timeout)

    def wait_until_idle(self, timeout: float) -> bool:
        with self._progress:
            return self._progress.wait_for(lambda: not self._barrier.is_busy, timeout)

    def close(self) -> None:
        self._orders.put(None)

    def _work(self) -> None:
        while order := self._orders.get():
            try:
                self._drain(order)
                self._settle(order.number)
            except Cancelled:
                return
            except Exception as error:
                self.activity.fail(self._explained(error, order))
                return

    def _drain(self, order: DrainOrder) -> None:
        self.activity.enter(f"the drain of {self._folder.manifest(order.number).name}")
        self._observer.start()  # before the barrier in `announce`, so that no rank has begun
        self._folder.announce(order.number)
        watch, copy_started = Stopwatch(self._streamer.tuning.threads, order.asked_at), clock()
        for key, size_bytes in order.sizes.items():
            self._copy(key, size_bytes, watch)
        watch.stop()
        self._barrier.barrier()
        self._observer.stop(watch)
        self._folder.commit(order.number)
        with self._progress:
            self.finished[order.number] = Drained(watch, copy_started, clock())
            self.finished_count += 1
            self._progress.notify()

    def _settle(self, number: int) -> None:
        self._folder.apply_keep_limit(number)
        if number == self._folder.versions.count - 1:  # no sooner, or it would hold up the next drain
            for each in range(self._folder.versions.count):
                self._folder.evict(each)
        with self._progress:
            self._barrier.is_busy = self.finished_count < self._submitted_count
            self._progress.notify()

    def _copy(self, key: str, size_bytes: int, watch: Stopwatch) -> None:
        source, target = self._scratch.locate(key), self._storage.locate(key)

        def fill(out: Buffer, offset: int) -> None:
            self.activity.file = source
            reader.read_into(offset, out)
            self.activity.file = target

        self.activity.file = source
        with closing(self._scratch.open(key, size_bytes)) as reader:
            self._streamer.write(self._storage, key, size_bytes, fill, self._durable, watch)

    def _explained(self, error: Exception, order: DrainOrder) -> Exception:
        if not isinstance(error, BenchmarkError):
            return error
        return BenchmarkError(
            f"the drain of {self._folder.manifest(order.number).name} failed: {error.message}", error.file
        )
