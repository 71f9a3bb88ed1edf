"""A storage handle that refuses the main thread.

The main thread must stay free to notice a stall or a signal, and any call to storage may hang.
"""

import threading
from collections.abc import Callable
from typing import Any, cast

from dlio_benchmark.io.storage.base import Storage

_WITHOUT_IO = ("traits", "locate", "adapt", "reporting_to")


def worker_only(storage: Storage) -> Storage:
    return cast(Storage, _WorkerOnly(storage))


class _WorkerOnly:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._storage, name)
        if name not in _WITHOUT_IO:
            found = _refusing_main_thread(name, found)
        if callable(found):
            setattr(self, name, found)  # so that later calls skip this look-up
        return found


def _refusing_main_thread(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    main_thread = threading.main_thread().ident

    def checked(*arguments: Any, **options: Any) -> Any:
        if threading.get_ident() == main_thread:
            raise RuntimeError(f"Storage.{name} was called on the main thread. Call it within RunContext.run.")
        return method(*arguments, **options)

    return checked
