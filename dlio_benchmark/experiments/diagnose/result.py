"""A finished case as a `Diagnosis`."""

from collections import defaultdict
from functools import reduce
from operator import add

from dlio_benchmark.experiments.diagnose.case import Case
from dlio_benchmark.experiments.diagnose.over_time import slices_of
from dlio_benchmark.experiments.diagnose.search import Limits
from dlio_benchmark.results.schema.diagnosis import (
    FORMAT,
    VERSION,
    Course,
    Diagnosis,
    HostEvidence,
    NfsOperation,
    Rates,
    ScalingStep,
    ServerEvidence,
)
from dlio_benchmark.runtime.recorder import TOOL
from dlio_benchmark.trust.counters.connections import Traffic
from dlio_benchmark.units import GIB
from dlio_benchmark.workloads.load.types import Loaded, NfsCalls, Operation


def diagnosis_of(case: Case, limits: Limits, folder: str, command: str, started_utc: str) -> Diagnosis:
    findings = case.findings if case.is_settled else []
    if case.has_fault:  # that the sound hosts are at their own limit is then no cause
        findings = [finding for finding in case.findings if finding.cause.code not in ("client_links", "client_cpu")]
    return Diagnosis(
        format=FORMAT,
        version=VERSION,
        tool=TOOL,
        command=command,
        started_utc=started_utc,
        folder=folder,
        verdict="fault" if case.has_fault else "healthy" if findings else "not settled",
        causes=[finding.cause for finding in sorted(findings, key=lambda finding: finding.allowed_share)],
        notes=case.notes,
        host_gib_per_second=_rates(limits.host),
        storage_gib_per_second=_rates(limits.storage),
        hosts=_hosts(case),
        servers=_servers(case),
        nfs=_nfs(case),
        scaling=_scaling(case),
        course=_course(case.loads[0]) if case.loads else None,
        experiments=case.steps,
    )


def _rates(by_operation: dict[Operation, float]) -> Rates:
    in_gib = {operation: rate / GIB for operation, rate in by_operation.items()}
    return Rates(in_gib.get("write"), in_gib.get("read"))


def _course(long_write: Loaded) -> Course:
    slices = slices_of(long_write)
    return Course(long_write.seconds / slices, [rate / GIB for rate in long_write.course(slices)])


def _hosts(case: Case) -> list[HostEvidence]:
    writes, reads = case.best_rates("write"), case.best_rates("read")
    return [
        HostEvidence(
            name=case.rig.hosts[host],
            write_gib_per_second=writes[host] / GIB,
            read_gib_per_second=reads[host] / GIB if host in reads else None,
            link=seen.link or None,
            link_gbit_per_second=seen.line_rate and seen.line_rate * 8 / 1e9,
            link_errors=sum(each.hosts[host].link_errors for each in case.loads if host in each.hosts)
            if seen.link
            else None,
        )
        for host, seen in sorted(case.loads[0].hosts.items() if case.loads else ())
    ]


def _servers(case: Case) -> list[ServerEvidence]:
    by_server = defaultdict(list)
    for loaded in case.ordinary("write"):
        for seen in loaded.hosts.values():
            for server, traffic in seen.servers.items():
                by_server[server].append(traffic)
    return [
        ServerEvidence(
            address=server,
            bytes=(traffic := reduce(Traffic.plus, every)).size_bytes,
            round_trip_seconds=traffic.round_trip_seconds,
            retransmitted_fraction=traffic.loss,
            file_gib_per_second=case.file_rates[server] / GIB if server in case.file_rates else None,
        )
        for server, every in sorted(by_server.items())
    ]


def _nfs(case: Case) -> list[NfsOperation]:
    totals: dict[str, NfsCalls] = defaultdict(lambda: NfsCalls(0, 0, 0))
    for loaded in case.loads:
        for seen in loaded.hosts.values():
            for name, calls in seen.nfs.items():
                totals[name] = NfsCalls(*map(add, totals[name], calls))
    return [
        NfsOperation(name, calls, max(0, queue_seconds) / calls, max(0, server_seconds) / calls)
        for name, (calls, queue_seconds, server_seconds) in sorted(totals.items())
        if calls > 0
    ]


def _scaling(case: Case) -> list[ScalingStep]:
    """The most that each number of hosts wrote. For all of them it is the rate that lasted."""
    best: dict[int, float] = defaultdict(float)
    for loaded in case.ordinary("write"):
        if len(loaded.hosts) < len(case.everyone) or not case.is_disturbed or loaded is case.loads[0]:
            best[len(loaded.hosts)] = max(best[len(loaded.hosts)], loaded.total)
    return [ScalingStep(hosts, rate / GIB) for hosts, rate in sorted(best.items())]
