"""A rank's synthetic state, which changes from one checkpoint to the next. It is made on demand, never held.

It starts as a payload stream. A rewritten chunk is that stream's chunk with each 64-bit word multiplied by
an odd number that belongs to the version; a moved chunk comes from another place in the stream.

This is a stored format: a later job makes the same bytes again, to check a restart.
"""

import hashlib
from collections.abc import Callable

import numpy as np

from dlio_benchmark.config.schema import IncrementalSettings
from dlio_benchmark.io.buffers import Buffer, round_up
from dlio_benchmark.io.payload import BLOCK_BYTES, Payload, Recipe, first_wrong_byte, sector_words_in
from dlio_benchmark.permutation import Indices, Permutation

_WORD = np.dtype("<u8")
_FEW_CHUNKS = 64


class State:
    """Safe to share between threads, between two calls of `evolve_to`."""

    def __init__(self, recipe: Recipe, rank: int, size_bytes: int, settings: IncrementalSettings) -> None:
        self.size_bytes, self.chunk_bytes = size_bytes, settings.chunk_size
        self.chunk_count = -(-size_bytes // self.chunk_bytes)
        self.name = hashlib.blake2b(f"{recipe.seed}/{rank}".encode(), digest_size=16).digest()
        self.number, self.may_repeat = 0, recipe.is_reducible
        self._settings, self._payload = settings, Payload(recipe, f"state of rank {rank}")
        self._moves = settings.pattern == "moved"
        # For each chunk: where in the stream it comes from if chunks move, and else its multiplier.
        self._origins = np.arange(self.chunk_count if self._moves else 0)
        self._factors = np.ones(0 if self._moves else self.chunk_count, _WORD)

    def evolve_to(self, number: int, alive: Callable[[], None] = lambda: None) -> None:
        """Become the state at that checkpoint, counted from 0."""
        if number < self.number:
            self.number, self._origins = 0, np.arange(len(self._origins))
            self._factors.fill(1)
        while self.number < number:
            self.number += 1
            self._change()
            alive()

    def evolve_and_list_changes(self, number: int) -> Indices:
        """As `evolve_to`, and give the chunks that differ from the checkpoint before."""
        self.evolve_to(number - 1)
        origins, factors = self._origins.copy(), self._factors.copy()
        self.evolve_to(number)
        return np.flatnonzero(origins != self._origins if self._moves else factors != self._factors)

    def fill(self, out: Buffer, offset: int) -> None:
        if (offset | len(out)) % 8:
            words = np.empty(round_up(offset % 8 + len(out), 8), np.uint8)
            self.fill(words, offset - offset % 8)
            out[:] = words[offset % 8 :][: len(out)]
            return
        first, skip = divmod(offset, self.chunk_bytes)
        chunks = slice(first, -(-(offset + len(out)) // self.chunk_bytes))
        if self._moves:
            self._fill_moved(out, chunks, skip)
        else:
            self._payload.fill(out, offset)
            self._multiply(out, chunks, skip)

    def first_difference(self, found: Buffer, offset: int) -> int | None:
        return first_wrong_byte(self.fill, found, offset)

    def first_sampled_difference(self, found: Buffer, offset: int) -> int | None:
        """Compare one word of every sector. Where a block may hold several chunks, compare every byte."""
        if (self.chunk_bytes | offset | len(found)) % BLOCK_BYTES:
            return self.first_difference(found, offset)
        offsets = np.arange(offset, offset + len(found), BLOCK_BYTES)
        chunks = offsets // self.chunk_bytes
        if not self._moves and self._payload.has_checksums:
            matches = self._payload.checksum_matches(found, offset, self._factors[chunks])
        else:
            if self._moves:
                wanted = self._payload.sector_words(offsets + (self._origins[chunks] - chunks) * self.chunk_bytes)
            else:
                wanted = self._payload.sector_words(offsets) * self._factors[chunks, None]
            matches = sector_words_in(found).tobytes() == wanted.tobytes()
        return None if matches else self.first_difference(found, offset)

    def _change(self) -> None:
        pattern, share = self._settings.pattern, self._settings.changed_share
        seed = hashlib.blake2b(self.name + b"%d" % self.number, digest_size=16).digest()
        factor, chance = int.from_bytes(seed[:8], "little") | 1, int.from_bytes(seed[8:], "little")
        total = self.size_bytes // self.chunk_bytes if self._moves else self.chunk_count  # a short tail cannot move
        count = min(total, max(round(share * total), 1 + self._moves)) if share else 0
        start = total - count if pattern == "frozen_prefix" else chance % (total - count + 1)
        run = slice(start, start + count)
        if self._moves:
            self._origins[run] = np.roll(self._origins[run], count // 2)
        elif pattern == "scattered":
            self._factors[Permutation(total, seed.hex()).apply(np.arange(count))] = factor
        else:
            self._factors[run] = factor

    def _fill_moved(self, out: Buffer, chunks: slice, skip: int) -> None:
        origins = self._origins[chunks]
        starts = [0, *(np.flatnonzero(np.diff(origins) != 1) + 1).tolist()]
        for start, end in zip(starts, [*starts[1:], len(origins)], strict=True):
            at = start * self.chunk_bytes - skip
            piece = out[max(at, 0) : end * self.chunk_bytes - skip]
            self._payload.fill(piece, int(origins[start]) * self.chunk_bytes + max(-at, 0))

    def _multiply(self, out: Buffer, chunks: slice, skip: int) -> None:
        factors, words, width = self._factors[chunks], out.view(_WORD), self.chunk_bytes // 8
        if skip:
            head = words[: width - skip // 8]
            head *= factors[0]
            factors, words = factors[1:], words[len(head) :]
        whole, rest = divmod(len(words), width)
        if rest:
            words[-rest:] *= factors[-1]
            factors, words = factors[:-1], words[:-rest]
        rows = words.reshape(whole, width)
        if whole > _FEW_CHUNKS:
            rows *= factors[:, None]
            return
        for chunk, factor in enumerate(factors.tolist()):
            if factor != 1:
                np.multiply(row := rows[chunk], factors[chunk, ...], row)
