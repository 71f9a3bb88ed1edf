"""Fills a buffer with chunks that lie here and there in a source, in few and large reads."""

import math
from collections.abc import Iterator

import numpy as np

from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.payload import BLOCK_BYTES, Fill
from dlio_benchmark.permutation import Indices
from dlio_benchmark.units import KIB

_GAP_BYTES = 256 * KIB  # reading across a shorter gap is cheaper than another call


def gather(
    out: Buffer, offset: int, addresses: Indices, chunk_bytes: int, read: Fill, spare: Buffer, alignment: int = 1
) -> None:
    """Set `out` to the bytes, from `offset` on, of a stream whose chunk i is at `addresses[i]` in the source.

    `spare` is longer than `out` by at least the alignment.
    """
    unit = math.gcd(chunk_bytes, offset)  # so no piece of this size straddles two chunks
    chunks, within = np.divmod(np.arange(offset, offset + len(out), unit), chunk_bytes)
    wanted, whole = addresses[chunks] + within, len(out) // unit

    def staged(start: int, size_bytes: int) -> Buffer:
        skip = start % alignment
        read(spare[: skip + size_bytes], start - skip)
        return spare[skip : skip + size_bytes]

    pieces, order = out[: whole * unit].reshape(whole, unit), np.argsort(wanted[:whole], kind="stable")
    for span in _spans(wanted[order], unit, len(spare) - alignment):
        targets = order[span]
        start, at = int(wanted[targets[0]]), int(targets[0]) * unit
        sources = (wanted[targets] - start) // unit
        size_bytes = (int(sources[-1]) + 1) * unit
        in_place = size_bytes == len(targets) * unit and np.array_equal(targets - targets[0], sources)
        if in_place and not (start | at) % alignment:
            read(out[at : at + size_bytes], start)
        else:
            _copy_rows(pieces, targets, staged(start, size_bytes).reshape(-1, unit), sources)
    if rest := len(out) - whole * unit:
        out[-rest:] = staged(int(wanted[-1]), rest)


def _spans(starts: Indices, unit: int, most_bytes: int) -> Iterator[slice]:
    """Groups of sorted pieces, each of which one read covers."""
    first = 0
    for stop in [*(np.flatnonzero(np.diff(starts) > unit + _GAP_BYTES) + 1).tolist(), len(starts)]:
        while first < stop:
            end = min(stop, int(starts.searchsorted(starts[first] + most_bytes - unit, "right")))
            yield slice(first, end)
            first = end


def _copy_rows(out: Buffer, targets: Indices, rows: Buffer, sources: Indices) -> None:
    if out.shape[1] < BLOCK_BYTES:
        out[targets] = rows[sources]
    else:  # that would copy them twice
        for target, source in zip(targets.tolist(), sources.tolist(), strict=True):
            out[target] = rows[source]
