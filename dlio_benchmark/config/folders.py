"""Which keys say where a run's data goes. A slip here would measure some other storage, so it is refused."""

from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any

from dlio_benchmark.config.schema import Settings, StorageSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.notices import Notice

_RUN_FOLDER, _ROOT, _SCRATCH = "run.folder", "storage.storage_root", "tiering.scratch_folder"


def folders_in_use(settings: Settings, has_probes: bool) -> dict[str, str]:
    """By their keys."""
    if has_probes:
        return {_RUN_FOLDER: settings.run.folder}
    folders = {}
    if settings.workflow.train or settings.workflow.generate_data:
        folders["dataset.data_folder"] = settings.dataset.data_folder
    if settings.workflow.checkpoint:
        folders["checkpoint.checkpoint_folder"] = settings.checkpoint.checkpoint_folder
    return folders


def with_run_folder(
    workload: dict[str, Any], given: Collection[str], settings: Settings, has_probes: bool
) -> dict[str, Any]:
    """The user's `run.folder` takes the place of each of DLIO's folders that the user did not give."""
    if _RUN_FOLDER in given:
        for key in folders_in_use(settings, has_probes):
            if key not in given:
                section, name = key.split(".")
                workload = workload | {section: (workload.get(section) or {}) | {name: settings.run.folder}}
    return workload


def check_empty_folders(given: Mapping[str, Any], settings: Settings, has_probes: bool) -> list[Notice]:
    """Such a value often comes from a shell variable that was not set. Under a storage root, it names the root."""
    empty = [key for key, value in given.items() if not str(value).strip()]
    folders = folders_in_use(settings, has_probes)
    if settings.storage.storage_root in ("", StorageSettings.storage_root):
        keys = [_RUN_FOLDER, *folders]
        if any("://" not in folder and not folder.startswith(("/", "~")) for folder in folders.values()):
            keys.append(_ROOT)
        for key in keys:
            if key in empty:
                raise InputError(
                    f"{key} is empty, perhaps as a shell variable was not set. "
                    f"Give the folder to measure, or write {key}=. for the working directory."
                )
    return [Notice("empty_folder", f"{_SCRATCH} is empty, so there is no scratch tier.")] if _SCRATCH in empty else []


def uses_root(settings: Settings, has_probes: bool) -> bool:
    """mlpstorage gives the root, and also a folder that starts with it."""
    root = settings.storage.storage_root.removeprefix("file://")
    if settings.storage.storage_type == "s3" or root == StorageSettings.storage_root:
        return True
    paths = [PurePath(folder.removeprefix("file://")) for folder in folders_in_use(settings, has_probes).values()]
    return any(not path.is_absolute() or path.is_relative_to(root) for path in paths)
