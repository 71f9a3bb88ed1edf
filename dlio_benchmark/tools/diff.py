"""Where two files differ. Only the chunks whose digests differ are read again, and judged value by value."""

import contextlib
import hashlib
import json
import math
import os
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dlio_benchmark import machine
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.output_files import write_atomically
from dlio_benchmark.io.tensorfiles.source import TensorReader, TensorSet, raw_tensor
from dlio_benchmark.io.tensorfiles.tensor import Tensor
from dlio_benchmark.workloads.checkpoint.encoding.incremental.methods import DIGEST, Digests, digests_of_each

_FORMAT = "dlio_benchmark tree"
_VERSION = 2
_MEMORY_BYTES_PER_CHUNK = 40  # for one side, with working space


@dataclass(frozen=True)
class Method:
    chunk_bytes: int
    tolerance: float = 0.0
    raw_dtype: str | None = None


def bounded(tensor: Tensor, data: bytes, tolerance: float) -> bytes:
    """Bytes that two chunks share only if no two of their values differ by more than the tolerance.

    Each value is rounded down to a multiple of a power of two within the tolerance. Dividing by that is exact,
    so no rounding error can hide a difference.
    """
    if not tolerance or not tensor.is_float:
        return data
    values, width = tensor.values(data), math.ldexp(0.5, math.frexp(tolerance)[1])
    with np.errstate(all="ignore"):
        floors = np.floor(values / width) * width + 0.0  # the addition makes -0.0 into 0.0
    return np.where(np.isfinite(floors), floors, np.where(np.isnan(values), np.nan, values)).tobytes()


