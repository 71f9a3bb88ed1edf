"""What set the pace of a phase: the client's CPU, its link, or the storage. And whether other work had a share."""

from collections.abc import Sequence
from dataclasses import dataclass

from dlio_benchmark.measure.statscounter import HostSpan, Tally
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.figures import cpu_fraction, work_by_host
from dlio_benchmark.results.schema.phases import Phase
from dlio_benchmark.trust.accounting import hosts_by_scope
from dlio_benchmark.trust.symptoms import CPU_LIMIT
from dlio_benchmark.units import GIB, MIB, format_rate, format_size

_LINK_LIMIT = 0.85  # of the line rate; headers take some of the rest
_LEAST_CARRIED_SHARE = 0.5
_ALL_CPUS_LIMIT = 0.95  # then other work may have held the job back
_LEAST_CPU_SECONDS = 0.5  # the kernel counts CPU time in hundredths of a second
_OTHER_CPU_SHARE = 0.25
_OTHER_TRAFFIC_SHARE = 0.25
_LEAST_OTHER_BYTES = 16 * MIB


@dataclass(frozen=True)
class _Link:
    name: str
    bytes_per_second: float
    line_bytes_per_second: float | None
    carried_bytes: int
    all_bytes: int  # on all of the host's links

    @property
    def is_full(self) -> bool:
        return bool(self.line_bytes_per_second and self.bytes_per_second >= _LINK_LIMIT * self.line_bytes_per_second)

    def had_room(self, work: HostSpan) -> bool:
        """That is known only of a link that carried the data, and whose line rate is known."""
        carried_it = self.all_bytes >= _LEAST_CARRIED_SHARE * work.distinct_bytes
        return carried_it and bool(self.line_bytes_per_second or self.name == "lo")

    def __str__(self) -> str:
        carried = f"{self.name} carried {format_rate(self.bytes_per_second)}"
        if not self.line_bytes_per_second:
            return carried if self.name == "lo" else f"{carried}, and its line rate is not known"
        share = self.bytes_per_second / self.line_bytes_per_second
        return f"{carried}, which is {share:.0%} of its {self.line_bytes_per_second * 8 / 1e9:.3g} Gbit/s"


def add_limit(phase: Phase, tallies: Sequence[Tally], cluster: Cluster, reached_storage: bool) -> None:
    """It is judged on the host that took longest, since that one set the figure."""
    index, (host, work) = max(enumerate(work_by_host(tallies, cluster)), key=lambda entry: entry[1][1].seconds)
    own_share, all_share = cpu_fraction(host, work), _busy_share(tallies, index)
    link = _link_of(tallies, index, work.seconds)
    phase.limit_evidence = f"On {host.name}, the job used {own_share:.0%} of the CPU time open to it"
    if all_share is not None:
        phase.limit_evidence += f", and its CPUs were {all_share:.0%} busy in all"
    phase.limit_evidence += f". {link}." if link else "."
    if link and link.line_bytes_per_second and link.had_room(work):
        phase.link_gib_per_second = link.line_bytes_per_second * link.all_bytes / max(1, link.carried_bytes) / GIB
    if link and link.is_full:
        phase.limit = "client_link"
    elif own_share >= CPU_LIMIT:
        phase.limit = "client_cpu"
    elif reached_storage and (all_share or 0) < _ALL_CPUS_LIMIT and (not link or link.had_room(work)):
        phase.limit = "storage"
    else:
        phase.limit = "unknown"


def other_work(label: str, tallies: Sequence[Tally], cluster: Cluster, moved_data: bool) -> list[Notice]:
    return _other_programs(label, tallies, cluster) + (_other_traffic(label, tallies, cluster) if moved_data else [])


def _busy_share(tallies: Sequence[Tally], host: int) -> float | None:
    counter_samples = [tally.counter_samples[host] for tally in tallies if host in tally.counter_samples]
    all_seconds = sum(counter_sample.all_cpu_seconds for counter_sample in counter_samples)
    if sum(tally.seconds for tally in tallies) < _LEAST_CPU_SECONDS or not all_seconds:
        return None
    return sum(counter_sample.busy_cpu_seconds for counter_sample in counter_samples) / all_seconds


def _link_of(tallies: Sequence[Tally], host: int, seconds: float) -> _Link | None:
    loads = [load for tally in tallies if host in tally.counter_samples and (load := tally.counter_samples[host].link)]
    if not loads:
        return None
    busiest = max(loads, key=lambda load: load.busiest_bytes)
    carried_bytes = sum(load.busiest_bytes for load in loads if load.busiest == busiest.busiest)
    all_bytes = sum(load.all_bytes for load in loads)
    return _Link(
        busiest.busiest or "No link", carried_bytes / seconds, busiest.line_bytes_per_second, carried_bytes, all_bytes
    )


def _other_programs(label: str, tallies: Sequence[Tally], cluster: Cluster) -> list[Notice]:
    """Only time in programs' own code counts, because the kernel's threads also do this job's I/O."""
    if sum(tally.seconds for tally in tallies) < _LEAST_CPU_SECONDS:
        return []
    shares = {}
    for hosts in cluster.hosts_by_kernel():
        watched = [tally for tally in tallies if hosts[0] in tally.counter_samples]
        own_seconds = sum(tally.hosts[host].program_cpu_seconds for tally in watched for host in hosts)
        program_seconds = sum(tally.counter_samples[hosts[0]].program_cpu_seconds for tally in watched)
        if all_seconds := sum(tally.counter_samples[hosts[0]].all_cpu_seconds for tally in watched):
            shares[cluster.hosts[hosts[0]].name] = (program_seconds - own_seconds) / all_seconds
    name = max(shares, key=shares.__getitem__, default="")
    if shares.get(name, 0) < _OTHER_CPU_SHARE:
        return []
    return [
        Notice("other_cpu_load", f"Other programs took {shares[name]:.0%} of the CPU time on {name} in the {label}.")
    ]


def _other_traffic(label: str, tallies: Sequence[Tally], cluster: Cluster) -> list[Notice]:
    """It must have gone on while the job was idle, so the client's own copies and read-ahead are not taken for it."""
    for hosts in hosts_by_scope(tallies[0]):
        own_bytes = sum(tally.hosts[host].size_bytes for tally in tallies for host in hosts)
        samples = [tally.counter_samples[hosts[0]] for tally in tallies]
        other_bytes = sum(
            min(
                max(each.other_bytes, each.other_link_bytes),
                max(each.size_bytes, each.link.all_bytes if each.link else 0),
            )
            for each in samples
        )
        if other_bytes >= max(_OTHER_TRAFFIC_SHARE * own_bytes, _LEAST_OTHER_BYTES):
            name, own = cluster.hosts[hosts[0]].name, format_size(own_bytes)
            finding = (
                f"In the {label}, other work on {name} moved about {format_size(other_bytes)} beside the job's {own}."
            )
            return [Notice("other_traffic", finding, figures={"other_bytes": other_bytes, "own_bytes": own_bytes})]
    return []
