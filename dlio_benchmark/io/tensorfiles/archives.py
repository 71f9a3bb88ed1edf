"""Checkpoints that are indexed by a pickle or a zip's directory: torch.save's, PyTorch's distributed ones, and npz."""

import hashlib
import io
import itertools
import shutil
import struct
import zipfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from dlio_benchmark.config import limits
from dlio_benchmark.config.yamlfile import read_bytes
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.tensorfiles.pickles import StandIn, read_pickle
from dlio_benchmark.io.tensorfiles.plain import npy_tensor
from dlio_benchmark.io.tensorfiles.tensor import BFLOAT16, Extent, Tensor, element_count, parsing

ZIP_MARK = b"PK\x03\x04"
INDEX = ".metadata"  # of a distributed checkpoint

_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and of the padding
_SHOWN_CHARACTERS = 60
_SHOWN_WHOLE = {str, bytes, bytearray, set, frozenset}
_SCALARS = {int, float, bool, type(None), *_SHOWN_WHOLE}
_STORAGE_TYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": BFLOAT16,
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_ITEM_BYTES = {"bool": 1, "complex64": 8, "complex128": 16}  # for the others, the bits are in the name

_Shard = tuple[tuple[int, ...], Tensor]  # with its offsets in the whole tensor


def archive_tensors(file: IO[bytes], whole: Extent) -> list[Tensor] | None:
    """None for an archive of another kind."""
    with zipfile.ZipFile(_Window(file, whole)) as archive:
        members = archive.infolist()
        pickles = [member for member in members if member.filename.partition("/")[2] == "data.pkl"]
        if not pickles and not (members and all(member.filename.endswith(".npy") for member in members)):
            return None
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            message = "is compressed by a method whose expansion has no limit. Save it stored or deflated."
            raise InputError(message, str(whole.path))  # zipfile unpacks bzip2 and LZMA all at once
        if pickles:
            storages = {
                member.filename.rpartition("/")[2]: _extent_of(member, file, whole)
                for member in members
                if member.filename.partition("/")[2].startswith("data/")
            }
            saved = read_pickle(_pickle_in(archive, pickles[0], whole.path), whole.path)
            tensors = [
                _tensor(name, leaf, storages) if _is_tensor(leaf) else Tensor(name, None, _as_text(leaf))
                for name, leaf in _leaves(saved, whole.path)
            ]
        else:
            tensors = [
                npy_tensor(archive.open(member), member.filename.removesuffix(".npy"), _extent_of(member, file, whole))
                for member in members
            ]
    expanded_bytes = sum(tensor.size_bytes for tensor in tensors) - limits.ARCHIVE_FREE_BYTES
    limits.ARCHIVE_RATIO.check(expanded_bytes / whole.size_bytes, whole.path)
    return tensors


def is_distributed(folder: Path) -> bool:
    return (folder / INDEX).is_file() and any(folder.glob("*.distcp"))


def distributed_tensors(folder: Path) -> list[Tensor]:
    """A tensor that was split by rows is joined again, so the number of ranks that saved it does not matter."""
    shards: dict[str, list[_Shard]] = defaultdict(list)
    tensors = []
    steps = limits.index_steps(sum(path.stat().st_size for path in folder.glob("*.distcp")))
    with parsing(folder / INDEX):
        index = _fields(read_pickle(read_bytes(folder / INDEX, limits.PICKLE_BYTES), folder / INDEX, steps))[
            "storage_data"
        ]
        places = sorted(_place(folder, _fields(key), _fields(place)) for key, place in index.items())
        for (one, *_), (other, *_) in itertools.pairwise(places):  # or one small shard could count any number of times
            if one.path == other.path and one.offset + one.size_bytes > other.offset:
                raise ValueError("two of its shards overlap")
    for path, own in itertools.groupby(places, key=lambda place: place[0].path):
        with parsing(path), path.open("rb") as file:
            for extent, name, offsets in own:
                for tensor in archive_tensors(file, extent) or ():
                    named = replace(tensor, name=f"{name}.{tensor.name}" if tensor.name else name)
                    if tensor.extents and not tensor.name:
                        shards[name].append((offsets, named))
                    else:
                        tensors.append(named)
                limits.SAVED_VALUES.check(len(tensors), path)
    tensors += [tensor for own in shards.values() for tensor in _joined(sorted(own, key=lambda shard: shard[0]))]
    return sorted(tensors, key=lambda tensor: tensor.name)