class HashedSource:
    def __init__(self, source: TensorSet, method: Method) -> None:
        self.path, self.reader, self._method = source.paths[0], TensorReader(), method
        self._statuses = [path.stat() for path in source.paths]
        tensors = source.tensors()
        self.tensors = {"": raw_tensor(self.path, method.raw_dtype)} if tensors is None else tensors

    def close(self) -> None:
        self.reader.close()

    def chunk(self, tensor: Tensor, number: int) -> bytes:
        return self.reader.read(tensor, number * self._method.chunk_bytes, self._method.chunk_bytes)

    def digests(self, kept_in: Path | None) -> dict[str, Digests]:
        """By tensor."""
        counts = [-(-tensor.size_bytes // self._method.chunk_bytes) for tensor in self.tensors.values()]
        if 2 * sum(counts) * _MEMORY_BYTES_PER_CHUNK > machine.memory_limit_bytes():
            raise InputError(
                "its digests could take more memory than this host has. Raise --chunk-size.", str(self.path)
            )
        kept = kept_in and kept_in / f"{hashlib.sha256(os.fsencode(self.path.resolve())).hexdigest()[:32]}.tree"
        leaves = self._load(kept, sum(counts)) if kept else None
        if leaves is None:
            pieces = (
                (tensor, number)
                for tensor, count in zip(self.tensors.values(), counts, strict=True)
                for number in range(count)
            )
            leaves = digests_of_each(
                bounded(tensor, self.chunk(tensor, number), self._method.tolerance) for tensor, number in pieces
            )
            if kept:
                self._store(kept, leaves)
        return dict(zip(self.tensors, np.split(leaves, np.cumsum(counts, dtype=int)), strict=False))

    def _heading(self, leaves: bytes) -> bytes:
        """Kept digests count only for the same files, unchanged, hashed in the same way."""
        files = repr([(each.st_size, each.st_ino, each.st_mtime_ns, each.st_ctime_ns) for each in self._statuses])
        facts = {
            "format": _FORMAT,
            "version": _VERSION,
            **vars(self._method),
            "files": hashlib.sha256(files.encode()).hexdigest(),
        }
        return json.dumps(facts | {"sha256": hashlib.sha256(leaves).hexdigest()}).encode() + b"\n"

    def _load(self, kept: Path, count: int) -> Digests | None:
        """They are only a cache: if they are stale, damaged or of another version, they are made again."""
        with contextlib.suppress(FileNotFoundError), kept.open("rb") as file:
            heading, leaves = file.readline(1000), file.read(count * DIGEST.itemsize)
            if heading == self._heading(leaves):
                return np.frombuffer(leaves, DIGEST)
        return None

    def _store(self, kept: Path, leaves: Digests) -> None:
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(kept, self._heading(leaves.tobytes()) + leaves.tobytes())


@dataclass
class Difference:
    """In one tensor, or in one raw file."""

    tensor: str
    as_bytes: bool = False  # then its elements are bytes, and it has no error
    differing_elements: int = 0
    first_element: int | None = None
    first_offset: int | None = None  # in the file, or the compressed member, that holds it on the first side
    largest_error: float = 0.0  # among the finite ones
    non_finite: int = 0  # a NaN or an infinity against something else
    mismatch: str | None = None  # of type, shape or length

    def note_first(self, tensor: Tensor, element: int) -> None:
        if self.first_element is None:
            end = tensor.extents[-1].offset + tensor.extents[-1].size_bytes
            places = (extent.offset for extent in tensor.part(element * tensor.item_bytes, 1))
            self.first_element, self.first_offset = element, next(places, end)


def compare_files(
    first: TensorSet, second: TensorSet, method: Method, kept_in: Path | None
) -> tuple[list[Difference], int]:
    """The differences, and the bytes of data that were read to find them."""
    with closing(HashedSource(first, method)) as ours, closing(HashedSource(second, method)) as theirs:
        own_digests, other_digests, differences = ours.digests(kept_in), theirs.digests(kept_in), []
        for name in ours.tensors | theirs.tensors:
            own, other, found = ours.tensors.get(name), theirs.tensors.get(name), Difference(name)
            found.as_bytes = not any(tensor and tensor.dtype for tensor in (own, other))
            if not own or not other or own.layout != other.layout:
                found.mismatch = " against ".join(
                    (tensor.layout or "raw") if tensor else "absent" for tensor in (own, other)
                )
                found.differing_elements = max(
                    tensor.size_bytes // tensor.item_bytes for tensor in (own, other) if tensor
                )
            else:
                for number in _differing_chunks(own_digests[name], other_digests[name]):
                    start = number * method.chunk_bytes // own.item_bytes
                    _judge(found, own, start, ours.chunk(own, number), theirs.chunk(other, number), method.tolerance)
                if own.size_bytes != other.size_bytes:
                    found.mismatch = f"{own.size_bytes} bytes against {other.size_bytes}"
                    found.differing_elements += abs(own.size_bytes - other.size_bytes) // own.item_bytes
                    found.note_first(own, min(own.size_bytes, other.size_bytes) // own.item_bytes)
            if found.differing_elements or found.mismatch:
                differences.append(found)
        return differences, ours.reader.bytes_read + theirs.reader.bytes_read


def _differing_chunks(ours: Digests, theirs: Digests) -> list[int]:
    """Among those that both have."""
    shared = min(len(ours), len(theirs))
    return [int(number) for number in np.flatnonzero(ours[:shared] != theirs[:shared])]


def _judge(found: Difference, tensor: Tensor, start: int, ours: bytes, theirs: bytes, tolerance: float) -> None:
    """NaN equals NaN, an infinity equals itself, and -0.0 equals 0.0. Integers must be equal whatever the bound."""
    shared = min(len(ours), len(theirs))
    own, other = tensor.values(ours[:shared]), tensor.values(theirs[:shared])
    with np.errstate(all="ignore"):
        differs = own != other
        if tensor.is_float:
            errors = np.abs(own - other)
            differs &= ~(errors <= tolerance) & ~(np.isnan(own) & np.isnan(other))
        else:  # exact, where float64 would round
            errors = np.maximum(own, other).astype(np.uint64) - np.minimum(own, other).astype(np.uint64)
    if differs.any():
        finite = differs & np.isfinite(own) & np.isfinite(other)
        found.differing_elements += int(differs.sum())
        found.non_finite += int(differs.sum() - finite.sum())
        if tensor.dtype:
            found.largest_error = max(
                found.largest_error, min(float(errors[finite].max(initial=0)), sys.float_info.max)
            )
        found.note_first(tensor, start + int(differs.argmax()))
