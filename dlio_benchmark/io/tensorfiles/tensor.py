"""A stored tensor: its type, and the pieces of files that hold it."""

import math
import pickle
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio_benchmark.errors import InputError

BFLOAT16 = "bfloat16"

_MOST_DIMENSIONS = 64
_SIGNS_OF_DAMAGE = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, SyntaxError, EOFError),
    *(
        RuntimeError,
        MemoryError,
        tokenize.TokenError,
        pickle.UnpicklingError,
        zipfile.BadZipFile,
        struct.error,
        zlib.error,
    ),
)


class Extent(NamedTuple):
    path: Path
    offset: int
    size_bytes: int
    member: str | None = None  # of a compressed archive; the offset is then within that member


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str | None  # numpy's, little-endian, or bfloat16. None for what is compared as bytes
    layout: str  # type and shape, or for a plain value the value itself; empty for a raw file
    extents: tuple[Extent, ...] = ()  # in the order of its elements
    shape: tuple[int, ...] = ()
    big_endian: bool = False

    @cached_property
    def size_bytes(self) -> int:
        return sum(extent.size_bytes for extent in self.extents)

    @property
    def item_bytes(self) -> int:
        return 2 if self.dtype == BFLOAT16 else np.dtype(self.dtype or "u1").itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype == BFLOAT16 or np.dtype(self.dtype or "u1").kind == "f"

    def part(self, start: int, size_bytes: int) -> Iterator[Extent]:
        """Where that many of its bytes lie, from `start` on."""
        for extent in self.extents:
            if (taken := min(extent.size_bytes - start, size_bytes)) > 0:
                yield extent._replace(offset=extent.offset + start, size_bytes=taken)
                size_bytes -= taken
            start = max(0, start - extent.size_bytes)

    def values(self, data: bytes) -> NDArray[Any]:
        """Floats come as float64, which holds each of them exactly."""
        if self.dtype == BFLOAT16:
            values: NDArray[Any] = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = np.frombuffer(data, self.dtype or "u1")
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return values.astype(np.float64) if self.is_float else values


def element_count(shape: Any) -> int:
    if len(shape) > _MOST_DIMENSIONS or not all(type(length) is int and 0 <= length < 2**63 for length in shape):
        raise ValueError("a shape is not a short list of whole numbers")
    return int(math.prod(shape))


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except _SIGNS_OF_DAMAGE as error:
        raise InputError(f"its header is damaged ({error!s:.100}). Restore the file.", str(path)) from None
