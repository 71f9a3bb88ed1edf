"""Starting on a disk that an earlier job filled, where not even the lock or a log can be written."""

from collections.abc import Iterable

from dlio_benchmark.activity import Activity
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.runtime.ownership.proof import Coverage, Examiner
from dlio_benchmark.units import KIB

_ENOUGH_BYTES = 256 * KIB
_ENOUGH_FILES = 16


def is_full(storage: Storage) -> bool:
    free = storage.free_space()
    return (free.size_bytes is not None and free.size_bytes < _ENOUGH_BYTES) or (
        free.files is not None and free.files < _ENOUGH_FILES
    )


def make_room(storage: Storage, coverages: Iterable[Coverage], activity: Activity) -> None:
    """Remove a few files of a write that was cut off, and no more. They are of no use to anyone."""
    removed_files = removed_bytes = 0
    for coverage in coverages:
        examiner = Examiner(storage, coverage, activity)
        for file, status in examiner.present(() if coverage.finished else coverage.files()):
            if examiner.is_ours(file, status):
                storage.remove(file.key)
                removed_files, removed_bytes = removed_files + 1, removed_bytes + status.size_bytes
            # A quota does not show in the free space, so something is removed in any case.
            if (removed_files >= _ENOUGH_FILES or removed_bytes >= _ENOUGH_BYTES) and not is_full(storage):
                return
