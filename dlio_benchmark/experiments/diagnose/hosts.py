"""Does slowness follow the host? One that seems slow is tried again by itself, beside one that does not."""

import math
from collections.abc import Iterable, Sequence
from statistics import median

from dlio_benchmark.experiments.diagnose.case import Case, OutOfTime, gigabits, link_share, past_tense, usual
from dlio_benchmark.units import counted, format_rate
from dlio_benchmark.workloads.load.types import Loaded, Operation

FULL_LINK = 0.8  # of the line rate. Headers take some of the rest

_SLOW_RATIO, _DISTURBED_SLOW_RATIO = 0.8, 0.5  # of a sound host's rate
_CLEARLY_SLOW_RATIO = 0.5
_MOST_BATCHES = 4
_MOST_GROUPS = 12
_GROUP_SHARE = 0.8  # of the storage's rate, that a group may need
_NETWORK_MARGIN = 1.3
_CEILING_MARGIN = 8  # making the data is about this small a part of writing it


def suspects_in(case: Case, rates: dict[int, float]) -> list[int]:
    """Slowest first."""
    sound = {host: rates[host] for host in case.sound_hosts if host in rates}
    least_rate = _SLOW_RATIO * usual(sound.values())
    return sorted((host for host, rate in sound.items() if rate < least_rate), key=rates.__getitem__)


def blame_slow_links(case: Case, loaded: Loaded) -> None:
    """It takes no experiment where a link is full, and says itself that it is slower than its peers'."""
    lines = {host: seen.line_rate for host, seen in loaded.hosts.items() if seen.line_rate}
    if not lines:
        return
    line, rate = usual(lines.values()), usual(loaded.rates.values())
    slow = [host for host in suspects_in(case, loaded.rates) if lines.get(host, line) < _SLOW_RATIO * line]
    if slow := [host for host in slow if link_share(loaded, host) >= FULL_LINK]:
        worst, operation = slow[0], loaded.load.operation
        case.blame(
            "slow_host",
            slow,
            f"{case.named([worst])} {past_tense(operation)} {format_rate(loaded.rates[worst])}, and its peers "
            f"{format_rate(rate)}. Its link {loaded.hosts[worst].link} is full at {gigabits(lines[worst])}, where "
            f"theirs carry {gigabits(line)}.",
            "Find out why that link is slower: its cable, its switch port, or a rate limit.",
            lines[worst] / line,
        )


def sweep(case: Case, operation: Operation, host_rate: float, total_rate: float) -> None:
    """A full storage hides a host that is slower than its peers but faster than its share. So each runs in a group.

    Where there would be too many groups, they are larger, and the hosts are also tried against each other.
    """
    hosts, fitting = case.sound_hosts, max(1, int(_GROUP_SHARE * total_rate / host_rate))
    size = max(fitting, math.ceil(len(hosts) / _MOST_GROUPS))
    tried = {host for loaded in case.ordinary(operation) if len(loaded.hosts) <= size for host in loaded.hosts}
    for group in _in_batches([host for host in hosts if host not in tried], size):
        case.load("in small groups" if size > 1 else "alone", operation, group)
    best = case.best_rates(operation)
    suspects = suspects_in(case, best)
    if size > fitting:
        suspects = [host for host in suspects if best[host] < _SLOW_RATIO * total_rate / size]
        receivers = dict(zip(hosts[::2], hosts[1::2], strict=False))
        rates = case.host_to_host(receivers)
        slow = [host for host, rate in rates.items() if rate < _SLOW_RATIO * min(host_rate, usual(rates.values()))]
        suspects = list(dict.fromkeys([*suspects, *slow, *(receivers[host] for host in slow)]))
        case.notes.append(
            f"The storage is full with {counted(fitting + 1, 'host')}, so a host that reaches over "
            f"{format_rate(total_rate / size)} could be slow unseen{', but for its network' if rates else ''}."
        )
    confirm(case, operation, suspects, fitting)


