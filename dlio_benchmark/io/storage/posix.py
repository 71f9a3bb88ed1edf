"""A folder on any mounted file system, through the page cache."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path

from dlio_benchmark import machine
from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.io import output_files
from dlio_benchmark.io.storage import OpenOptions, caches
from dlio_benchmark.io.storage.abilities import try_mount
from dlio_benchmark.io.storage.base import (
    Eviction,
    FileStatus,
    MountAbilities,
    Reader,
    Space,
    Storage,
    Traits,
    Writer,
    draft_of,
)
from dlio_benchmark.io.storage.oserrors import NO_ROOM, explained, wrong_length
from dlio_benchmark.io.storage.posix_files import (
    DraftWriter,
    FileReader,
    FileWriter,
    PiecewiseFlushWriter,
    WatchedFlushWriter,
    WriteBehindWriter,
)
from dlio_benchmark.units import KIB, MIB

# A local call is a memory copy: a larger chunk falls out of the core's cache, and a smaller one costs more calls.
_MEMORY = Traits(chunk_bytes=MIB, least_threads=1, most_threads=4)
# A second reader keeps a disk busy while the first checks its data.
_DISK = Traits(chunk_bytes=MIB, least_threads=1, most_threads=4, least_read_threads=2)
# Threads take turns at Python's lock twice for each chunk, so several of them need larger chunks.
_NETWORK = Traits(chunk_bytes=4 * MIB, least_threads=4, most_threads=8, buffer_bytes=16 * MIB)
# A FUSE client reads ahead and writes behind in a process of its own, which needs CPU time too.
_FUSE = Traits(chunk_bytes=MIB, least_threads=4, most_threads=8, least_read_threads=2, least_write_threads=1)
# With two readers in one file, its client fetched up to a third of the data twice, and a full link gave that much less.
_MOOSEFS = replace(_FUSE, reads_in_order=True)
_CORE_CACHE_SIZE = "/sys/devices/system/cpu/cpu0/cache/index2/size"
_USUAL_BLOCK_BYTES = 4096
_REMEMBERED_FOLDERS = 4096
_OWN_CACHE = ("gpfs", "zfs", "beegfs")  # these cache outside the page cache, where mincore cannot look


def open_folder(settings: StorageSettings, folder: str, activity: Activity, options: OpenOptions) -> Storage:
    path = resolve_folder(settings, folder)
    return PosixStorage(path, activity, settings.back_end.hosts_share_files, options.write_behind)


def resolve_folder(settings: StorageSettings, folder: str) -> str:
    """The absolute path of a folder, which may be given relative to `storage.storage_root`."""
    for path in (folder,) if os.path.isabs(folder.removeprefix("file://")) else (folder, settings.storage_root):
        if "://" in path.removeprefix("file://"):
            kind = settings.storage_type
            raise InputError(f"{path} is a URL, but storage.storage_type is {kind}. Give a path, or use s3.")
    root, folder = (os.path.expanduser(path.removeprefix("file://")) for path in (settings.storage_root, folder))
    # mlpstorage sends a checkpoint folder that already starts with the root, and a data folder that does not.
    inside_root = f"{os.path.normpath(folder)}/".startswith(f"{os.path.normpath(root)}/")
    return os.path.abspath(folder if inside_root else os.path.join(root, folder))


def _traits_of(mount: machine.Mount) -> Traits:
    if mount.is_fuse:
        return _MOOSEFS if mount.source.startswith("mfs#") else _FUSE
    if mount.is_network:
        return _NETWORK
    return replace(_MEMORY, chunk_bytes=_memory_chunk_bytes(_core_cache_bytes())) if mount.is_memory else _DISK


def _memory_chunk_bytes(cache_bytes: int) -> int:
    """The kernel's copy passes as many bytes again through the cache, so a chunk must leave half of it free.

    Under 512 KiB the calls cost more than the cache saves, so a cache that is too small for that is not aimed at.
    """
    return MIB // 2 if MIB <= cache_bytes < 2 * MIB else MIB


def _core_cache_bytes() -> int:
    """The size of the second-level cache, or 0 if the kernel does not say."""
    with contextlib.suppress(OSError, ValueError):
        return int(Path(_CORE_CACHE_SIZE).read_text().strip().removesuffix("K")) * KIB
    return 0


def _limit(free: int, total: int) -> int | None:
    """A file system with no limit gives a total of 0, or like CephFS and DAOS sets every bit of the free count."""
    return free if total and 0 <= free < 2**63 - 1 else None


class PosixStorage(Storage):
    def __init__(self, folder: str, activity: Activity, network: bool = False, write_behind: bool = True) -> None:
        self._folder = folder
        self._activity = activity
        self._mount = machine.mount_of(folder)
        self._write_behind = write_behind and not self._mount.is_memory
        self._dirty_limit_bytes = machine.memory_limit_bytes() // 16  # other ranks need their share of a container
        self._abilities = MountAbilities()
        self._real_folder = ""  # without links; known from the first refresh on
        self._refreshed: set[str] = set()
        traits = _NETWORK if network else _traits_of(self._mount)
        # A bucket's client streams a file only while it is written in order. Then it turns, unseen, to a local copy.
        self.traits = replace(traits, is_file_system=True, prefers_order=self._mount.is_bucket)

    def locate(self, key: str = "") -> str:
        return f"{self._folder}/{key}" if key else self._folder

    def try_abilities(self) -> MountAbilities:
        with explained("write", self._folder):
            return try_mount(self._folder, direct=False)

    def adapt(self, abilities: MountAbilities) -> None:
        self._abilities = abilities
        self.traits = replace(self.traits, random_writes=abilities.random_writes, whole_files=abilities.rename)

    def refresh(self, key: str = "") -> None:
        """The folders above ours are looked up anew only the first time, and when the key is no folder."""
        if self._mount.is_local:
            return
        if not (self._real_folder and self._refresh_downward(key)):
            self._refresh_whole_path(key)
            self._real_folder = self._real_folder or os.path.realpath(self._folder)
        if len(self._refreshed) >= _REMEMBERED_FOLDERS:
            self._refreshed.clear()
        self._refreshed.add(key)

    def refresh_length(self, key: str) -> None:
        """GlusterFS's client gives the length from the server's last reply, even to statx. A sync gets a new reply."""
        if self._mount.is_fuse and not self._mount.is_bucket:
            path = self.locate(key)
            with contextlib.suppress(OSError), open(path, "rb", 0) as file:  # the read tells of any real fault
                caches.watch_flush(partial(os.fsync, file.fileno()), self._activity.advance)

    def create(self, key: str, size_bytes: int, chunk_bytes: int) -> Writer:
        path = self.locate(key)
        return self._growing_writer(self._open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL), path)

    def create_whole(self, key: str, chunk_bytes: int) -> Writer:
        path = self.locate(key)
        draft = self.locate(hidden_draft_of(key)) if self._abilities.rename else path
        fd = self._open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        return DraftWriter(self._growing_writer(fd, path), draft, path, self._activity)

    def sync_all(self) -> None:
        if not self._mount.is_memory:
            with explained("syncfs", self._folder):
                caches.sync_file_system(self._folder, self._activity.advance)

    def update(self, key: str, chunk_bytes: int) -> Writer:
        path = self.locate(key)
        if self._mount.is_fuse:  # GlusterFS opens a file that another host has replaced, and fails only the write
            caches.forget_file(path)
        fd = self._open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW)
        return PiecewiseFlushWriter(fd, path, self._activity) if self._write_behind else self._growing_writer(fd, path)

    def open(self, key: str, size_bytes: int | None = None, cold: bool = False) -> Reader:
        path = self.locate(key)
        fd = self._open(path, os.O_RDONLY)
        with contextlib.ExitStack() as on_failure, explained("stat", path):
            on_failure.callback(_close_quietly, fd)
            found_bytes = os.fstat(fd).st_size
            if size_bytes not in (None, found_bytes):  # FUSE does not renew a cached length on open
                found_bytes = self._status(fd).size_bytes
            if size_bytes is not None and found_bytes != size_bytes:
                raise wrong_length(path, found_bytes, size_bytes)
            if cold:
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            on_failure.pop_all()
        return self._reader(fd, path, found_bytes)

    def read_pieces(self, key: str, pieces: Iterable[range]) -> Sequence[bytes]:
        with _opened(self.locate(key), "read") as fd:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
            return [os.pread(fd, len(piece), piece.start) for piece in pieces]

    def read_ahead(self, key: str, size_bytes: int) -> None:
        """Over a network the open is what takes long, and there threads keep several in flight."""
        if self._mount.is_local and not self._mount.is_memory:
            with contextlib.suppress(OSError):
                fd = os.open(self.locate(key), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                try:
                    os.posix_fadvise(fd, 0, size_bytes, os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(fd)

    def skip_hole(self, key: str, offset: int, size_bytes: int) -> int:
        with _opened(self.locate(key), "read") as fd:
            return _next_data(fd, offset, size_bytes)

    def hole_bytes(self, key: str) -> int:
        """Ask after an eviction: space that was only reserved counts as data while it is cached."""
        holes = offset = 0
        with contextlib.suppress(OSError), open(self.locate(key), "rb", 0) as file:
            size_bytes = self._status(file.fileno()).size_bytes
            while offset < size_bytes and (start := file.seek(offset, os.SEEK_HOLE)) < size_bytes:
                offset = max(_next_data(file.fileno(), start, size_bytes), start + 1)
                holes += offset - start
                self._activity.advance()
        return holes

    def status(self, key: str) -> FileStatus | None:
        return self._status_if_there(self.locate(key), follow_links=False)

    def size(self, key: str) -> int | None:
        # Leases and manifests are hidden files. They decide what may be removed, so they never take the short way.
        is_hidden = os.path.basename(key).startswith(".")
        if not (self._mount.is_local or is_hidden) and (status := self._status_of_plain_file(key)):
            return status.size_bytes
        self._refresh_whole_path(key)
        status = self._status_if_there(self.locate(key), follow_links=True)
        if status and not status.is_file:
            raise InputError("a file belongs here, but this is something else. Move it away.", self.locate(key))
        return status.size_bytes if status else None

    def list(self, folder: str = "", prefix: str = "") -> Iterator[str]:
        self._refresh_whole_path(folder)
        path = self.locate(folder)
        with explained("list", path), contextlib.suppress(FileNotFoundError), os.scandir(path) as entries:
            for entry in entries:
                if entry.name.startswith(prefix):
                    yield entry.name
                else:
                    self._activity.advance()  # a folder of millions takes long, with nothing to show

    def remove(self, key: str) -> None:
        self._activity.before_change()
        path = self.locate(key)
        with explained("remove", path):
            try:
                os.unlink(path)
            except FileNotFoundError:
                pass
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
                caches.refresh(path)
                with _unless_gone():
                    os.unlink(path)

    def make_folder(self, folder: str = "") -> bool:
        self._activity.before_change()
        path = self.locate(folder)
        with explained("making the folder", path):
            try:
                caches.retrying(path, partial(os.makedirs, path))
            except FileExistsError:
                self._refresh_whole_path(folder)
                if not os.path.isdir(path):
                    raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None
                return False
        return True

    def remove_folder(self, folder: str = "") -> None:
        self._activity.before_change()
        with contextlib.suppress(OSError):  # it holds someone else's files, or is a mount point
            os.rmdir(self.locate(folder))

    def is_folder(self, folder: str = "") -> bool:
        self._refresh_whole_path(folder)
        return os.path.isdir(self.locate(folder))

    def put(self, key: str, content: bytes, durable: bool) -> None:
        self._activity.before_change()
        path, draft = Path(self.locate(key)), Path(self.locate(draft_of(key)))
        with explained("write", self.locate(key)):
            output_files.remove_if_there(draft)
            try:
                output_files.write_atomically(path, content, durable, draft, _open_new)
            except OSError as error:
                if error.errno not in NO_ROOM or not os.path.isfile(path):
                    raise
                # A full disk must not stop the removals that will free it, and those begin with a new manifest.
                output_files.overwrite(path, content, durable)
                output_files.remove_if_there(draft)

    def get(self, key: str, limit_bytes: int) -> bytes | None:
        if self.size(key) is None:
            return None
        path = self.locate(key)
        with explained("read", path), _unless_gone(), open(path, "rb") as file:
            return file.read(limit_bytes)
        return None

    def add(self, key: str, content: bytes) -> None:
        path = self.locate(key)
        with explained("write", path):
            output_files.write_new(Path(path), content, opener=_open_new)
        if content:
            with contextlib.suppress(OSError):  # some mounts have no modes
                os.chmod(path, 0o644)

    def evict(self, key: str) -> Eviction:
        path = self.locate(key)
        if self._mount.is_fuse:
            caches.forget_file(path)
        with _opened(path, "cache eviction") as fd:
            if (status := self._status(fd)).is_folder:
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            size_bytes = status.size_bytes
            caches.evict(fd, size_bytes, self._activity.advance)
            # For a file that the caller could not write, mincore claims that every page is resident.
            is_writable = os.fstat(fd).st_uid == os.geteuid() or os.access(path, os.W_OK)
            if self._mount.type in _OWN_CACHE or not is_writable:
                return Eviction(size_bytes, None)
            return Eviction(size_bytes, caches.resident_bytes(fd, size_bytes, self._activity.advance))

    def free_space(self) -> Space:
        with explained("statvfs", self._folder):
            folder = machine.nearest_existing(self._folder)
            found, device = os.statvfs(folder), os.stat(folder).st_dev
        free_blocks = _limit(found.f_bavail, found.f_blocks)
        free_bytes = free_blocks and free_blocks * found.f_frsize
        if self._mount.is_memory and (room_bytes := machine.container_room_bytes()) is not None:
            # Files in memory count against the writer's container, which is killed when it overflows.
            free_bytes = room_bytes if free_bytes is None else min(free_bytes, room_bytes)
        return Space(
            free_bytes,
            _limit(found.f_favail, found.f_files),
            # A network file system gives its transfer size in place of a block size, and ZFS its largest block.
            min(found.f_frsize, _USUAL_BLOCK_BYTES) if self._mount.is_local else 1,
            device,
            self._mount.is_bucket,
        )

    def describe(self) -> dict[str, str | bool | None]:
        return {
            "location": self._folder,
            "io_mode": "buffered",
            "write_behind": self._write_behind,
            "file_system": self._mount.type,
            "mount_point": self._mount.point,
            "mount_options": self._mount.options,
            "striping": machine.striping_of(self._folder),
        }

    def _refresh_whole_path(self, key: str) -> None:
        if not self._mount.is_local:
            caches.refresh(self.locate(key))

    def _refresh_downward(self, key: str) -> bool:
        """From our folder to the key. False if a step is missing or is no plain folder."""
        steps = accumulate(filter(None, key.split("/")), os.path.join, initial=self._real_folder)
        return all(caches.refresh_step(step, self._mount.is_fuse) for step in steps)

    def _status_of_plain_file(self, key: str) -> FileStatus | None:
        """The server's answer, with one walk for each folder and not for each file. None says nothing for certain.

        A folder that has been removed since that walk holds no files, so an outdated way to it can only give None.
        """
        folder = os.path.dirname(key)
        if folder not in self._refreshed:
            self.refresh(folder)
        elif not self._mount.is_fuse and not caches.reopen_folder(self.locate(folder)):
            return None
        status = self._status_if_there(self.locate(key), follow_links=False)
        return status if status and status.is_file else None

    def _status(self, file: str | int, follow_links: bool = True) -> FileStatus:
        return (caches.local_status if self._mount.is_local else caches.server_status)(file, follow_links)

    def _status_if_there(self, path: str, follow_links: bool) -> FileStatus | None:
        if self._mount.is_fuse:
            caches.forget_file(path)
        try:
            return self._status(path, follow_links)
        except OSError:  # not around the call, as these take as long as it does
            with explained("stat", path), _unless_gone():
                raise
        return None

    def _open(self, path: str, flags: int) -> int:
        with explained("open", path):
            if flags & os.O_CREAT:
                self._activity.before_change()
                return _open_new(path, flags)
            return caches.retrying(path, partial(os.open, path, flags))

    def _growing_writer(self, fd: int, path: str) -> Writer:
        if self._write_behind:
            return WriteBehindWriter(fd, path, self._activity, self._dirty_limit_bytes)
        return FileWriter(fd, path) if self._mount.is_memory else WatchedFlushWriter(fd, path, self._activity)

    def _reader(self, fd: int, path: str, size_bytes: int) -> Reader:
        return FileReader(fd, path, size_bytes)


def hidden_draft_of(key: str) -> str:
    """Where `create_whole` writes a file until it is whole."""
    folder, name = os.path.split(key)
    return os.path.join(folder, f".{name}.draft")


@contextlib.contextmanager
def _opened(path: str, purpose: str) -> Iterator[int]:
    """A descriptor for reading through the page cache, whatever the back end."""
    with explained(purpose, path):
        fd = caches.retrying(path, partial(os.open, path, os.O_RDONLY))
        try:
            yield fd
        finally:
            os.close(fd)


def _next_data(fd: int, offset: int, size_bytes: int) -> int:
    try:
        return os.lseek(fd, offset, os.SEEK_DATA)
    except OSError as error:
        return size_bytes if error.errno == errno.ENXIO else offset


def _open_new(path: str, flags: int) -> int:
    """The folder is known to have been made. A host that cannot see it yet makes it too, which asks the server."""
    try:
        return os.open(path, flags, 0o666)
    except OSError as error:
        # MooseFS says "exists" even without O_EXCL, if another host made the file between the look-up and the create.
        lost_a_race = error.errno == errno.EEXIST and not flags & os.O_EXCL
        if error.errno not in caches.STALE_ERRORS and not lost_a_race:
            raise
    caches.refresh(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return os.open(path, flags, 0o666)


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    """A stale handle means that another host has removed the file."""
    try:
        yield
    except OSError as error:
        if error.errno not in caches.STALE_ERRORS:
            raise


def _close_quietly(fd: int) -> None:
    """After a fault, which is the one to report."""
    with contextlib.suppress(OSError):
        os.close(fd)
