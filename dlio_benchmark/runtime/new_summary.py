"""The part of a summary that does not depend on the workload: who ran what, where and when."""

import dataclasses
import platform
import time
from collections.abc import Mapping

from dlio_benchmark import __version__, machine
from dlio_benchmark.config.load import flatten
from dlio_benchmark.config.redact import redact
from dlio_benchmark.config.schema import Settings
from dlio_benchmark.config.secrets import redact_settings
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.results.outcome import local_stamp, utc_stamp
from dlio_benchmark.results.schema.summary import SCHEMA_VERSION, Environment, HostFacts, Summary, Tool
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.units import GIB

TOOL = Tool("dlio_benchmark", __version__)

# DLIO repeats these keys of the summary in 0_output.json.
HOST_KEYS = (
    "num_accelerators",
    "num_hosts",
    "hostname",
    "host_cpu_count",
    "host_memory_GB",
    "host_processor_name",
    "host_cpuinfo",
    "host_meminfo",
)


def new_summary(
    request: Request, cluster: Cluster, mpi_library: str, storage_facts: Mapping[str, object], started: float
) -> Summary:
    """Of a run that ends now."""
    ended = time.time()
    return Summary(
        start=local_stamp(started),
        end=local_stamp(ended),
        num_accelerators=len(cluster.host_index),
        num_hosts=len(cluster.hosts),
        hostname=cluster.hosts[0].name,
        host_cpu_count=[host.cpu_count for host in cluster.hosts],
        host_memory_GB=[host.memory_bytes / GIB for host in cluster.hosts],
        host_processor_name=platform.machine(),
        host_cpuinfo=machine.proc_table("/proc/cpuinfo"),
        host_meminfo=machine.proc_table("/proc/meminfo"),
        schema_version=SCHEMA_VERSION,
        tool=TOOL,
        command=request.command,
        started_utc=utc_stamp(started),
        ended_utc=utc_stamp(ended),
        warnings=[],
        environment=_environment(cluster, mpi_library, storage_facts),
        settings=recorded_settings(request.settings),
        suite_settings=_suite_settings(request),
        sweep=request.sweep,
        pair=request.pair,
    )


def recorded_settings(settings: Settings) -> dict[str, object]:
    """As summary.json will hold them."""
    return flatten(redact(redact_settings(dataclasses.asdict(settings))))


def _suite_settings(request: Request) -> dict[str, dict[str, object]] | None:
    own = request.settings.bandwidth, request.settings.metadata
    return {probe.name: dataclasses.asdict(probe) for probe in request.probes if probe not in own} or None


def _environment(cluster: Cluster, mpi_library: str, storage_facts: Mapping[str, object]) -> Environment:
    hosts = [
        HostFacts(
            name=host.name,
            ranks=len(host.ranks),
            usable_cpus=host.cpus,
            memory_bytes=host.memory_bytes,
            memory_limit_bytes=host.memory_limit_bytes,
        )
        for host in cluster.hosts
    ]
    return Environment(
        python=platform.python_version(),
        mpi=mpi_library,
        kernel=", ".join(sorted({host.kernel for host in cluster.hosts})),
        cpu_model=machine.proc_table("/proc/cpuinfo").get("model name", platform.machine()),
        hosts=hosts,
        storage=dict(storage_facts),
    )
