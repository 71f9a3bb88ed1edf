"""The bytes that are written: irreducible, cheap to make, and regenerable at any offset.

A stream is cut into spans of 16 MiB. Each span has its own pseudo-random table of 96 KiB, which stays in
the CPU's cache. Row r of the span (64 KiB) is the table from cache line r on, plus the table from line
2r + 1 on, added as 64-bit words. No two rows have the same lag, so neither a match search, nor a delta
filter, nor the XOR of two blocks finds anything to share, and a row costs one vector addition.

This is a stored format. A change to the bytes needs a new VERSION, with this one still readable.
"""

import hashlib
import secrets
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dlio_benchmark.io.buffers import Buffer

VERSION = 1
BLOCK_BYTES = 4096
SECTOR_BYTES = 512  # the least that a disk can lose

_WORD = np.dtype("<u8")
_HALF_WORD_BITS = np.array(32, _WORD)  # numpy would convert a scalar in every call
_ROW_WORDS = 8192  # numpy copies shorter rows through a buffer of its own
ROW_BYTES = _ROW_WORDS * 8
_ROWS = 256
_LINE_WORDS = 8
_SPAN_BYTES = _ROWS * ROW_BYTES
_STRETCH_SPANS = 8
_SPAN_BLOCKS = _SPAN_BYTES // BLOCK_BYTES
_STRETCH_BLOCKS = _STRETCH_SPANS * _SPAN_BLOCKS
_BLOCK_WORDS = BLOCK_BYTES // 8
_BLOCK_SECTORS = BLOCK_BYTES // SECTOR_BYTES
_SECTOR_LINES = SECTOR_BYTES // 8 // _LINE_WORDS
_CACHED_BLOCKS = 1024  # whose sectors' words can be worked out within the CPU's cache
_BASE = np.frombuffer(
    hashlib.shake_128(b"dlio_benchmark payload 1").digest(8 * (_ROW_WORDS + 2 * _ROWS * _LINE_WORDS)), _WORD
)
_BASE_LINES = _BASE[::_LINE_WORDS].copy()

