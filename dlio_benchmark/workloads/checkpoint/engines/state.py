"""One rank's tensors, held in memory as a training job holds them. Making and checking them is not timed."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from dlio_benchmark import machine
from dlio_benchmark.activity import CHECKS, Activity
from dlio_benchmark.errors import BenchmarkError, CorruptError, StorageError
from dlio_benchmark.extras import load_class
from dlio_benchmark.io.buffers import release_freed_memory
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
from dlio_benchmark.workloads.checkpoint.engines import libraries
from dlio_benchmark.workloads.checkpoint.engines.libraries import Library, Tensors
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.plan import Plan

_LOOK_SECONDS = 0.25
_LEAST_BYTES = 256 * KIB  # reading /proc counts as I/O too


@contextlib.contextmanager
def library_call(action: str, path: Path, activity: Activity) -> Iterator[None]:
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


class RankState:
    def __init__(self, context: RunContext, plan: Plan, storage: Storage) -> None:
        """A collective."""
        self._activity, self._rank, self._plan, self._storage = context.activity, context.rank, plan, storage
        self._library: Library = load_class(engines.__name__, engines.ENGINES[plan.engine].library)(context)
        context.activity.enter(CHECKS)
        self._files: dict[str, Tensors] = {}  # by the name of the file

    def saving_step(self, manifest: Manifest, mark: str, durable: bool) -> TimedStep:
        self._files = self._files or {
            name: {piece: libraries.new_tensor(piece) for piece in pieces}
            for name, pieces in self._plan.pieces_of(self._rank).items()
        }
        for tensors in self._files.values():
            for piece, tensor in tensors.items():
                manifest.payload_of(piece.name).fill(libraries.bytes_of(tensor), piece.rows.start * piece.row_bytes)
                self._activity.advance()
        # A library would write over whatever has turned up since the run began.
        keys = [f"{manifest.name}/{name}" for name in self._files]
        require_absent(self._storage, keys, self._activity, "Give each job a folder of its own.")
        folder = Path(self._storage.locate(manifest.name))

        def save(watch: Stopwatch) -> None:
            for name, tensors in self._files.items():
                began, self._activity.file = clock(), str(folder / name)
                self._activity.before_change()
                with library_call("write", folder / name, self._activity):
                    self._library.save(folder / name, tensors, mark, durable, watch)
                self._note(watch, began, tensors)
            if durable:
                with explained("fsync", str(folder)):
                    libraries.sync(folder, watch)

        return save

    def restore(self, manifest: Manifest, writers: list[int], verify: str) -> Restore:
        """A writer's pieces are those of this job's plan, which for dcp need not be the one that was saved."""
        self._files = {}  # first, so that the state is never in memory twice
        release_freed_memory()  # a job that restarts must fault its pages in, which can take as long as the read
        wanted = {name: pieces for writer in writers for name, pieces in self._plan.pieces_of(writer).items()}
        if in_place := self._library.loads_in_place:  # one collective call, even with nothing to read
            wanted = {next(iter(wanted), "none"): [piece for pieces in wanted.values() for piece in pieces]}
        files = {
            name: {piece: libraries.new_tensor(piece) if in_place else None for piece in pieces}
            for name, pieces in wanted.items()
        }
        folder = Path(self._storage.locate(manifest.name))

        def load(watch: Stopwatch) -> None:
            for name, tensors in files.items():
                began, self._activity.file = clock(), str(folder / name)
                with library_call("read", folder / name, self._activity):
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
            if not libraries.is_like(tensor, piece):
                raise CorruptError(
                    f"{piece.name} is missing, or has another shape. Write the checkpoint again.", str(path)
                )
            check = checker(manifest.payload_of(piece.name), verify)
            if check and (wrong := check(libraries.bytes_of(tensor), piece.rows.start * piece.row_bytes)) is not None:
                raise CorruptError(f"wrong data at byte {wrong} of {piece.name}. Check the storage.", str(path))
            self._activity.advance()
