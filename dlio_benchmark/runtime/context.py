"""What a workload is given: its settings, its place among the ranks, storage, and a voice."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from dlio_benchmark.activity import CHECKS, Activity
from dlio_benchmark.config.back_ends import BUFFERED, DIRECT
from dlio_benchmark.config.schema import Settings
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.payload import Recipe
from dlio_benchmark.io.storage import find_setup, open_storage
from dlio_benchmark.io.storage.base import Storage, worker_only
from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.mpi.cluster import Cluster, Place, RankLayout
from dlio_benchmark.mpi.group import Group
from dlio_benchmark.notices import Notice
from dlio_benchmark.ownership.claim import Claim, Claimant
from dlio_benchmark.ownership.proof import ManifestFiles
from dlio_benchmark.runtime.recorder import Recorder
from dlio_benchmark.runtime.soak import Iterations
from dlio_benchmark.trust.symptoms import DISCARDED
from dlio_benchmark.units import counted, format_size

if TYPE_CHECKING:
    from dlio_benchmark.trust.counters.route import Route

T = TypeVar("T")


class RunContext:
    """One rank's. A collective is a call that every rank must make; the basic ones are those of `group`."""

    def __init__(self, settings: Settings, group: Group, place: Place, recorder: Recorder, run_id: str) -> None:
        self.settings, self.group, self.place, self.recorder = settings, group, place, recorder
        self.rank, self.ranks, self.is_root = group.rank, group.size, group.is_root
        self.leads_host = place.leads_host
        self.activity = group.activity
        self.run_id = run_id
        self.recipe = Recipe(run_id, settings.payload.compress_ratio, settings.payload.dedup_ratio)
        self.routes: dict[str, Route | None] = {}  # to each storage, by its location; None unless this rank leads
        self.claimant = Claimant(group, place, run_id, recorder.started_utc, dead_jobs=recorder.dead_jobs)

    @property
    def cluster(self) -> Cluster:
        """On rank 0 alone."""
        return self.place.cluster

    def layout_for(self, claim: Claim) -> RankLayout:
        """A collective. Where every rank runs, for a new manifest. It is empty on a rank that stores none."""
        layout = self.cluster.layout if self.is_root else RankLayout()
        if not claim.is_shared:
            layout = self.group.broadcast(layout)
        return layout if claim.is_folder_owner else RankLayout()

    def run(self, step: Callable[[], T]) -> T:
        """Run a step of this rank's on the worker thread, under the watchdog. Storage is used only in such steps."""
        return self.group.run(step)

    def open_storage(
        self, folder: str, direct: bool | None = None, activity: Activity | None = None, is_measured: bool = True
    ) -> Storage:
        """A collective. The result describes the first storage that is measured.

        `direct` turns O_DIRECT on or off on a file system. Without it, `storage.storage_type` decides.
        """
        settings, write_behind = self.settings.storage, self.settings.streaming.write_behind
        if direct and settings.back_end.is_buffered:
            settings = replace(settings, storage_type=DIRECT)
        elif direct is False and settings.back_end.is_direct:
            settings = replace(settings, storage_type=BUFFERED)
        self.activity.enter(CHECKS)
        if setup := self.group.from_root(lambda: find_setup(settings, folder)):
            self.warn_of(setup.notices)
        storage = self.run(
            lambda: open_storage(settings, folder, activity or self.activity, self.rank, write_behind, setup)
        )
        self.group.barrier()
        if is_measured:
            self.recorder.note_storage(storage)
        if not storage.traits.keeps_data:
            self.warn_of([DISCARDED])
        return worker_only(storage)

    def claim_for_writing(self, storage: Storage, scope: str, earlier: Callable[[], Iterable[ManifestFiles]]) -> Claim:
        """A collective. `earlier` gives what earlier runs left in that scope; it is asked if the disk is full."""
        claim = Claim(self.claimant, storage, scope)
        claim.take_for_writing(earlier)
        self.recorder.note_abilities(storage, claim.abilities)
        return claim

    def claim_for_reading(self, storage: Storage, scope: str) -> Claim:
        """A collective."""
        claim = Claim(self.claimant, storage, scope)
        claim.take_for_reading()
        return claim

    def iterations(self, count: int, share: float = 1.0) -> Iterations:
        """That many, or in a soak as many as fit in that share of its duration."""
        duration = self.settings.run.duration
        return Iterations(self.group, count, duration and share * duration)

    def say(self, text: str) -> None:
        """Tell the user. Only rank 0 is heard."""
        self.recorder.say(text)

    def warn(self, code: str, finding: str) -> None:
        """Put a warning in the result. Only rank 0 is heard."""
        self.warn_of([Notice(code, finding)])

    def warn_of(self, notices: list[Notice]) -> None:
        self.recorder.notices += notices


def require_buffer_memory(context: RunContext, tuning: Tuning) -> None:
    host = context.place.container
    needed_bytes = len(host.ranks) * tuning.threads * tuning.thread_bytes
    if needed_bytes > host.memory_limit_bytes // 2:
        raise InputError(
            f"the buffers of {counted(len(host.ranks), 'rank')} would take {format_size(needed_bytes)}, over half "
            f"of the {format_size(host.memory_limit_bytes)} that this host or container allows. "
            "Use fewer ranks or threads, or smaller chunks."
        )


def warn_if_reducible(context: RunContext, recipe: Recipe) -> None:
    """For the data that is written or read, which an earlier job may have made."""
    if recipe.is_reducible:
        ratios = f"{recipe.compress_ratio:g}:1 by compression and {recipe.dedup_ratio:g}:1 by deduplication"
        context.warn("reducible_payload", f"The data can be reduced {ratios}.")
