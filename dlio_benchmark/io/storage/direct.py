"""O_DIRECT: a folder whose data bypasses the page cache. It works or it fails; there is no fallback."""

import errno
import os
from dataclasses import replace

import numpy as np

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.errors import StorageError
from dlio_benchmark.io.buffers import Buffer, round_up
from dlio_benchmark.io.storage import OpenOptions, caches
from dlio_benchmark.io.storage.abilities import LEAST_ALIGNMENT, find_alignment, refusal_of_direct_io, try_mount
from dlio_benchmark.io.storage.base import Eviction, MountAbilities, Reader, Storage, Traits, Writer
from dlio_benchmark.io.storage.oserrors import explained, translate, wrong_length
from dlio_benchmark.io.storage.posix import PosixStorage, resolve_folder
from dlio_benchmark.io.storage.posix_files import FileReader, FileWriter
from dlio_benchmark.units import MIB


def open_folder(settings: StorageSettings, folder: str, activity: Activity, options: OpenOptions) -> Storage:
    return DirectStorage(resolve_folder(settings, folder), activity)


def _aligned_block(alignment: int) -> Buffer:
    memory = np.zeros(2 * alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:alignment]


class _DirectWriter(FileWriter):
    """A last partial block is written padded, and the file is then cut to its true length."""

    def __init__(self, fd: int, path: str, alignment: int) -> None:
        super().__init__(fd, path)
        self.alignment = alignment
        self._size_bytes = 0  # known once the partial block has come

    def write_at(self, offset: int, data: Buffer) -> None:
        whole = len(data) - len(data) % self.alignment
        if whole:
            super().write_at(offset, data[:whole])
        if whole < len(data):
            block = _aligned_block(self.alignment)
            block[: len(data) - whole] = data[whole:]
            super().write_at(offset + whole, block)
            self._size_bytes = offset + len(data)

    def fileno(self) -> int:
        return self._fd

    def commit(self, durable: bool) -> None:
        if self._size_bytes % self.alignment:
            with explained("truncate", self._path):
                os.ftruncate(self._fd, self._size_bytes)
        super().commit(durable)


class _DirectReader(FileReader):
    def __init__(self, fd: int, path: str, size_bytes: int, alignment: int) -> None:
        super().__init__(fd, path, size_bytes)
        self.alignment = alignment

    def fileno(self) -> int:
        return self._fd

    def for_thread(self) -> Reader:
        return _DirectReader(os.dup(self._fd), self._path, self.size_bytes, self.alignment)  # nothing reads ahead

    def read_into(self, offset: int, out: Buffer) -> None:
        whole = len(out) - len(out) % self.alignment
        self._read_blocks(offset, out[:whole], whole)
        if whole < len(out):
            block = _aligned_block(self.alignment)
            self._read_blocks(offset + whole, block, len(out) - whole)
            out[whole:] = block[: len(out) - whole]

    def _read_blocks(self, offset: int, out: Buffer, needed_bytes: int) -> None:
        done = 0
        while done < needed_bytes:
            resume = done - done % self.alignment
            with explained(f"read at offset {offset + resume}", self._path):
                reached = resume + os.preadv(self._fd, (out[resume:].data,), offset + resume)
            if reached <= done:
                raise wrong_length(self._path, offset + done, offset + needed_bytes)
            done = reached


class DirectStorage(PosixStorage):
    def __init__(self, folder: str, activity: Activity) -> None:
        super().__init__(folder, activity, write_behind=False)
        # Nothing reads ahead or writes behind, so only calls in flight keep the device busy.
        traits = Traits(4 * MIB, least_threads=4, most_threads=4, alignment=LEAST_ALIGNMENT, is_file_system=True)
        self.traits = replace(traits, can_queue=True, prefers_order=self.traits.prefers_order)

    def try_abilities(self) -> MountAbilities:
        with explained("write", self._folder):
            return try_mount(self._folder, direct=True)

    def adapt(self, abilities: MountAbilities) -> None:
        super().adapt(abilities)
        self._align_to(abilities.alignment)

    def try_reading(self, key: str) -> None:
        if self.size(key):
            self._align_to(find_alignment(self.locate(key), os.O_RDONLY))

    def use_least_alignment(self) -> None:
        self.traits = replace(self.traits, alignment=self.traits.least_alignment)

    def create(self, key: str, size_bytes: int, chunk_bytes: int) -> Writer:
        path = self.locate(key)
        fd = self._open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        writer = self._growing_writer(fd, path)
        try:
            if not self.traits.writes_in_order:  # writes that extend a file take its lock one at a time
                caches.preallocate(fd, round_up(size_bytes, self.traits.alignment))
        except OSError as error:
            writer.abort()
            raise translate(error, "fallocate", path) from error
        return writer

    def evict(self, key: str) -> Eviction:
        """Where the page cache cannot be seen, it does not matter: these reads go round it."""
        size_bytes, cached_bytes = super().evict(key)
        return Eviction(size_bytes, cached_bytes or 0)

    def describe(self) -> dict[str, str | bool | None]:
        return super().describe() | {"io_mode": "direct"}

    def _align_to(self, alignment: int) -> None:
        least = max(self.traits.least_alignment, alignment)
        self.traits = replace(self.traits, alignment=max(self.traits.alignment, least), least_alignment=least)

    def _open(self, path: str, flags: int) -> int:
        try:
            return super()._open(path, flags | os.O_DIRECT)
        except StorageError as error:
            if isinstance(error.__cause__, OSError) and error.__cause__.errno == errno.EINVAL:
                raise refusal_of_direct_io(path) from error
            raise

    def _growing_writer(self, fd: int, path: str) -> Writer:
        if self.traits.writes_in_order:  # cutting a file short breaks the order, and such a mount takes any length
            return _DirectWriter(fd, path, alignment=1)
        return _DirectWriter(fd, path, self.traits.alignment)

    def _reader(self, fd: int, path: str, size_bytes: int) -> Reader:
        return _DirectReader(fd, path, size_bytes, self.traits.alignment)
