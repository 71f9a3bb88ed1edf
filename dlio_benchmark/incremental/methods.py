"""What `basic`, `list` and `tree` store for each version of a state. They see only its chunks' digests.

A chunk is fixed (as it was at that place), a first occurrence (never seen, so stored), or shifted (seen
elsewhere, so referred to). Equal digests are trusted.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dlio_benchmark.incremental.merkle import DIGEST, Digests, levels_of

Mask = NDArray[np.bool_]
_Versions = NDArray[np.int32]

_FIRST_ENTRY_BYTES = 4
_SHIFTED_ENTRY_BYTES = 8
_SOURCE_BYTES = 8  # for each version that a shifted entry refers to
_UNKNOWN = -1


@dataclass(frozen=True)
class Delta:
    stored: Mask  # by chunk
    first_entries: int
    shifted_entries: int = 0
    sources: int = 0

    @property
    def metadata_bytes(self) -> int:
        entries = _FIRST_ENTRY_BYTES * self.first_entries + _SHIFTED_ENTRY_BYTES * self.shifted_entries
        return entries + _SOURCE_BYTES * self.sources


class _Known:
    """Every digest registered so far, sorted, with the version in which it first occurred."""

    def __init__(self) -> None:
        self._digests: Digests = np.empty(0, DIGEST)
        self._versions: _Versions = np.empty(0, np.int32)

    def versions_of(self, digests: Digests) -> _Versions:
        if not len(self._digests):
            return np.full(len(digests), _UNKNOWN, np.int32)
        places = np.minimum(np.searchsorted(self._digests, digests), len(self._digests) - 1)
        return np.where(self._digests[places] == digests, self._versions[places], _UNKNOWN)

    def register(self, digests: Digests, version: int) -> Mask:
        """Marks those that are new. Of equal ones, the first wins."""
        unknown = np.flatnonzero(self.versions_of(digests) == _UNKNOWN)
        fresh, firsts = np.unique(digests[unknown], return_index=True)
        places = np.searchsorted(self._digests, fresh)
        self._digests, self._versions = (
            np.insert(self._digests, places, fresh),
            np.insert(self._versions, places, version),
        )
        is_new = np.zeros(len(digests), np.bool_)
        is_new[unknown[firsts]] = True
        return is_new


class History:
    """One state's versions, in order."""

    def __init__(self) -> None:
        self._previous: Digests = np.empty(0, DIGEST)
        self._chunks, self._nodes = _Known(), _Known()
        self._version = -1

    def add(self, leaves: Digests) -> dict[str, Delta]:
        self._version += 1
        shared = min(len(leaves), len(self._previous))
        changed = np.ones(len(leaves), np.bool_)
        changed[:shared] = leaves[:shared] != self._previous[:shared]
        self._previous = leaves
        first = self._chunks.register(leaves, self._version)
        sources = np.where(changed & ~first, self._chunks.versions_of(leaves), _UNKNOWN)
        return {
            "basic": Delta(changed, int(changed.sum())),
            "list": _delta(first, int(first.sum()), sources[sources != _UNKNOWN]),
            "tree": self._compacted(levels_of(leaves), first, sources),
        }

    def _compacted(self, levels: list[Digests], stored: Mask, sources: _Versions) -> Delta:
        """Two sibling entries of one kind become their parent's. Shifted ones do so only if the parent is known."""
        first, first_entries, shifted = stored, 0, []
        for parents in levels[1:]:
            pairs = len(first) // 2
            both_first = first[: 2 * pairs].reshape(-1, 2).all(axis=1)
            self._nodes.register(parents[:pairs][both_first | (self._version == 0)], self._version)
            both_shifted = (sources[: 2 * pairs].reshape(-1, 2) != _UNKNOWN).all(axis=1)
            merged_sources = np.where(both_shifted, self._nodes.versions_of(parents[:pairs]), _UNKNOWN)
            first_entries += int(first[: 2 * pairs].sum()) - 2 * int(both_first.sum())
            shifted.append(sources[: 2 * pairs][np.repeat(merged_sources == _UNKNOWN, 2)])
            first = np.concatenate([both_first, first[2 * pairs :]])
            sources = np.concatenate([merged_sources, sources[2 * pairs :]])
        entries = np.concatenate([*shifted, sources])
        return _delta(stored, first_entries + int(first.sum()), entries[entries != _UNKNOWN])


def _delta(stored: Mask, first_entries: int, sources: _Versions) -> Delta:
    return Delta(stored, first_entries, len(sources), len(np.unique(sources)))
