"""Reading and writing one open file through the page cache."""

import contextlib
import mmap
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, repeat, starmap

import numpy as np

from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import BenchmarkError, StorageError
from dlio_benchmark.io.buffers import Buffer, Slots
from dlio_benchmark.io.storage import caches
from dlio_benchmark.io.storage.base import Reader, Writer
from dlio_benchmark.io.storage.oserrors import explained, translate, wrong_length
from dlio_benchmark.measure.clock import clock, ends_of
from dlio_benchmark.units import MIB

_STRIDE_BYTES = 16 * MIB
_STRIDES_IN_FLIGHT = 16


def _timed_calls(
    call: Callable[..., int], fd: int, path: str, pieces: Sequence[object], offsets: list[int], size_bytes: int
) -> list[float]:
    """The end times of calls that run with no Python between them, up to the first that is short.

    `outcomes` takes each call's byte count and then its end time, in turn. If a call raises, `extend` has already
    added those before it, which is how the error can name the offset.
    """
    outcomes: list[float] = []
    calls = zip(map(call, repeat(fd), pieces, offsets), starmap(clock, repeat(())), strict=False)
    try:
        outcomes.extend(chain.from_iterable(calls))
    except OSError as error:
        verb = "write" if call is os.pwrite else "read"
        raise translate(error, f"{verb} at offset {offsets[len(outcomes) // 2]}", path) from error
    moved = outcomes[::2]
    if sum(moved) < size_bytes * len(moved):
        del outcomes[2 * next(index for index, count in enumerate(moved) if count != size_bytes) :]
    return outcomes[1::2]


class FileWriter(Writer):
    alignment = 1

    def __init__(self, fd: int, path: str) -> None:
        self._fd, self._path = fd, path

    def write_at(self, offset: int, data: Buffer) -> None:
        try:
            while (written := os.pwrite(self._fd, data.data, offset)) < len(data):
                written -= written % self.alignment
                if not written:
                    raise StorageError(f"write at offset {offset} made no progress. Check the storage.", self._path)
                offset, data = offset + written, data[written:]
        except OSError as error:
            raise translate(error, f"write at offset {offset}", self._path) from error

    def write_each(self, offsets: list[int], slots: Slots) -> list[float]:
        ends = _timed_calls(os.pwrite, self._fd, self._path, slots.views, offsets, slots.pieces.shape[1])
        if len(ends) < len(offsets):
            ends += ends_of(map(self.write_at, offsets[len(ends) :], slots.pieces[len(ends) :]))
        return ends

    def sync(self) -> None:
        with explained("fsync", self._path):
            os.fsync(self._fd)

    def commit(self, durable: bool) -> None:
        if durable:
            self.sync()

    def close(self) -> None:
        fd, self._fd = self._fd, -1  # the descriptor is gone even if close fails
        with explained("close", self._path):
            os.close(fd)

    def abort(self) -> None:
        with contextlib.suppress(StorageError):
            self.close()


class WatchedFlushWriter(FileWriter):
    """Forces nothing out before the end. The one long flush then, in fsync or on NFS in close, is watched."""

    def __init__(self, fd: int, path: str, activity: Activity) -> None:
        super().__init__(fd, path)
        self._activity = activity
        self._is_long = False  # a short file is not worth a thread

    def write_at(self, offset: int, data: Buffer) -> None:
        self._is_long |= offset + len(data) > _STRIDE_BYTES
        super().write_at(offset, data)

    def write_each(self, offsets: list[int], slots: Slots) -> list[float]:
        self._is_long |= offsets[-1] > _STRIDE_BYTES
        return super().write_each(offsets, slots)

    def commit(self, durable: bool) -> None:
        self._flush(partial(super().commit, durable))

    def close(self) -> None:
        self._flush(super().close)

    def abort(self) -> None:
        with contextlib.suppress(StorageError):
            super().close()

    def _flush(self, call: Callable[[], None]) -> None:
        if self._is_long:
            caches.watch_flush(call, self._activity.advance)
        else:
            call()


