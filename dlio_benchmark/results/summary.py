"""The parts of summary.json that every workload shares."""

import platform
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from dlio_benchmark import __version__, machine
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.folder import SCHEMA_VERSION
from dlio_benchmark.units import GIB

Json = dict[str, Any]


@dataclass
class Outcome:
    """What a workload found. Only rank 0's is complete."""

    sections: Json = field(default_factory=dict)  # top-level keys of summary.json
    metric: Json = field(default_factory=dict)
    epoch_stats: Json = field(default_factory=dict)
    rank_output: Json = field(default_factory=dict)
    notices: list[Notice] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)

    def __add__(self, other: "Outcome") -> "Outcome":
        return Outcome(
            self.sections | other.sections,
            self.metric | other.metric,
            self.epoch_stats | other.epoch_stats,
            self.rank_output | other.rank_output,
            self.notices + other.notices,
            self.tables + other.tables,
        )


def local_stamp(epoch_seconds: float) -> str:
    """Local time with no zone, which is what mlpstorage subtracts from its own stamps."""
    return datetime.fromtimestamp(epoch_seconds).isoformat(timespec="microseconds")


def utc_stamp(epoch_seconds: float) -> str:
    return datetime.fromtimestamp(epoch_seconds, timezone.utc).isoformat(timespec="microseconds")


def identity(command: str) -> Json:
    return {
        "schema_version": SCHEMA_VERSION,
        "tool": {"name": "dlio_benchmark", "version": __version__},
        "command": command,
    }


def host_facts(cluster: Cluster) -> Json:
    """Under DLIO's keys, with one list entry for each real host."""
    return {
        "num_accelerators": len(cluster.host_index),
        "num_hosts": len(cluster.hosts),
        "hostname": cluster.hosts[0].name,
        "host_cpu_count": [host.cpu_count for host in cluster.hosts],
        "host_memory_GB": [host.memory_bytes / GIB for host in cluster.hosts],
        "host_processor_name": platform.machine(),
        "host_cpuinfo": machine.proc_table("/proc/cpuinfo"),
        "host_meminfo": machine.proc_table("/proc/meminfo"),
    }


def environment(cluster: Cluster, mpi_library: str, storage: Json) -> Json:
    return {
        "python": platform.python_version(),
        "mpi": mpi_library,
        "kernel": ", ".join(sorted({host.kernel for host in cluster.hosts})),
        "cpu_model": machine.proc_table("/proc/cpuinfo").get("model name", platform.machine()),
        "hosts": [
            {
                "name": host.name,
                "ranks": len(host.ranks),
                "usable_cpus": host.cpus,
                "memory_bytes": host.memory_bytes,
                "memory_limit_bytes": host.memory_limit_bytes,
            }
            for host in cluster.hosts
        ],
        "storage": storage,
    }
