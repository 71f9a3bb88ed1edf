"""Reading and writing one open file through the page cache."""

import contextlib
import os
import threading
from collections import deque

from dlio_benchmark.activity import Activity
from dlio_benchmark.buffers import Buffer
from dlio_benchmark.errors import StorageError
from dlio_benchmark.storage import pagecache
from dlio_benchmark.storage.oserrors import explained, translate, wrong_length
from dlio_benchmark.units import MIB

_STRIDE_BYTES = 16 * MIB
_STRIDES_IN_FLIGHT = 16


class FileWriter:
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

    def commit(self, durable: bool) -> None:
        if durable:
            with explained("fsync", self._path):
                os.fsync(self._fd)

    def close(self) -> None:
        fd, self._fd = self._fd, -1  # the descriptor is gone even if close fails
        with explained("close", self._path):
            os.close(fd)

    def abort(self) -> None:
        with contextlib.suppress(StorageError):
            self.close()


class WriteBehindWriter(FileWriter):
    """Pushes a file written front to back out as it goes, so that at most 256 MiB of it is dirty.

    That spares the host's memory, keeps the storage busy from the start, and leaves fsync so little to do
    that slow storage cannot look stuck in it.
    """

    def __init__(self, fd: int, path: str, activity: Activity) -> None:
        super().__init__(fd, path)
        self._activity = activity
        self._lock = threading.Lock()
        self._pushed_bytes = 0
        self._in_flight: deque[int] = deque()

    def write_at(self, offset: int, data: Buffer) -> None:
        super().write_at(offset, data)
        # A stride's margin, as other threads may still be writing just behind this one.
        if offset + len(data) >= self._pushed_bytes + 2 * _STRIDE_BYTES:
            with self._lock, explained("write-back", self._path):
                while offset + len(data) >= self._pushed_bytes + 2 * _STRIDE_BYTES:
                    pagecache.write_back(self._fd, self._pushed_bytes, _STRIDE_BYTES, wait=False)
                    self._in_flight.append(self._pushed_bytes)
                    self._pushed_bytes += _STRIDE_BYTES
                    self._drain(_STRIDES_IN_FLIGHT - 2)

    def commit(self, durable: bool) -> None:
        if durable and self._in_flight:
            with explained("write-back", self._path):
                pagecache.write_back(self._fd, self._pushed_bytes, 2 * _STRIDE_BYTES, wait=False)
                self._in_flight += (self._pushed_bytes, self._pushed_bytes + _STRIDE_BYTES)
                self._drain(0)
        super().commit(durable)

    def _drain(self, keep: int) -> None:
        while len(self._in_flight) > keep:
            pagecache.write_back(self._fd, self._in_flight.popleft(), _STRIDE_BYTES, wait=True)
            self._activity.advance()


class FileReader:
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

    def close(self) -> None:
        with explained("close", self._path):
            os.close(self._fd)
