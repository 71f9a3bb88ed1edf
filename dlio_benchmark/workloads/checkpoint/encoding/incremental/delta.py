"""What one version of a state stores, and the stored form of that. docs/reference/formats.md gives the format.

An entry names a node of the Merkle tree: an aligned run of 2^level chunks, cut short at the state's end.
Nodes are numbered from left to right, so chunk i is node 2i, and its parent lies between it and its sibling.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from dlio_benchmark.permutation import Indices

MAGIC = b"DLIODLTA"
FORMAT_VERSION = 1

_ENTRY = np.dtype("<u4")
_HEADER = struct.Struct("<8sI16sQIIIIII")
_CHECKSUM = struct.Struct("<I")
HEADER_BYTES = _HEADER.size + _CHECKSUM.size


def places(version: int | Indices, chunks: Indices) -> Indices:
    """A chunk of a version, as one number."""
    return chunks | (version << 32)


def versions_and_chunks(packed: Indices) -> tuple[Indices, Indices]:
    return packed >> 32, packed & 0xFFFFFFFF


def nodes_at(level: int, indices: Indices) -> Indices:
    return (indices << (level + 1)) + (1 << level) - 1


def runs_of(nodes: Indices, chunk_count: int) -> tuple[Indices, Indices]:
    """The first chunk of each node, and its number of chunks."""
    widths = (nodes + 1) & -(nodes + 1)
    starts = (nodes + 1 - widths) >> 1
    return starts, np.minimum(widths, chunk_count - starts)


def spread(starts: Indices, lengths: Indices) -> Indices:
    """Every number of every run."""
    numbers = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    numbers += np.arange(len(numbers))
    return numbers


def _none() -> Indices:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Delta:
    chunk_count: int
    first: Indices  # the nodes whose data is stored, in order
    shifted: Indices = field(default_factory=_none)  # the nodes that are referred elsewhere
    sources: Indices = field(default_factory=_none)  # for each of those, the place where its content starts

    @property
    def stored_chunks(self) -> Indices:
        return spread(*runs_of(self.first, self.chunk_count))

    def stored_bytes(self, chunk_bytes: int, state_bytes: int) -> int:
        starts, lengths = runs_of(self.first, self.chunk_count)
        has_tail = (starts + lengths == self.chunk_count).any()
        return int(lengths.sum()) * chunk_bytes - (-state_bytes % chunk_bytes if has_tail else 0)

    def entries(self) -> tuple[bytes, int]:
        """Their stored form, and the number of versions that they refer to."""
        order = np.argsort(self.sources, kind="stable")
        versions, chunks = versions_and_chunks(self.sources[order])
        groups = np.column_stack(np.unique(versions, return_counts=True))
        parts = (self.first, groups, np.column_stack([self.shifted[order], chunks]))
        return b"".join(part.astype(_ENTRY).tobytes() for part in parts), len(groups)


class Identity(NamedTuple):
    """What a file must be, to be a link in its chain."""

    state: bytes  # 16 bytes that stand for the run and the rank
    state_bytes: int
    chunk_bytes: int
    version: int  # 0 for the full checkpoint that starts the chain
    number: int  # among all of the run's checkpoints

    @property
    def chunk_count(self) -> int:
        return -(-self.state_bytes // self.chunk_bytes)


def encode(delta: Delta, identity: Identity) -> bytes:
    """What follows the data. The header comes last, so that the data starts on a block boundary."""
    entries, groups = delta.entries()
    body = entries + _HEADER.pack(MAGIC, FORMAT_VERSION, *identity, len(delta.first), len(delta.shifted), groups)
    return body + _CHECKSUM.pack(zlib_ng.crc32(body))


def decode(read: Callable[[int, int], bytes], file_bytes: int, identity: Identity) -> Delta:
    """`read` takes an offset and a length. Raises ValueError, having read no more than a sound file could hold."""
    if file_bytes < HEADER_BYTES:
        raise ValueError("it is too short to have a header")
    header, count = read(file_bytes - HEADER_BYTES, HEADER_BYTES), identity.chunk_count
    magic, format_version, *found, firsts, shifts, groups = _HEADER.unpack_from(header)
    if (magic, format_version) != (MAGIC, FORMAT_VERSION):
        raise ValueError("it does not end in a header that this release knows")
    if tuple(found) != identity:
        raise ValueError("its header is that of another run, rank or version")
    entry_bytes = _ENTRY.itemsize * (firsts + 2 * groups + 2 * shifts)
    data_bytes = file_bytes - HEADER_BYTES - entry_bytes
    if firsts + shifts > count or groups > shifts or data_bytes < 0:
        raise ValueError("its header counts more entries than it can have")
    entries = read(data_bytes, entry_bytes)
    if _CHECKSUM.pack(zlib_ng.crc32(header[: _HEADER.size], zlib_ng.crc32(entries))) != header[_HEADER.size :]:
        raise ValueError("its entries do not match their checksum")
    first, grouped, pairs = np.split(np.frombuffer(entries, _ENTRY).astype(np.int64), [firsts, firsts + 2 * groups])
    if grouped[1::2].sum() != shifts or (grouped[::2] > identity.version).any():
        raise ValueError("its entries refer to versions that are not in the chain")
    delta = Delta(count, first, pairs[::2], places(np.repeat(grouped[::2], grouped[1::2]), pairs[1::2]))
    lengths = runs_of(np.concatenate([first, delta.shifted]), count)[1]
    if (lengths < 1).any() or lengths.sum() > count or (pairs[1::2] + lengths[firsts:] > count).any():
        raise ValueError("its entries lie outside the state")
    if delta.stored_bytes(identity.chunk_bytes, identity.state_bytes) != data_bytes:
        raise ValueError("its length does not match its entries")
    return delta
