"""The metadata probe, as mdtest does it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from dlio_benchmark.config.schema import MetadataSettings
from dlio_benchmark.errors import CorruptError, InputError
from dlio_benchmark.io.storage.base import draft_of
from dlio_benchmark.io.storage.posix import PosixStorage
from dlio_benchmark.measure.statscounter import Stopwatch, Tally
from dlio_benchmark.results import figures
from dlio_benchmark.results.summary import Outcome
from dlio_benchmark.runtime.claim import Claim, refusing
from dlio_benchmark.runtime.eviction import make_cold
from dlio_benchmark.runtime.job import Job
from dlio_benchmark.runtime.ownership.proof import Coverage, Examiner, require_own_manifest
from dlio_benchmark.runtime.rank_shift import readers_for
from dlio_benchmark.units import counted, marked_as_scaled
from dlio_benchmark.workloads.bandwidth import figures as probes
from dlio_benchmark.workloads.metadata import tree
from dlio_benchmark.workloads.metadata.coverage import tree_coverage
from dlio_benchmark.workloads.metadata.items import Items
from dlio_benchmark.workloads.metadata.tree import Shape, TreeManifest

# As in mdtest, each operation moves one more stride away from the rank that made the items.
_STRIDES = {"create": 0, "stat": 1, "list": 1, "read": 2, "remove": 3}
_REMEDY = "Move it, or work elsewhere."


def make_shape(options: MetadataSettings, ranks: int, scale: float) -> Shape:
    shape = Shape(
        ranks,
        options.items,
        options.files,
        options.directories,
        options.directory_per_rank,
        options.depth,
        options.branching,
        options.write_size,
        options.iterations,
    )
    operations = {operation for operation in _STRIDES if getattr(options, operation)}
    if not shape.kinds or not operations - (set() if shape.files else {"read"}):
        raise InputError("nothing to do. Turn on files or directories, and at least one operation.")
    if shape.folders > min(shape.items, tree.MAX_FOLDERS):
        raise InputError(
            f"the tree has more folders than items, or than {tree.MAX_FOLDERS:,}. Lower its depth or branching."
        )
    return replace(shape, items=max(shape.folders, round(shape.items * scale)))


class Metadata:
    def __init__(self, job: Job, options: MetadataSettings) -> None:
        self._job, self._options, self._root = job, options, f"{options.name}.tree"
        self._shape = shape = make_shape(options, job.group.size, job.settings.run.scale)
        self._storage = storage = job.open_storage(job.settings.run.folder)
        if not isinstance(storage, PosixStorage):
            raise InputError("the metadata probe needs a file system. Set storage.storage_type=local_fs.")
        self._claim = Claim(job, storage, self._coverages, f".dlio-lock-{options.name}")
        with refusing():
            self._earlier = job.group.run(self._find_earlier)
        self._manifest = TreeManifest(shape, job.recipe) if options.create else self._check_earlier()
        with refusing():
            replaced_bytes = job.group.run(self._examine_earlier) if options.create or options.remove else 0
        if options.read and options.files and options.read_size > self._manifest.shape.write_bytes:
            raise InputError(f"the files are too short to read {options.read_size} bytes. Write more (-w).")
        kept = options.iterations if not options.remove else 1
        needed_bytes = shape.items * shape.write_bytes * shape.files * kept if options.create else 0
        self._claim.require_space(needed_bytes, replaced_bytes, "Free some, or make fewer or smaller files.")
        self._stride = options.stride if self._claim.is_shared else 0
        self._shifted_owners = self._plan_shift() if options.rank_shift and self._claim.is_shared else None
        if (options.stride or options.rank_shift) and not self._claim.is_shared:
            job.warn("rank_shift_impossible", "Ranks kept to their own items: hosts cannot see each other's files.")
        self._tallies: dict[str, list[Tally]] = {}

    def run(self) -> Outcome:
        job, options, storage = self._job, self._options, self._storage
        job.say(f"{self._title()}, in {storage.locate(self._root)}")
        items = Items(storage, self._root, self._manifest, options, job.group.activity)
        if options.create:
            self._clear_earlier()
        if options.create or options.remove:
            self._claim.as_folder_owner(lambda: self._mark(complete=False))
        for iteration in range(options.iterations):
            if options.create:
                self._shape_folders(self._shape, iteration, plant=True)
            for kind in self._shape.kinds:
                for operation in _STRIDES:
                    if getattr(options, operation) and (kind, operation) != ("directory", "read"):
                        self._operate(items, kind, operation, iteration)
            if options.remove:
                self._shape_folders(self._shape, iteration, plant=False)
        if options.remove:
            self._claim.as_folder_owner(lambda: tree.forget(storage, self._root))
        elif options.create:
            self._claim.as_folder_owner(lambda: self._mark(complete=True))
        return self._outcome() if job.group.is_root else Outcome()

    def _title(self) -> str:
        shape, scale = self._shape, self._job.settings.run.scale
        return (
            f"{marked_as_scaled(self._options.name, scale)}: "
            f"{counted(shape.ranks, 'rank')} x {counted(shape.items_per_folder * shape.folders, 'item')} in "
            f"{counted(shape.folders, 'folder')} {'for each rank' if shape.directory_per_rank else 'shared by all'}"
        )

    def _find_earlier(self) -> TreeManifest | None:
        key = tree.manifest_key(self._root)
        require_own_manifest(self._storage, key, _REMEDY)
        earlier = tree.load(self._storage, self._root)
        others = (name for name in self._storage.list(self._root) if f"{self._root}/{name}" != draft_of(key))
        if not earlier and self._claim.is_folder_owner and any(others):
            message = "this folder holds files that the benchmark did not make. Move them, or work elsewhere."
            raise InputError(message, self._storage.locate(self._root))
        return earlier

    def _coverages(self) -> Iterator[Coverage]:
        if earlier := tree.load(self._storage, self._root):
            yield tree_coverage(self._root, earlier)

    def _examine_earlier(self) -> int:
        """Returns the size of this rank's share of an earlier tree's files, all of which must be ours."""
        if not self._earlier:
            return 0
        coverage = tree_coverage(self._root, self._earlier)
        examiner = Examiner(self._storage, coverage, self._job.group.activity)
        for iteration in range(self._earlier.shape.iterations):
            for rank in self._share(self._earlier.shape.ranks):
                self._refresh(self._earlier.shape, iteration, rank)
        return examiner.require_ours(coverage.files(self._claim.share), _REMEDY).size_bytes

    def _refresh(self, shape: Shape, iteration: int, rank: int) -> None:
        """Before this rank works in folders that another host made or changed."""
        for node in range(shape.folders):
            self._storage.refresh(shape.folder(self._root, iteration, rank, node))
            self._job.group.activity.advance()

    def _check_earlier(self) -> TreeManifest:
        """A job that creates nothing works on what an earlier job left."""
        earlier, own, where = self._earlier, self._shape, self._storage.locate(self._root)
        if not earlier:
            raise InputError("there is no tree here. Create it first (-C), without removing it.", where)
        if not earlier.complete:
            raise CorruptError(
                "this tree was left unfinished. A run that creates and removes (-C -r) clears it.", where
            )
        old = earlier.shape
        asked = replace(own, write_bytes=old.write_bytes)
        if not self._options.remove:  # part of a tree may be looked at, but only a whole one removed
            files, directories = own.files or old.files, own.directories or old.directories
            asked = replace(asked, files=files, directories=directories, iterations=max(own.iterations, old.iterations))
        if changes := [f"{key} was {value}" for key, value in vars(old).items() if vars(asked)[key] != value]:
            raise InputError(f"it was created otherwise ({'; '.join(changes)}). Give the same settings.", where)
        return earlier

    def _mark(self, complete: bool) -> None:
        self._storage.make_folder(self._root)
        tree.store(self._storage, self._root, replace(self._manifest, complete=complete))

    def _clear_earlier(self) -> None:
        """Remove what an earlier run left, by its own names alone, sharing the work among the folder's ranks."""
        group, storage, old = self._job.group, self._storage, self._earlier
        if not group.combine(old is not None, max):
            return

        def remove_items(manifest: TreeManifest) -> None:
            for file in tree_coverage(self._root, manifest).files(self._claim.share):
                storage.remove(file.key)
                group.activity.advance()
            shape = manifest.shape
            for iteration in range(shape.iterations if shape.directories else 0):
                for rank in self._share(shape.ranks):
                    for folder, numbers in shape.spread(self._root, iteration, rank):
                        for number in numbers:
                            storage.remove_folder(f"{folder}/directory.{rank}.{number}")
                            group.activity.advance()

        group.activity.enter("removing an earlier tree")
        self._claim.as_folder_owner(
            lambda: tree.store(storage, self._root, replace(old, complete=False)) if old else None
        )
        if old:
            group.run(partial(remove_items, old))
        for iteration in range(group.combine(old.shape.iterations if old else 0, max)):
            self._shape_folders(old.shape if old else self._shape, iteration, plant=False)

    def _share(self, count: int) -> range:
        """This rank's part of a job that the ranks of one folder do between them."""
        return range(count)[self._claim.share]

    def _shape_folders(self, shape: Shape, iteration: int, plant: bool) -> None:
        """Make or remove the folders that hold the items. It is not timed."""
        group, storage = self._job.group, self._storage
        owners = self._share(shape.ranks if shape.directory_per_rank else 1)
        if plant and shape.directory_per_rank:
            owners = range(group.rank, group.rank + 1)
        elif shape.directory_per_rank and not self._claim.is_shared:
            owners = range(shape.ranks * self._claim.is_folder_owner)

        def work() -> None:
            storage.refresh(f"{self._root}/iteration.{iteration}")
            for rank in owners:
                if not plant:
                    self._refresh(shape, iteration, rank)
                for node in range(shape.folders)[:: 1 if plant else -1]:
                    (storage.make_folder if plant else storage.remove_folder)(
                        shape.folder(self._root, iteration, rank, node)
                    )
                    group.activity.advance()

        group.activity.enter("making the tree" if plant else "removing the tree")
        group.barrier()
        group.run(work)
        group.barrier()
        if not plant:
            self._claim.as_folder_owner(lambda: storage.remove_folder(f"{self._root}/iteration.{iteration}"))

    def _plan_shift(self) -> dict[int, int] | None:
        """For each rank, the rank on another host whose items it works on."""
        reader_of, notices = readers_for(self._job.cluster, None)
        if notices:
            self._job.warn("rank_shift_impossible", "Ranks kept to their own items: over half of them are on one host.")
        return None if notices else {reader: maker for maker, reader in enumerate(reader_of)}

    def _owner(self, operation: str, rank: int) -> int:
        if self._shifted_owners and operation != "create":
            return self._shifted_owners[rank]
        return (rank + _STRIDES[operation] * self._stride) % self._job.group.size

    def _operate(self, items: Items, kind: str, operation: str, iteration: int) -> None:
        job, options, shape = self._job, self._options, self._manifest.shape
        owner, name = self._owner(operation, job.group.rank), f"{kind}_{operation}"
        cache_counts: Counter[str] = Counter()
        job.group.run(partial(self._refresh, shape, iteration, owner))
        if operation == "read" and options.read_size:
            job.group.activity.enter("eviction before the reads")
            cache_counts = make_cold(job, self._storage, items.file_keys(iteration, owner))

        def step(watch: Stopwatch) -> None:
            watch.totals += cache_counts
            if operation == "read":
                items.read(iteration, owner, watch.meters[0], job.settings.streaming.verify != "none")
            elif operation == "list":
                nodes = range(shape.folders) if shape.directory_per_rank else self._share(shape.folders)
                makers = 1 if shape.directory_per_rank else len(self._claim.ranks)
                items.list_folders(iteration, owner, nodes, makers, watch.meters[0])
            else:
                getattr(items, operation)(kind, iteration, owner, watch.meters[0])

        label = f"{options.name} {kind} {operation} {iteration + 1} of {options.iterations}"
        _, tally = job.timed(label, shape.items * shape.ranks, 1, step, show="{:,.0f} items".format)
        if job.group.is_root:
            self._tallies.setdefault(name, []).append(tally)
            job.keep(options.name, name, {"operations": tally.size_bytes, "duration_seconds": tally.seconds})

    def _outcome(self) -> Outcome:
        job, options, shape = self._job, self._options, self._manifest.shape
        operations = {name: figures.operation_figures(tallies, job.cluster) for name, tallies in self._tallies.items()}
        section: dict[str, Any] = {
            "kind": "metadata",
            "name": options.name,
            **vars(shape),
            "iterations": options.iterations,
        }
        section |= {
            "items": shape.items_per_folder * shape.folders,
            "read_bytes": options.read_size,
            "operations": operations,
        }
        if "file_read" in operations and options.read_size:
            operations["file_read"] |= figures.read_figures(
                self._tallies["file_read"], job.settings.streaming.verify, bool(self._stride or self._shifted_owners)
            )
        if options.create and shape.files and shape.write_bytes and not options.fsync:
            job.warn("fsync_off", f"The {options.name} files were not synced, so their data may be only in memory.")
        hosts = job.cluster.host_index
        looks = [operation for operation in ("stat", "list", "read") if getattr(options, operation)]
        if any(
            hosts[self._owner(operation, rank)] == hosts[rank] for operation in looks for rank in range(shape.ranks)
        ):
            job.warn(
                "cached_metadata", "Items were looked up on the host that made them, whose cache may have answered."
            )
        return probes.metadata_outcome(self._title(), section)
