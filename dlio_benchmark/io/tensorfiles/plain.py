"""Files that are a header and then the values: npy and safetensors."""

import io
import json
import os
import warnings
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from dlio_benchmark.config import limits
from dlio_benchmark.io.tensorfiles.tensor import BFLOAT16, Extent, Tensor, element_count
from dlio_benchmark.units import MIB

NPY_MARK = npy_format.MAGIC_PREFIX

_REST = "(bytes after the tensors)"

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


def npy_tensor(file: IO[bytes], name: str, whole: Extent) -> Tensor:
    """`file` stands at the start of `whole`."""
    head = io.BytesIO(file.read(min(MIB // 8, whole.size_bytes)))  # numpy would read as much as the header claims
    is_first_version = npy_format.read_magic(head) == (1, 0)
    read_header = npy_format.read_array_header_1_0 if is_first_version else npy_format.read_array_header_2_0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # numpy advises saving a file from Python 2 again
        shape, by_columns, dtype = read_header(head, max_header_size=MIB // 8)
    is_number = dtype.kind in "biuf" and dtype.itemsize <= 8
    little = dtype.newbyteorder("<") if is_number else dtype
    layout, room = f"{little} {list(shape)}{' by columns' if by_columns else ''}", whole.size_bytes - head.tell()
    if (data_bytes := room if dtype.hasobject else element_count(shape) * dtype.itemsize) > room:
        raise ValueError("it is shorter than its header says")
    extent = whole._replace(offset=whole.offset + head.tell(), size_bytes=data_bytes)
    return Tensor(name, little.str if is_number else None, layout, (extent,), shape, little != dtype)


def safetensors_in(file: IO[bytes], path: Path) -> list[Tensor]:
    """In the order of their data, which has no gaps. Only the header need be there."""
    header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > os.fstat(file.fileno()).st_size:
        raise ValueError("it is shorter than its header says")
    limits.SAFETENSORS_BYTES.check(header_bytes, path)
    header = file.read(header_bytes)
    limits.SAFETENSORS_VALUES.check(limits.count_json_values(header), path)
    tensors = []
    for name, entry in json.loads(header).items():
        if name != "__metadata__":
            start, end = map(int, map(str, entry["data_offsets"]))
            count, dtype = element_count(entry["shape"]), _SAFETENSORS_TYPES.get(entry["dtype"])
            extent = Extent(path, 8 + header_bytes + start, end - start)
            kind = entry["dtype"] if not dtype else dtype if dtype == BFLOAT16 else np.dtype(dtype).name  # as in torch
            shape = list(entry["shape"])
            tensor = Tensor(name, dtype, f"{kind} {shape}", (extent,), tuple(shape))
            if end < start or (dtype and tensor.size_bytes != count * tensor.item_bytes):
                raise ValueError(f"the shape and offsets of {name} disagree")
            tensors.append(tensor)
    tensors.sort(key=lambda tensor: tensor.extents)
    end = 8 + header_bytes
    for tensor in tensors:
        if tensor.extents[0].offset != end:
            raise ValueError(f"{tensor.name} overlaps another tensor, or leaves a gap")
        end += tensor.size_bytes
    return tensors


def with_rest(tensors: list[Tensor], path: Path, header_end: int, size_bytes: int) -> list[Tensor]:
    """So that they cover every byte after the header."""
    end = tensors[-1].extents[0].offset + tensors[-1].size_bytes if tensors else header_end
    if end > size_bytes:
        raise ValueError("it is shorter than its header says")
    return [*tensors, Tensor(_REST, None, "", (Extent(path, end, size_bytes - end),))] if end < size_bytes else tensors
