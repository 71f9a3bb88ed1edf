"""A run's checkpoints in one folder: their manifests, and which of them stay."""

import copy
from collections.abc import Callable
from dataclasses import replace

from dlio_benchmark.errors import refusing
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.mpi.background import Team
from dlio_benchmark.ownership.claim import Claim, changed_meanwhile
from dlio_benchmark.ownership.proof import NotOurs, Usage
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.checkpoint.earlier import CheckpointFiles, find_in_the_way, remedy_for
from dlio_benchmark.workloads.checkpoint.encoding.choice import encoding_of
from dlio_benchmark.workloads.checkpoint.manifests import ChainLink, Manifest, Series
from dlio_benchmark.workloads.checkpoint.names import Names
from dlio_benchmark.workloads.checkpoint.plan import Plan
from dlio_benchmark.workloads.checkpoint.versions import Versions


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
            tuple(host.name for host in context.cluster.hosts),
            tuple(context.cluster.host_index),
            None if claim.is_shared else claim.ranks,
            run_started_utc=context.recorder.started_utc,
            drains_to=drains_to,
            series=None if drains_to else Series(names, self.versions.keep),
        )

    def prepare(self, held: int, space_bytes: Callable[[int], int], remedy: str) -> None:
        """Refuse unless the old files in the way are ours, and reserve room to hold that many checkpoints.

        `space_bytes` gives the most that a rank stores, from the size of its state.
        """
        context, claim, new = self._context, self._claim, self.manifest(0)
        self._earlier = claim.read_once(
            lambda: find_in_the_way(self._storage, new, self._names, self._replace_unmarked, context.activity)
        )
        with refusing():
            replaced = claim.check(self._earlier, None if self._replace_unmarked else remedy_for(new))
        files = held * len(encoding_of(new).own_keys(new, context.rank))
        if claim.is_folder_owner:  # each checkpoint also has its folder and its manifest
            files, replaced = files + 2 * held, replaced + Usage(2 * len(self._earlier))
        claim.reserve("checkpoints", Usage(files, space_bytes(new.plan.bytes_by_rank[context.rank])), replaced, remedy)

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
        self._team.run(lambda: self._storage.refresh(self._names[number]))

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
