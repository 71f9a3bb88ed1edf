"""One rank's background copy from scratch to the checkpoint folder, a checkpoint at a time and in order."""

import queue
import threading
from contextlib import closing
from dataclasses import dataclass

from dlio_benchmark.activity import Activity, SideActivity
from dlio_benchmark.checkpoint.contents import Tier
from dlio_benchmark.clock import clock
from dlio_benchmark.errors import BenchmarkError, Cancelled
from dlio_benchmark.statscounter import Stopwatch
from dlio_benchmark.storage.base import Storage


@dataclass(frozen=True)
class Drained:
    watch: Stopwatch  # from when the checkpoint was asked for
    copy_started: float


class Drain:
    """Its thread never calls MPI. Its failure is raised on the main thread."""

    def __init__(self, scratch: Storage, persistent: Tier, activity: Activity, durable: bool) -> None:
        self.activity = SideActivity(activity)
        self.finished: dict[int, Drained] = {}  # by number, until the caller takes them
        self.finished_count = 0
        self._scratch, self._storage, self._durable = scratch, persistent.storage, durable
        self._streamer = persistent.streamer.reporting_to(self.activity)
        self._waiting: queue.SimpleQueue[tuple[str, list[str], float] | None] = queue.SimpleQueue()
        self._progress = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, name: str, keys: list[str], asked_at: float) -> None:
        self._waiting.put((name, keys, asked_at))

    def wait_for(self, count: int, timeout: float) -> bool:
        with self._progress:
            return self._progress.wait_for(lambda: self.finished_count >= count, timeout)

    def close(self) -> None:
        self._waiting.put(None)

    def _work(self) -> None:
        try:
            while checkpoint := self._waiting.get():
                self.finished[self.finished_count] = self._copy_all(*checkpoint)
                with self._progress:
                    self.finished_count += 1
                    self._progress.notify()
        except Cancelled:
            pass
        except Exception as error:
            self.activity.fail(error)

    def _copy_all(self, name: str, keys: list[str], asked_at: float) -> Drained:
        drained = Drained(Stopwatch(self._streamer.tuning.threads, asked_at), clock())
        try:
            for key in keys:
                self._copy(key, drained.watch)
        except BenchmarkError as error:
            raise BenchmarkError(f"the drain of {name} failed: {error.message}", error.file) from None
        drained.watch.stop()
        return drained

    def _copy(self, key: str, watch: Stopwatch) -> None:
        with closing(self._scratch.open(key)) as reader:
            self._streamer.write(
                self._storage, key, reader.size_bytes, lambda out, at: reader.read_into(at, out), self._durable, watch
            )
