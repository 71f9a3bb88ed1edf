"""The files that the metadata probe's manifest shows to be ours."""

import posixpath
from collections.abc import Iterator
from functools import partial

from dlio_benchmark.runtime.ownership.content import KnownBytes
from dlio_benchmark.runtime.ownership.proof import Content, Coverage, CoveredFile
from dlio_benchmark.workloads.metadata import tree
from dlio_benchmark.workloads.metadata.tree import TreeManifest


def tree_coverage(root: str, manifest: TreeManifest) -> Coverage:
    """Files are numbered rank by rank in turn, so that a rank's share of them is those that it made."""
    shape = manifest.shape
    each = shape.spread_items if shape.files else 0

    def content(iteration: int, rank: int, item: int) -> Content:
        payload = manifest.payload_of(iteration, rank)
        return KnownBytes(
            lambda out, offset: payload.fill(out, item * shape.write_bytes + offset),
            shape.write_bytes,
            not manifest.complete,
        )

    def file(number: int) -> CoveredFile:
        rest, rank = divmod(number, shape.ranks)
        iteration, item = divmod(rest, each)
        folder = shape.folder(root, iteration, rank, shape.holders[item // shape.items_per_folder])
        return CoveredFile(f"{folder}/file.{rank}.{item}", shape.write_bytes, partial(content, iteration, rank, item))

    def folders() -> Iterator[str]:
        for iteration in range(shape.iterations):
            for rank in range(shape.ranks if shape.directories else 0):
                for folder, items in shape.spread(root, iteration, rank):
                    yield from (f"{folder}/directory.{rank}.{item}" for item in items)
            for rank in range(shape.ranks if shape.directory_per_rank else 1):
                yield from (shape.folder(root, iteration, rank, node) for node in reversed(range(shape.folders)))
            yield posixpath.join(root, f"iteration.{iteration}")
        yield root

    return Coverage(tree.manifest_key(root), manifest.complete, shape.iterations * each * shape.ranks, file, folders)
