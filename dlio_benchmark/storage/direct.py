"""O_DIRECT: a folder whose data bypasses the page cache. It works or it fails; there is no fallback."""

import errno
import os

import numpy as np

from dlio_benchmark.activity import Activity
from dlio_benchmark.buffers import Buffer, round_up
from dlio_benchmark.errors import StorageError
from dlio_benchmark.storage import pagecache
from dlio_benchmark.storage.base import Reader, Traits, Writer
from dlio_benchmark.storage.oserrors import explained, translate, wrong_length
from dlio_benchmark.storage.posix import PosixStorage
from dlio_benchmark.storage.posix_files import FileReader, FileWriter
from dlio_benchmark.units import MIB

_BLOCK_BYTES = 4096  # a multiple of every common sector size


def _aligned_block() -> Buffer:
    memory = np.zeros(2 * _BLOCK_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _BLOCK_BYTES :][:_BLOCK_BYTES]


class _DirectWriter(FileWriter):
    """A last partial block is written padded, and the file is then cut to its true length."""

    alignment = _BLOCK_BYTES

    def __init__(self, fd: int, path: str) -> None:
        super().__init__(fd, path)
        self._size_bytes = 0  # known once the partial block has come

    def write_at(self, offset: int, data: Buffer) -> None:
        whole = len(data) - len(data) % _BLOCK_BYTES
        if whole:
            super().write_at(offset, data[:whole])
        if whole < len(data):
            block = _aligned_block()
            block[: len(data) - whole] = data[whole:]
            super().write_at(offset + whole, block)
            self._size_bytes = offset + len(data)

    def commit(self, durable: bool) -> None:
        if self._size_bytes % _BLOCK_BYTES:
            with explained("truncate", self._path):
                os.ftruncate(self._fd, self._size_bytes)
        super().commit(durable)


class _DirectReader(FileReader):
    def read_into(self, offset: int, out: Buffer) -> None:
        whole = len(out) - len(out) % _BLOCK_BYTES
        self._read_blocks(offset, out[:whole], whole)
        if whole < len(out):
            block = _aligned_block()
            self._read_blocks(offset + whole, block, len(out) - whole)
            out[whole:] = block[: len(out) - whole]

    def _read_blocks(self, offset: int, out: Buffer, needed_bytes: int) -> None:
        done = 0
        while done < needed_bytes:
            resume = done - done % _BLOCK_BYTES
            with explained(f"read at offset {offset + resume}", self._path):
                reached = resume + os.preadv(self._fd, (out[resume:].data,), offset + resume)
            if reached <= done:
                raise wrong_length(self._path, offset + done, offset + needed_bytes)
            done = reached


class DirectStorage(PosixStorage):
    def __init__(self, folder: str, activity: Activity) -> None:
        super().__init__(folder, activity)
        # Nothing reads ahead or writes behind, so only calls in flight keep the device busy.
        self.traits = Traits(chunk_bytes=4 * MIB, least_threads=4, most_threads=4, alignment=_BLOCK_BYTES)

    def create(self, key: str, size_bytes: int, chunk_bytes: int) -> Writer:
        path = self.locate(key)
        fd = self._open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        writer = _DirectWriter(fd, path)
        try:
            # Writes that extend a file take its lock one at a time.
            pagecache.preallocate(fd, round_up(size_bytes, _BLOCK_BYTES))
        except OSError as error:
            writer.abort()
            raise translate(error, "fallocate", path) from error
        return writer

    def update(self, key: str, chunk_bytes: int) -> Writer:
        path = self.locate(key)
        return _DirectWriter(self._open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW), path)

    def lock(self, key: str, content: bytes) -> None:
        """The lock file is the first one made, so it serves to try O_DIRECT before anything old is removed."""
        super().lock(key, content)
        os.close(self._open(self.locate(key), os.O_RDONLY))

    def evict(self, key: str) -> int | None:
        """Where the page cache cannot be seen, it does not matter: these reads go round it."""
        return super().evict(key) or 0

    def describe(self) -> dict[str, str | None]:
        return super().describe() | {"io_mode": "direct"}

    def _open(self, path: str, flags: int) -> int:
        try:
            return os.open(path, flags | os.O_DIRECT, 0o666)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise translate(error, "open", path) from error
            message = "this file system refuses O_DIRECT. Use storage.storage_type=local_fs, or another folder."
            raise StorageError(message, path) from error

    def _growing_writer(self, fd: int, path: str) -> Writer:
        return _DirectWriter(fd, path)

    def _reader(self, fd: int, path: str, size_bytes: int) -> Reader:
        return _DirectReader(fd, path, size_bytes)
