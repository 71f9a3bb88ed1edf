"""The calls into each library. Only a run that uses an engine imports this module, and with it PyTorch."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch

from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.checkpoint.models.shares import Piece

Tensors = dict[Piece, Any]
MARK_KEY = "dlio_benchmark"

_TYPES = {
    "int8": torch.int8,
    "uint8": torch.uint8,
    "fp8": torch.float8_e4m3fn,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}


def new_tensor(piece: Piece) -> Any:
    return torch.zeros(piece.shape, dtype=_TYPES[piece.datatype])


def bytes_of(tensor: Any) -> Buffer:
    """A view of its memory."""
    view: Buffer = tensor.reshape(-1).view(torch.uint8).numpy()
    return view


def is_like(tensor: Any, piece: Piece) -> bool:
    return isinstance(tensor, torch.Tensor) and (tensor.shape, tensor.dtype) == (piece.shape, _TYPES[piece.datatype])


def sync(path: Path, watch: Stopwatch) -> None:
    with watch.part("sync_seconds"):
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


class Library(ABC):
    loads_in_place = False  # then `load` is given tensors to fill, and otherwise None for each piece

    def __init__(self, context: RunContext) -> None:
        """A collective."""
        return

    @abstractmethod
    def save(self, path: Path, tensors: Tensors, mark: str, durable: bool, watch: Stopwatch) -> None:
        """The mark must stand near the start of the file, where it shows whose even a cut-off file is."""

    @abstractmethod
    def load(self, path: Path, tensors: Tensors) -> Tensors: ...


class TorchSave(Library):
    def save(self, path: Path, tensors: Tensors, mark: str, durable: bool, watch: Stopwatch) -> None:
        torch.save({MARK_KEY: mark} | {piece.name: tensor for piece, tensor in tensors.items()}, path)
        if durable:
            sync(path, watch)

    def load(self, path: Path, tensors: Tensors) -> Tensors:
        loaded = torch.load(path, weights_only=True)
        return {piece: loaded.get(piece.name) for piece in tensors}


class Safetensors(Library):
    def __init__(self, context: RunContext) -> None:
        import safetensors.torch

        self._module = safetensors.torch

    def save(self, path: Path, tensors: Tensors, mark: str, durable: bool, watch: Stopwatch) -> None:
        self._module.save_file({piece.name: tensor for piece, tensor in tensors.items()}, path, {MARK_KEY: mark})
        if durable:
            sync(path, watch)

    def load(self, path: Path, tensors: Tensors) -> Tensors:
        """The library only maps the file, so nothing is read until the tensors are copied."""
        loaded = self._module.load_file(path)
        return {piece: loaded[piece.name].clone() if piece.name in loaded else None for piece in tensors}
