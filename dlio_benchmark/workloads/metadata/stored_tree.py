"""The life of a metadata probe's tree, none of which is timed. Only what a manifest shows to be ours is removed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from dlio_benchmark.errors import CorruptError, InputError
from dlio_benchmark.io.storage.base import Storage, draft_of
from dlio_benchmark.runtime.checks import refusing
from dlio_benchmark.runtime.claim import take_claim
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.runtime.ownership.proof import Coverage, Examiner, require_own_manifest
from dlio_benchmark.workloads.metadata import tree
from dlio_benchmark.workloads.metadata.coverage import tree_coverage
from dlio_benchmark.workloads.metadata.tree import Shape, TreeManifest

_REMEDY = "Move it, or work elsewhere."


class StoredTree:
    def __init__(self, context: RunContext, storage: Storage, name: str) -> None:
        self.root = f"{name}.tree"
        self._context, self._storage, self._name = context, storage, name

    def prepare(self) -> None:
        """A collective: claim the folder, and find an earlier run's tree."""
        self.claim = take_claim(self._context, self._storage, self._coverages, f".dlio-lock-{self._name}")
        with refusing():
            self._earlier = self._context.run(self._find_earlier)

    def earlier_like(self, asked: Shape, removes: bool) -> TreeManifest:
        """For a job that creates nothing, and so works on what an earlier job left."""
        earlier, where = self._earlier, self._storage.locate(self.root)
        if not earlier:
            raise InputError("there is no tree here. Create it first (-C), without removing it.", where)
        if not earlier.complete:
            message = "this tree was left unfinished. A run that creates and removes (-C -r) clears it."
            raise CorruptError(message, where)
        old = earlier.shape
        asked = replace(asked, write_bytes=old.write_bytes)
        if not removes:  # part of a tree may be looked at, but only a whole one removed
            files, directories = asked.files or old.files, asked.directories or old.directories
            iterations = max(asked.iterations, old.iterations)
            asked = replace(asked, files=files, directories=directories, iterations=iterations)
        if changes := [f"{key} was {value}" for key, value in vars(old).items() if vars(asked)[key] != value]:
            raise InputError(f"it was created otherwise ({'; '.join(changes)}). Give the same settings.", where)
        return earlier

    def examine_earlier(self) -> int:
        """Returns the size of this rank's share of an earlier tree's files, all of which must be ours."""
        if not self._earlier:
            return 0
        coverage = tree_coverage(self.root, self._earlier)
        examiner = Examiner(self._storage, coverage, self._context.activity)
        for iteration in range(self._earlier.shape.iterations):
            for rank in self.share_of(self._earlier.shape.ranks):
                self.refresh(self._earlier.shape, iteration, rank)
        return examiner.require_ours(coverage.files(self.claim.share), _REMEDY).size_bytes

    def clear_earlier(self, own_shape: Shape) -> None:
        """A collective. In node-local folders, only some hosts may have an earlier tree."""
        context, old = self._context, self._earlier
        iterations = context.group.combine(old.shape.iterations if old else 0, max)
        if not iterations:
            return
        context.activity.enter("removing an earlier tree")
        self.mark(old, complete=False)
        if old:
            context.run(partial(self._remove_items, old))
        for iteration in range(iterations):
            self.remove_folders(old.shape if old else own_shape, iteration)

    def mark(self, manifest: TreeManifest | None, complete: bool) -> None:
        """A collective."""

        def store() -> None:
            if manifest:
                self._storage.make_folder(self.root)
                tree.store(self._storage, self.root, replace(manifest, complete=complete))

        self.claim.as_folder_owner(store)

    def forget(self) -> None:
        """A collective, once the tree is empty."""
        self.claim.as_folder_owner(lambda: tree.forget(self._storage, self.root))

    def make_folders(self, shape: Shape, iteration: int) -> None:
        """A collective: make the folders that hold the items."""

        def make() -> None:
            for rank in [self._context.rank] if shape.directory_per_rank else self.share_of(1):
                for node in range(shape.folders):
                    self._storage.make_folder(shape.folder(self.root, iteration, rank, node))
                    self._context.activity.advance()

        self._between_barriers("making the tree", iteration, make)

    def remove_folders(self, shape: Shape, iteration: int) -> None:
        """A collective."""
        if shape.directory_per_rank and not self.claim.is_shared:  # an earlier job may have placed its ranks otherwise
            ranks = range(shape.ranks if self.claim.is_folder_owner else 0)
        else:
            ranks = self.share_of(shape.ranks if shape.directory_per_rank else 1)

        def remove() -> None:
            for rank in ranks:
                self.refresh(shape, iteration, rank)
                for node in reversed(range(shape.folders)):
                    self._storage.remove_folder(shape.folder(self.root, iteration, rank, node))
                    self._context.activity.advance()

        self._between_barriers("removing the tree", iteration, remove)
        self.claim.as_folder_owner(lambda: self._storage.remove_folder(f"{self.root}/iteration.{iteration}"))

    def refresh(self, shape: Shape, iteration: int, rank: int) -> None:
        """Before this rank works in folders that another host made or changed."""
        for node in range(shape.folders):
            self._storage.refresh(shape.folder(self.root, iteration, rank, node))
            self._context.activity.advance()

    def share_of(self, count: int) -> range:
        """This rank's part of numbered work that the ranks of one folder do between them."""
        return range(count)[self.claim.share]

    def _between_barriers(self, label: str, iteration: int, work: Callable[[], None]) -> None:
        context = self._context
        context.activity.enter(label)
        context.group.barrier()
        context.run(lambda: self._storage.refresh(f"{self.root}/iteration.{iteration}"))
        context.run(work)
        context.group.barrier()

    def _find_earlier(self) -> TreeManifest | None:
        key = tree.manifest_key(self.root)
        require_own_manifest(self._storage, key, _REMEDY)
        earlier = tree.load(self._storage, self.root)
        others = (name for name in self._storage.list(self.root) if f"{self.root}/{name}" != draft_of(key))
        if not earlier and self.claim.is_folder_owner and any(others):
            message = "this folder holds files that the benchmark did not make. Move them, or work elsewhere."
            raise InputError(message, self._storage.locate(self.root))
        return earlier

    def _coverages(self) -> Iterator[Coverage]:
        if earlier := tree.load(self._storage, self.root):
            yield tree_coverage(self.root, earlier)

    def _remove_items(self, manifest: TreeManifest) -> None:
        """By the manifest's own names alone."""
        shape, activity = manifest.shape, self._context.activity
        for file in tree_coverage(self.root, manifest).files(self.claim.share):
            self._storage.remove(file.key)
            activity.advance()
        if not shape.directories:
            return
        for iteration in range(shape.iterations):
            for rank in self.share_of(shape.ranks):
                for folder, numbers in shape.spread(self.root, iteration, rank):
                    for number in numbers:
                        self._storage.remove_folder(f"{folder}/directory.{rank}.{number}")
                        activity.advance()
