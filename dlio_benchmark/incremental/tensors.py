"""Where the tensors are in a raw, npy or safetensors file. Only headers are read here."""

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

_MOST_HEADER_BYTES = 100 * MIB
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
    dtype: str  # numpy's, or bfloat16
    layout: str  # type and shape as the file gives them; empty for a raw file
    offset: int
    size_bytes: int

    @property
    def item_bytes(self) -> int:
        return 2 if self.dtype == BFLOAT16 else np.dtype(self.dtype).itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype == BFLOAT16 or np.dtype(self.dtype).kind == "f"

    def values(self, data: bytes) -> NDArray[Any]:
        """Floats come as float64, which holds each of them exactly."""
        if self.dtype == BFLOAT16:
            values: NDArray[Any] = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = np.frombuffer(data, self.dtype)
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return values.astype(np.float64) if self.is_float else values


def tensors_in(file: BinaryIO, path: Path, size_bytes: int, raw_dtype: str | None) -> dict[str, Tensor]:
    is_npy = file.read(len(npy_format.MAGIC_PREFIX)) == npy_format.MAGIC_PREFIX
    file.seek(0)
    try:
        if is_npy or path.suffix == ".npy":
            tensors = [_npy(file)]
        elif path.suffix == ".safetensors":
            tensors = _safetensors(file)
        else:
            tensors = [Tensor("", raw_dtype or "uint8", "", 0, size_bytes)]
            if size_bytes % tensors[0].item_bytes:
                raise InputError(
                    f"its {size_bytes} bytes are no whole number of {raw_dtype} values. Change --dtype.", str(path)
                )
        if not all(0 <= tensor.offset <= tensor.offset + tensor.size_bytes <= size_bytes for tensor in tensors):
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
    return {tensor.name: tensor for tensor in tensors}


def _npy(file: BinaryIO) -> Tensor:
    read_header = (
        npy_format.read_array_header_1_0 if npy_format.read_magic(file) == (1, 0) else npy_format.read_array_header_2_0
    )
    shape, by_columns, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects")
    plain = dtype.str if dtype.kind in "biuf" and dtype.itemsize <= 8 else "uint8"
    layout = f"{dtype} {list(shape)}{' by columns' if by_columns else ''}"
    return Tensor("", plain, layout, file.tell(), math.prod(shape) * dtype.itemsize)


def _safetensors(file: BinaryIO) -> list[Tensor]:
    header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > _MOST_HEADER_BYTES:
        raise ValueError("it claims an absurd length")
    tensors = []
    for name, entry in json.loads(file.read(header_bytes)).items():
        if name != "__metadata__":
            start, end = map(int, map(str, entry["data_offsets"]))
            dtype, layout = _SAFETENSORS_TYPES.get(entry["dtype"]), f"{entry['dtype']} {entry['shape']}"
            tensor = Tensor(name, dtype or "uint8", layout, 8 + header_bytes + start, end - start)
            if start < 0 or (dtype and tensor.size_bytes != math.prod(map(int, entry["shape"])) * tensor.item_bytes):
                raise ValueError(f"the shape and offsets of {name} disagree")
            tensors.append(tensor)
    return sorted(tensors, key=lambda tensor: tensor.offset)