class _Window(io.RawIOBase):
    """A stretch of a file, as a file of its own."""

    def __init__(self, file: IO[bytes], extent: Extent) -> None:
        self._file, self._extent, self._position = file, extent, 0

    def read(self, size: int = -1) -> bytes:
        """Only zipfile's one read of the whole directory can be large."""
        left = max(0, self._extent.size_bytes - self._position)
        size = left if size < 0 else min(size, left)
        limits.ZIP_DIRECTORY_BYTES.check(size, self._extent.path)
        return super().read(size)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._extent.size_bytes)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._extent.offset + self._position)
        data = self._file.read(max(0, min(len(buffer), self._extent.size_bytes - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _pickle_in(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> bytes:
    """In pieces, as `archive.read` unpacks all that is there, whatever size the directory gives."""
    limits.PICKLE_BYTES.check(member.file_size, path)
    shutil.copyfileobj(archive.open(member), content := io.BytesIO())
    return content.getvalue()


def _extent_of(member: zipfile.ZipInfo, file: IO[bytes], whole: Extent) -> Extent:
    if member.compress_type != zipfile.ZIP_STORED:
        return Extent(whole.path, 0, member.file_size, member.filename)
    file.seek(whole.offset + max(0, member.header_offset))
    start = member.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
    if member.header_offset < 0 or start + member.file_size > whole.size_bytes:
        raise ValueError("it is shorter than its header says")
    return Extent(whole.path, whole.offset + start, member.file_size)


def _leaves(saved: Any, path: Path) -> list[tuple[str, Any]]:
    """By their dotted names. Values that are no tensors, such as a step's number, are kept too."""
    leaves: list[tuple[str, Any]] = []
    above: set[int] = set()
    values, text_bytes = 0, 0

    def visit(name: str, node: Any) -> None:
        nonlocal values, text_bytes
        if id(node) in above:
            leaves.append((name, "(itself)"))
            return
        is_parameter = isinstance(node, StandIn) and "_rebuild_parameter" in node.made_by
        children = [("", node.arguments[0])] if is_parameter else [] if _is_tensor(node) else _children(node)
        if not children:
            leaves.append((name, node))
            return
        values += len(children)
        limits.SAVED_VALUES.check(values, path)
        above.add(id(node))
        for key, child in children:
            own = name if is_parameter else f"{name}.{key}" if name else str(key)
            text_bytes += len(own) + (len(child) if type(child) in _SHOWN_WHOLE else 0)
            if text_bytes > limits.SAVED_TEXT.most:
                limits.SAVED_TEXT.check(text_bytes, path)
            if type(child) in _SCALARS:
                leaves.append((own, child))
            else:
                visit(own, child)
        above.remove(id(node))

    visit("", saved)
    return leaves


def _children(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, dict):
        return [
            (key if isinstance(key, str | int) else place, child) for place, (key, child) in enumerate(node.items())
        ]
    if isinstance(node, list | tuple):
        return list(enumerate(node))
    if not isinstance(node, StandIn):
        return []
    if node.made_by == "collections.OrderedDict":  # its state is the modules' versions, which a plain dict lacks
        return _children(node.items) + _children(node.arguments)
    state = node.state if isinstance(node.state, dict) else {} if node.state is None else {"state": node.state}
    return _children(node.items) + _children(node.arguments) + _children(state)


def _is_tensor(node: Any) -> bool:
    return isinstance(node, StandIn) and node.made_by.startswith("torch._utils._rebuild_tensor")


def _as_text(leaf: Any) -> str:
    if isinstance(leaf, set | frozenset):
        leaf = sorted(repr(each) if isinstance(each, str | int | float) else "?" for each in leaf)
    text = getattr(leaf, "made_by", None) or repr(leaf)
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    return f"{text[:_SHOWN_CHARACTERS]}... ({hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]})"


def _tensor(name: str, made: StandIn, storages: dict[str, Extent]) -> Tensor:
    (_, storage_type, key, *_), first_element, shape, strides = made.arguments[:4]
    if made.made_by.endswith("_v3"):  # newer types have no class of storage
        kind = made.arguments[6].made_by.rpartition(".")[2]
    else:
        kind = _STORAGE_TYPES[storage_type.made_by.rpartition(".")[2].removesuffix("Storage")]
    bits = "".join(filter(str.isdigit, kind.partition("_")[0]))
    item_bytes, count = _ITEM_BYTES.get(kind) or max(1, int(bits) // 8), element_count(shape)
    element_count([first_element, *strides])
    is_dense = all(step == element_count(shape[axis + 1 :]) for axis, step in enumerate(strides) if shape[axis] > 1)
    reach = count and 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
    storage = storages[key]
    if (first_element + reach) * item_bytes > storage.size_bytes:
        raise ValueError(f"{name} reaches past its storage")
    extent = storage._replace(offset=storage.offset + first_element * item_bytes, size_bytes=reach * item_bytes)
    layout = f"{kind} {list(shape)}" + ("" if is_dense else f" with strides {list(strides)}")
    if isinstance(lazy := made.arguments[-1], dict):  # torch stores a conjugate or a negative as a flag
        layout += "".join(f" {flag}" for flag in ("conj", "neg") if lazy.get(flag))
    is_number = "_" not in kind and not kind.startswith(("complex", "q", "bits"))
    return Tensor(name, kind if is_number else None, layout, (extent,), tuple(shape))


def _fields(made: Any) -> dict[str, Any]:
    fields: dict[str, Any] = made.state
    return fields


def _place(folder: Path, key: dict[str, Any], place: dict[str, Any]) -> tuple[Extent, str, tuple[int, ...]]:
    if Path(place["relative_path"]).name != place["relative_path"]:
        raise ValueError("it names a file in another folder")
    offsets = key["offset"].arguments[0] if key.get("offset") else ()
    element_count(offsets)
    if not isinstance(key["fqn"], str):
        raise ValueError("a tensor's name is not text")
    extent = Extent(folder / place["relative_path"], max(0, int(place["offset"])), int(place["length"]))
    return extent, key["fqn"], tuple(offsets)


def _joined(shards: list[_Shard]) -> list[Tensor]:
    first, rows = shards[0][1], 0
    if len(shards) == 1:
        return [first]
    for offsets, shard in shards:
        is_next_rows = (
            shard.shape and offsets == (rows, *[0] * len(shard.shape[1:])) and shard.shape[1:] == first.shape[1:]
        )
        if not is_next_rows or "strides" in shard.layout:
            return [replace(shard, name=f"{shard.name} at {list(offsets)}") for offsets, shard in shards]
        rows += shard.shape[0]
    shape, extents = (rows, *first.shape[1:]), tuple(extent for _, shard in shards for extent in shard.extents)
    return [replace(first, layout=f"{first.layout.split()[0]} {list(shape)}", extents=extents, shape=shape)]
