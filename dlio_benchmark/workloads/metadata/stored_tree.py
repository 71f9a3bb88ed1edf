"""A metadata probe's tree outside the timed spans: claiming and checking it, and making and removing its folders."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from dlio_benchmark.errors import CorruptError, InputError, refusing
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.storage.base import Storage, draft_of
from dlio_benchmark.ownership.claim import changed_meanwhile
from dlio_benchmark.ownership.proof import (
    ALL,
    Content,
    KnownBytes,
    ListedFile,
    ManifestFiles,
    NotOurs,
    OwnershipChecker,
    Usage,
    require_own_manifest,
)
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.metadata import tree
from dlio_benchmark.workloads.metadata.tree import Shape, TreeManifest

_REMEDY = "Move it, or work elsewhere."


@dataclass(frozen=True)
class TreeFiles(ManifestFiles):
    root: str
    manifest: TreeManifest

    @classmethod
    def load(cls, storage: Storage, root: str) -> list["TreeFiles"]:
        manifest = tree.load(storage, root)
        return [cls(root, manifest)] if manifest else []

    @property
    def manifest_key(self) -> str:
        return tree.manifest_key(self.root)

    @property
    def is_finished(self) -> bool:
        return self.manifest.complete

    def store_manifest(self, storage: Storage, is_finished: bool, durable: bool) -> None:
        tree.store(storage, self.root, replace(self.manifest, complete=is_finished))

    def files(self, share: slice = ALL) -> Iterator[ListedFile]:
        """They are numbered rank by rank in turn, so that a rank's share is those that it made."""
        shape = self.manifest.shape
        for number in range(shape.iterations * shape.spread_items * shape.ranks if shape.files else 0)[share]:
            rest, rank = divmod(number, shape.ranks)
            iteration, item = divmod(rest, shape.spread_items)
            folder = shape.folder(self.root, iteration, rank, shape.holders[item // shape.items_per_folder])
            yield self._file(folder, iteration, rank, item)

    def files_of(self, iteration: int, rank: int) -> Iterator[ListedFile]:
        for folder, items in self.manifest.shape.spread(self.root, iteration, rank):
            yield from (self._file(folder, iteration, rank, item) for item in items)

    def inner_folders(self, share: slice = ALL) -> Iterator[str]:
        shape = self.manifest.shape
        for iteration in range(shape.iterations):
            for rank in range(shape.ranks)[share]:
                for folder, items in shape.spread(self.root, iteration, rank) if shape.directories else ():
                    yield from (f"{folder}/directory.{rank}.{item}" for item in items)
                if shape.directory_per_rank:
                    yield from self.nodes(iteration, rank)

    def folders(self) -> Iterator[str]:
        for iteration in range(self.manifest.shape.iterations):
            if not self.manifest.shape.directory_per_rank:
                yield from self.nodes(iteration, 0)
            yield tree.iteration_folder(self.root, iteration)
        yield self.root

    def nodes(self, iteration: int, rank: int) -> Iterable[str]:
        """The folders of a rank's tree, innermost first."""
        shape = self.manifest.shape
        return (shape.folder(self.root, iteration, rank, node) for node in reversed(range(shape.folders)))

    def _file(self, folder: str, iteration: int, rank: int, item: int) -> ListedFile:
        return ListedFile(f"{folder}/file.{rank}.{item}", partial(self._content, iteration, rank, item))

    def _content(self, iteration: int, rank: int, item: int) -> Content:
        size_bytes = self.manifest.shape.write_bytes

        def fill(out: Buffer, offset: int) -> None:
            self.manifest.payload_of(iteration, rank).fill(out, item * size_bytes + offset)

        return KnownBytes(fill, size_bytes, cut_off=not self.is_finished)


class StoredTree:
    """Making one claims the folder, and finds an earlier run's tree. That and every public method is a collective."""

    def __init__(self, context: RunContext, storage: Storage, name: str, changes_tree: bool) -> None:
        self.root, scope = f"{name}.tree", f"metadata_{name}"
        self._context, self._storage = context, storage
        if changes_tree:
            self.claim = context.claim_for_writing(storage, scope, lambda: TreeFiles.load(storage, self.root))
        else:
            self.claim = context.claim_for_reading(storage, scope)
        self._earlier = self.claim.read_once(self._find_earlier)

    def earlier_like(self, asked: Shape, removes: bool) -> TreeManifest:
        """For a job that creates nothing, and so works on what an earlier job left."""
        where = self._storage.locate(self.root)
        if not self._earlier:
            raise InputError("there is no tree here. Create it first (-C), without removing it.", where)
        earlier = self._earlier[0].manifest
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

    def check_earlier(self) -> Usage:
        """This rank's share of an earlier tree, all of whose files must be ours."""
        with refusing():
            found = self.claim.check(self._earlier, _REMEDY)
        for old in self._earlier:
            if old.is_finished and old.manifest.shape.directories:
                shape = old.manifest.shape
                found += Usage(shape.iterations * shape.spread_items * len(self.share_of(shape.ranks)))
        return found

    def require_free_names(self, new: Shape) -> None:
        """An earlier tree's folders may also hold others' files, under names that only the new tree has."""

        def check(old: Shape) -> None:
            ranks, nodes = (
                ([self._context.rank], range(new.folders))
                if new.directory_per_rank
                else ([0], self.share_of(new.folders))
            )
            for iteration, rank, node in itertools.product(range(new.iterations), ranks, nodes):
                for name in self._storage.list(folder := new.folder(self.root, iteration, rank, node)):
                    if new.has(self.root, iteration, folder, name) and not old.has(self.root, iteration, folder, name):
                        raise NotOurs(self._storage.locate(f"{folder}/{name}"), _REMEDY)
                    self._context.activity.advance()

        for old in self._earlier:
            if old.manifest.shape != new:
                with refusing():
                    self._context.run(partial(check, old.manifest.shape))

    def clear_earlier(self) -> None:
        self._context.activity.enter("removing an earlier tree")
        self.claim.remove(self._earlier, durable=False)

    def announce(self, manifest: TreeManifest) -> None:
        self.claim.announce(TreeFiles(self.root, manifest), False, [self.root])

    def commit(self, manifest: TreeManifest) -> None:
        self.claim.commit(TreeFiles(self.root, manifest), durable=False)

    def forget(self, manifest: TreeManifest) -> None:
        """Once the tree is empty."""
        self.claim.forget([TreeFiles(self.root, manifest)])

    def check_before_removal(self, manifest: TreeManifest, iteration: int, maker: int) -> None:
        """The timed removal goes by name, so the files are proved just before it."""
        context, made = self._context, TreeFiles(self.root, replace(manifest, complete=False))

        def fail(key: str) -> None:
            raise changed_meanwhile(self._storage.locate(key))

        context.activity.enter("the checks before the removal")
        checker = OwnershipChecker(self._storage, made, context.activity)
        context.run(lambda: checker.check(made.files_of(iteration, maker), fail))
        self.claim.as_folder_owner(lambda: None)

    def make_folders(self, shape: Shape, iteration: int) -> None:
        """Make the folders that hold the items."""

        def make() -> None:
            for rank in [self._context.rank] if shape.directory_per_rank else self.share_of(1):
                for node in range(shape.folders):
                    self._storage.make_folder(shape.folder(self.root, iteration, rank, node))
                    self._context.activity.advance()

        self._between_barriers("making the tree", iteration, make)

    def remove_folders(self, manifest: TreeManifest, iteration: int) -> None:
        shape = manifest.shape

        def remove() -> None:
            for rank in [self._context.rank] if shape.directory_per_rank else self.share_of(1):
                self._refresh_folders(shape, iteration, rank)
                for folder in TreeFiles(self.root, manifest).nodes(iteration, rank):
                    self._storage.remove_folder(folder)
                    self._context.activity.advance()

        self._between_barriers("removing the tree", iteration, remove)
        self.claim.as_folder_owner(lambda: self._storage.remove_folder(tree.iteration_folder(self.root, iteration)))

    def refresh(self, shape: Shape, iteration: int, rank: int) -> None:
        """Before this rank works on that one's items, in folders that another host may have made or changed."""
        if shape.directory_per_rank or self._context.leads_host:
            self._context.run(lambda: self._refresh_folders(shape, iteration, rank))
        self._context.group.barrier()

    def share_of(self, count: int) -> range:
        """No collective. This rank's part of numbered work that the ranks of one folder do between them."""
        return range(count)[self.claim.share]

    def _refresh_folders(self, shape: Shape, iteration: int, rank: int) -> None:
        for node in range(shape.folders):
            self._storage.refresh(shape.folder(self.root, iteration, rank, node))
            self._context.activity.advance()

    def _between_barriers(self, label: str, iteration: int, work: Callable[[], None]) -> None:
        context = self._context
        context.activity.enter(label)
        context.group.barrier()
        if context.leads_host:
            context.run(lambda: self._storage.refresh(tree.iteration_folder(self.root, iteration)))
        context.group.barrier()
        context.run(work)
        context.group.barrier()

    def _find_earlier(self) -> list[TreeFiles]:
        key = tree.manifest_key(self.root)
        require_own_manifest(self._storage, key, _REMEDY)
        earlier = TreeFiles.load(self._storage, self.root)
        if not earlier and any(f"{self.root}/{name}" != draft_of(key) for name in self._storage.list(self.root)):
            message = "this folder holds files that the benchmark did not make. Move them, or work elsewhere."
            raise InputError(message, self._storage.locate(self.root))
        return earlier
