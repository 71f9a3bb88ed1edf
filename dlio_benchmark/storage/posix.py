"""A folder on any mounted file system, through the page cache."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Iterator

from dlio_benchmark import machine
from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import InputError
from dlio_benchmark.storage import pagecache
from dlio_benchmark.storage.base import Reader, Traits, Writer
from dlio_benchmark.storage.oserrors import explained, wrong_length
from dlio_benchmark.storage.posix_files import CachingWriter, DraftWriter, FileReader, FileWriter, WriteBehindWriter
from dlio_benchmark.units import MIB

# A local call is a memory copy: a larger chunk falls out of the core's cache, and a smaller one costs more calls.
_LOCAL = Traits(chunk_bytes=MIB, least_threads=1, most_threads=4)
_NETWORK = Traits(chunk_bytes=MIB, least_threads=4, most_threads=8)
_IN_MEMORY = ("tmpfs", "ramfs")
_OWN_CACHE = ("gpfs", "zfs", "beegfs")  # these cache outside the page cache, where mincore cannot look


class PosixStorage:
    def __init__(self, folder: str, activity: Activity, network: bool = False) -> None:
        self._folder = folder
        self._activity = activity
        self._mount = machine.mount_of(folder)
        self._locks: dict[str, int] = {}
        self.traits = _NETWORK if network or self._mount.is_network else _LOCAL

    def locate(self, key: str = "") -> str:
        return f"{self._folder}/{key}" if key else self._folder

    def create(self, key: str, size_bytes: int, chunk_bytes: int) -> Writer:
        path = self.locate(key)
        fd = self._open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        return self._growing_writer(fd, path)

    def create_whole(self, key: str, chunk_bytes: int) -> Writer:
        folder, name = os.path.split(path := self.locate(key))
        fd = self._open(draft := f"{folder}/.{name}.draft", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW)
        return DraftWriter(self._growing_writer(fd, path), draft, path)

    def settle(self) -> None:
        if self._mount.type not in _IN_MEMORY:
            with explained("syncfs", self._folder):
                pagecache.sync_file_system(self._folder, self._activity.advance)

    def update(self, key: str, chunk_bytes: int) -> Writer:
        path = self.locate(key)
        fd = self._open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW)
        return FileWriter(fd, path) if self._mount.type in _IN_MEMORY else CachingWriter(fd, path, self._activity)

    def open(self, key: str, size_bytes: int | None = None, cold: bool = False) -> Reader:
        path = self.locate(key)
        fd = self._open(path, os.O_RDONLY)
        with contextlib.ExitStack() as on_failure, explained("stat", path):
            on_failure.callback(os.close, fd)
            found_bytes = os.fstat(fd).st_size
            if size_bytes is not None and found_bytes != size_bytes:
                raise wrong_length(path, found_bytes, size_bytes)
            if cold:
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            on_failure.pop_all()
        return self._reader(fd, path, found_bytes)

    def size(self, key: str) -> int | None:
        path = self.locate(key)
        with explained("stat", path), contextlib.suppress(FileNotFoundError):
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise InputError("a file belongs here, but this is something else. Move it away.", path)
            return status.st_size
        return None

    def list(self, folder: str = "") -> Iterator[str]:
        path = self.locate(folder)
        with explained("list", path), contextlib.suppress(FileNotFoundError), os.scandir(path) as entries:
            yield from (entry.name for entry in entries)

    def remove(self, key: str) -> None:
        with explained("remove", self.locate(key)), contextlib.suppress(FileNotFoundError):
            os.unlink(self.locate(key))

    def make_folder(self, folder: str = "") -> bool:
        path = self.locate(folder)
        with explained("making the folder", path):
            try:
                os.makedirs(path)
            except FileExistsError:
                if not os.path.isdir(path):
                    raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None
                return False
        return True

    def remove_folder(self, folder: str = "") -> None:
        with contextlib.suppress(OSError):  # it holds someone else's files, or is a mount point
            os.rmdir(self.locate(folder))

    def put(self, key: str, content: bytes, durable: bool) -> None:
        path = self.locate(key)
        with explained("write", path):
            with open(draft := f"{path}.draft", "wb") as file:
                file.write(content)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            os.replace(draft, path)
            if durable:
                _sync_folder(os.path.dirname(path))
                _sync_folder(os.path.dirname(os.path.dirname(path)))

    def get(self, key: str, limit_bytes: int) -> bytes | None:
        path = self.locate(key)
        with explained("read", path), contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            return file.read(limit_bytes)
        return None

    def lock(self, key: str, content: bytes) -> None:
        path = self.locate(key)
        with explained("write", path):
            fd = self._locks[key] = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel frees it when a job is killed
            except BlockingIOError:
                return
            except OSError:
                pass  # a file system without locks; the content still shows who came last
            with open(path, "r+b") as file:
                file.write(content)
                file.truncate()

    def unlock(self, key: str) -> None:
        if key in self._locks:
            os.close(self._locks.pop(key))

    def evict(self, key: str) -> int | None:
        path = self.locate(key)
        with explained("cache eviction", path), open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            pagecache.evict(file.fileno(), status.st_size, self._activity.advance)
            # For a file that the caller could not write, mincore claims that every page is resident.
            if self._mount.type in _OWN_CACHE or not (status.st_uid == os.geteuid() or os.access(path, os.W_OK)):
                return None
            return pagecache.resident_bytes(file.fileno(), status.st_size, self._activity.advance)

    def free_bytes(self) -> int | None:
        with explained("statvfs", self._folder):
            status = os.statvfs(machine.nearest_existing(self._folder))
        return status.f_bavail * status.f_frsize if status.f_blocks else None

    def describe(self) -> dict[str, str | None]:
        return {
            "location": self._folder,
            "io_mode": "buffered",
            "file_system": self._mount.type,
            "mount_point": self._mount.point,
            "mount_options": self._mount.options,
            "striping": machine.striping_of(self._folder),
        }

    def _open(self, path: str, flags: int) -> int:
        with explained("open", path):
            return os.open(path, flags, 0o666)

    def _growing_writer(self, fd: int, path: str) -> Writer:
        return FileWriter(fd, path) if self._mount.type in _IN_MEMORY else WriteBehindWriter(fd, path, self._activity)

    def _reader(self, fd: int, path: str, size_bytes: int) -> Reader:
        return FileReader(fd, path, size_bytes)


def _sync_folder(path: str) -> None:
    """Make the folder's names durable, where the user and the file system are able to."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
    finally:
        os.close(fd)
