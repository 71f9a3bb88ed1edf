"""One rank's part in a load."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from dlio_benchmark.activity import Activity
from dlio_benchmark.io import buffers
from dlio_benchmark.io.buffers import MOST_ALIGNMENT, Buffer
from dlio_benchmark.io.payload import SECTOR_BYTES
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.streaming import Streamer, Tuning, wrong_data
from dlio_benchmark.io.thread_pool import ThreadPool
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.histogram import Floats
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.ownership.proof import OwnershipChecker, ignore
from dlio_benchmark.trust.counters.connections import ConnectionWatch
from dlio_benchmark.units import KIB
from dlio_benchmark.workloads.load.files import MOST_FILE_BYTES, LoadFiles
from dlio_benchmark.workloads.load.types import POINTS, Load, TimedFile

LEAST_FILE_BYTES = 256 * KIB

_MOST_GROWTH, _MOST_SHRINKING = 4, 0.5  # from one file's size to the next
_LEAST_FILES_IN_ROOM = 8
_MOST_READ_OVERRUN = 1.5  # times the load's length, after which a file is left half read
_LEAST_SERVER_SHARE = 0.1  # of the bytes that the file's busiest server moved


@dataclass
class Work:
    """What this rank did. Times count from the common start."""

    connections: ConnectionWatch | None  # if each file's servers are wanted
    started: float = field(default_factory=clock)
    files: list[tuple[float, TimedFile]] = field(default_factory=list)  # each with its start
    keys: list[str] = field(default_factory=list)
    first_stop_seconds: float = math.inf

    @property
    def seconds(self) -> float:
        return clock() - self.started

    def time(self, storage: Storage, key: str, move: Callable[[], int]) -> TimedFile:
        before = self.connections.totals() if self.connections else {}
        self.keys.append(key)
        start = self.seconds
        file = TimedFile(storage.locate(key), move(), self.seconds - start)
        if self.connections:
            moved = {
                server: now.size_bytes - (before[server].size_bytes if server in before else 0)
                for server, now in self.connections.totals().items()
            }
            least_bytes = max(1, _LEAST_SERVER_SHARE * max(moved.values(), default=0))
            file = file._replace(servers=frozenset(server for server in moved if moved[server] >= least_bytes))
        self.files.append((start, file))
        return file

    def stop(self) -> None:
        self.first_stop_seconds = min(self.first_stop_seconds, self.seconds)


class Streams:
    def __init__(self, files: LoadFiles, host: int, rank: int, chunk_bytes: int, activity: Activity) -> None:
        self._files, self._host, self._rank = files, host, rank
        self._chunk_bytes, self._activity = chunk_bytes, activity
        self._written: dict[int, list[tuple[str, int]]] = defaultdict(list)  # each key and size, by batch

    def writer(self, storage: Storage, load: Load, batch: int, count: int, room_bytes: float) -> Callable[[Work], None]:
        """For `count` streams, each of which stops early once it has used its room."""
        numbers, traits = itertools.count(), storage.traits
        # An object of one part leaves no open upload behind.
        most_bytes = self._chunk_bytes - MOST_ALIGNMENT if traits.least_part_bytes else MOST_FILE_BYTES
        most_bytes = int(max(LEAST_FILE_BYTES, min(most_bytes, room_bytes / _LEAST_FILES_IN_ROOM)))
        streamers = [Streamer(Tuning(self._chunk_bytes, 1, self._chunk_bytes), self._activity) for _ in range(count)]

        def files(work: Work, member: int) -> Iterator[None]:
            size_bytes, left_bytes, watch = (
                min(load.file_bytes or LEAST_FILE_BYTES, most_bytes),
                room_bytes,
                Stopwatch(1),
            )

            def write() -> int:
                streamers[member].write(storage, key, size_bytes, self._files.payload_of(key).fill, True, watch)
                return size_bytes

            while size_bytes <= left_bytes:
                key = self._files.key(self._host, batch, self._rank, next(numbers))
                if traits.keeps_data:
                    self._written[batch].append((key, size_bytes))
                seconds = work.time(storage, key, write).seconds
                left_bytes -= size_bytes
                if not load.file_bytes:
                    growth = min(max(load.file_seconds / seconds, _MOST_SHRINKING), _MOST_GROWTH)
                    wanted_bytes = buffers.round_up(int(size_bytes * growth), MOST_ALIGNMENT)
                    size_bytes = min(max(wanted_bytes, LEAST_FILE_BYTES), most_bytes)
                yield

        return _in_parallel(ThreadPool(count), load, files)

    def reader(self, storage: Storage, load: Load, keys: Iterable[str], count: int) -> Callable[[Work], None]:
        pool, chunks = ThreadPool(count), buffers.allocate(max(1, count), self._chunk_bytes)
        dealt = pool.share(keys)

        def files(work: Work, member: int) -> Iterator[None]:
            give_up_at = work.started + _MOST_READ_OVERRUN * load.seconds
            for key in dealt():
                work.time(storage, key, lambda key=key: self._read(storage, key, chunks[member], give_up_at))  # type: ignore[misc]
                yield

        return _in_parallel(pool, load, files)

    def evict(self, storage: Storage, keys: Iterable[str]) -> None:
        for key in keys if storage.traits.client_cache else ():
            self._activity.file = storage.locate(key)
            storage.evict(key)
            self._activity.advance()

    def remove(self, storage: Storage, batches: Iterable[int]) -> None:
        files = [self._files.finished(*file) for batch in batches for file in self._written.pop(batch, ())]
        OwnershipChecker(storage, self._files, self._activity).remove(files, on_foreign=ignore)

    def _read(self, storage: Storage, key: str, buffer: Buffer, give_up_at: float) -> int:
        """Returns the bytes read. On a host that is far slower than the writer, a whole file could take minutes."""
        self._activity.file, payload, offset = storage.locate(key), self._files.payload_of(key), 0
        buffer[::SECTOR_BYTES] ^= 0xFF  # so that what an earlier read left here cannot pass for this one
        with closing(storage.open(key)) as reader:
            while offset < reader.size_bytes and (not offset or clock() < give_up_at):
                reader.read_into(offset, chunk := buffer[: reader.size_bytes - offset])
                if (wrong := payload.first_sampled_difference(chunk, offset)) is not None:
                    raise wrong_data(storage.locate(key), wrong, chunk[wrong - offset :])
                offset += len(chunk)
                self._activity.advance(len(chunk))
        return offset


def _in_parallel(pool: ThreadPool, load: Load, files: Callable[[Work, int], Iterator[None]]) -> Callable[[Work], None]:
    """`files` moves one file of a stream's with each step."""

    def run(work: Work) -> None:
        def stream(member: int) -> None:
            for _ in pool.until_failure(files(work, member)):
                if work.seconds >= load.seconds:
                    break
            work.stop()

        with closing(pool):
            pool.run(stream)

    return run


def course_of(files: Sequence[tuple[float, TimedFile]], seconds: float) -> Floats:
    """A host's bytes by each of the POINTS. A file's are spread over its time, as only its end shows that they moved.

    That overrates files that wait their turn, so the whole is held to the best rate that finished files bear out.
    """
    moments, done = np.linspace(0, seconds, POINTS), np.zeros(POINTS)
    for start, file in files:
        done += file.size_bytes * np.clip((moments - start) / file.seconds, 0, 1)
    if not done[-1]:
        return done
    ends, sizes = np.transpose(sorted((start + file.seconds, file.size_bytes) for start, file in files))
    shown_bytes = seconds * float(np.max(np.cumsum(sizes) / np.maximum(ends, seconds)))
    return done * min(1, shown_bytes / float(done[-1]))
