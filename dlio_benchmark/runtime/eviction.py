"""Making a read cold, and counting the evidence."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.outcome import Outcome
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.trust.symptoms import CACHE_MARGIN
from dlio_benchmark.units import GIB, KIB, format_size

_SENT_WITH_LOOKUP_BYTES = 64 * KIB  # GlusterFS answers the look-up of a file up to this size with its content


def is_warmed_by_lookup(file_bytes: int) -> bool:
    """Such a file is best not evicted on a host that has never had it."""
    return file_bytes <= _SENT_WITH_LOOKUP_BYTES


def make_cold(context: RunContext, storage: Storage, keys: Iterable[str], are_ours: bool = True) -> Counter[str]:
    """Evict each file from this host's cache. The counts feed `cached_fraction`. Another tool's may have holes."""
    counts: Counter[str] = Counter()

    def evict() -> None:
        for key in keys:
            context.activity.file = storage.locate(key)
            size_bytes, cached_bytes = storage.evict(key)
            counts.update(
                probed_bytes=size_bytes, cached_bytes=cached_bytes or 0, cache_unknown_files=cached_bytes is None
            )
            if not are_ours:
                counts.update(hole_bytes=storage.hole_bytes(key))
            context.activity.advance()

    if storage.traits.client_cache:
        context.run(evict)
    return counts


def small_data(cluster: Cluster, bytes_by_host: list[int]) -> list[Notice]:
    risks = _at_risk(cluster, bytes_by_host)
    if not any(risks):
        return []
    host = risks.index(True)
    data, memory = format_size(bytes_by_host[host]), format_size(cluster.hosts[host].memory_bytes)
    return [Notice("small_data", f"A host's data is {data}, under 3 times its {memory} of RAM.")]


def report_data_size(outcome: Outcome, cluster: Cluster, bytes_by_host: list[int], is_stored: bool) -> None:
    """Under DLIO's keys, and with a warning if a cache could hold it."""
    outcome.summary.data_size_per_host_GB = fmean(bytes_by_host) / GIB
    outcome.summary.potential_caching = list(map(int, _at_risk(cluster, bytes_by_host)))
    if is_stored:
        outcome.notices += small_data(cluster, bytes_by_host)


def _at_risk(cluster: Cluster, bytes_by_host: list[int]) -> list[bool]:
    """For each host, whether its data is so small that a cache could hold it."""
    return [size < CACHE_MARGIN * host.memory_bytes for host, size in zip(cluster.hosts, bytes_by_host, strict=True)]
