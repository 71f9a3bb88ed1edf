"""What `dlio tune` tries when it is not told: threads, the size of a call, and the I/O mode."""

from dlio_benchmark.analysis.run import Run
from dlio_benchmark.config.schema import BandwidthSettings
from dlio_benchmark.errors import BenchmarkError
from dlio_benchmark.io.storage.abilities import try_mount
from dlio_benchmark.machine import nearest_existing
from dlio_benchmark.runtime.request import Request

_THREADS = ["1", "2", "4", "8"]
_CALL_SIZES = ["256KiB", "1MiB", "4MiB", "16MiB"]
_PART_SIZES = ["8MiB", "16MiB", "32MiB"]


def default_grid(request: Request, first_run: Run) -> dict[str, list[str]]:
    """The values of each key. A probe keeps its transfer size, since that is what it is about."""
    settings, is_s3 = request.settings, request.settings.storage.storage_type == "s3"
    can_be_direct = settings.storage.is_buffered and _takes_direct_io(
        str(first_run.environment.get("storage.location"))
    )
    if request.probes:
        if not any(isinstance(probe, BandwidthSettings) for probe in request.probes):
            return {}
        return {"streaming.threads": _THREADS} | ({"bandwidth.direct": ["false", "true"]} if can_be_direct else {})
    if request.workflow.train:
        grid = {"reader.read_threads": ["2", "4", "8", "16"], "reader.transfer_size": _CALL_SIZES[:3]}
        return grid | ({"reader.odirect": ["false", "true"]} if can_be_direct else {})
    if settings.run.engine != "stream":  # a library chooses its own calls
        return {}
    grid = {"streaming.threads": _THREADS, "streaming.chunk_size": _PART_SIZES if is_s3 else _CALL_SIZES}
    return grid | ({"storage.storage_type": [settings.storage.storage_type, "direct_fs"]} if can_be_direct else {})


def thread_keys(grid: dict[str, list[str]]) -> list[str]:
    """The keys in which it compares counts of threads."""
    return [key for key, values in grid.items() if key.endswith("threads") and len(values) > 1]


def fits_in_memory(request: Request) -> bool:
    streaming = request.settings.streaming
    sizes = [probe.transfer_size for probe in request.probes if isinstance(probe, BandwidthSettings)]
    threads = streaming.threads or 1
    return threads == 1 or threads * max(sizes or [streaming.chunk_size or 0]) <= streaming.memory_limit


def _takes_direct_io(folder: str) -> bool:
    try:
        return try_mount(nearest_existing(folder), direct=True).random_writes
    except (BenchmarkError, OSError):
        return False
