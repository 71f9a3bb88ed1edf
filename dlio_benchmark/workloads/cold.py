"""Making a read cold, and counting the evidence."""

from collections import Counter
from collections.abc import Iterable

from dlio_benchmark.storage.base import Storage
from dlio_benchmark.workloads.job import Job


def make_cold(job: Job, storage: Storage, files: Iterable[tuple[str, int]]) -> Counter[str]:
    """Evict each (key, size) from this host's cache. The counts feed `cached_fraction`."""
    counts: Counter[str] = Counter()

    def evict() -> None:
        for key, size_bytes in files:
            job.group.activity.file = storage.locate(key)
            cached_bytes = storage.evict(key)
            counts.update(
                probed_bytes=size_bytes, cached_bytes=cached_bytes or 0, cache_unknown_files=cached_bytes is None
            )
            job.group.activity.advance()

    job.group.run(evict)
    return counts
