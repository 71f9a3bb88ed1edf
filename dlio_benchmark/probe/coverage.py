"""The files that a probe's manifest shows to be ours."""

import posixpath
from collections.abc import Iterator
from functools import partial

import numpy as np

from dlio_benchmark.buffers import Buffer
from dlio_benchmark.ownership.content import KnownBytes
from dlio_benchmark.ownership.proof import Content, Coverage, CoveredFile
from dlio_benchmark.probe import pattern as patterns
from dlio_benchmark.probe import tree
from dlio_benchmark.probe.pattern import Written
from dlio_benchmark.probe.tree import Planted


def bandwidth_coverage(name: str, written: Written) -> Coverage:
    pattern, keys = written.pattern, written.pattern.keys(name)
    size_bytes = pattern.rank_bytes * (1 if pattern.file_per_process else pattern.ranks)
    has_holes = set(written.transfers) != {pattern.transfers}  # after a crash, or a deadline

    def file(number: int) -> CoveredFile:
        content = partial(KnownBytes, partial(_fill_bandwidth_file, written, number), size_bytes, has_holes)
        return CoveredFile(keys[number], size_bytes, content)

    return Coverage(patterns.manifest_key(name), bool(written.transfers), len(keys), file)


def _fill_bandwidth_file(written: Written, number: int, out: Buffer, offset: int) -> None:
    """Each transfer holds a run of its rank's payload."""
    pattern, done = written.pattern, 0
    while done < len(out):
        rank, position = number, offset + done
        if not pattern.file_per_process:
            block, within = divmod(position, pattern.block_bytes)
            segment, rank = divmod(block, pattern.ranks)
            position = segment * pattern.block_bytes + within
        if position >= pattern.rank_bytes:
            out[done:] = 0
            return
        run_bytes = pattern.transfer_bytes if pattern.random else pattern.block_bytes
        piece = out[done:][: run_bytes - position % run_bytes]
        written.payload_of(rank).fill(piece, int(pattern.stream_offsets(rank, np.array([position]))[0]))
        done += len(piece)


def tree_coverage(root: str, planted: Planted) -> Coverage:
    """Files are numbered rank by rank in turn, so that a rank's share of them is those that it made."""
    shape = planted.shape
    each = shape.items_per_folder * shape.folders if shape.files else 0

    def content(iteration: int, rank: int, item: int) -> Content:
        payload = planted.payload_of(iteration, rank)
        return KnownBytes(
            lambda out, offset: payload.fill(out, item * shape.write_bytes + offset),
            shape.write_bytes,
            not planted.complete,
        )

    def file(number: int) -> CoveredFile:
        rest, rank = divmod(number, shape.ranks)
        iteration, item = divmod(rest, each)
        folder = shape.folder(root, iteration, rank, item // shape.items_per_folder)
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

    return Coverage(tree.manifest_key(root), planted.complete, shape.iterations * each * shape.ranks, file, folders)
