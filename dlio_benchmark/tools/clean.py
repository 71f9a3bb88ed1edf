"""What `dlio clean` does: finding the benchmark's files and uploads, by the same rule as a rerun, and removing them."""

import contextlib
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.training import FORMATS, DatasetSettings
from dlio_benchmark.errors import CorruptError, DeniedError
from dlio_benchmark.io.storage.abilities import TRIAL_NAME, trial_payload
from dlio_benchmark.io.storage.base import Storage, Upload, draft_of
from dlio_benchmark.io.storage.documents import MARK
from dlio_benchmark.io.storage.posix import PosixStorage
from dlio_benchmark.ownership import lease
from dlio_benchmark.ownership.lease import SoleLeases
from dlio_benchmark.ownership.proof import (
    KnownBytes,
    ListedFile,
    ManifestFiles,
    OwnershipChecker,
    Usage,
    first_data,
    foreign_manifests,
    own_uploads,
)
from dlio_benchmark.trust.counters.observer import TRIAL_BYTES
from dlio_benchmark.workloads.bandwidth import pattern
from dlio_benchmark.workloads.bandwidth.files import WrittenFiles
from dlio_benchmark.workloads.checkpoint import manifests as checkpoint_manifest
from dlio_benchmark.workloads.checkpoint.folder import CheckpointFiles
from dlio_benchmark.workloads.load import files as load_files
from dlio_benchmark.workloads.metadata.stored_tree import TreeFiles
from dlio_benchmark.workloads.training.dataset.files import DatasetFiles
from dlio_benchmark.workloads.training.dataset.layout import Split

_DATASET_MANIFEST = re.compile(rf"\.(train|valid)\.(.*)_of_(\d+)\.({'|'.join(FORMATS)})\.json")
_BANDWIDTH_MANIFEST = re.compile(r"\.(.+)\.manifest\.json")

_MOST_NAMED_FILES = 20  # for each manifest


@dataclass
class Leftover:
    """The benchmark's files that go with one manifest, or the small files that dead jobs left in one folder."""

    storage: Storage
    usage: Usage = field(default_factory=Usage)
    first_keys: list[str] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)  # keys that the manifest lists, but whose files are not ours

    def note(self, key: str) -> None:
        if len(self.first_keys) < _MOST_NAMED_FILES:
            self.first_keys.append(key)

    def add_small(self, key: str, removes: bool) -> None:
        if removes:
            self.storage.remove(key)
        self.note(key)
        self.usage += Usage(1)


def clean_folder(top: str, removes: bool) -> Iterator[Leftover]:
    """In a folder and below it. The search follows no link to a folder. It refuses first if a job is at work there."""
    leases, names_by_folder = SoleLeases(activity := Activity()), _candidates(top)
    folders = {folder: PosixStorage(folder, activity) for folder in names_by_folder}
    dead = {folder: leases.wait_until_free(storage, in_full=removes) for folder, storage in folders.items()}
    for leased, storage in folders.items():
        small = Leftover(storage)
        for key in dead[leased] if (leased, lease.PREFIX) in names_by_folder[leased] else ():
            with contextlib.suppress(DeniedError):
                small.add_small(key, removes)
        with leases.holding(storage) if removes else contextlib.nullcontext():
            for folder, name in names_by_folder[leased]:
                with contextlib.suppress(DeniedError):  # another user's
                    if _is_trial(storage, name):
                        small.add_small(name, removes)
                    here = PosixStorage(folder, activity)
                    yield from (_clean(here, listed, removes, activity) for listed in _listed_by(here, name))
        yield small


def clean_uploads(url: str, open_folder: Callable[[str], Storage], aborts: bool) -> Iterator[tuple[str, bool]]:
    """Each open upload under the prefix, and whether it is ours. It refuses first if a job is at work there."""
    storage, leases = open_folder(url), SoleLeases(Activity())
    bucket, uploads = "/".join(storage.locate().split("/")[:3]), storage.open_uploads()
    ours: dict[str, list[Upload]] = {storage.locate().rstrip("/"): []}  # by the folder of their lease
    for (folder, name), candidates in _by_manifest(storage, bucket, uploads).items():
        there = open_folder(f"{bucket}/{folder}")
        for listed in _listed_by(there, name):
            ids = {upload.id for upload in own_uploads(there, listed, candidates)}
            leased = f"{bucket}/{_lease_folder_of(folder, name)}".rstrip("/")
            ours.setdefault(leased, []).extend(upload for upload in uploads if upload.id in ids)
    folders = {folder: open_folder(folder) for folder in ours}
    for there in folders.values():
        leases.wait_until_free(there, in_full=aborts)
    for folder, there in folders.items() if aborts else ():
        with leases.holding(there):
            for upload in ours[folder]:
                storage.abort_upload(upload)
    own_ids = {upload.id for each in ours.values() for upload in each}
    return ((storage.locate(upload.key), upload.id in own_ids) for upload in uploads)


def _is_manifest_name(name: str) -> bool:
    is_fixed = name in (checkpoint_manifest.FILE_NAME, load_files.MANIFEST)
    return is_fixed or bool(_BANDWIDTH_MANIFEST.fullmatch(name) or _DATASET_MANIFEST.fullmatch(name))


