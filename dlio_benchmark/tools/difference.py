"""Where two files differ. Only the chunks whose digests differ are read again, and judged value by value."""

import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dlio_benchmark.io.tensorfiles.source import Source
from dlio_benchmark.io.tensorfiles.tensor import Tensor
from dlio_benchmark.tools.fingerprint import HashedSource, Method
from dlio_benchmark.workloads.checkpoint.encoding.incremental.merkle import Digests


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


def compare_files(first: Source, second: Source, method: Method, kept_in: Path | None) -> tuple[list[Difference], int]:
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