# For each block of a span, the two cache lines of the table that its first word comes from.
_BLOCK_ROWS, _BLOCK_COLUMNS = np.divmod(np.arange(_SPAN_BLOCKS), ROW_BYTES // BLOCK_BYTES)
_LEADING_LINES = _BLOCK_COLUMNS * (_BLOCK_WORDS // _LINE_WORDS) + _BLOCK_ROWS
_BLOCK_LINES = np.stack([_LEADING_LINES, _LEADING_LINES + _BLOCK_ROWS + 1])
# For a block that starts at each line, the words that its sectors start with.
_BASE_SECTORS = _BASE_LINES[np.arange(_BLOCK_LINES.max() + 1)[:, None] + _SECTOR_LINES * np.arange(_BLOCK_SECTORS)]

# A checksum is the sum of each sector's first word times the next power of an odd number, modulo 2**64.
# So one wrong word always changes it, and the order of the sectors counts.
_SECTOR_WEIGHTS = np.uint64(0x9E3779B97F4A7C15) ** np.arange(_SPAN_BYTES // SECTOR_BYTES, dtype=_WORD)
_BLOCK_WEIGHTS = _SECTOR_WEIGHTS[_BLOCK_SECTORS] ** np.arange(_STRETCH_BLOCKS, dtype=np.uint64)
_BLOCK_WEIGHT_VALUES = _BLOCK_WEIGHTS.data  # with a cold cache, a memoryview gives a value faster than numpy

_Words = NDArray[np.uint64]
Fill = Callable[[Buffer, int], None]  # sets a buffer to a stream's bytes from an offset on


@dataclass(frozen=True)
class Recipe:
    """All that is needed to regenerate a run's streams."""

    seed: str
    compress_ratio: float = 1.0
    dedup_ratio: float = 1.0
    version: int = VERSION

    @property
    def is_reducible(self) -> bool:
        return self.compress_ratio * self.dedup_ratio != 1


def new_seed() -> str:
    return secrets.token_hex(16)


def _span_key(key: bytes, index: int) -> bytes:
    return hashlib.blake2b(key + b"%d" % index, digest_size=16).digest()


@lru_cache(maxsize=2)
def _span_keys(key: bytes, spans: range) -> tuple[_Words, _Words]:
    """Their masks and multipliers."""
    pairs = np.frombuffer(b"".join(_span_key(key, index) for index in spans), _WORD)
    return pairs[::2].copy(), pairs[1::2] | np.uint64(1)


def _scramble(words: _Words, mask: np.uint64 | _Words, multiplier: np.uint64 | _Words, out: _Words) -> _Words:
    np.bitwise_xor(words, mask, out)
    out *= multiplier
    out ^= out >> _HALF_WORD_BITS
    return out


@lru_cache(maxsize=16)
def _span(key: bytes, index: int) -> tuple[_Words, _Words]:
    """The two terms of each of the span's rows, as views of its table, which starts on a cache line."""
    mask, multiplier = np.frombuffer(_span_key(key, index), _WORD)
    memory = np.empty(len(_BASE) + _LINE_WORDS, _WORD)
    table = _scramble(
        _BASE, mask, multiplier | np.uint64(1), memory[-memory.ctypes.data // 8 % _LINE_WORDS :][: len(_BASE)]
    )
    shape, line = (_ROWS, _ROW_WORDS), 8 * _LINE_WORDS
    return np.ndarray(shape, _WORD, table, 0, (line, 8)), np.ndarray(shape, _WORD, table, line, (2 * line, 8))


@lru_cache(maxsize=10)  # each of a rank's threads reads a region of its own
def _running_checksums(key: bytes, stretch: int, sectors: int) -> memoryview:
    """The checksum of a stretch up to each of its blocks, in which only the first so many sectors are not zeros.

    It is linear, so it follows from the spans' small tables, and the words themselves are never made. A stretch has
    several spans, as a numpy call with a cold cache is dear.
    """
    masks, multipliers = _span_keys(key, range(stretch * _STRETCH_SPANS, (stretch + 1) * _STRETCH_SPANS))
    lines = _scramble(
        _BASE_LINES, masks[:, None], multipliers[:, None], np.empty((_STRETCH_SPANS, len(_BASE_LINES)), _WORD)
    )
    terms = np.zeros((_STRETCH_SPANS, len(_BASE_SECTORS)), _WORD)
    for sector in range(sectors):
        terms += lines[:, sector * _SECTOR_LINES :][:, : len(_BASE_SECTORS)] * _SECTOR_WEIGHTS[sector]
    leading, lagged = (terms.take(term_lines, axis=1, mode="wrap").reshape(-1) for term_lines in _BLOCK_LINES)
    leading += lagged
    leading *= _BLOCK_WEIGHTS
    running = np.empty(1 + _STRETCH_BLOCKS, np.uint64)
    running[0] = 0
    np.cumsum(leading, out=running[1:])
    return running.data


@lru_cache(maxsize=4)
def _sector_weights(blocks: int) -> _Words:
    return _SECTOR_WEIGHTS[: blocks * _BLOCK_SECTORS]


def sector_words_in(found: Buffer) -> _Words:
    """A view of the first word of each whole sector."""
    return np.ndarray(len(found) // SECTOR_BYTES, _WORD, found, 0, (SECTOR_BYTES,))


def first_wrong_byte(fill: Fill, found: Buffer, offset: int) -> int | None:
    """Compare every byte with what `fill` makes. Returns the stream offset of the first wrong one."""
    step = 2 * ROW_BYTES
    scratch = np.empty(min(step, len(found)), np.uint8)
    for start in range(0, len(found), step):
        piece = found[start : start + step]
        wanted = scratch[: len(piece)]
        fill(wanted, offset + start)
        unit = np.uint8 if len(piece) % 8 else np.uint64
        if not np.array_equal(piece.view(unit), wanted.view(unit)):
            return offset + start + int(np.argmax(piece != wanted))
    return None


class Payload:
    """One endless stream, named within a run. Safe to share between threads."""

    def __init__(self, recipe: Recipe, name: str) -> None:
        self._key = hashlib.blake2b(f"{recipe.seed}/{name}".encode(), digest_size=32).digest()
        self._dedup_ratio = recipe.dedup_ratio
        self._kept_bytes = round(BLOCK_BYTES / recipe.compress_ratio)
        self._reducible = recipe.dedup_ratio != 1 or self._kept_bytes != BLOCK_BYTES
        self._kept_sectors = -(-self._kept_bytes // SECTOR_BYTES)
        # Repeated blocks have none, and nor have blocks whose zeros begin within a sampled word.
        self.has_checksums = recipe.dedup_ratio == 1 and self._kept_bytes % SECTOR_BYTES not in range(1, 8)

    def fill(self, out: Buffer, offset: int) -> None:
        """Set `out` to the stream's bytes from `offset` on."""
        index, start = divmod(offset, _SPAN_BYTES)
        end = start + len(out)
        if not ((start | end) % ROW_BYTES or end > _SPAN_BYTES or self._reducible):
            # The usual chunk. The kernel's copy has just emptied the CPU's cache, so every call here costs.
            leading, lagged = _span(self._key, index)
            first, last = start // ROW_BYTES, end // ROW_BYTES
            np.add(leading[first:last], lagged[first:last], np.ndarray((last - first, _ROW_WORDS), _WORD, out))
            if start < _SPAN_BYTES // 2 <= end:  # one thread makes the next table, or all would on reaching it
                _span(self._key, index + 1)
        elif (start | end) % BLOCK_BYTES:
            self._fill_ragged(out, offset)
        elif self._reducible:
            self._fill_reducible(out.reshape(-1, BLOCK_BYTES), offset // BLOCK_BYTES)
        else:
            self._fill_unique(out.view(_WORD), offset // 8)

    def first_difference(self, found: Buffer, offset: int) -> int | None:
        return first_wrong_byte(self.fill, found, offset)

    def first_sampled_difference(self, found: Buffer, offset: int) -> int | None:
        """Check one word of every sector, and every byte of what is not a whole block."""
        rest = len(found) % BLOCK_BYTES
        if offset % BLOCK_BYTES or not (self.has_checksums and self.checksum_matches(found, offset)):
            return self.first_difference(found, offset)
        return self.first_difference(found[-rest:], offset + len(found) - rest) if rest else None

    def checksum_matches(self, found: Buffer, offset: int, factors: _Words | None = None) -> bool:
        """Whether each sector of the whole blocks starts with the stream's word, times its block's factor if given.

        To sum the words in one pass costs far less than to make them and compare them.
        """
        stretch, first = divmod(offset // BLOCK_BYTES, _STRETCH_BLOCKS)
        count = len(found) // BLOCK_BYTES
        if count > _SPAN_BLOCKS or first + count > _STRETCH_BLOCKS:
            count = min(_SPAN_BLOCKS, _STRETCH_BLOCKS - first)
            head, tail = (None, None) if factors is None else np.split(factors, [count])
            cut, matches = count * BLOCK_BYTES, self.checksum_matches
            return matches(found[:cut], offset, head) and matches(found[cut:], offset + cut, tail)
        words: _Words = np.ndarray(count * _BLOCK_SECTORS, _WORD, found, 0, (SECTOR_BYTES,))
        checksum = int(words.dot(_sector_weights(count))) * _BLOCK_WEIGHT_VALUES[first]
        running = _running_checksums(self._key, stretch, self._kept_sectors)
        if factors is None:
            wanted = running[first + count] - running[first]
        else:
            wanted = int(np.diff(running[first : first + count + 1]).dot(factors))
        return not (checksum - wanted) & (2**64 - 1)

    def sector_words(self, offsets: NDArray[np.int64]) -> _Words:
        """For each block at scattered offsets, a row of its sectors' first words. It builds no span's table."""
        blocks = offsets // BLOCK_BYTES
        if self._dedup_ratio != 1:
            blocks = (blocks / self._dedup_ratio).astype(np.int64)
        spans, within = np.divmod(blocks, _SPAN_BLOCKS)
        keys = _span_keys(self._key, range(1 << int(spans.max(initial=0)).bit_length()))
        words = np.empty((len(blocks), _BLOCK_SECTORS), _WORD)
        for start in range(0, len(blocks), _CACHED_BLOCKS):
            part = slice(start, start + _CACHED_BLOCKS)
            terms = _BASE_SECTORS.take(_BLOCK_LINES.take(within[part], axis=1), axis=0).reshape(2, -1)
            masks, multipliers = (each.take(spans[part]).repeat(_BLOCK_SECTORS) for each in keys)
            _scramble(terms, masks, multipliers, terms)
            np.add(terms[0], terms[1], words[part].reshape(-1))
        if self._kept_bytes != BLOCK_BYTES:
            words &= sector_words_in((np.arange(BLOCK_BYTES) < self._kept_bytes) * np.uint8(0xFF))
        return words

    def word_at(self, offset: int) -> bytes:
        """Eight bytes from a multiple of eight on. It is for a look at many streams, so it builds no table."""
        if self._reducible:
            self.fill(word := np.empty(8, np.uint8), offset)
            return word.tobytes()
        index, within = divmod(offset // 8, _ROWS * _ROW_WORDS)
        row, column = divmod(within, _ROW_WORDS)
        mask, multiplier = struct.unpack("<2Q", _span_key(self._key, index))
        total = 0
        for line in (row, 2 * row + 1):
            term = (_BASE.item(line * _LINE_WORDS + column) ^ mask) * (multiplier | 1) % 2**64
            total += term ^ (term >> 32)
        return struct.pack("<Q", total % 2**64)

    def _fill_unique(self, out: _Words, position: int) -> None:
        if not position and len(out) <= _ROW_WORDS // 4:  # a look at the start of many streams builds no table
            pair, words = bytearray(_span_key(self._key, 0)), _BASE[: len(out) + _LINE_WORDS]
            pair[8] |= 1  # the multiplier is odd
            table = _scramble(words, np.ndarray((), _WORD, pair), np.ndarray((), _WORD, pair, 8), np.empty_like(words))
            np.add(table[:-_LINE_WORDS], table[_LINE_WORDS:], out)
            return
        while len(out):
            index, within = divmod(position, _ROWS * _ROW_WORDS)
            row, column = divmod(within, _ROW_WORDS)
            leading, lagged = _span(self._key, index)
            rows = 0 if column else min(len(out) // _ROW_WORDS, _ROWS - row)
            if rows:
                count = rows * _ROW_WORDS
                np.add(leading[row : row + rows], lagged[row : row + rows], out[:count].reshape(rows, _ROW_WORDS))
            else:
                count = min(len(out), _ROW_WORDS - column)
                np.add(leading[row, column : column + count], lagged[row, column : column + count], out[:count])
            out, position = out[count:], position + count

    def _fill_reducible(self, blocks: Buffer, first: int) -> None:
        """Block b repeats unique block floor(b / dedup_ratio), and ends in zeros to be compressible."""
        for start in range(0, len(blocks), 64):
            piece = blocks[start : start + 64]
            sources = ((first + start + np.arange(len(piece))) / self._dedup_ratio).astype(np.int64)
            unique = np.empty((sources[-1] - sources[0] + 1, _BLOCK_WORDS), _WORD)
            self._fill_unique(unique.reshape(-1), int(sources[0]) * _BLOCK_WORDS)
            np.take(unique, sources - sources[0], axis=0, out=piece.view(_WORD), mode="clip")
            piece[:, self._kept_bytes :] = 0

    def _fill_ragged(self, out: Buffer, offset: int) -> None:
        """Whole blocks in place, and the partial block at each end through a scratch block."""
        head = min(len(out), -offset % BLOCK_BYTES)
        tail = head + (len(out) - head) // BLOCK_BYTES * BLOCK_BYTES
        if tail > head:
            self.fill(out[head:tail], offset + head)
        block = np.empty(BLOCK_BYTES, np.uint8)
        for start, end in ((0, head), (tail, len(out))):
            if end > start:
                skip = (offset + start) % BLOCK_BYTES
                self.fill(block, offset + start - skip)
                out[start:end] = block[skip : skip + end - start]