def confirm(case: Case, operation: Operation, suspects: Sequence[int], most_together: int) -> None:
    """`most_together` is the number of hosts that the storage is known to have room for."""
    best = case.best_rates(operation)
    peers = sorted(set(case.sound_hosts) - set(suspects), key=best.__getitem__, reverse=True)
    if not suspects or not peers:
        return
    size = min(math.ceil(len(suspects) / _MOST_BATCHES), most_together, len(peers))
    if untried := suspects[size * _MOST_GROUPS :]:
        case.notes.append(f"{counted(len(untried), 'more host')} seemed slow, and went untried.")
    ratio, trials = _DISTURBED_SLOW_RATIO if case.is_disturbed else _SLOW_RATIO, dict[int, Loaded]()
    slow, peer_rate = list(suspects[: size * _MOST_GROUPS]), math.inf
    for _ in range(2):
        peer_rate = min(peer_rate, median(_try(case, operation, peers[:size]).rates.values()))
        for batch in _in_batches(slow, size):
            loaded = _try(case, operation, batch)
            trials |= {host: max(trials.get(host, loaded), loaded, key=lambda each: each.rates[host]) for host in batch}
        slow = [host for host in slow if trials[host].rates[host] < ratio * peer_rate]
        is_clear = all(trials[host].rates[host] < _CLEARLY_SLOW_RATIO * peer_rate for host in slow)
        if not slow or (is_clear and not case.is_disturbed):
            break
    if slow:
        _explain(case, {host: trials[host] for host in slow}, peers, peer_rate)


def _try(case: Case, operation: Operation, hosts: Sequence[int]) -> Loaded:
    """Readers all get the same files, so that only the host differs."""
    purpose = "alone" if len(hosts) == 1 else "in small groups"
    if operation == "read" and case.rig.is_shared:
        writers = case.others(case.sound_hosts[0])
        return case.load(purpose, operation, hosts, writers=dict.fromkeys(hosts, writers))
    return case.load(purpose, operation, hosts)


def _explain(case: Case, trials: dict[int, Loaded], peers: Sequence[int], peer_rate: float) -> None:
    """The slowest host is looked into: is it its network, the one server that it uses, or the host itself?"""
    hosts = sorted(trials, key=lambda host: trials[host].rates[host])
    worst, loaded = hosts[0], trials[hosts[0]]
    rate, seen, operation = loaded.rates[worst], loaded.hosts[worst], loaded.load.operation
    evidence = (
        f"With the storage to itself, {case.named([worst])} {past_tense(operation)} {format_rate(rate)}, and "
        f"{case.named(peers[:1])} {format_rate(peer_rate)}."
    )
    if seen.link_errors > 0:
        evidence += f" Its link {seen.link} counted {counted(seen.link_errors, 'error')}."
    remedy = "Compare its network, its mount options and its client's version with its peers'."
    own_servers = _servers_of(case, hosts)
    try:
        sent = case.host_to_host({worst: peers[0]} if operation == "write" else {peers[0]: worst})
        if network_rate := max(sent.values(), default=0):
            evidence += f" Host to host, with no storage in between, it reached {format_rate(network_rate)}."
            remedy = "Its network is sound. Compare its mount options and its client's version with its peers'."
        if 0 < network_rate < max(_NETWORK_MARGIN * rate, _SLOW_RATIO * peer_rate):
            remedy = "Its network is slow, though its link does not say so. Check its switch port, cable and card."
        elif own_servers and not own_servers & _servers_of(case, peers):
            return _blame_their_server(case, hosts, sorted(own_servers), evidence, rate / peer_rate)
        elif ceilings := _low_ceiling(case, worst, peers[0], rate):
            evidence += ceilings
            remedy = "Its CPUs are slow or few. Check the launcher's binding, its CPU quota and its power settings."
        elif not case.rig.is_shared:
            remedy = "The folder is on its own drives: check those."
    except OutOfTime:
        case.notes.append(f"The budget ran out before it was known what slows {case.named([worst])}.")
    return case.blame("slow_host", hosts, evidence, remedy, rate / peer_rate)


def _blame_their_server(case: Case, hosts: list[int], servers: list[str], evidence: str, ratio: float) -> None:
    """Where each host mounts one of several addresses, a host and its server look alike."""
    case.faulty_hosts.update(hosts)
    if len(hosts) == 1:
        case.leave_open(f"{evidence} Only it uses {', '.join(servers)}: mount that on another host too, and try again.")
    else:
        evidence += f" All {len(hosts):,} hosts that use this server are slow, and no other."
        case.find("slow_server", servers, evidence, "Check that server's link and its load.", ratio)


def _low_ceiling(case: Case, host: int, peer: int, rate: float) -> str:
    ceilings = case.load("with no storage", "write", [host, peer], discards=True, seconds=case.seconds / 4).rates
    if ceilings[host] >= min(_CLEARLY_SLOW_RATIO * ceilings[peer], _CEILING_MARGIN * rate):
        return ""
    return f" With no storage it makes only {format_rate(ceilings[host])}, and its peer {format_rate(ceilings[peer])}."


def _servers_of(case: Case, hosts: Iterable[int]) -> set[str]:
    return {server for host in hosts for server in case.loads[0].hosts[host].servers}


def _in_batches(hosts: Sequence[int], size: int) -> list[Sequence[int]]:
    return [hosts[start : start + size] for start in range(0, len(hosts), size)]
