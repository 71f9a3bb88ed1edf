"""Checks that several workloads make before a run."""

from dlio_benchmark.errors import InputError
from dlio_benchmark.io.payload import Recipe
from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.units import counted, format_size


def require_buffer_memory(context: RunContext, tuning: Tuning) -> None:
    host = context.cluster.host_of(context.rank)
    needed_bytes = len(host.ranks) * tuning.threads * tuning.thread_bytes
    if needed_bytes > host.memory_limit_bytes // 2:
        raise InputError(
            f"the buffers of {counted(len(host.ranks), 'rank')} would take {format_size(needed_bytes)}, over half "
            f"of the {format_size(host.memory_limit_bytes)} that this host or container allows. "
            "Use fewer ranks or threads, or smaller chunks."
        )


def warn_if_reducible(context: RunContext, recipe: Recipe) -> None:
    """For the data that is written or read, which an earlier job may have made."""
    if recipe.is_reducible:
        ratios = f"{recipe.compress_ratio:g}:1 by compression and {recipe.dedup_ratio:g}:1 by deduplication"
        context.warn("reducible_payload", f"The data can be reduced {ratios}.")
