"""The metadata probe's loops: one operation on all of one rank's items."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import MetadataSettings
from dlio_benchmark.errors import CorruptError
from dlio_benchmark.io import buffers
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.storage.directory import Directory
from dlio_benchmark.io.streaming import wrong_data
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.statscounter import Meter
from dlio_benchmark.permutation import Permutation
from dlio_benchmark.units import KIB
from dlio_benchmark.workloads.metadata.tree import TreeManifest, item_names
from dlio_benchmark.workloads.stonewall import BatchSize, WorkRange

_BATCH_BYTES = 512 * KIB
_MOST_CALLS = 512

# Gives the time at which the calls began, and the time at which each ended.
_Act = Callable[[Directory, list[bytes], range], tuple[float, list[float]]]


_ALL = WorkRange()


class Items:
    def __init__(
        self, storage: Storage, root: str, manifest: TreeManifest, options: MetadataSettings, activity: Activity
    ) -> None:
        self._storage, self._root, self._activity = storage, root, activity
        self._manifest, self._options = manifest, options
        self._shape, self._size_bytes = manifest.shape, manifest.shape.write_bytes
        self._most = min(max(1, _BATCH_BYTES // max(1, self._size_bytes)), _MOST_CALLS)
        self._buffer, self._wanted = buffers.allocate(2, max(1, self._most * self._size_bytes))
        self._rows = self._buffer[: self._most * self._size_bytes].reshape(self._most, self._size_bytes)
        self._contents = [row.data for row in self._rows]
        self._targets = [row[: options.read_size].data for row in self._rows]

    def create(self, kind: str, iteration: int, rank: int, meter: Meter, work: WorkRange = _ALL) -> int:
        """It returns the number of the item after the last that it made. Less than all `work` needs one folder."""
        payload = self._manifest.payload_of(iteration, rank)

        def write(directory: Directory, names: list[bytes], numbers: range) -> tuple[float, list[float]]:
            if self._size_bytes:
                payload.fill(self._buffer[: len(names) * self._size_bytes], numbers.start * self._size_bytes)
            return clock(), directory.create_files(names, self._contents, self._options.fsync)

        act = write if kind == "file" else _plain(Directory.make_directories)
        return self._for_all(kind, iteration, rank, meter, act, work)

    def stat(self, kind: str, iteration: int, rank: int, meter: Meter) -> None:
        each = self._shape.items_per_folder
        order = Permutation(each, f"{iteration}/{rank}")

        def stat_shuffled(directory: Directory, _: list[bytes], numbers: range) -> tuple[float, list[float]]:
            base = numbers.start - numbers.start % each
            shuffled = base + order.apply(np.arange(numbers.start - base, numbers.stop - base))
            names = item_names(kind, rank, shuffled.tolist())
            return clock(), directory.stat(names)

        self._for_all(
            kind, iteration, rank, meter, stat_shuffled if self._options.random_stat else _plain(Directory.stat)
        )

    def remove(self, kind: str, iteration: int, rank: int, meter: Meter) -> None:
        call = Directory.remove_files if kind == "file" else Directory.remove_directories
        self._for_all(kind, iteration, rank, meter, _plain(call))

    def read(self, iteration: int, rank: int, meter: Meter, check: bool) -> None:
        payload, length = self._manifest.payload_of(iteration, rank), self._options.read_size

        def read(directory: Directory, names: list[bytes], numbers: range) -> tuple[float, list[float]]:
            self._rows[:, :1] ^= 0xFF  # so that what was left here cannot pass for what is read
            began, ends = clock(), directory.read_files(names, self._targets)
            if check and length:
                payload.fill(wanted := self._wanted[: len(names) * self._size_bytes], numbers.start * self._size_bytes)
                wrong = self._rows[: len(names), :length] != wanted.reshape(len(names), -1)[:, :length]
                if wrong.any():
                    item, offset = map(int, np.argwhere(wrong)[0])
                    raise wrong_data(directory.locate(names[item]), offset, self._rows[item, offset:length])
            return began, ends

        self._for_all("file", iteration, rank, meter, read)

    def list_folders(self, iteration: int, rank: int, nodes: range, makers: int, meter: Meter) -> None:
        for node in nodes:
            path = self._activity.file = self._storage.locate(self._shape.folder(self._root, iteration, rank, node))
            count, began = 0, clock()
            with Directory(path) as directory:
                entries = directory.list_entries()
                while ends := [*itertools.islice(entries, _MOST_CALLS)]:
                    meter.record_each(began, ends, 0)
                    count, began = count + len(ends), clock()
                    self._activity.advance(len(ends))
            if count < (wanted := self._shape.entries(node, makers)):
                raise CorruptError(
                    f"the listing shows {count} entries, but {wanted} were made. Check the storage.", path
                )

    def file_keys(self, iteration: int, rank: int) -> Iterator[str]:
        for folder, numbers in self._shape.spread(self._root, iteration, rank):
            yield from (f"{folder}/file.{rank}.{number}" for number in numbers)

    def _for_all(self, kind: str, iteration: int, rank: int, meter: Meter, act: _Act, work: WorkRange = _ALL) -> int:
        size, reached = BatchSize(self._most), work.first
        for folder, all_numbers in self._shape.spread(self._root, iteration, rank):
            numbers = all_numbers[work.first : work.end]
            path = self._activity.file = self._storage.locate(folder)
            self._activity.before_change()
            with Directory(path) as directory:
                while batch := numbers[: size.count]:
                    began, ends = act(directory, item_names(kind, rank, batch), batch)
                    meter.record_each(began, ends, 0)
                    size.took(ends[-1] - began)
                    self._activity.advance(len(batch))
                    numbers, reached = numbers[len(batch) :], batch.stop
                    if ends[-1] >= work.stop_at:
                        return reached
        return reached


def _plain(call: Callable[[Directory, list[bytes]], list[float]]) -> _Act:
    return lambda directory, names, _: (clock(), call(directory, names))
