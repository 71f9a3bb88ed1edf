"""Keeping watch over a library's call, which gives no sign of life of its own and fails in its own words."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from dlio_benchmark import machine
from dlio_benchmark.activity import Activity
from dlio_benchmark.errors import BenchmarkError, StorageError
from dlio_benchmark.io.storage.oserrors import explained
from dlio_benchmark.units import KIB

_LOOK_SECONDS = 0.25
_LEAST_BYTES = 256 * KIB  # reading /proc counts as I/O too


@contextlib.contextmanager
def library_call(action: str, path: Path, activity: Activity) -> Iterator[None]:
    """The process's own I/O counters show that it is moving."""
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
