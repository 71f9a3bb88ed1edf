"""Metadata calls on many names in one open directory. Each method returns the time at which each call ended."""

import ctypes
import os
from collections.abc import Callable, Iterator

from dlio_benchmark.io.storage import caches
from dlio_benchmark.io.storage.oserrors import explained, translate, wrong_length
from dlio_benchmark.measure.clock import clock

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_STAT_BYTES = 256  # more than any machine's struct stat
_fstatat = getattr(ctypes.CDLL(None, use_errno=True), "fstatat", None)  # glibc has the symbol from 2.33 on


class Directory:
    def __init__(self, path: str) -> None:
        self._path = path
        with explained("open", path):
            self._fd = caches.retrying(path, lambda: os.open(path, os.O_RDONLY | os.O_DIRECTORY))

    def __enter__(self) -> "Directory":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def stat(self, names: list[bytes]) -> list[float]:
        """Straight to the C library where it has the call: os.stat spends a sixth of a cached look-up on its result."""
        if not _fstatat:
            return self._each("stat", os.stat, names)
        ends: list[float] = []
        fd, note, status = self._fd, ends.append, ctypes.byref(ctypes.create_string_buffer(_STAT_BYTES))
        for name in names:
            if _fstatat(fd, name, status, 0):
                with explained("stat", self.locate(name)):
                    self._look_again(OSError(code := ctypes.get_errno(), os.strerror(code)), name)
                    os.stat(name, dir_fd=fd)
            note(clock())
        return ends

    def make_directories(self, names: list[bytes]) -> list[float]:
        return self._each("mkdir", os.mkdir, names)

    def remove_directories(self, names: list[bytes]) -> list[float]:
        return self._each("rmdir", os.rmdir, names)

    def remove_files(self, names: list[bytes]) -> list[float]:
        return self._each("remove", os.unlink, names)

    def create_files(self, names: list[bytes], contents: list[memoryview], durable: bool) -> list[float]:
        ends: list[float] = []
        try:
            for name, content in zip(names, contents, strict=False):
                fd = os.open(name, _CREATE, 0o666, dir_fd=self._fd)
                try:
                    while content:
                        content = content[os.write(fd, content) :]
                    if durable:
                        os.fsync(fd)
                finally:
                    os.close(fd)
                ends.append(clock())
        except OSError as error:
            raise translate(error, "create", self.locate(names[len(ends)])) from error
        return ends

    def read_files(self, names: list[bytes], buffers: list[memoryview]) -> list[float]:
        ends: list[float] = []
        try:
            for name, buffer in zip(names, buffers, strict=False):
                try:
                    fd = os.open(name, os.O_RDONLY, dir_fd=self._fd)
                except OSError as error:
                    self._look_again(error, name)
                    fd = os.open(name, os.O_RDONLY, dir_fd=self._fd)
                done = 0
                try:
                    while done < len(buffer):
                        if not (count := os.readv(fd, (buffer[done:],))):
                            raise wrong_length(self.locate(name), done, len(buffer))
                        done += count
                finally:
                    os.close(fd)
                ends.append(clock())
        except OSError as error:
            raise translate(error, "read", self.locate(names[len(ends)])) from error
        return ends

    def list_entries(self) -> Iterator[float]:
        with explained("list", self._path), os.scandir(self._fd) as entries:
            for _ in entries:
                yield clock()

    def locate(self, name: bytes) -> str:
        return f"{self._path}/{os.fsdecode(name)}"

    def _look_again(self, error: OSError, name: bytes) -> None:
        """Another host made the item, and this one may remember the name as missing."""
        if error.errno not in caches.STALE_ERRORS:
            raise error
        caches.refresh(self.locate(name))

    def _each(self, verb: str, call: Callable[..., object], names: list[bytes]) -> list[float]:
        ends: list[float] = []
        fd, note = self._fd, ends.append
        try:
            for name in names:
                try:
                    call(name, dir_fd=fd)
                except OSError as error:
                    self._look_again(error, name)
                    call(name, dir_fd=fd)
                note(clock())
        except OSError as error:
            raise translate(error, verb, self.locate(names[len(ends)])) from error
        return ends
