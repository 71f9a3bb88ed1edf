"""The metadata probe's tree. Every name comes from an index, so nothing is listed and nothing is remembered."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

import msgspec

from dlio_benchmark.config import fields
from dlio_benchmark.config.fields import Flag
from dlio_benchmark.config.load import load_section
from dlio_benchmark.config.schema import Iterations, MetadataSettings, Ways
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.payload import Payload, Recipe
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.storage.documents import Format, checked_recipe

MAX_FOLDERS = 10_000_000
_MANIFEST = ".manifest.json"


@dataclass(frozen=True)
class Shape:
    ranks: Ways
    items: Annotated[int, fields.whole(1, 10**12)]
    files: Flag
    directories: Flag
    directory_per_rank: Flag
    depth: Annotated[int, fields.whole(0, 100)]
    branching: Annotated[int, fields.whole(1, 10**6)]
    write_bytes: Annotated[int, fields.size(0)]
    iterations: Iterations
    leaves_only: Flag = False  # new in version 2
    trees: Annotated[int, fields.whole(1, MAX_FOLDERS)] = 1  # new in version 3

    @property
    def roots(self) -> range:
        """Several trees stand side by side in node 0, which then holds no items."""
        return range(1, self.trees + 1) if self.trees > 1 else range(1)

    @property
    def folders(self) -> int:
        levels: int = sum(self.branching**level for level in range(self.depth + 1))
        return self.roots.start + self.trees * levels

    @property
    def leaves(self) -> range:
        return range(self.folders - self.trees * self.branching**self.depth, self.folders)

    @property
    def holders(self) -> range:
        """The nodes that hold items."""
        return self.leaves if self.leaves_only else range(self.roots.start, self.folders)

    @property
    def items_per_folder(self) -> int:
        return self.items // len(self.holders)

    @property
    def spread_items(self) -> int:
        """As in mdtest, a remainder is dropped."""
        return self.items_per_folder * len(self.holders)

    @property
    def kinds(self) -> list[str]:
        return [kind for kind, is_on in (("directory", self.directories), ("file", self.files)) if is_on]

    def folder(self, root: str, iteration: int, rank: int, node: int) -> str:
        """Nodes are numbered level by level, so a parent comes before its children."""
        parts, roots = [], self.roots
        while node:
            parts.append(f"tree.{node}")
            node = 0 if node in roots else roots.start + (node - roots.stop) // self.branching
        top = f"rank.{rank}" if self.directory_per_rank else "shared"
        return posixpath.join(iteration_folder(root, iteration), top, *reversed(parts))

    def spread(self, root: str, iteration: int, rank: int) -> Iterator[tuple[str, range]]:
        """Each folder, with the numbers of the rank's items in it."""
        each = self.items_per_folder
        for place, node in enumerate(self.holders):
            yield self.folder(root, iteration, rank, node), range(place * each, (place + 1) * each)

    def has(self, root: str, iteration: int, folder: str, name: str) -> bool:
        """Whether that is one of its items."""
        if not (match := re.fullmatch(r"(file|directory)\.(\d{1,18})\.(\d{1,18})", name)):
            return False
        rank, item = int(match[2]), int(match[3])
        if (
            match[1] not in self.kinds
            or iteration >= self.iterations
            or rank >= self.ranks
            or item >= self.spread_items
        ):
            return False
        return folder == self.folder(root, iteration, rank, self.holders[item // self.items_per_folder])

    def entries(self, node: int, makers: int) -> int:
        """The least that a listing of the folder must show, once that many ranks have made their items in it."""
        children = self.trees if node < self.roots.start else 0 if node in self.leaves else self.branching
        return children + (makers * self.items_per_folder if node in self.holders else 0)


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
        options.leaves_only and options.depth > 0,
        options.trees,
    )
    if not any(operations_on(options, kind) for kind in shape.kinds):
        raise InputError("nothing to do. Turn on files or directories, and at least one operation.")
    if shape.folders > MAX_FOLDERS or len(shape.holders) > shape.items:
        raise InputError(
            f"the tree has more folders than items, or than {MAX_FOLDERS:,}. Lower its depth, branching or trees."
        )
    if options.deadline and len(shape.holders) > 1:
        raise InputError("a deadline needs all of a rank's items in one folder. Leave out -z and -I.")
    return replace(shape, items=max(len(shape.holders), round(shape.items * scale)))


def operations_on(options: MetadataSettings, kind: str) -> list[str]:
    """Those that are turned on for files or for directories, in the order in which they run."""
    is_on = {
        "create": options.create,
        "stat": options.stat,
        "list": options.list,
        "read": options.read and kind == "file",
        "remove": options.remove,
    }
    return [operation for operation in is_on if is_on[operation]]


def iteration_folder(root: str, iteration: int) -> str:
    return posixpath.join(root, f"iteration.{iteration}")


def item_names(kind: str, rank: int, numbers: Sequence[int]) -> list[bytes]:
    """One format and one split take a third of the time of a format for each name."""
    return (f"{kind}.{rank}.%d ".encode() * len(numbers) % tuple(numbers)).split()


@dataclass(frozen=True)
class TreeManifest:
    """The manifest of a tree. It marks the tree as ours, and tells a later job what is in it."""

    shape: Shape
    recipe: Recipe
    complete: bool = False

    def payload_of(self, iteration: int, rank: int) -> Payload:
        return Payload(self.recipe, f"{iteration}/{rank}")


def manifest_key(root: str) -> str:
    return posixpath.join(root, _MANIFEST)


def store(storage: Storage, root: str, manifest: TreeManifest) -> None:
    storage.put(manifest_key(root), _FORMAT.encode(asdict(manifest)), durable=False)


def load(storage: Storage, root: str) -> TreeManifest | None:
    return _FORMAT.load(storage, manifest_key(root))


class _TreeJson(msgspec.Struct):
    shape: dict[str, Any]
    recipe: Recipe
    complete: bool


def _convert(stored: _TreeJson) -> TreeManifest:
    shape = load_section(Shape, stored.shape, "", [])
    if shape.folders > MAX_FOLDERS:
        raise ValueError("its tree is too large")
    return TreeManifest(shape, checked_recipe(stored.recipe), stored.complete)


_FORMAT = Format("dlio_benchmark metadata tree", 3, _TreeJson, _convert)
