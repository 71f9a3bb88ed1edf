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
from dlio_benchmark.io.storage.s3_address import Endpoints


def is_in_object_store(settings: StorageSettings, folder: str) -> bool:
    """A job with its data in a bucket may still keep its checkpoints in a `file://` folder."""
    return settings.back_end.is_object_store and not folder.startswith("file://")


def open_storage(
    settings: StorageSettings,
    folder: str,
    activity: Activity,
    rank: int = 0,
    write_behind: bool = True,
    endpoints: Endpoints | None = None,
) -> Storage:
    """The one place where settings and a folder become a location. It creates nothing."""
    if settings.storage_type == "discard":
        return DiscardStorage()
    if is_in_object_store(settings, folder):
        require("s3", "object storage", "botocore")
        from dlio_benchmark.io.storage.s3 import S3Storage

        return S3Storage(settings, folder, activity, rank, endpoints)
    if settings.back_end.is_object_store:
        settings = StorageSettings()
    for path in (folder,) if os.path.isabs(folder.removeprefix("file://")) else (folder, settings.storage_root):
        if "://" in path.removeprefix("file://"):
            kind = settings.storage_type
            raise InputError(f"{path} is a URL, but storage.storage_type is {kind}. Give a path, or use s3.")
    root, folder = (os.path.expanduser(path.removeprefix("file://")) for path in (settings.storage_root, folder))
    # mlpstorage sends a checkpoint folder that already starts with the root, and a data folder that does not.
    inside_root = f"{os.path.normpath(folder)}/".startswith(f"{os.path.normpath(root)}/")
    path = os.path.abspath(folder if inside_root else os.path.join(root, folder))
    if settings.back_end.is_direct:
        return DirectStorage(path, activity)
    return PosixStorage(path, activity, settings.storage_type == "parallel_fs", write_behind)
