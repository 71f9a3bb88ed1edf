"""Opening storage. `config/back_ends.py` names each back end's module, and only the one in use is imported.

Such a module has `open_folder(settings, folder, activity, options)`, which resolves the folder, makes the back end's
own checks and creates nothing. If it is set up by more than the settings, it also has `find_setup`.
"""

import importlib
from types import ModuleType
from typing import NamedTuple, Protocol

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.extras import require
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.notices import Notice


class Setup(Protocol):
    """What a back end finds out once. A launcher passes on only some variables, so rank 0's is shared."""

    @property
    def notices(self) -> list[Notice]: ...


class OpenOptions(NamedTuple):
    rank: int
    write_behind: bool
    setup: Setup | None  # rank 0's; None outside a job


def find_setup(settings: StorageSettings, folder: str) -> Setup | None:
    """On rank 0, for every rank's `open_storage`."""
    find = getattr(_module_of(_settings_for(settings, folder)), "find_setup", None)
    return find(settings, folder) if find else None


def open_storage(
    settings: StorageSettings,
    folder: str,
    activity: Activity,
    rank: int = 0,
    write_behind: bool = True,
    setup: Setup | None = None,
) -> Storage:
    settings, options = _settings_for(settings, folder), OpenOptions(rank, write_behind, setup)
    storage: Storage = _module_of(settings).open_folder(settings, folder, activity, options)
    return storage


def _settings_for(settings: StorageSettings, folder: str) -> StorageSettings:
    """A job with its data in a bucket may still keep its checkpoints in a `file://` folder."""
    return StorageSettings() if settings.back_end.is_object_store and folder.startswith("file://") else settings


def _module_of(settings: StorageSettings) -> ModuleType:
    back_end = settings.back_end
    if back_end.requires:
        require(*back_end.requires)
    return importlib.import_module(f"{__name__}.{back_end.module}")
