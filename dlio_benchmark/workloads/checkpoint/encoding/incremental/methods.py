"""What `basic`, `list` and `tree` store for each version of a state. They see only its chunks' digests.

A chunk is fixed (as it was at that place), a first occurrence (never seen, so stored), or shifted (seen
elsewhere, so referred to). Equal digests are trusted.

Say that a state goes from A B C D to X Y A D, where X and Y are new. `basic` stores X, Y and A. `list` stores X
and Y, with an entry each, and refers the third chunk to chunk 0 of the first version. `tree` does the same, but
has one entry for X and Y, since they are the two children of one node. D is fixed, and needs no entry.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from dlio_benchmark.permutation import Indices
from dlio_benchmark.workloads.checkpoint.encoding.incremental.delta import Delta, nodes_at, places, runs_of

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
