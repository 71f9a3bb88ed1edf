"""The values of `storage.storage_type`. Other code asks what a back end is like, and never for its name.

These are the facts that are needed without opening one, as by `dlio plan`. An open back end has `traits` too.
"""

from collections.abc import Mapping
from typing import NamedTuple


class BackEnd(NamedTuple):
    module: str  # in io/storage/, with a function `open_folder`
    keeps_data: bool = True
    is_buffered: bool = False  # its data goes through the client's page cache
    is_direct: bool = False
    is_object_store: bool = False
    hosts_share_files: bool = False
    requires: tuple[str, ...] = ()  # the arguments of `extras.require`: an extra, what it is for, and its modules


BUFFERED, DIRECT = "local_fs", "direct_fs"  # what a file system is opened as, where a workload's own key chooses

BACK_ENDS = {
    BUFFERED: BackEnd("posix", is_buffered=True),
    "parallel_fs": BackEnd("posix", is_buffered=True, hosts_share_files=True),
    DIRECT: BackEnd("direct", is_direct=True),
    "s3": BackEnd("s3", is_object_store=True, requires=("s3", "object storage", "botocore")),
    "discard": BackEnd("discard", keeps_data=False),
}


def recorded_back_end(settings: Mapping[str, object]) -> BackEnd:
    """Of a stored result. DLIO's results name none by default, and may name one that is not known here."""
    return BACK_ENDS.get(str(settings.get("storage.storage_type") or BUFFERED), BackEnd(""))
