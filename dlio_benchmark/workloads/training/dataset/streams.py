"""What a format writes to and reads from: one fixed, aligned buffer in front of any back end."""

import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import CorruptError
from dlio_benchmark.io.buffers import Buffer, round_up
from dlio_benchmark.io.payload import BLOCK_BYTES, ROW_BYTES, Payload
from dlio_benchmark.io.storage.base import Reader, Writer
from dlio_benchmark.io.storage.oserrors import wrong_length
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.statscounter import Meter

Checksum = Callable[[Any, int], int]
crc32: Checksum = zlib_ng.crc32  # zlib's polynomial, several times faster than most systems' zlib

_WORD_BYTES = 8


class Sink(io.RawIOBase):
    """A file written front to back. Libraries can write to it as to any file."""

    def __init__(self, writer: Writer, buffer: Buffer, payload: Payload, activity: Activity) -> None:
        self.payload = payload
        self._writer, self._buffer, self._view, self._activity = writer, buffer, buffer.data, activity
        self.expected_bytes = 0  # a format that frames its noise sets this, so that one fill serves many frames
        self._flushed = self._held = self._filled = self._noise_taken = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._flushed + self._held

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size_bytes = len(rest)
        while rest:
            count = min(len(rest), self._room())
            self._view[self._held : self._held + count] = rest[:count]
            self._held, rest = self._held + count, rest[count:]
        return size_bytes

    def write_noise(self, size_bytes: int, checksum: Checksum = crc32, running: int = 0) -> int:
        """Write payload straight into the buffer. Returns the running checksum, carried over it."""
        while size_bytes:
            count = min(size_bytes, self._room())
            if self._held + count > self._filled:
                self._fill_to(max(self._held + count, self.expected_bytes - self._flushed))
            running = checksum(self._view[self._held : self._held + count], running)
            self._held, size_bytes = self._held + count, size_bytes - count
        return running

    def noise(self, size_bytes: int) -> Buffer:
        """Payload that a library will encode."""
        data = np.empty(size_bytes, np.uint8)
        self.payload.fill(data, self._noise_taken)
        self._noise_taken += size_bytes
        return data

    def stop_if_enough(self) -> None:
        """A sink that wants only a file's start raises here. A format that writes no noise calls it now and then."""

    def alive(self) -> None:
        self._activity.advance()

    def drain(self) -> None:
        if self._held:
            self._writer.write_at(self._flushed, self._buffer[: self._held])
        self._flushed, self._held, self._filled = self._flushed + self._held, 0, 0
        self._activity.advance()

    def _fill_to(self, end: int) -> None:
        """In whole rows, which is the payload's fast way, around what was written there already."""
        start = max(self._filled, self._held - self._held % ROW_BYTES)
        written, self._filled = bytes(self._view[start : self._held]), min(round_up(end, ROW_BYTES), len(self._buffer))
        self.payload.fill(self._buffer[start : self._filled], self._flushed + start)
        self._view[start : start + len(written)] = written

    def _room(self) -> int:
        if self._held == len(self._buffer):
            self.drain()
        return len(self._buffer) - self._held


class Source:
    """A cursor on a stored file. It reads ahead as far as the buffer goes, but not past the chosen range."""

    def __init__(
        self,
        reader: Reader,
        path: str,
        buffer: Buffer,
        alignment: int,
        meter: Meter,
        activity: Activity,
        payload: Payload | None = None,
    ) -> None:
        """`payload` is the one that the file was generated from, if that is known."""
        self.path, self.size_bytes = path, reader.size_bytes
        self.position, self._end = 0, reader.size_bytes
        self.loaded_bytes = 0
        self._reader, self._buffer, self._alignment = reader, buffer, alignment
        self._meter, self._activity, self._unconfirmed = meter, activity, payload
        self._window, self._window_start = buffer.data[:0], 0

    def select(self, start: int, end: int | None = None) -> None:
        self.position, self._end = start, self.size_bytes if end is None else min(end, self.size_bytes)

    def pieces(self, size_bytes: int) -> Iterator[memoryview]:
        """The next bytes. Each piece is good only until the one after it is asked for."""
        end = self.position + size_bytes
        if end > self.size_bytes or size_bytes < 0 or self.position < 0:
            raise wrong_length(self.path, self.size_bytes, end)
        while self.position < end:
            at = self.position - self._window_start
            if not 0 <= at < len(self._window):
                at = self._load(max(end, self._end))
            piece = self._window[at : at + end - self.position]
            self.position += len(piece)
            yield piece

    def take(self, size_bytes: int) -> bytes:
        at = self.position - self._window_start
        if 0 <= at <= at + size_bytes <= len(self._window):
            self.position += size_bytes
            return bytes(self._window[at : at + size_bytes])
        return b"".join(map(bytes, self.pieces(size_bytes)))

    def peek(self, size_bytes: int) -> bytes:
        data = self.take(size_bytes)
        self.position -= size_bytes
        return data

    def digest(self, size_bytes: int, checksum: Checksum | None, running: int = 0) -> int:
        """Read the next bytes, and carry a checksum over them if there is one."""
        for piece in self.pieces(size_bytes):
            if checksum:
                running = checksum(piece, running)
        return running

    def confirm_origin(self, noise_bytes: int, stream_end: int | None = None) -> None:
        """Check one word of the noise just read against the file's own payload, once for each file.

        A checksum cannot tell that these are another file's bytes, as they come with their own. `stream_end` is the
        place in the payload that the cursor stands for, if that is not its place in the file.
        """
        if not self._unconfirmed or noise_bytes < 2 * _WORD_BYTES:
            return
        end, position = self.position if stream_end is None else stream_end, self.position
        offset = (end - _WORD_BYTES) // BLOCK_BYTES * BLOCK_BYTES  # a compressible block ends in zeros
        if offset < end - noise_bytes:
            offset = round_up(end - noise_bytes, _WORD_BYTES)
        self.position -= end - offset
        if self.take(_WORD_BYTES) != self._unconfirmed.word_at(offset):
            raise self.damaged("it does not hold its own bytes")
        self.position, self._unconfirmed = position, None

    def damaged(self, what: str) -> CorruptError:
        return CorruptError(
            f"the file is damaged before offset {self.position}: {what}. Remove it, and generate again.", self.path
        )

    def _load(self, end: int) -> int:
        at = self.position % self._alignment
        self._window_start = self.position - at
        window = self._buffer[: end - self._window_start]
        began = clock()
        self._reader.read_into(self._window_start, window)
        self._meter.record(began, clock(), len(window))
        self._window = window.data
        self.loaded_bytes += len(window)
        self._activity.advance()
        return at


class SourceFile(io.RawIOBase):
    """A Source as the seekable file that a library expects."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        source = self._source
        source.position = offset + (0, source.position, source.size_bytes)[whence]
        return source.position

    def readinto(self, out: Any) -> int:
        source, view = self._source, memoryview(out).cast("B")
        count = max(0, min(len(view), source.size_bytes - source.position))
        source.select(source.position, source.position + max(count, BLOCK_BYTES))
        for piece in source.pieces(count) if count else ():
            view[: len(piece)], view = piece, view[len(piece) :]
        return count
