"""Telling which checkpoints a folder holds."""

import re

from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.workloads.checkpoint import manifests
from dlio_benchmark.workloads.checkpoint.plan import checkpoint_order

SCOPE = "checkpoints"  # of the lease on their folder

_DATA_FILE = re.compile(r"_states(-\d+)?\.pt$|^rank_\d+\.delta$")


def stored_names(storage: Storage) -> list[str]:
    """The names that are those of checkpoints, oldest first."""
    orders = {name: order for name in storage.list() if (order := checkpoint_order(name))}
    return sorted(orders, key=orders.__getitem__)


def holds_checkpoint(storage: Storage, name: str) -> bool:
    """A folder may be left with nothing but someone else's files in it."""
    return any(file == manifests.FILE_NAME or _DATA_FILE.search(file) for file in storage.list(name))
