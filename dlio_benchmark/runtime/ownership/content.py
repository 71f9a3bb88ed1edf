"""Recognising a file whose every byte can be made again."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.payload import Fill
from dlio_benchmark.io.storage.base import FileStatus, Storage
from dlio_benchmark.units import KIB

LEAST_PROOF_BYTES = 16  # fewer could match by chance

_GLANCE = 2, 4 * KIB  # the number of pieces, and the size of each
_THOROUGH = 64, 64 * KIB


def pieces_of(size_bytes: int, thorough: bool) -> Iterator[range]:
    """Spread evenly from a file's first byte to its last. They cover a small file whole."""
    count, piece_bytes = _THOROUGH if thorough else _GLANCE
    count = min(count, -(-size_bytes // piece_bytes))
    for number in range(count):
        start = (size_bytes - piece_bytes) * number // (count - 1) if count > 1 else 0
        yield range(start, min(start + piece_bytes, size_bytes))


@dataclass(frozen=True)
class KnownBytes:
    """A write that was cut off may have left any length, and holes, which read as zeros."""

    source: Fill
    size_bytes: int
    cut_off: bool

    def fill(self, out: Buffer, offset: int) -> None:
        self.source(out, offset)

    def is_in(self, storage: Storage, key: str, status: FileStatus, thorough: bool) -> bool:
        if status.size_bytes == 0:
            return self.cut_off or self.size_bytes == 0
        if status.size_bytes < min(self.size_bytes, LEAST_PROOF_BYTES):
            return False
        if status.size_bytes > self.size_bytes and not self.cut_off:  # O_DIRECT pads a file until it is committed
            return False
        pieces = list(pieces_of(status.size_bytes, thorough))
        return all(map(self._holds, storage.read_pieces(key, pieces), pieces))

    def _holds(self, content: bytes, piece: range) -> bool:
        found, wanted = np.frombuffer(content, np.uint8), np.zeros(len(content), np.uint8)
        if piece.start < self.size_bytes:
            self.source(wanted[: self.size_bytes - piece.start], piece.start)
        agrees = found == wanted
        if self.cut_off:
            agrees |= found == 0
        return len(content) == len(piece) and bool(agrees.all())