class PiecewiseFlushWriter(FileWriter):
    """Leaves the page cache to itself, as IOR does. A long flush goes piece by piece, so as not to look stuck."""

    def __init__(self, fd: int, path: str, activity: Activity) -> None:
        super().__init__(fd, path)
        self._activity = activity

    def commit(self, durable: bool) -> None:
        with explained("write-back", self._path):
            size_bytes = os.fstat(self._fd).st_size if durable else 0
            stride = max(_STRIDE_BYTES, size_bytes // 4096)  # a shared file is swept by every rank
            ahead = _STRIDES_IN_FLIGHT * stride
            for offset in range(0, size_bytes + ahead if size_bytes > stride else 0, stride):
                caches.write_back(self._fd, offset, stride, wait=False)
                if offset >= ahead:
                    caches.write_back(self._fd, offset - ahead, stride, wait=True)
                self._activity.advance()
        super().commit(durable)


class WriteBehindWriter(FileWriter):
    """Pushes a file written front to back out as it goes, so that at most 256 MiB of it is dirty.

    That spares the host's memory, keeps the storage busy from the start, and leaves fsync so little to do
    that slow storage cannot look stuck in it.
    """

    def __init__(self, fd: int, path: str, activity: Activity, dirty_limit_bytes: int) -> None:
        super().__init__(fd, path)
        self._activity = activity
        self._strides_in_flight = min(max(3, dirty_limit_bytes // _STRIDE_BYTES), _STRIDES_IN_FLIGHT)
        self._lock = threading.Lock()
        self._pushed_bytes = 0
        self._in_flight: deque[int] = deque()

    def write_at(self, offset: int, data: Buffer) -> None:
        super().write_at(offset, data)
        # A stride's margin, as other threads may still be writing just behind this one.
        if offset + len(data) >= self._pushed_bytes + 2 * _STRIDE_BYTES:
            with self._lock, explained("write-back", self._path):
                while offset + len(data) >= self._pushed_bytes + 2 * _STRIDE_BYTES:
                    caches.write_back(self._fd, self._pushed_bytes, _STRIDE_BYTES, wait=False)
                    self._in_flight.append(self._pushed_bytes)
                    self._pushed_bytes += _STRIDE_BYTES
                    self._wait_for_strides(self._strides_in_flight - 2)

    def commit(self, durable: bool) -> None:
        if durable and self._in_flight:
            with explained("write-back", self._path):
                caches.write_back(self._fd, self._pushed_bytes, 2 * _STRIDE_BYTES, wait=False)
                self._in_flight += (self._pushed_bytes, self._pushed_bytes + _STRIDE_BYTES)
                self._wait_for_strides(0)
        super().commit(durable)

    def _wait_for_strides(self, keep: int) -> None:
        while len(self._in_flight) > keep:
            caches.write_back(self._fd, self._in_flight.popleft(), _STRIDE_BYTES, wait=True)
            self._activity.advance()


class DraftWriter(Writer):
    """Writes under a hidden name, and gives the file its own when it is whole. Without rename the two are one."""

    def __init__(self, writer: Writer, draft: str, path: str, activity: Activity) -> None:
        self._writer, self._draft, self._path, self._activity = writer, draft, path, activity

    def write_at(self, offset: int, data: Buffer) -> None:
        self._writer.write_at(offset, data)

    def commit(self, durable: bool) -> None:
        self._writer.commit(durable)

    def close(self) -> None:
        self._writer.close()
        if self._draft != self._path:
            self._activity.before_change()
            with explained("rename", self._path):
                os.rename(self._draft, self._path)

    def abort(self) -> None:
        self._writer.abort()
        with contextlib.suppress(OSError, BenchmarkError):
            self._activity.before_change()
            os.unlink(self._draft)


class FileReader(Reader):
    def __init__(self, fd: int, path: str, size_bytes: int) -> None:
        self._fd, self._path, self.size_bytes = fd, path, size_bytes

    def read_into(self, offset: int, out: Buffer) -> None:
        try:
            while (count := os.preadv(self._fd, (out.data,), offset)) < len(out):
                if not count:
                    raise wrong_length(self._path, offset, offset + len(out))
                offset, out = offset + count, out[count:]
        except OSError as error:
            raise translate(error, f"read at offset {offset}", self._path) from error

    def for_thread(self) -> Reader:
        """Through the open descriptor, so that it is the same file and its path is not looked up again."""
        try:
            fd = os.open(f"/proc/self/fd/{self._fd}", os.O_RDONLY)
        except OSError:
            with explained("open", self._path):
                fd = os.open(self._path, os.O_RDONLY)
        return FileReader(fd, self._path, self.size_bytes)

    def mapped(self) -> Reader:
        with explained("mmap", self._path):
            return MappedReader(mmap.mmap(self._fd, self.size_bytes, prot=mmap.PROT_READ), self._path)

    def close(self) -> None:
        with explained("close", self._path):
            os.close(self._fd)

    def read_each(self, offsets: list[int], slots: Slots) -> list[float]:
        ends = _timed_calls(os.preadv, self._fd, self._path, slots.vectors, offsets, slots.pieces.shape[1])
        if len(ends) < len(offsets):
            ends += ends_of(map(self.read_into, offsets[len(ends) :], slots.pieces[len(ends) :]))
        return ends


class MappedReader(Reader):
    """As safetensors loads: the whole file is mapped, and bytes are copied out of that."""

    def __init__(self, mapping: mmap.mmap, path: str) -> None:
        self._bytes, self._path, self.size_bytes = np.frombuffer(mapping, np.uint8), path, len(mapping)

    def read_into(self, offset: int, out: Buffer) -> None:
        pages = self._bytes[offset - offset % mmap.PAGESIZE : offset + len(out)]
        with explained(f"read through the mapping at offset {offset}", self._path), caches.faulted_in(pages):
            np.copyto(out, pages[-len(out) :])

    def close(self) -> None:
        self._bytes = np.empty(0, np.uint8)  # the mapping goes with the last view of it
