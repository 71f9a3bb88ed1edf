"""One rank's tensors, and the calls into each library. Only a run with an engine imports this, and with it PyTorch."""

import contextlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dlio_benchmark import machine
from dlio_benchmark.activity import CHECKS, Activity
from dlio_benchmark.errors import BenchmarkError, CorruptError, StorageError
from dlio_benchmark.extras import load_named
from dlio_benchmark.io.buffers import Buffer, release_freed_memory
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.storage.oserrors import explained
from dlio_benchmark.io.streaming import checker
from dlio_benchmark.measure.clock import clock
from dlio_benchmark.measure.statscounter import Stopwatch, TimedStep
from dlio_benchmark.ownership.proof import require_absent
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.units import KIB
from dlio_benchmark.workloads.checkpoint import engines
from dlio_benchmark.workloads.checkpoint.encoding import Restore
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.models.shares import Piece
from dlio_benchmark.workloads.checkpoint.plan import Plan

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
_LOOK_SECONDS = 0.25
_LEAST_BYTES = 256 * KIB  # reading /proc counts as I/O too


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
            _sync(path, watch)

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
            _sync(path, watch)

    def load(self, path: Path, tensors: Tensors) -> Tensors:
        """The library only maps the file, so nothing is read until the tensors are copied."""
        loaded = self._module.load_file(path)
        return {piece: loaded[piece.name].clone() if piece.name in loaded else None for piece in tensors}


class RankState:
    """One rank's tensors, held in memory as a training job holds them. Making and checking them is not timed."""

    def __init__(self, context: RunContext, plan: Plan, storage: Storage) -> None:
        """A collective."""
        self._activity, self._rank, self._plan, self._storage = context.activity, context.rank, plan, storage
        self._library: Library = load_named(engines.__name__, engines.ENGINES[plan.engine].library)(context)
        context.activity.enter(CHECKS)
        self._files: dict[str, Tensors] = {}  # by the name of the file

    def saving_step(self, manifest: Manifest, mark: str, durable: bool) -> TimedStep:
        self._files = self._files or {
            name: {piece: _new_tensor(piece) for piece in pieces}
            for name, pieces in self._plan.pieces_of(self._rank).items()
        }
        for tensors in self._files.values():
            for piece, tensor in tensors.items():
                manifest.payload_of(piece.name).fill(_bytes_of(tensor), piece.rows.start * piece.row_bytes)
                self._activity.advance()
        # A library would write over whatever has turned up since the run began.
        keys = [f"{manifest.name}/{name}" for name in self._files]
        require_absent(self._storage, keys, self._activity, "Give each job a folder of its own.")
        folder = Path(self._storage.locate(manifest.name))

        def save(watch: Stopwatch) -> None:
            for name, tensors in self._files.items():
                began, self._activity.file = clock(), str(folder / name)
                self._activity.before_change()
                with _library_call("write", folder / name, self._activity):
                    self._library.save(folder / name, tensors, mark, durable, watch)
                self._note(watch, began, tensors)
            if durable:
                with explained("fsync", str(folder)):
                    _sync(folder, watch)

        return save

    def restore(self, manifest: Manifest, writers: list[int], verify: str) -> Restore:
        """A writer's pieces are those of this job's plan, which for dcp need not be the one that was saved."""
        self._files = {}  # first, so that the state is never in memory twice
        release_freed_memory()  # a job that restarts must fault its pages in, which can take as long as the read
        wanted = {name: pieces for writer in writers for name, pieces in self._plan.pieces_of(writer).items()}
        if in_place := self._library.loads_in_place:  # one collective call, even with nothing to read
            wanted = {next(iter(wanted), "none"): [piece for pieces in wanted.values() for piece in pieces]}
        files = {
            name: {piece: _new_tensor(piece) if in_place else None for piece in pieces}
            for name, pieces in wanted.items()
        }
        folder = Path(self._storage.locate(manifest.name))

        def load(watch: Stopwatch) -> None:
            for name, tensors in files.items():
                began, self._activity.file = clock(), str(folder / name)
                with _library_call("read", folder / name, self._activity):
                    files[name] = self._library.load(folder / name, tensors)
                self._note(watch, began, tensors)

        def check() -> None:
            while files:
                name, tensors = files.popitem()
                self._check(tensors, manifest, "none" if verify == "none" else "full", folder / name)

        return Restore([load], check)

    def _note(self, watch: Stopwatch, began: float, tensors: Tensors) -> None:
        size_bytes = sum(len(piece.rows) * piece.row_bytes for piece in tensors)
        watch.meters[0].record(began, clock(), size_bytes)
        self._activity.advance(size_bytes)

    def _check(self, tensors: Tensors, manifest: Manifest, verify: str, path: Path) -> None:
        for piece, tensor in tensors.items():
            if not _is_like(tensor, piece):
                raise CorruptError(
                    f"{piece.name} is missing, or has another shape. Write the checkpoint again.", str(path)
                )
            check = checker(manifest.payload_of(piece.name), verify)
            if check and (wrong := check(_bytes_of(tensor), piece.rows.start * piece.row_bytes)) is not None:
                raise CorruptError(f"wrong data at byte {wrong} of {piece.name}. Check the storage.", str(path))
            self._activity.advance()


@contextlib.contextmanager
def _library_call(action: str, path: Path, activity: Activity) -> Iterator[None]:
    """A library's call gives no sign of life, and fails in its own words. The process's I/O counters show it move."""
    has_ended = threading.Event()

    def keep_watch() -> None:
        noted_bytes = _moved_bytes()
        while not has_ended.wait(_LOOK_SECONDS):
            if (moved_bytes := _moved_bytes()) > noted_bytes + _LEAST_BYTES:
                noted_bytes, activity.signs_of_life = moved_bytes, activity.signs_of_life + 1

    threading.Thread(target=keep_watch, daemon=True).start()
    try:
        with explained(action, str(path)):
            yield
    except (BenchmarkError, MemoryError):
        raise
    except BaseException as error:  # PyTorch's CheckpointException is no Exception
        reason = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        raise StorageError(
            f"{action} failed: {reason:.300}. Check the storage and its free space.", str(path)
        ) from None
    finally:
        has_ended.set()


def _moved_bytes() -> int:
    counts = machine.proc_table("/proc/self/io")
    return sum(int(counts.get(name, 0)) for name in ("rchar", "wchar", "read_bytes", "write_bytes"))


def _new_tensor(piece: Piece) -> Any:
    return torch.zeros(piece.shape, dtype=_TYPES[piece.datatype])


def _bytes_of(tensor: Any) -> Buffer:
    """A view of its memory."""
    view: Buffer = tensor.reshape(-1).view(torch.uint8).numpy()
    return view


def _is_like(tensor: Any, piece: Piece) -> bool:
    return isinstance(tensor, torch.Tensor) and (tensor.shape, tensor.dtype) == (piece.shape, _TYPES[piece.datatype])


def _sync(path: Path, watch: Stopwatch) -> None:
    with watch.part("sync_seconds"):
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
