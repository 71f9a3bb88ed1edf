"""Operating-system errors, translated at the edge into sentences with a remedy."""

import errno

from dlio_benchmark.errors import CorruptError, DeniedError, FullError, MissingError, StorageError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

_PERMISSION = "Give this user access to the folder on every host, or choose another folder."
_REMEDIES = {
    errno.ENOSPC: "Free some space, or write less.",
    errno.EDQUOT: "Raise this user's quota, or write less.",
    errno.EFBIG: "Raise the file size limit (ulimit -f), or write smaller files.",
    errno.EACCES: _PERMISSION,
    errno.EPERM: _PERMISSION,
    errno.EROFS: "Mount the file system for writing, or choose another folder.",
    errno.ENOENT: "Check the path, that every host mounts it, and that the data was written.",
    errno.ENOTDIR: "Part of the path is a file; choose another folder.",
    errno.EEXIST: "Something else made that name; give each job a folder of its own.",
    errno.ESTALE: "Another host removed or replaced it; give each job a folder of its own.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
    errno.ENAMETOOLONG: "Choose a shorter path.",
}
_KINDS: dict[int, type[StorageError]] = {
    errno.ENOENT: MissingError,
    errno.EACCES: DeniedError,
    errno.EPERM: DeniedError,
    **dict.fromkeys(NO_ROOM, FullError),
}
_DEFAULT_REMEDY = "Check the storage and this host's kernel log."


def translate(error: OSError, call: str, path: str) -> StorageError:
    kind = _KINDS.get(error.errno or 0, StorageError)
    remedy = _REMEDIES.get(error.errno or 0, _DEFAULT_REMEDY)
    return kind(f"{call} failed: {error.strerror or error}. {remedy}", path)


class explained:
    """`with explained("open", path):` translates an OSError. A class, as it is entered for every file."""

    def __init__(self, call: str, path: str) -> None:
        self._call, self._path = call, path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            raise translate(error, self._call, self._path) from error


def wrong_length(path: str, found_bytes: int, wanted_bytes: int) -> CorruptError:
    return CorruptError(
        f"the file {'ends at offset' if found_bytes < wanted_bytes else 'runs on to offset'} {found_bytes}, "
        f"but {wanted_bytes} bytes were expected. It was cut short, or written with other settings; write it again.",
        path,
    )
