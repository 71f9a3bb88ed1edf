"""Private: the storage interface and its back ends."""

import os

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.extras import require
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.storage.direct import DirectStorage
from dlio_benchmark.io.storage.discard import DiscardStorage
from dlio_benchmark.io.storage.posix import PosixStorage


def open_storage(
    settings: StorageSettings, folder: str, activity: Activity, rank: int = 0, write_behind: bool = True
) -> Storage:
    """The one place where settings and a folder become a location. It creates nothing."""
    if settings.storage_type == "discard":
        return DiscardStorage()
    if settings.storage_type == "s3":
        require("s3", "object storage", "botocore")
        from dlio_benchmark.io.storage.s3 import S3Storage

        return S3Storage(settings, folder, activity, rank)
    if "://" in folder.removeprefix("file://"):
        raise InputError(
            f"{folder} is a URL, but storage.storage_type is {settings.storage_type}. Give a path, or use s3."
        )
    root, folder = (os.path.expanduser(path.removeprefix("file://")) for path in (settings.storage_root, folder))
    # mlpstorage sends a checkpoint folder that already starts with the root, and a data folder that does not.
    inside_root = f"{os.path.normpath(folder)}/".startswith(f"{os.path.normpath(root)}/")
    path = os.path.abspath(folder if inside_root else os.path.join(root, folder))
    if settings.storage_type == "direct_fs":
        return DirectStorage(path, activity)
    return PosixStorage(path, activity, settings.storage_type == "parallel_fs", write_behind)
