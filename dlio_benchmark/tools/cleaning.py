"""What `dlio clean` does: finding the benchmark's files and uploads, by the same rule as a rerun, and removing them."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import DeniedError
from dlio_benchmark.io.storage.abilities import TRIAL_NAME
from dlio_benchmark.io.storage.base import Storage, Upload, draft_of
from dlio_benchmark.io.storage.posix import PosixStorage
from dlio_benchmark.runtime.ownership.lock import LOCK_NAME, holder_of, in_use, is_lock
from dlio_benchmark.runtime.ownership.proof import Coverage, Examiner, NotOurs, Usage, foreign_manifests
from dlio_benchmark.runtime.ownership.uploads import own_uploads
from dlio_benchmark.tools.inventory import coverages_of, manifests_for

_LOCK_NAMES = re.compile(rf"{re.escape(LOCK_NAME)}([-.].+)?")


@dataclass
class Leftover:
    """The benchmark's files that go with one manifest, or the dead locks of one folder."""

    storage: Storage
    small_files: list[str]  # the manifest and its draft, or the locks
    coverage: Coverage | None = None
    usage: Usage = field(default_factory=Usage)
    foreign: set[str] = field(default_factory=set)  # keys that the manifest covers, but whose files are not ours

    def files(self) -> Iterator[str]:
        """The manifest comes last, so that a removal that is cut off can be taken up again."""
        for file in self.coverage.files() if self.coverage and self.usage.files else ():
            if file.key not in self.foreign and self.storage.status(file.key):
                yield file.key
        yield from self.small_files

    def remove_folders(self) -> None:
        for folder in self.coverage.folders() if self.coverage else ():
            self.storage.remove_folder(folder)


def find_leftovers(top: str) -> list[Leftover]:
    """In a folder and below it. The search follows no link to a folder. Refuses if a job is writing there."""
    activity, found = Activity(), []
    _refuse_if_in_use(PosixStorage(os.path.dirname(top), activity))  # `top` may be one checkpoint of a running job
    for folder, subfolders, names in os.walk(top):
        subfolders.sort()
        if hidden := sorted({name.removesuffix(".draft") for name in names if name.startswith(".")}):
            storage = PosixStorage(folder, activity)
            _refuse_if_in_use(storage)
            for name in hidden:
                with contextlib.suppress(DeniedError):  # another user's
                    found += _leftovers_of(storage, name, activity)
            if dead := [name for name in sorted(names) if _is_lock_file(storage, name) or _is_trial(storage, name)]:
                found.append(Leftover(storage, dead))
    return found


def _leftovers_of(storage: Storage, name: str, activity: Activity) -> list[Leftover]:
    leftovers = [_examine(storage, coverage, activity) for coverage in coverages_of(storage, name, activity)]
    if leftovers:
        foreign = foreign_manifests(storage, name)
        leftovers[-1].small_files = [
            key for key in (draft_of(name), name) if storage.status(key) and key not in foreign
        ]
    return leftovers


def _examine(storage: Storage, coverage: Coverage, activity: Activity) -> Leftover:
    examiner, leftover = Examiner(storage, coverage, activity), Leftover(storage, [], coverage)
    try:
        leftover.usage = examiner.require_ours(coverage.files(), "")
    except NotOurs:  # then a sample speaks for nothing, and each file is read
        for file, status in examiner.present(coverage.files()):
            if examiner.is_ours(file, status):
                leftover.usage += Usage(1, status.size_bytes)
            else:
                leftover.foreign.add(file.key)
    return leftover


def _refuse_if_in_use(storage: Storage) -> None:
    if not os.access(storage.locate(), os.R_OK):
        return
    for name in storage.list():
        if _is_lock_file(storage, name) and storage.is_locked(name):
            raise in_use(storage, holder_of(storage, name))


def _is_lock_file(storage: Storage, name: str) -> bool:
    return bool(_LOCK_NAMES.fullmatch(name)) and os.access(storage.locate(name), os.R_OK) and is_lock(storage, name)


def _is_trial(storage: Storage, name: str) -> bool:
    """What a job that was killed while it tried the mount leaves: a few zeros."""
    status = storage.status(name) if TRIAL_NAME.fullmatch(name) else None
    return status is not None and status.is_file and not any(storage.get(name, status.size_bytes) or b"")


def sort_uploads(storage: Storage, open_folder: Callable[[str], Storage]) -> Iterator[tuple[Upload, bool]]:
    """Each open upload, and whether it is ours. Its manifest may lie above the prefix that was given."""
    uploads, ours = storage.open_uploads(), set[str]()
    bucket = "/".join(storage.locate().split("/")[:3])
    by_manifest: dict[tuple[str, str], list[Upload]] = {}
    for upload in uploads:
        key = storage.locate(upload.key).removeprefix(f"{bucket}/")
        for folder, name in manifests_for(key):
            within = upload._replace(key=key.removeprefix(f"{folder}/") if folder else key)
            by_manifest.setdefault((folder, name), []).append(within)
    for (folder, name), candidates in by_manifest.items():
        there = open_folder(f"{bucket}/{folder}")
        for coverage in coverages_of(there, name, Activity()):
            ours.update(upload.id for upload in own_uploads(there, coverage, candidates))
    return ((upload, upload.id in ours) for upload in uploads)
