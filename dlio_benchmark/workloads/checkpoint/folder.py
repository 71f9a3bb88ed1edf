"""A run's checkpoints in one folder: their manifests, what is in their way, and which of them stay."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import CorruptError, InputError, StorageError, refusing
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.mpi.background import Team
from dlio_benchmark.ownership.claim import Claim, changed_meanwhile
from dlio_benchmark.ownership.proof import ALL, ListedFile, ManifestFiles, NotOurs, Usage, foreign_manifests
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.checkpoint import manifests
from dlio_benchmark.workloads.checkpoint.encoding import encoding_of
from dlio_benchmark.workloads.checkpoint.footprint import Versions
from dlio_benchmark.workloads.checkpoint.manifests import (
    ChainLink,
    Manifest,
    PlannedCheckpoints,
    key_in,
    read_mark_in,
    stored_names,
)
from dlio_benchmark.workloads.checkpoint.plan import Names, Plan


@dataclass(frozen=True)
class CheckpointFiles(ManifestFiles):
    folder: str
    manifest: Manifest | None  # None if it is missing or damaged, and so proves nothing
    unmarked: frozenset[str] = frozenset()  # keys that go whoever wrote them, by run.replace_unmarked

    @property
    def manifest_key(self) -> str:
        return key_in(self.folder, manifests.FILE_NAME)

    @property
    def is_finished(self) -> bool:
        return bool(self.manifest and self.manifest.complete)

    def store_manifest(self, storage: Storage, is_finished: bool, durable: bool) -> None:
        assert self.manifest
        manifests.store(storage, self.folder, replace(self.manifest, complete=is_finished), durable)

    def files(self, share: slice = ALL) -> Iterator[ListedFile]:
        if manifest := self.manifest:
            encoding = encoding_of(manifest)
            if len(manifest.hosts) > 1 and not share.start:
                yield read_mark_in(self.folder)
            for rank in manifest.ranks_here[share]:
                listed = encoding.listed_files(self.folder, manifest, rank)
                yield from (file for file in listed if file.key not in self.unmarked)
        yield from (ListedFile(key, None) for key in sorted(self.unmarked)[share])

    def drafts(self, storage: Storage, activity: Activity) -> Iterator[ListedFile]:
        if self.manifest and not self.is_finished:
            yield from encoding_of(self.manifest).temporary_files(storage, self.folder, self.manifest)

    def folders(self) -> Iterable[str]:
        return [self.folder]


def stored_checkpoints(storage: Storage) -> Iterator[CheckpointFiles]:
    return (
        CheckpointFiles(name, _load_if_sound(storage, name))
        for name in stored_names(storage)
        if not _is_link(storage, name)
    )


class CheckpointFolder:
    """Checkpoints go by their number in `names`. Every method that touches storage is a collective."""

    def __init__(
        self,
        context: RunContext,
        storage: Storage,
        claim: Claim,
        plan: Plan,
        names: Names,
        drains_to: str | None = None,
    ) -> None:
        self._team: Team = context.group
        self._context, self._storage, self._claim, self._names = context, storage, claim, names
        self.versions = Versions(context.settings, len(names))
        self._durable = context.settings.checkpoint.fsync
        self._replace_unmarked = context.settings.run.replace_unmarked
        self._oldest = 0
        self._template = Manifest(
            "",
            plan,
            context.recipe,
            *context.layout_for(claim),
            None if claim.is_shared else tuple(claim.ranks),
            run_started_utc=context.recorder.started_utc,
            drains_to=drains_to,
            series=None if drains_to else PlannedCheckpoints(names, self.versions.keep),
        )

    def prepare(self, held: int, space_bytes: Callable[[int], int], remedy: str) -> None:
        """Refuse unless the old files in the way are ours, and reserve room to hold that many checkpoints.

        `space_bytes` gives the most that a rank stores, from the size of its state.
        """
        context, claim, new = self._context, self._claim, self.manifest(0)
        self._earlier = claim.read_once(
            lambda: _find_in_the_way(self._storage, new, self._names, self._replace_unmarked, context.activity),
            lambda found: [replace(each, manifest=each.manifest and each.manifest.without_hosts()) for each in found],
        )
        with refusing():
            replaced = claim.check(self._earlier, None if self._replace_unmarked else _remedy_for(new))
        files = held * len(encoding_of(new).own_keys(new, context.rank))
        if claim.is_folder_owner:  # each checkpoint also has its folder and its manifest
            files, replaced = files + 2 * held, replaced + Usage(2 * len(self._earlier))
        claim.reserve("checkpoints", Usage(files, space_bytes(new.plan.bytes_of(context.rank))), replaced, remedy)

    def worked_by(self, team: Team, storage: Storage) -> "CheckpointFolder":
        """For other threads to take over, once the earlier checkpoints are cleared."""
        other = copy.copy(self)
        other._team, other._storage, other._claim = team, storage, self._claim.worked_by(team, storage)
        return other

    def manifest(self, number: int) -> Manifest:
        settings = self._context.settings.incremental
        earlier = (self._names[each] for each in range(self.versions.chain_start(number), number))
        link = ChainLink(settings, number, tuple(earlier)) if settings.is_on else None
        return replace(self._template, name=self._names[number], link=link)

    def clear_earlier(self) -> None:
        """All at once, so that a run that is cut off never leaves a mix of its own and earlier checkpoints."""
        self._team.activity.enter("removing old checkpoints")
        self._claim.remove(self._earlier, self._durable, spares_foreign=self._replace_unmarked)

    def announce(self, number: int) -> None:
        self._claim.announce(self._whole(number), self._durable, [self._names[number]])
        self._claim.refresh([self._names[number]])

    def commit(self, number: int) -> None:
        self._claim.commit(self._whole(number), self._durable)

    def apply_keep_limit(self, newest: int) -> None:
        """Remove what lies beyond `run.keep_checkpoints`, counting back from that checkpoint."""
        self.keep_from(newest + 1 - self.versions.keep)

    def keep_from(self, number: int) -> None:
        """Remove what neither this checkpoint nor any later one needs."""
        if (start := self.versions.chain_start(number)) > self._oldest:
            self._team.activity.enter("removing old checkpoints")
            retired = [self._whole(each) for each in range(self._oldest, start)]
            try:
                self._claim.check(retired, remedy="")
            except NotOurs as error:
                raise changed_meanwhile(error.file) from None
            self._claim.remove(retired, self._durable)
            self._oldest = start

    def evict(self, number: int) -> None:
        """By the writer too, so that a reader on another host leaves nothing for a later run here."""
        if number >= self._oldest:
            manifest = self.manifest(number)
            keys = encoding_of(manifest).own_keys(manifest, self._context.rank)
            self._team.run(lambda: [self._storage.evict(key) for key in keys])

    def _whole(self, number: int) -> CheckpointFiles:
        return CheckpointFiles(self._names[number], replace(self.manifest(number), complete=True))


def _remedy_for(new: Manifest) -> str:
    folder_key = "tiering.scratch_folder" if new.drains_to else "checkpoint_folder"
    return f"Choose another {folder_key}, or set run.replace_unmarked=true if the file may be lost."


def _find_in_the_way(
    storage: Storage, new: Manifest, names: Names, replace_unmarked: bool, activity: Activity
) -> list[CheckpointFiles]:
    """What a run must remove, oldest first. `new` is the manifest of one of its checkpoints.

    It refuses a file that has one of the run's names and is in no manifest. The others are for the ranks to prove.
    """
    # The model's own names too: a checkpoint must not end up beside DLIO's files of the same step.
    taken = new.plan.file_names(new.ranks_here) | _file_names(new)
    found, file_names = [], {}  # the names by all that they depend on, as most manifests are of one run
    for name in stored_names(storage):
        activity.advance()
        if name not in names:
            found += _dependents(storage, name, names, new.drains_to)
            continue
        present, foreign = set(storage.list(name)), foreign_manifests(storage, f"{name}/{manifests.FILE_NAME}")
        old = None if foreign else _load_if_sound(storage, name)
        if old and _is_link(storage, name):
            message = "this is a link to a checkpoint in another folder, which a job may be using. Remove the link."
            raise InputError(message, storage.locate(name))
        in_the_way = present & taken
        if old and not replace_unmarked:
            if (kind := (old.plan, old.method, old.local_ranks)) not in file_names:
                file_names[kind] = _file_names(old)
            in_the_way -= file_names[kind]
        unmarked = [*foreign, *(f"{name}/{file}" for file in sorted(in_the_way))]
        if unmarked and not replace_unmarked:
            raise NotOurs(storage.locate(unmarked[0]), _remedy_for(new))
        if old or unmarked or manifests.FILE_NAME in present:
            found.append(CheckpointFiles(name, old, frozenset(unmarked)))
    return found


def _is_link(storage: Storage, name: str) -> bool:
    return (status := storage.status(name)) is not None and not status.is_folder and not status.is_file


def _file_names(manifest: Manifest) -> set[str]:
    return encoding_of(manifest).file_names(manifest.plan, manifest.ranks_here)


def _dependents(storage: Storage, name: str, replaced: Names, drains_to: str | None) -> list[CheckpointFiles]:
    """It goes with those that are replaced if it is an increment on one of them, or their copy in scratch."""
    try:
        old = manifests.load(storage, name)
    except (CorruptError, InputError, StorageError):
        return []
    if not old or old.name != name or _is_link(storage, name):
        return []
    depends = any(link in replaced for link in old.chain) or (drains_to and old.drains_to == drains_to)
    if depends and (foreign := foreign_manifests(storage, f"{name}/{manifests.FILE_NAME}")):
        raise NotOurs(storage.locate(foreign[0]), "Move it away.")
    return [CheckpointFiles(name, old)] if depends else []


def _load_if_sound(storage: Storage, name: str) -> Manifest | None:
    with contextlib.suppress(CorruptError):
        return manifests.load(storage, name)
    return None
