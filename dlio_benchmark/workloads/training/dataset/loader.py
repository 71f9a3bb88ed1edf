"""Reader threads that keep a bounded number of samples ready. It stands in for PyTorch's and TensorFlow's loaders.

Samples are read, checked and counted, but neither decoded nor kept, so a rank's memory is one buffer for
each thread. A batch is any `batch_size` samples, in the order in which they arrive.
"""

import random
import threading
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.training import ReaderSettings
from dlio_benchmark.errors import Cancelled
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.payload import Payload, Recipe
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.measure.clock import clock, sleep
from dlio_benchmark.measure.statscounter import Meter
from dlio_benchmark.permutation import Permutation
from dlio_benchmark.workloads.training.dataset.formats import DataFormat, SampleSelection
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Source

_PLANNED_FILES = 4096


@dataclass(frozen=True)
class Share:
    """One rank's samples in one pass: a stretch of all the samples, with the files in shuffled order."""

    split: Split
    samples: range
    file_seed: str | None
    sample_seed: str | None

    def files(self) -> Iterator[tuple[int, range]]:
        """Each file's index, and which of its samples belong to this share."""
        each, start, stop = self.split.settings.num_samples_per_file, self.samples.start, self.samples.stop
        order = Permutation(self.split.files, self.file_seed) if self.file_seed else None
        end = -(-stop // each)
        for first in range(start // each, end, _PLANNED_FILES):
            places = np.arange(first, min(first + _PLANNED_FILES, end))
            for place, index in zip(places.tolist(), (order.apply(places) if order else places).tolist(), strict=True):
                yield index, range(max(start - place * each, 0), min(stop - place * each, each))


@dataclass(frozen=True)
class Dataset:
    storage: Storage | None  # None for synthetic data, which is never opened
    format: DataFormat
    check: bool  # whether the content is to be checked
    ours: bool  # whether a manifest says that the benchmark generated it
    recipe: Recipe | None = None  # if every file is known to have been made from it
    is_reducible: bool = False
    is_compressed: bool = False


class Loader:
    """One pass over one share."""

    def __init__(
        self,
        dataset: Dataset,
        share: Share,
        options: ReaderSettings,
        batch: int,
        buffers: list[Buffer],
        activity: Activity,
    ) -> None:
        self.busy_seconds = [0.0] * len(buffers)  # not waiting for room
        self.distinct_bytes = [0] * len(buffers)  # without those read twice, or by another rank too
        self.samples_read = 0
        self._dataset, self._share, self._batch = dataset, share, batch
        self._buffers, self._activity = buffers, activity
        self._preprocess = options.preprocess_time.with_spread(options.preprocess_time_stdev)
        # With no reader threads, nothing is read until a step asks for it.
        self._ahead = batch * max(options.prefetch_size, len(buffers)) if options.read_threads else 0
        self._files, self._files_lock = enumerate(share.files()), threading.Lock()
        self._lock = threading.Lock()
        self._has_room, self._has_batch = threading.Condition(self._lock), threading.Condition(self._lock)
        self._ready, self._wanted = 0, False
        self._error: BaseException | None = None
        self._threads: list[threading.Thread] = []
        self._released = False

    def start(self, meters: list[Meter], evicted_files: int) -> None:
        """Files past the first `evicted_files` are dropped from the cache as they are opened."""
        for number, meter in enumerate(meters):
            self._threads.append(threading.Thread(target=self._work, args=(number, meter, evicted_files), daemon=True))
            self._threads[-1].start()

    def take_batch(self, timeout: float) -> bool:
        with self._lock:
            if self._ready < self._batch and not self._error:
                self._wanted = True
                self._has_room.notify_all()
                self._has_batch.wait(timeout)
            if self._error:
                raise self._error
            if self._ready < self._batch:
                return False
            self._ready, self._wanted = self._ready - self._batch, False
            if self._ready < self._ahead:
                self._has_room.notify(self._batch)
            return True

    def finished(self, timeout: float) -> bool:
        """After the last batch: let the threads end, and raise what one of them may still have met."""
        with self._lock:
            self._released = True
            self._has_room.notify_all()
        for thread in self._threads:
            thread.join(timeout)
            if thread.is_alive():
                return False
        if self._error:
            raise self._error
        return True

    def _work(self, thread: int, meter: Meter, evicted_files: int) -> None:
        generator, resumed = random.Random(), clock()

        def deliver(count: int) -> None:
            nonlocal resumed
            if self._preprocess and count:
                sleep(sum(self._preprocess.draw(generator) for _ in range(count)))
            self.busy_seconds[thread] += clock() - resumed
            self._activity.advance()
            self._add_and_wait(count)
            resumed = clock()

        try:
            deliver(0)
            for number, (index, samples) in iter(self._next_file, None):
                share, dataset = self._share, self._dataset
                if not dataset.storage:
                    deliver(len(samples))
                    continue
                key, storage = share.split.key(index), dataset.storage
                path = self._activity.file = storage.locate(key)
                seed = share.sample_seed and f"{share.sample_seed}/{index}"
                payload = Payload(dataset.recipe, key) if dataset.recipe and dataset.check else None
                with closing(storage.open(key, cold=number >= evicted_files)) as reader:
                    buffer, alignment = self._buffers[thread], storage.traits.alignment
                    source = Source(reader, path, buffer, alignment, meter, self._activity, payload)
                    reading = SampleSelection(share.split, samples, deliver, dataset.check, dataset.ours, seed)
                    dataset.format.read(source, reading)
                own_bytes = source.size_bytes * len(samples) // share.split.settings.num_samples_per_file
                self.distinct_bytes[thread] += min(source.loaded_bytes, own_bytes)
        except BaseException as error:
            with self._lock:
                self._error = self._error or error
                self._has_batch.notify()
                self._has_room.notify_all()

    def _next_file(self) -> tuple[int, tuple[int, range]] | None:
        with self._files_lock:
            return next(self._files, None)

    def _has_enough(self) -> bool:
        return self._ready >= self._ahead and (not self._wanted or self._ready >= self._batch)

    def _add_and_wait(self, count: int) -> None:
        with self._lock:
            self._ready += count
            self.samples_read += count
            if self._wanted and self._ready >= self._batch:
                self._has_batch.notify()
            while self._has_enough() and not (self._released or self._error):
                with self._activity.idle():
                    self._has_room.wait()
            if self._error:
                raise Cancelled
