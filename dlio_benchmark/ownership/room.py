"""Free space: whether all that a run will make fits, and starting on a disk that an earlier job filled."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import BenchmarkError, InputError
from dlio_benchmark.io.storage.base import Space, Storage
from dlio_benchmark.notices import Notice
from dlio_benchmark.ownership.proof import ManifestFiles, OwnershipChecker, Usage, ignore
from dlio_benchmark.units import KIB, format_size

_ENOUGH = Usage(16, 256 * KIB)  # for a lease, a manifest and a log


@dataclass
class _Stage:
    """Work that removes its old files, and then makes its new ones."""

    needed: Usage = field(default_factory=Usage)
    replaced: Usage = field(default_factory=Usage)
    is_kept: bool = True  # when the next stage begins


@dataclass
class _FileSystem:
    free: Space
    stages: dict[str, _Stage] = field(default_factory=dict)
    remedies: dict[str, str] = field(default_factory=dict)  # by folder

    def peak(self, measure: str) -> tuple[int, int]:
        """At the fullest moment: what the run holds, and what it has removed by then."""
        held = removed = 0
        moments = []
        for stage in self.stages.values():
            needed, removed = getattr(stage.needed, measure), removed + getattr(stage.replaced, measure)
            moments.append((held + needed, removed))
            held += needed if stage.is_kept else 0
        return max(moments, key=lambda moment: moment[0] - moment[1])

    def shortfall(self) -> str | None:
        for measure, free, show in (
            ("size_bytes", self.free.size_bytes, format_size),
            ("files", self.free.files, "{:,} files".format),
        ):
            needed, removed = self.peak(measure)
            if free is not None and needed > free + removed:
                folders = f" in {' and '.join(self.remedies)}" if len(self.remedies) > 1 else ""
                return f"the run needs {show(needed)}{folders}, and there is room for {show(free + removed)}."
        return None


class Room:
    """What a run needs of each file system on which this rank owns a folder."""

    def __init__(self) -> None:
        self._file_systems: dict[object, _FileSystem] = {}

    def reserve(self, storage: Storage, stage: str, needed: Usage, replaced: Usage, is_kept: bool, remedy: str) -> None:
        """Stages are reserved in the order in which they run. What has one stage's name is held at one time."""
        free = storage.free_space()
        file_system = self._file_systems.setdefault(free.file_system, _FileSystem(free))
        file_system.free, file_system.remedies[storage.locate()] = free, remedy
        total = file_system.stages.setdefault(stage, _Stage(is_kept=False))
        total.needed, total.replaced = total.needed + needed, total.replaced + replaced
        total.is_kept |= is_kept

    def require(self) -> list[Notice]:
        notices = []
        for file_system in self._file_systems.values():
            if shortfall := file_system.shortfall():
                where = next(iter(file_system.remedies))
                if not file_system.free.is_nominal:
                    remedies = ", or ".join(dict.fromkeys(file_system.remedies.values()))
                    remedy = f"Free some, or {remedies}. dlio clean lists what earlier runs left."
                    raise InputError(f"too little free space: {shortfall} {remedy}", where)
                finding = f"{where} is a bucket mount, whose size is not the bucket's. By that size, {shortfall}"
                notices.append(Notice("room_unknown", finding))
        return notices


def is_full(storage: Storage) -> bool:
    free = storage.free_space()
    lacks_bytes = free.size_bytes is not None and free.size_bytes < _ENOUGH.size_bytes
    return not free.is_nominal and (lacks_bytes or (free.files is not None and free.files < _ENOUGH.files))


def make_room(storage: Storage, earlier: Callable[[], Iterable[ManifestFiles]], activity: Activity) -> None:
    """Remove a few files of a write that was cut off, and no more. They are of no use to anyone."""
    removed = Usage()
    with contextlib.suppress(BenchmarkError):  # the checks that follow say what is wrong
        for listed in earlier():
            checker = OwnershipChecker(storage, listed, activity)
            for file in () if listed.is_finished else listed.files():
                removed += checker.remove([file], on_foreign=ignore)
                # A quota does not show in the free space, so something is removed in any case.
                has_removed = removed.files >= _ENOUGH.files or removed.size_bytes >= _ENOUGH.size_bytes
                if has_removed and not is_full(storage):
                    return
