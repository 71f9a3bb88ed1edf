"""Making a read cold, and counting the evidence."""

from collections import Counter
from collections.abc import Iterable

from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.symptoms import CACHE_MARGIN
from dlio_benchmark.runtime.job import Job
from dlio_benchmark.units import format_size


def make_cold(job: Job, storage: Storage, keys: Iterable[str]) -> Counter[str]:
    """Evict each file from this host's cache. The counts feed `cached_fraction`."""
    counts: Counter[str] = Counter()

    def evict() -> None:
        for key in keys if storage.traits.client_cache else ():
            job.group.activity.file = storage.locate(key)
            size_bytes, cached_bytes = storage.evict(key)
            counts.update(
                probed_bytes=size_bytes, cached_bytes=cached_bytes or 0, cache_unknown_files=cached_bytes is None
            )
            job.group.activity.advance()

    job.group.run(evict)
    return counts


def at_risk(cluster: Cluster, bytes_by_host: list[int]) -> list[bool]:
    """For each host, whether its data is so small that a cache could hold it."""
    return [size < CACHE_MARGIN * host.memory_bytes for host, size in zip(cluster.hosts, bytes_by_host, strict=True)]


def small_data(cluster: Cluster, bytes_by_host: list[int]) -> list[Notice]:
    risks = at_risk(cluster, bytes_by_host)
    if not any(risks):
        return []
    host = risks.index(True)
    data, memory = format_size(bytes_by_host[host]), format_size(cluster.hosts[host].memory_bytes)
    return [Notice("small_data", f"A host's data is {data}, under 3 times its {memory} of RAM.")]
