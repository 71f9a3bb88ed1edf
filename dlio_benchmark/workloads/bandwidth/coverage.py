"""The files that the bandwidth probe's manifest shows to be ours."""

from functools import partial

import numpy as np

from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.runtime.ownership.content import KnownBytes
from dlio_benchmark.runtime.ownership.proof import Coverage, CoveredFile
from dlio_benchmark.workloads.bandwidth import pattern as patterns
from dlio_benchmark.workloads.bandwidth.pattern import BandwidthManifest


def bandwidth_coverage(name: str, written: BandwidthManifest) -> Coverage:
    pattern, keys = written.pattern, written.pattern.keys(name)
    size_bytes = pattern.rank_bytes * (1 if pattern.file_per_process else pattern.ranks)
    has_holes = set(written.transfers) != {pattern.transfers}  # after a crash, or a deadline

    def file(number: int) -> CoveredFile:
        content = partial(KnownBytes, partial(_fill_bandwidth_file, written, number), size_bytes, has_holes)
        return CoveredFile(keys[number], size_bytes, content)

    return Coverage(patterns.manifest_key(name), bool(written.transfers), len(keys), file)


def _fill_bandwidth_file(written: BandwidthManifest, number: int, out: Buffer, offset: int) -> None:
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
