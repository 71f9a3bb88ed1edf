"""A seeded shuffle of 0 .. count - 1 that is computed, not stored, so its memory does not grow with the count."""

import hashlib

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_ROUNDS = 4
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Permutation:
    """A Feistel network on the next power of two. A value that lands past the end goes through again."""

    def __init__(self, count: int, seed: object) -> None:
        self._count = count
        bits = max(2, (count - 1).bit_length())
        self._widths = bits // 2, bits - bits // 2
        self._keys = np.frombuffer(hashlib.shake_128(str(seed).encode()).digest(8 * _ROUNDS), "<u8")

    def apply(self, indices: Indices) -> Indices:
        return self._walk(indices, range(_ROUNDS))

    def invert(self, values: Indices) -> Indices:
        return self._walk(values, range(_ROUNDS)[::-1])

    def _walk(self, indices: Indices, rounds: range) -> Indices:
        values = self._mix(indices.astype(np.uint64), rounds)
        outside = np.flatnonzero(values >= self._count)
        while len(outside):
            values[outside] = again = self._mix(values[outside], rounds)
            outside = outside[again >= self._count]
        return values.astype(np.int64)

    def _mix(self, values: NDArray[np.uint64], rounds: range) -> NDArray[np.uint64]:
        low_bits = np.uint64(self._widths[0])
        halves = [values & np.uint64((1 << self._widths[0]) - 1), values >> low_bits]
        for number in rounds:
            side = number % 2
            noise = (halves[1 - side] ^ self._keys[number]) * _MULTIPLIER
            noise ^= noise >> np.uint64(32)
            noise *= _MULTIPLIER
            halves[side] ^= noise >> np.uint64(64 - self._widths[side])
        mixed: NDArray[np.uint64] = halves[0] | (halves[1] << low_bits)
        return mixed
