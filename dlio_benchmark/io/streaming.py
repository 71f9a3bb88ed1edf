"""Moving a file of any size through a few fixed buffers: fill and write, or read and check.

Each thread owns one buffer and loops by itself. That beats a queue between fillers and writers, because the
bytes are still in the core's cache when the kernel copies them.
"""

import copy
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StreamingSettings
from dlio_benchmark.errors import CorruptError, InputError
from dlio_benchmark.io import buffers
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.payload import BLOCK_BYTES, SECTOR_BYTES, Fill
from dlio_benchmark.io.storage.base import Storage, Traits, Writer
from dlio_benchmark.io.thread_pool import ThreadPool
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.statscounter import Meter, Stopwatch
from dlio_benchmark.units import GIB, MIB, counted, format_size

_MOST_PART_BYTES = 5 * GIB

DataCheck = Callable[[Buffer, int], int | None]  # gives the offset of a wrong byte


class Regions:
    """Each thread starts with an equal stretch. One that runs out takes the far half of the longest that is left."""

    def __init__(self, offsets: range, threads: int) -> None:
        self.count = max(1, min(threads, len(offsets)))  # of the threads that have something to do
        bounds = [len(offsets) * number // self.count for number in range(self.count)] + [len(offsets)]
        self._left = [offsets[bounds[number] : bounds[number + 1]] for number in range(self.count)]
        self._lock = threading.Lock()

    def offsets(self, thread: int) -> Iterator[int]:
        return iter(self._left[0]) if self.count == 1 else iter(lambda: self._next(thread), -1)

    def _next(self, thread: int) -> int:
        left = self._left
        with self._lock:
            if not left[thread]:
                longest = max(range(self.count), key=lambda other: len(left[other]))
                half = len(left[longest]) // 2
                left[thread], left[longest] = left[longest][half:], left[longest][:half]
                if not left[thread]:
                    return -1
            offset, left[thread] = left[thread][0], left[thread][1:]
            return offset


@dataclass(frozen=True)
class Tuning:
    chunk_bytes: int
    threads: int
    limit_bytes: int
    spares: bool = False  # whether each thread has a second buffer
    reads_in_order: bool = False  # then one thread reads a file

    def __str__(self) -> str:
        return f"{counted(self.threads * (1 + self.spares), 'buffer')} of {format_size(self.chunk_bytes)}"

    @property
    def thread_bytes(self) -> int:
        return self.chunk_bytes * (1 + self.spares)


def least_chunk_bytes(traits: Traits, largest_bytes: int) -> int:
    if not traits.least_part_bytes or not largest_bytes:
        return 0
    return max(traits.least_part_bytes, buffers.round_up(-(-largest_bytes // traits.most_parts), MIB))


def tune(
    settings: StreamingSettings,
    traits: Traits,
    cpus: float,
    largest_bytes: int = 0,
    share: float = 1,
    spares: bool = False,
) -> Tuning:
    """The user's settings, else what suits the back end and this rank's CPUs, within the memory limit.

    `largest_bytes` is the largest file to be written, which bounds the chunk where files go up in parts.
    `share` is the part of the limit that these buffers may take.
    """
    limit_bytes = int(settings.memory_limit * share) // (1 + spares)
    threads = settings.threads or min(max(int(cpus), traits.least_threads), traits.most_threads)
    block_bytes = max(BLOCK_BYTES, traits.alignment)
    share_bytes = max(block_bytes, min(limit_bytes, traits.buffer_bytes) // threads // block_bytes * block_bytes)
    least_bytes = least_chunk_bytes(traits, largest_bytes)
    chunk_bytes = settings.chunk_size or max(min(traits.chunk_bytes, share_bytes), least_bytes)
    if least_bytes and not least_bytes <= chunk_bytes <= _MOST_PART_BYTES:
        raise InputError(
            f"a file of {format_size(largest_bytes)} needs parts of {format_size(least_bytes)} to "
            f"{format_size(_MOST_PART_BYTES)}. Raise streaming.chunk_size, or use more ranks."
        )
    if chunk_bytes % traits.alignment:
        raise InputError(f"streaming.chunk_size is {chunk_bytes}, but O_DIRECT needs a multiple of {traits.alignment}.")
    if chunk_bytes > limit_bytes:
        shared = "" if limit_bytes == settings.memory_limit else " beside the other buffers of increments or tiers"
        raise InputError(
            f"streaming.memory_limit ({format_size(settings.memory_limit)}) cannot hold one chunk or part of "
            f"{format_size(chunk_bytes)}{shared}. Raise it, or lower streaming.chunk_size."
        )
    reads_in_order = traits.reads_in_order and not settings.threads
    return Tuning(chunk_bytes, min(threads, limit_bytes // chunk_bytes), settings.memory_limit, spares, reads_in_order)


class Checkable(Protocol):
    def first_difference(self, found: Buffer, offset: int) -> int | None: ...

    def first_sampled_difference(self, found: Buffer, offset: int) -> int | None: ...


def checker(stream: Checkable, mode: str) -> DataCheck | None:
    return {"sampled": stream.first_sampled_difference, "full": stream.first_difference}.get(mode)


def wrong_data(path: str, offset: int, found: Buffer) -> CorruptError:
    """`found` starts at the wrong byte."""
    sector = found[: SECTOR_BYTES - offset % SECTOR_BYTES]
    what = "zeros" if len(sector) > 1 and not sector.any() else found[:8].tobytes().hex()
    return CorruptError(
        f"wrong data at offset {offset} (found {what}). The storage returned something other than what was "
        "written: check it, and that nothing else writes to this folder.",
        path,
    )


class Streamer:
    """One rank's threads and buffers."""

    def __init__(self, tuning: Tuning, activity: Activity) -> None:
        self.activity = activity
        self._set_up(tuning)

    def retune(self, tuning: Tuning) -> None:
        """The old buffers go first, so that the two sets are never held at once."""
        if tuning != self.tuning:
            self.close()
            self._buffers.clear()
            self._spares.clear()
            self._set_up(tuning)

    def reporting_to(self, activity: Activity) -> "Streamer":
        """The same threads and buffers, so only one of the two may work at a time."""
        other = copy.copy(self)
        other.activity = activity
        return other

    @contextmanager
    def spare(self) -> Iterator[Buffer]:
        """Lend the calling thread a second buffer, longer than its own by any alignment."""
        buffer = self._spares.pop()
        try:
            yield buffer
        finally:
            self._spares.append(buffer)

    def sweep(
        self, offsets: range, visitor_for: Callable[[Buffer, Meter], Callable[[int], int]], watch: Stopwatch
    ) -> None:
        """Deal the offsets to the threads. Each makes a visitor, which takes an offset and returns its progress."""
        dealt = self._pool.share(offsets)

        def work(member: int) -> None:
            self._buffers[member][::SECTOR_BYTES] ^= 0xFF
            for size_bytes in map(visitor_for(self._buffers[member], watch.meters[member]), dealt()):
                self.activity.advance(size_bytes)

        self._pool.run(work)

    def write(self, storage: Storage, key: str, size_bytes: int, fill: Fill, durable: bool, watch: Stopwatch) -> None:
        self.activity.file = storage.locate(key)
        self.activity.advance()
        with watch.part("open_seconds"):
            writer = storage.create(key, size_bytes, self.tuning.chunk_bytes)
        try:
            self.write_range(writer, range(size_bytes), fill, watch)
            with watch.part("sync_seconds"):
                writer.commit(durable)
            with watch.part("close_seconds"):
                writer.close()
        except BaseException:
            writer.abort()
            raise
        self.activity.advance()

    def write_range(self, writer: Writer, extent: range, fill: Fill, watch: Stopwatch) -> None:
        """The threads take chunks in turn, so that the file grows front to back."""
        offsets = self._pool.share(extent[:: self.tuning.chunk_bytes])

        def fill_and_write(member: int) -> None:
            chunk, meter = self._buffers[member], watch.meters[member]
            for offset in offsets():
                if offset + len(chunk) > extent.stop:
                    chunk = chunk[: extent.stop - offset]
                began = clock()
                fill(chunk, offset)
                filled = clock()
                writer.write_at(offset, chunk)
                meter.record(filled, clock(), len(chunk))
                meter.fill_seconds += filled - began
                self.activity.advance(len(chunk))

        self._pool.run(fill_and_write)

    def read(
        self,
        storage: Storage,
        key: str,
        size_bytes: int,
        check: DataCheck | None,
        watch: Stopwatch,
        extents: Sequence[range] = (),
        maps: bool = False,
    ) -> None:
        """Each thread reads a region of its own through a descriptor of its own, or the kernel would not read ahead.

        It reads only the `extents`, if there are any. With `maps`, it copies the bytes out of a mapping.
        """
        path, chunk_bytes = storage.locate(key), self.tuning.chunk_bytes
        self.activity.file, extents = path, extents or [range(size_bytes)]
        firsts = [0, *accumulate(len(extent[::chunk_bytes]) for extent in extents)]  # each extent's first chunk
        regions = Regions(range(firsts[-1]), 1 if self.tuning.reads_in_order else self.tuning.threads)

        def read_and_check(member: int) -> None:
            if member >= len(readers):
                return
            buffer, meter, reader = self._buffers[member], watch.meters[member], readers[member]
            buffer[::SECTOR_BYTES] ^= 0xFF  # so that what an earlier read left here cannot pass for this one
            for number in self._pool.until_failure(regions.offsets(member)):
                extent = extents[place := bisect_right(firsts, number) - 1]
                offset = extent.start + (number - firsts[place]) * chunk_bytes
                chunk = buffer if offset + chunk_bytes <= extent.stop else buffer[: extent.stop - offset]
                began = clock()
                reader.read_into(offset, chunk)
                arrived = clock()
                meter.record(began, arrived, len(chunk))
                if check:
                    if (wrong := check(chunk, offset)) is not None:
                        raise wrong_data(path, wrong, chunk[wrong - offset :])
                    meter.fill_seconds += clock() - arrived
                self.activity.advance(len(chunk))

        with ExitStack() as files:
            with watch.part("open_seconds"):
                readers = [files.enter_context(closing(storage.open(key, size_bytes)))]
                for _ in range(1, regions.count):
                    readers.append(files.enter_context(closing(readers[0].for_thread())))
                if maps:
                    readers = [files.enter_context(closing(reader.mapped())) for reader in readers]
            self._pool.run(read_and_check)

    def close(self) -> None:
        self._pool.close()

    def _set_up(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self._buffers: list[Buffer] = buffers.allocate(tuning.threads, tuning.chunk_bytes)
        self._pool = ThreadPool(tuning.threads)
        spare_bytes = tuning.chunk_bytes + buffers.MOST_ALIGNMENT
        self._spares: list[Buffer] = buffers.allocate(tuning.threads, spare_bytes) if tuning.spares else []
