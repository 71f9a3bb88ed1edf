"""128-bit digests in compact arrays, and Merkle trees over them."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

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
