"""Finds the workloads. A module in this folder, or a subfolder's `workload.py`, lists its own in `WORKLOADS`."""

import importlib
import importlib.util
import pkgutil
from collections.abc import Iterator

from dlio_benchmark import workloads
from dlio_benchmark.errors import InputError
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.workloads.base import Workload


def workloads_for(request: Request) -> list[Workload]:
    """Those that the request asks for, in the order in which they run."""
    every = (kind(request) for kind in _kinds())
    if not (chosen := [workload for workload in every if workload.is_asked_for()]):
        raise InputError("nothing to do. Turn on workflow.generate_data, workflow.train or workflow.checkpoint.")
    return sorted(chosen, key=lambda workload: not workload.makes_data_for_others)


def _kinds() -> Iterator[type[Workload]]:
    for entry in pkgutil.iter_modules(workloads.__path__, f"{workloads.__name__}."):
        name = f"{entry.name}.workload" if entry.ispkg else entry.name
        if importlib.util.find_spec(name):
            yield from getattr(importlib.import_module(name), "WORKLOADS", ())