def _lease_folder_of(folder: str, name: str) -> str:
    """A checkpoint or a tree has a folder of its own, and its job's lease is in the one above."""
    return posixpath.dirname(folder) if name == checkpoint_manifest.FILE_NAME else folder


def _listed_by(storage: Storage, name: str) -> list[ManifestFiles]:
    """What the file of this name, at the top of the storage, speaks for. Nothing, unless it is a sound manifest."""
    with contextlib.suppress(CorruptError):
        if name == checkpoint_manifest.FILE_NAME:
            with contextlib.suppress(CorruptError):
                return [*TreeFiles.load(storage, "")] or _checkpoint_in(storage)
            return _checkpoint_in(storage)
        if name == load_files.MANIFEST:
            return [*load_files.LoadFiles.load(storage)]
        if match := _BANDWIDTH_MANIFEST.fullmatch(name):
            return [*WrittenFiles.load(storage, match[1])]
        if match := _DATASET_MANIFEST.fullmatch(name):
            total = int(match[3])
            split = Split(match[1], total, 0, DatasetSettings(format=match[4], file_prefix=match[2]), total)
            return [found] if (found := DatasetFiles.load(storage, split)) else []
    return []


def _checkpoint_in(storage: Storage) -> list[ManifestFiles]:
    return [CheckpointFiles("", manifest)] if (manifest := checkpoint_manifest.load(storage, "")) else []


def _manifests_for(key: str) -> Iterator[tuple[str, str]]:
    """The folder and name of each manifest that could cover a file."""
    folder, _, name = key.rpartition("/")
    yield folder, checkpoint_manifest.FILE_NAME
    if match := re.fullmatch(r"(.+)\.\d{8}", name):
        yield folder, pattern.manifest_key(match[1])
    if match := re.fullmatch(r"(?:(.*)/)?(train|valid)/(?:\d+/)?([^/]*)_\d+(_of_\d+\.\w+)", key):
        yield match[1] or "", f".{match[2]}.{match[3]}{match[4]}.json"


def _candidates(top: str) -> dict[str, list[tuple[str, str]]]:
    """The folder and name of each manifest and trial file, by the folder of its lease. Leases go by their prefix."""
    found: dict[str, list[tuple[str, str]]] = {}
    for folder, subfolders, names in os.walk(top):
        subfolders.sort()
        hidden = (name for name in names if name.startswith("."))
        for name in sorted({lease.PREFIX if name.startswith(lease.PREFIX) else name for name in hidden}):
            if name == lease.PREFIX or TRIAL_NAME.fullmatch(name):
                found.setdefault(folder, []).append((folder, name))
            elif _is_manifest_name(manifest := name.removesuffix(".draft")) and _is_marked(f"{folder}/{name}"):
                real = os.path.realpath(folder) if os.path.islink(folder) else folder
                if (folder, manifest) not in (listed := found.setdefault(_lease_folder_of(real, manifest), [])):
                    listed.append((folder, manifest))
    return found


def _is_marked(path: str) -> bool:
    """So that no lease is put beside another program's manifest."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and not os.path.islink(path):
            with open(path, "rb") as file:
                return file.read(len(MARK)) == MARK
    return False


def _clean(storage: Storage, listed: ManifestFiles, removes: bool, activity: Activity) -> Leftover:
    """The manifest goes last, so that a removal that is cut off can be taken up again."""
    checker, leftover = OwnershipChecker(storage, listed, activity), Leftover(storage)

    def files() -> Iterator[ListedFile]:
        yield from listed.drafts(storage, activity)
        yield from listed.files()

    leftover.usage = checker.check(files(), leftover.foreign.append, leftover.note)
    foreign, foreign_names = set(leftover.foreign), foreign_manifests(storage, listed.manifest_key)
    if removes:
        leftover.usage = checker.remove((file for file in files() if file.key not in foreign), leftover.foreign.append)
    for key in (draft_of(listed.manifest_key), listed.manifest_key):
        if key not in foreign_names and storage.status(key):
            leftover.add_small(key, removes)
    for folder in (*listed.inner_folders(), *listed.folders()) if removes else ():
        storage.remove_folder(folder)
    return leftover


def _is_trial(storage: Storage, name: str) -> bool:
    """What a job that was killed while it tried the mount or the counters leaves."""
    status = storage.status(name) if TRIAL_NAME.fullmatch(name) else None
    content = KnownBytes(trial_payload(name).fill, TRIAL_BYTES, cut_off=True)
    if not status or not status.is_file:
        return False
    return not first_data(storage, name, status.size_bytes) or content.is_in(storage, name, status, thorough=True)


def _by_manifest(storage: Storage, bucket: str, uploads: Iterable[Upload]) -> dict[tuple[str, str], list[Upload]]:
    """By the folder and name of each manifest that could list them, which may lie above the prefix that was given."""
    found: dict[tuple[str, str], list[Upload]] = {}
    for upload in uploads:
        key = storage.locate(upload.key).removeprefix(f"{bucket}/")
        for folder, name in _manifests_for(key):
            within = upload._replace(key=key.removeprefix(f"{folder}/") if folder else key)
            found.setdefault((folder, name), []).append(within)
    return found
