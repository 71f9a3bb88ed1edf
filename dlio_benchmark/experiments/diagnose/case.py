"""One diagnosis as it goes: the experiments made so far, and what they have shown."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from dlio_benchmark.results.schema.diagnosis import HEALTHY, Cause, Step
from dlio_benchmark.units import GIB, counted, format_rate
from dlio_benchmark.workloads.load.types import Idle, Load, Loaded, Operation

_FILES_A_LOAD = 5  # for each stream
_READ_HOSTS = 3  # whose files one host reads
_NAMED = 4


class OutOfTime(Exception):
    """The budget has no room for the next experiment."""


class Rig(Protocol):
    """The hosts and their storage, real or simulated. Each experiment may raise OutOfTime."""

    hosts: list[str]
    is_shared: bool  # whether every host sees the same folder
    usual_streams: int  # on each host
    most_streams: int

    def load(self, load: Load, label: str) -> Loaded: ...

    def idle(self, seconds: float, label: str) -> dict[int, Idle]: ...

    def host_to_host(self, receivers: Mapping[int, int], seconds: float, label: str) -> dict[int, float]: ...

    def say(self, text: str) -> None: ...


class Finding(NamedTuple):
    cause: Cause
    allowed_share: float  # of the rate that a job on all hosts would have without it


@dataclass
class Case:
    rig: Rig
    seconds: float  # of an ordinary experiment
    streams: int
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_settled: bool = True
    is_disturbed: bool = False  # by a fault that makes every host's rate vary
    faulty_hosts: set[int] = field(default_factory=set)
    file_rates: dict[str, float] = field(default_factory=dict)  # by server
    loads: list[Loaded] = field(default_factory=list)  # on the storage
    idles: list[dict[int, Idle]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    @property
    def everyone(self) -> range:
        return range(len(self.rig.hosts))

    @property
    def sound_hosts(self) -> list[int]:
        return [host for host in self.everyone if host not in self.faulty_hosts] or list(self.everyone)

    @property
    def has_fault(self) -> bool:
        return any(finding.cause.code not in HEALTHY for finding in self.findings)

    def load(self, purpose: str, operation: Operation, hosts: Iterable[int], **changes: object) -> Loaded:
        """Unless `changes` say otherwise, a host reads what others wrote in the long write."""
        load = Load(operation, list(hosts), self.seconds, self.streams, self.seconds / _FILES_A_LOAD)
        if operation == "read":
            load = replace(load, batch=self.loads[0].batch, writers={host: self.others(host) for host in load.hosts})
        load = replace(load, **changes)  # type: ignore[arg-type]
        label = f"{purpose}: {self.named(load.hosts)}"
        loaded = self.rig.load(load, label)
        self.rig.say(f"{label} {past_tense(operation)} {format_rate(loaded.total)}")
        step = Step(purpose=purpose, hosts=len(load.hosts), streams=load.streams, gib_per_second=loaded.total / GIB)
        if not load.discards:
            step.operation = operation
            self.loads.append(loaded)
        self.steps.append(step)
        return loaded

    def idle(self, seconds: float) -> dict[int, Idle]:
        purpose = "watching for other work"
        self.idles.append(self.rig.idle(seconds, purpose))
        self.rig.say(purpose)
        self.steps.append(Step(purpose=purpose))
        return self.idles[-1]

    def host_to_host(self, receivers: Mapping[int, int]) -> dict[int, float]:
        """By sender. Empty where the hosts' connections are hidden, or they cannot reach each other."""
        if not receivers or not any(seen.servers for seen in self.loads[0].hosts.values()):
            return {}
        purpose = "host to host"
        rates = self.rig.host_to_host(receivers, self.seconds / 2, purpose)
        outcome = f"sent {format_rate(sum(rates.values()))}" if rates else "got no connection"
        self.rig.say(f"{purpose}: {self.named(list(receivers))} {outcome}")
        self.steps.append(Step(purpose=purpose, hosts=len(receivers), gib_per_second=sum(rates.values()) / GIB))
        return rates

    def others(self, host: int, first: int = 1) -> list[int]:
        """Some hosts whose files it can read, from the `first` after it. Its own, if there are no others."""
        count = len(self.rig.hosts) if self.rig.is_shared else 1
        distances = list(range(1, count))
        return [
            (host + away) % count for away in (distances[first - 1 :] + distances)[: min(_READ_HOSTS, count - 1)]
        ] or [host]

    def ordinary(self, operation: Operation) -> list[Loaded]:
        """The loads whose rates can be compared."""
        return [
            loaded
            for loaded in self.loads
            if loaded.load.operation == operation and not loaded.load.file_bytes and not loaded.load.lists_files
        ]

    def best_rates(self, operation: Operation) -> dict[int, float]:
        best: dict[int, float] = {}
        for loaded in self.ordinary(operation):
            best.update({host: max(rate, best.get(host, 0)) for host, rate in loaded.rates.items()})
        return best

    def find(self, code: str, where: Iterable[str], evidence: str, remedy: str, allowed_share: float) -> None:
        """Two places with the same fault are one cause."""
        found = Finding(Cause(code, list(where), evidence, remedy), allowed_share)
        for earlier in [
            each for each in self.findings if each.cause.code == code and each.cause.where and found.cause.where
        ]:
            self.findings.remove(earlier)
            (first, least_share), (second, _) = sorted([earlier, found], key=lambda each: each.allowed_share)
            remedies = " ".join(dict.fromkeys([first.remedy, second.remedy]))
            both = Cause(code, sorted(first.where + second.where), f"{first.evidence} {second.evidence}", remedies)
            found = Finding(both, least_share)
        self.findings.append(found)

    def blame(self, code: str, hosts: Sequence[int], evidence: str, remedy: str, allowed_share: float) -> None:
        self.faulty_hosts.update(hosts)
        self.find(code, (self.rig.hosts[host] for host in sorted(hosts)), evidence, remedy, allowed_share)

    def leave_open(self, note: str) -> None:
        self.is_settled = False
        self.notes.append(note)

    def named(self, hosts: Sequence[int]) -> str:
        if len(hosts) == len(self.rig.hosts) > 1:
            return f"all {len(hosts):,} hosts"
        return (
            ", ".join(self.rig.hosts[host] for host in hosts) if len(hosts) <= _NAMED else counted(len(hosts), "host")
        )


def usual(rates: Iterable[float]) -> float:
    """What a sound one reaches, even if half of them are slow."""
    return float(np.quantile(list(rates), 0.75, method="higher"))


def link_share(loaded: Loaded, host: int) -> float:
    """How full the job's own data made that host's link, or 0 if that is not known."""
    limit = loaded.hosts[host].link_limit
    return loaded.rates[host] / limit if limit else 0


def past_tense(operation: Operation) -> str:
    return "wrote" if operation == "write" else "read"


def gigabits(bytes_per_second: float) -> str:
    return f"{bytes_per_second * 8 / 1e9:.3g} Gbit/s"
