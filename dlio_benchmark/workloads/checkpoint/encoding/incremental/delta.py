"""What `basic`, `list` and `tree` store for a version of a state, and the form that docs/reference/formats.md gives it.

An entry names a node of the Merkle tree: an aligned run of 2^level chunks, cut short at the state's end.
Nodes are numbered from left to right, so chunk i is node 2i, and its parent lies between it and its sibling.
"""

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest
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


# What `basic`, `list` and `tree` store for each version of a state. They see only its chunks' digests.
#
# A chunk is fixed (as it was at that place), a first occurrence (never seen, so stored), or shifted (seen
# elsewhere, so referred to). Equal digests are trusted.
#
# Say that a state goes from A B C D to X Y A D, where X and Y are new. `basic` stores X, Y and A. `list` stores X
# and Y, with an entry each, and refers the third chunk to chunk 0 of the first version. `tree` does the same, but
# has one entry for X and Y, since they are the two children of one node. D is fixed, and needs no entry.

Digests = NDArray[np.bytes_]

DIGEST = np.dtype("S16")


def digests_of(data: bytes | memoryview, chunk_bytes: int) -> Digests:
    return digests_of_each(data[at : at + chunk_bytes] for at in range(0, len(data), chunk_bytes))


def digests_of_each(chunks: Iterable[bytes | memoryview]) -> Digests:
    packed = bytearray()
    for chunk in chunks:
        packed += xxh3_128_digest(chunk)
    return np.frombuffer(packed, DIGEST)


def levels_of(leaves: Digests) -> list[Digests]:
    """From the leaves up to the root. An odd last node is carried up as it is."""
    levels = [leaves]
    while paired := len(levels[-1]) // 2 * 2:
        parents = digests_of(levels[-1][:paired].tobytes(), 2 * DIGEST.itemsize)
        levels.append(np.concatenate([parents, levels[-1][paired:]]))
    return levels


# A node's fate says what its entry will be. It is one of these two, or else the place that it is shifted from.
_NO_ENTRY = -1  # it is fixed, or its children keep entries of their own; a look-up also gives this for "not seen"
_FIRST = -2  # its data is stored


class _Known:
    """Every digest registered so far, sorted, with the place where it first occurred."""

    def __init__(self) -> None:
        self._digests: Digests = np.empty(0, DIGEST)
        self._places: Indices = np.empty(0, np.int64)

    def places_of(self, digests: Digests) -> Indices:
        if not len(self._digests):
            return np.full(len(digests), _NO_ENTRY, np.int64)
        rows = np.minimum(np.searchsorted(self._digests, digests), len(self._digests) - 1)
        return np.where(self._digests[rows] == digests, self._places[rows], _NO_ENTRY)

    def register(self, digests: Digests, own_places: Indices) -> Indices:
        """Returns the place where each first occurred. Of equal new ones, the first wins."""
        found = self.places_of(digests)
        if len(unknown := np.flatnonzero(found == _NO_ENTRY)):
            fresh, firsts, copies = np.unique(digests[unknown], return_index=True, return_inverse=True)
            winners, rows = own_places[unknown[firsts]], np.searchsorted(self._digests, fresh)
            found[unknown] = winners[copies]
            self._digests = np.insert(self._digests, rows, fresh)
            self._places = np.insert(self._places, rows, winners)
        return found


class History:
    """One chain of a state's versions, from its full checkpoint on."""

    def __init__(self, method: str) -> None:
        self._method = method
        self._previous: Digests = np.empty(0, DIGEST)
        self._chunks, self._nodes = _Known(), _Known()
        self._version = -1

    def add(self, leaves: Digests) -> Delta:
        self._version += 1
        shared = min(len(leaves), len(self._previous))
        changed = np.append(np.flatnonzero(leaves[:shared] != self._previous[:shared]), np.arange(shared, len(leaves)))
        self._previous = leaves
        if self._method == "basic":
            return Delta(len(leaves), nodes_at(0, changed))
        own = places(self._version, changed)
        found = self._chunks.register(leaves[changed], own)
        nodes, fates = nodes_at(0, changed), np.where(found == own, _FIRST, found)
        if self._method == "tree":
            by_chunk = np.full(len(leaves), _NO_ENTRY, np.int64)
            by_chunk[changed] = fates
            nodes, fates = self._compacted(leaves, by_chunk)
        first, shifted = nodes[fates == _FIRST], fates != _FIRST
        return Delta(len(leaves), first[np.argsort(runs_of(first, len(leaves))[0])], nodes[shifted], fates[shifted])

    def _compacted(self, digests: Digests, fates: Indices) -> tuple[Indices, Indices]:
        """Climb the tree, level by level. Returns the nodes that could not be merged any further, and their fates."""
        nodes, node_fates, level = [], [], 0
        while True:
            paired = len(fates) // 2 * 2
            parents, merged = self._merge(digests[:paired], fates[:paired], level + 1)
            stays = np.repeat(merged == _NO_ENTRY, 2) if paired else np.ones(len(fates), np.bool_)
            entries = np.flatnonzero(stays & (fates[: len(stays)] != _NO_ENTRY))
            nodes.append(nodes_at(level, entries))
            node_fates.append(fates[entries])
            if not paired:
                return np.concatenate(nodes), np.concatenate(node_fates)
            # An odd last node is carried up as it is.
            digests, fates, level = np.append(parents, digests[paired:]), np.append(merged, fates[paired:]), level + 1

    def _merge(self, digests: Digests, fates: Indices, level: int) -> tuple[Digests, Indices]:
        """Two sibling entries of one kind become their parent's. Shifted ones do so only if the parent is known."""
        both_first = (fates[::2] == _FIRST) & (fates[1::2] == _FIRST)
        both_shifted = (fates[::2] >= 0) & (fates[1::2] >= 0)
        registers = both_first | (self._version == 0)
        parents, needed = np.zeros(len(both_first), DIGEST), registers | both_shifted
        children = digests.view(f"V{2 * DIGEST.itemsize}")[needed].tobytes()
        parents[needed] = digests_of(children, 2 * DIGEST.itemsize)
        own = places(self._version, np.arange(len(parents)) << level)
        self._nodes.register(parents[registers], own[registers])
        merged = np.where(both_first, _FIRST, _NO_ENTRY)
        merged[both_shifted] = self._nodes.places_of(parents[both_shifted])
        merged[merged == own] = _NO_ENTRY  # a full checkpoint registers shifted pairs too, and none may refer to itself
        return parents, merged
