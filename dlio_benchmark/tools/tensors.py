"""Where the tensors are in a raw, npy or safetensors file. Only headers are read here."""

import io
import json
import math
import tokenize
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from dlio_benchmark.errors import InputError
from dlio_benchmark.units import MIB

BFLOAT16 = "bfloat16"

_REST = "(bytes after the tensors)"
_MOST_HEADER_BYTES = 100 * MIB
_MOST_DIMENSIONS = 64
_SAFETENSORS_TYPES = {
    "BF16": BFLOAT16,
    "BOOL": "|b1",
    **{
        f"{kind}{bits}": f"<{kind.lower()}{bits // 8}"
        for kind in "FIU"
        for bits in (8, 16, 32, 64)
        if (kind, bits) != ("F", 8)
    },
}


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str | None  # numpy's, little-endian, or bfloat16. None for what is compared as bytes
    layout: str  # type and shape as the file gives them; empty for a raw file
    offset: int
    size_bytes: int
    big_endian: bool = False

    @property
    def item_bytes(self) -> int:
        return 2 if self.dtype == BFLOAT16 else np.dtype(self.dtype or "u1").itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype == BFLOAT16 or np.dtype(self.dtype or "u1").kind == "f"

    def values(self, data: bytes) -> NDArray[Any]:
        """Floats come as float64, which holds each of them exactly."""
        if self.dtype == BFLOAT16:
            values: NDArray[Any] = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = np.frombuffer(data, self.dtype or "u1")
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return values.astype(np.float64) if self.is_float else values


def tensors_in(file: BinaryIO, path: Path, size_bytes: int, raw_dtype: str | None) -> dict[str, Tensor]:
    """Between them they cover every byte after the header, once."""
    is_npy = file.read(len(npy_format.MAGIC_PREFIX)) == npy_format.MAGIC_PREFIX
    file.seek(0)
    try:
        if is_npy or path.suffix == ".npy":
            tensors = _npy(file, size_bytes)
        elif path.suffix == ".safetensors":
            tensors = _safetensors(file)
        else:
            return {"": _raw(path, size_bytes, raw_dtype)}
        end = file.tell()
        for tensor in tensors:
            if tensor.offset != end:
                raise ValueError(f"{tensor.name} overlaps another tensor, or leaves a gap")
            end += tensor.size_bytes
        if end > size_bytes:
            raise ValueError("it is shorter than its header says")
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        SyntaxError,
        tokenize.TokenError,
    ) as error:
        raise InputError(f"its header is damaged ({error!s:.100}). Restore the file.", str(path)) from None
    rest = [Tensor(_REST, None, "", end, size_bytes - end)] if end < size_bytes else []
    return {tensor.name: tensor for tensor in tensors + rest}


def _raw(path: Path, size_bytes: int, dtype: str | None) -> Tensor:
    tensor = Tensor("", dtype, "", 0, size_bytes)
    if size_bytes % tensor.item_bytes:
        raise InputError(f"its {size_bytes} bytes are no whole number of {dtype} values. Change --dtype.", str(path))
    return tensor


def _element_count(shape: Any) -> int:
    if len(shape) > _MOST_DIMENSIONS or not all(type(length) is int and 0 <= length < 2**63 for length in shape):
        raise ValueError("a shape is not a short list of whole numbers")
    return int(math.prod(shape))


def _npy(file: BinaryIO, size_bytes: int) -> list[Tensor]:
    is_first_version = npy_format.read_magic(file) == (1, 0)
    read_header = npy_format.read_array_header_1_0 if is_first_version else npy_format.read_array_header_2_0
    start, head = file.tell(), io.BytesIO(file.read(MIB))  # numpy would read as much as the header claims
    shape, by_columns, dtype = read_header(head, max_header_size=MIB // 8)
    file.seek(start := start + head.tell())
    is_number = dtype.kind in "biuf" and dtype.itemsize <= 8
    little = dtype.newbyteorder("<") if is_number else dtype
    layout = f"{little} {list(shape)}{' by columns' if by_columns else ''}"
    data_bytes = size_bytes - start if dtype.hasobject else _element_count(shape) * dtype.itemsize
    return [Tensor("", little.str if is_number else None, layout, start, data_bytes, little != dtype)]


def _safetensors(file: BinaryIO) -> list[Tensor]:
    header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > _MOST_HEADER_BYTES:
        raise ValueError("it claims an absurd length")
    tensors = []
    for name, entry in json.loads(file.read(header_bytes)).items():
        if name != "__metadata__":
            start, end = map(int, map(str, entry["data_offsets"]))
            count, dtype = _element_count(entry["shape"]), _SAFETENSORS_TYPES.get(entry["dtype"])
            tensor = Tensor(name, dtype, f"{entry['dtype']} {entry['shape']}", 8 + header_bytes + start, end - start)
            if end < start or (dtype and tensor.size_bytes != count * tensor.item_bytes):
                raise ValueError(f"the shape and offsets of {name} disagree")
            tensors.append(tensor)
    return sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size_bytes))
