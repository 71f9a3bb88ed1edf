"""What `dlio diff` does. Only the chunks whose digests differ are read again, and judged value by value."""

import codecs
import contextlib
import hashlib
import json
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from dlio_benchmark import machine
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.output_files import write_atomically
from dlio_benchmark.io.tensorfiles.source import TensorReader, TensorSet, in_order, raw_tensor, tensor_sets_under
from dlio_benchmark.io.tensorfiles.tensor import Tensor
from dlio_benchmark.units import KIB
from dlio_benchmark.workloads.checkpoint.encoding.incremental.delta import DIGEST, Digests, digests_of_each
from dlio_benchmark.workloads.checkpoint.manifests import mark_files_as_read

_FORMAT = "dlio_benchmark tree"
_VERSION = 2
_MEMORY_BYTES_PER_CHUNK = 40  # for one side, with working space
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b\x08")  # zip, which torch.save writes, and gzip
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")


@dataclass(frozen=True)
class Method:
    chunk_bytes: int
    tolerance: float = 0.0
    raw_dtype: str | None = None


@dataclass
class Difference:
    """In one tensor, or in one raw file."""

    file: str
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


@dataclass
class Differences:
    files: int
    bytes_read: int = 0  # of data, to find them
    differences: list[Difference] = field(default_factory=list)

    @property
    def differing_elements(self) -> int:
        return sum(each.differing_elements for each in self.differences)

    @property
    def largest_error(self) -> float:
        return max((each.largest_error for each in self.differences), default=0.0)

    @property
    def first_diverging(self) -> str | None:
        return self.differences[0].file if self.differences else None


def compare_paths(first: Path, second: Path, method: Method, kept_in: Path | None) -> Differences:
    """Two files, or two folders. The digests are kept in `kept_in`, for the next comparison."""
    pairs = _pairs(first, second, kept_in)
    mark_files_as_read(side.paths[0] for pair in pairs.values() for side in pair if side)
    found = Differences(len(pairs))
    for name, (own, other) in pairs.items():
        if not own or not other:
            found.differences.append(Difference(name, "", mismatch=f"only in {first if own else second}"))
            continue
        is_side_file = first.is_dir() and _are_side_files([own.paths[0], other.paths[0]], method.raw_dtype)
        own_method = replace(method, raw_dtype=None) if is_side_file else method
        with closing(_HashedSet(own, own_method)) as ours, closing(_HashedSet(other, own_method)) as theirs:
            found.differences += _compare_sets(name, ours, theirs, own_method, kept_in)
            found.bytes_read += ours.reader.bytes_read + theirs.reader.bytes_read
    return found


def _pairs(first: Path, second: Path, kept_in: Path | None) -> dict[str, tuple[TensorSet | None, TensorSet | None]]:
    """By relative path."""
    if not first.is_dir() and not second.is_dir():
        return {first.name: (TensorSet((first,)), TensorSet((second,)))}
    own, other = (tensor_sets_under(folder, kept_in) for folder in (first, second))
    if not own and not other:
        raise InputError("neither folder holds a file. Check the paths.")
    return {name: (own.get(name), other.get(name)) for name in sorted(own | other, key=in_order)}


def _are_side_files(paths: list[Path], raw_dtype: str | None) -> bool:
    """The settings and notes that lie beside the tensors, to which --dtype does not apply."""
    item_bytes = Tensor("", raw_dtype, "").item_bytes
    return any(path.stat().st_size % item_bytes for path in paths) or all(map(_is_text_or_archive, paths))


def _is_text_or_archive(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(4 * KIB)
    try:
        return head.startswith(_ARCHIVES) or not _CONTROL_BYTE.search(codecs.utf_8_decode(head)[0].encode())
    except UnicodeDecodeError:
        return False


def _bounded(tensor: Tensor, data: bytes, tolerance: float) -> bytes:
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


class _HashedSet:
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
                _bounded(tensor, self.chunk(tensor, number), self._method.tolerance) for tensor, number in pieces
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


def _compare_sets(
    file: str, ours: _HashedSet, theirs: _HashedSet, method: Method, kept_in: Path | None
) -> Iterator[Difference]:
    own_digests, other_digests = ours.digests(kept_in), theirs.digests(kept_in)
    for name in ours.tensors | theirs.tensors:
        own, other, found = ours.tensors.get(name), theirs.tensors.get(name), Difference(file, name)
        found.as_bytes = not any(tensor and tensor.dtype for tensor in (own, other))
        if not own or not other or own.layout != other.layout:
            layouts = ((tensor.layout or "raw") if tensor else "absent" for tensor in (own, other))
            found.mismatch = " against ".join(layouts)
            found.differing_elements = max(tensor.size_bytes // tensor.item_bytes for tensor in (own, other) if tensor)
        else:
            for number in _differing_chunks(own_digests[name], other_digests[name]):
                start = number * method.chunk_bytes // own.item_bytes
                _judge(found, own, start, ours.chunk(own, number), theirs.chunk(other, number), method.tolerance)
            if own.size_bytes != other.size_bytes:
                found.mismatch = f"{own.size_bytes} bytes against {other.size_bytes}"
                found.differing_elements += abs(own.size_bytes - other.size_bytes) // own.item_bytes
                found.note_first(own, min(own.size_bytes, other.size_bytes) // own.item_bytes)
        if found.differing_elements or found.mismatch:
            yield found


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
