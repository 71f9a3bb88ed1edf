"""The sets of tensors in a file or a folder, each in one file or in several, and the reading of their bytes."""

import os
import re
import zipfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from dlio_benchmark.errors import InputError
from dlio_benchmark.io.tensorfiles.archives import INDEX, ZIP_MARK, archive_tensors, distributed_tensors, is_distributed
from dlio_benchmark.io.tensorfiles.plain import NPY_MARK, npy_tensor, safetensors_in, with_rest
from dlio_benchmark.io.tensorfiles.tensor import Extent, Tensor, parsing

_ARCHIVE_SUFFIXES = (".pt", ".pth", ".ckpt", ".npz")  # with one of these, an archive that cannot be read is damaged
_SHARD = re.compile(r"-\d+-of-\d+(?=\.\w+$)")


@dataclass(frozen=True)
class TensorSet:
    paths: tuple[Path, ...]  # one file, the shards of one, or a distributed checkpoint's index and shards

    def tensors(self) -> dict[str, Tensor] | None:
        """None for a file of no known kind."""
        if self.paths[0].name == INDEX:
            return {tensor.name: tensor for tensor in distributed_tensors(self.paths[0].parent)}
        found: dict[str, Tensor] = {}
        for path in self.paths:
            if (own := _tensors_in(path)) is None and len(self.paths) == 1:
                return None
            for tensor in [raw_tensor(path, None)] if own is None else own:
                name = tensor.name
                while name in found:  # as where each shard holds a part of every tensor
                    name += f" in {path.name}"
                found[name] = tensor
        return found


class TensorReader:
    """It keeps one file open. A compressed member is best read from front to back."""

    def __init__(self) -> None:
        self.bytes_read = 0
        self._open = ExitStack()
        self._current: tuple[tuple[Path, str | None], IO[bytes]] | None = None

    def read(self, tensor: Tensor, start: int, size_bytes: int) -> bytes:
        """Little-endian, and cut off at the tensor's end."""
        data = b"".join(map(self._read, tensor.part(start, size_bytes)))
        self.bytes_read += len(data)
        return np.frombuffer(data, tensor.dtype).byteswap().tobytes() if tensor.big_endian else data

    def close(self) -> None:
        self._open.close()
        self._current = None

    def _read(self, extent: Extent) -> bytes:
        with parsing(extent.path):
            if not self._current or self._current[0] != (extent.path, extent.member):
                self.close()
                file: IO[bytes] = self._open.enter_context(extent.path.open("rb"))
                if extent.member:
                    file = self._open.enter_context(self._open.enter_context(zipfile.ZipFile(file)).open(extent.member))
                self._current = (extent.path, extent.member), file
            self._current[1].seek(extent.offset)
            data = self._current[1].read(extent.size_bytes)
        if len(data) < extent.size_bytes:
            raise InputError("it shrank while it was being read. Compare it once it is at rest.", str(extent.path))
        return data


def tensor_sets_under(folder: Path, left_out: Path | None = None) -> dict[str, TensorSet]:
    return _grouped(_files_under(folder, left_out))


def raw_tensor(path: Path, dtype: str | None) -> Tensor:
    tensor = Tensor("", dtype, "", (Extent(path, 0, path.stat().st_size),))
    if tensor.size_bytes % tensor.item_bytes:
        raise InputError(
            f"its {tensor.size_bytes} bytes are no whole number of {dtype} values. Change --dtype.", str(path)
        )
    return tensor


def in_order(name: str) -> str:
    """A key with which numbers sort by their value, so that step 2 comes before step 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(30), name)


def _grouped(files: dict[str, Path]) -> dict[str, TensorSet]:
    """By relative name. A model's shards go under the name of the whole, and their index is left out."""
    groups: dict[str, list[Path]] = defaultdict(list)
    for name, path in sorted(files.items()):
        if path.suffix == ".distcp" and is_distributed(path.parent):
            own = groups[str(Path(name).with_name("(distributed checkpoint)"))]
            own += [path] if own else [path.with_name(INDEX), path]
        else:
            groups[_SHARD.sub("", name) if name.endswith((".safetensors", ".bin")) else name].append(path)
    indexes = {f"{name}.index.json" for name in groups}
    return {name: TensorSet(tuple(paths)) for name, paths in groups.items() if name not in indexes}


def _tensors_in(path: Path) -> list[Tensor] | None:
    with path.open("rb") as file:
        head, whole = file.read(len(NPY_MARK)), Extent(path, 0, path.stat().st_size)
        file.seek(0)
        with parsing(path):
            if head == NPY_MARK or path.suffix == ".npy":
                return with_rest([npy_tensor(file, "", whole)], path, 0, whole.size_bytes)
            if path.suffix == ".safetensors":
                return with_rest(safetensors_in(file, path), path, file.tell(), whole.size_bytes)
            if head.startswith(ZIP_MARK) and (path.suffix in _ARCHIVE_SUFFIXES or zipfile.is_zipfile(file)):
                return archive_tensors(file, whole)
    return None


def _files_under(folder: Path, left_out: Path | None) -> dict[str, Path]:
    """Links are followed, but not one such as `latest`, which is only another name for something listed here."""
    root, found = folder.resolve(), dict[str, Path]()
    if left_out and left_out.resolve() == root:
        raise InputError("--trees is a folder that is being compared. Choose another.", str(left_out))

    def is_alias(path: Path, real: Path) -> bool:
        visible = real.is_relative_to(root) and not any(part[0] == "." for part in real.relative_to(root).parts)
        return path.is_symlink() and visible and real.exists()

    def walk(parent: Path, entered: frozenset[Path]) -> None:
        for path in parent.iterdir():
            real = Path(os.path.realpath(path))
            if path.name.startswith(".") or real in entered or is_alias(path, real):
                continue
            if path.is_dir():
                walk(path, entered | {real})
            elif path.is_file() or not path.exists():  # a dangling link is an error, when it is opened
                found[str(path.relative_to(folder))] = path

    walk(folder, frozenset([root, *root.parents, *([left_out.resolve()] if left_out else [])]))
    return found
