"""Chooses each experiment from the answers so far, until the limit is known or the budget is spent."""

from dataclasses import dataclass, field
from statistics import fmean, median

from dlio_benchmark.experiments.diagnose import hosts, loss, over_time, servers
from dlio_benchmark.experiments.diagnose.case import Case, OutOfTime, gigabits, link_share, past_tense, usual
from dlio_benchmark.experiments.diagnose.hosts import FULL_LINK
from dlio_benchmark.trust.symptoms import CPU_LIMIT
from dlio_benchmark.units import counted, format_rate, format_seconds
from dlio_benchmark.workloads.load.types import Loaded, Operation

_SURELY_FULL_LINK = 0.9  # then no other limit can be near
_SCALES = 0.9  # of the sum of the hosts' rates alone
_GAIN = 1.15  # that counts as one
_MORE_STREAMS = 4
_LEAST_SEEN_SHARE = 0.5
_FEW_HOSTS = 8
_NETWORK_MARGIN = 1.25


@dataclass
class Limits:
    """In bytes a second, by operation. One that was not reached is missing."""

    host: dict[Operation, float] = field(default_factory=dict)
    storage: dict[Operation, float] = field(default_factory=dict)


def search(case: Case, long_seconds: float) -> Limits:
    limits = Limits()
    try:
        case.idle(case.seconds / 2)
        long_write = case.load("over time", "write", case.everyone, seconds=long_seconds)
        if not _reached_storage(case, long_write):
            case.leave_open("So these are not the storage's rates. Mount it so that fsync reaches the storage.")
            return limits
        opening = together = long_write
        if step := over_time.step_in(long_write):
            opening, together = over_time.split_at(long_write, step)
            case.loads[0] = together
            over_time.look_for_cache(case, long_write, step)
        hosts.blame_slow_links(case, opening)
        _examine(case, together, limits)
        reads = case.load("all together", "read", case.everyone)
        if _reached_storage(case, reads):
            _examine(case, reads, limits)
    except OutOfTime:
        case.leave_open("The budget ran out before every experiment was made. Raise --budget.")
    return limits


def _reached_storage(case: Case, loaded: Loaded) -> bool:
    shares = [seen.seen_share for seen in loaded.hosts.values() if seen.seen_share is not None and not seen.is_memory]
    if shares and median(shares) < _LEAST_SEEN_SHARE:
        case.notes.append(
            f"Only {median(shares):.0%} of the data in the {loaded.load.operation} crossed between the hosts and the "
            "storage. The rest went no further than a cache on the client."
        )
        return False
    return True


def _examine(case: Case, together: Loaded, limits: Limits) -> None:
    """One direction. Once the writes have shown a fault that disturbs all hosts, the reads only give their rates."""
    operation, writes = together.load.operation, together.load.operation == "write"
    if writes and not _are_links_full(case, together):
        over_time.look_for_other_work(case, together)
    hosts.blame_slow_links(case, together)
    is_wanted = writes or not (case.is_disturbed or _are_links_full(case, together))
    if is_wanted and not case.is_disturbed:  # other people's load drops packets of a light load too
        loss.look_for_loss(case, together, _are_links_full(case, together))
    if is_wanted:  # with full links too: some storage steers writes past a slow server, for which a job still waits
        servers.look_at_servers(case, together)
    if _are_links_full(case, together) and not hosts.suspects_in(case, together.rates):
        limits.host[operation] = median(together.rates[host] for host in case.sound_hosts)
        if not case.has_fault:
            _find_client_links(case, together)
        return
    alone, together = _one_host(case, together)
    if writes and usual(together.rates[host] for host in case.sound_hosts) < _SCALES * alone.total:
        _scale_up(case, together)
        hosts.sweep(case, operation, alone.total, together.total)
    elif writes or not case.is_disturbed:
        hosts.confirm(
            case, operation, hosts.suspects_in(case, together.rates), max(1, int(together.total / alone.total))
        )
    _name_the_limit(case, together, limits)


def _are_links_full(case: Case, together: Loaded) -> bool:
    return min(link_share(together, host) for host in case.sound_hosts) >= _SURELY_FULL_LINK


def _is_cpu_bound(loaded: Loaded) -> bool:
    return median(seen.cpu_share for seen in loaded.hosts.values()) >= CPU_LIMIT


def _is_client_bound(loaded: Loaded) -> bool:
    return _is_cpu_bound(loaded) or usual(link_share(loaded, host) for host in loaded.hosts) >= FULL_LINK


def _one_host(case: Case, together: Loaded) -> tuple[Loaded, Loaded]:
    """The fastest host alone, and all together. If more streams give a host more, both are made again with those."""
    operation, fastest = together.load.operation, max(case.sound_hosts, key=together.rates.__getitem__)
    alone = together if len(together.hosts) == 1 else case.load("alone", operation, [fastest])
    streams = case.streams
    while not _is_client_bound(alone) and not case.is_disturbed and case.streams < case.rig.most_streams:
        more = min(_MORE_STREAMS * case.streams, case.rig.most_streams)
        busier = case.load("with more streams", operation, [fastest], streams=more)
        if busier.total < _GAIN * alone.total:
            break
        alone, case.streams = busier, more
    if case.streams > streams:
        together = alone if len(together.hosts) == 1 else case.load("all together", operation, case.everyone)
    return alone, together


def _scale_up(case: Case, together: Loaded) -> None:
    """Ever more hosts, until the rate is that of all of them."""
    ranked = sorted(case.sound_hosts, key=together.rates.__getitem__, reverse=True)
    count = factor = 2 if len(ranked) <= _FEW_HOSTS else 4
    while count < len(ranked):
        if case.load("more hosts", "write", sorted(ranked[:count])).total >= _SCALES * together.total:
            return
        count *= factor


def _name_the_limit(case: Case, together: Loaded, limits: Limits) -> None:
    """Of the sound hosts, now that the others are known."""
    operation, sound = together.load.operation, case.sound_hosts
    singles = [
        loaded
        for loaded in case.ordinary(operation)
        if len(loaded.hosts) == 1 and set(loaded.hosts) <= set(sound) and loaded.load.streams == together.load.streams
    ]
    singles.sort(key=lambda loaded: loaded.total)
    alone = singles[-1 if case.is_disturbed else len(singles) // 2] if singles else together
    host_rate, share = usual(alone.rates.values()), fmean(together.rates[host] for host in sound)
    is_full = share < _SCALES * host_rate if len(together.hosts) > 1 else not _is_client_bound(together)
    is_full = not _is_client_bound(together) if case.is_disturbed else is_full and not _is_cpu_bound(together)
    if is_full:
        limits.storage[operation] = together.total
    is_own_limit = _is_client_bound(alone) or together.total >= _GAIN * host_rate
    if min(link_share(alone, host) for host in alone.hosts) >= _SURELY_FULL_LINK if case.is_disturbed else is_own_limit:
        limits.host[operation] = host_rate
    if is_full and not case.is_disturbed:
        _find_shared_limit(case, alone, together)
    elif not case.has_fault and case.is_settled:
        _find_client_limit(case, alone, together)


def _find_once(case: Case, code: str, evidence: str, remedy: str, allowed_share: float = 1) -> None:
    """If writes and reads have one limit, the writes' figures stand for both."""
    if all(finding.cause.code != code for finding in case.findings):
        case.find(code, [], evidence, remedy, allowed_share)


def _find_shared_limit(case: Case, alone: Loaded, together: Loaded) -> None:
    operation, count, total = together.load.operation, len(together.hosts), format_rate(together.total)
    if count > 1:
        evidence = (
            f"One host alone {past_tense(operation)} {format_rate(alone.total)}, and all {count:,} together {total}."
        )
    else:
        more = max(case.ordinary(operation), key=lambda each: each.load.streams)
        evidence = f"The host {past_tense(operation)} {total} with {counted(together.load.streams, 'stream')}"
        if more.load.streams > together.load.streams:
            evidence += f", and {format_rate(more.total)} with {more.load.streams}"
        evidence += f". Its CPUs were {max(seen.cpu_share for seen in together.hosts.values()):.0%} busy."
    calls = max(
        (each for seen in together.hosts.values() for each in seen.nfs.items()),
        key=lambda each: each[1].server_seconds,
        default=None,
    )
    if calls and calls[1].calls:
        name, (number, queue_seconds, server_seconds) = calls
        evidence += (
            f" An NFS {name} took {format_seconds(server_seconds / number)} at the server, and "
            f"{format_seconds(queue_seconds / number)} in the client's queue."
        )
    remedy = "The storage, or the way to it, is full: add servers or drives, or widen the link that all hosts share."
    # A job waits for its reads less often than for its writes, so the writes' limit goes first.
    allowed_share = together.total / (count * alone.total) if operation == "write" else 1
    _find_once(case, "shared_limit", evidence, remedy, allowed_share)


def _find_client_links(case: Case, together: Loaded) -> None:
    host = min(together.hosts, key=lambda host: link_share(together, host))
    seen, who = together.hosts[host], "Even the slowest host" if len(together.hosts) > 1 else "The host"
    _find_once(
        case,
        "client_links",
        f"{who} {past_tense(together.load.operation)} {format_rate(together.rates[host])}, which is "
        f"{link_share(together, host):.0%} of its link's {gigabits(seen.line_rate or 0)}.",
        f"The storage keeps up with these {together.load.operation}s. For more, add hosts or give them faster links.",
    )


def _find_client_limit(case: Case, alone: Loaded, together: Loaded) -> None:
    """The rate grows with the hosts, so something holds each of them back."""
    operation, (host, *_), host_rate = together.load.operation, alone.hosts, usual(together.rates.values())
    did = f"{'Each' if len(together.hosts) > 1 else 'The'} host {past_tense(operation)} about {format_rate(host_rate)}"
    if usual(link_share(together, host) for host in together.hosts) >= FULL_LINK:
        return _find_client_links(case, together)
    if _is_cpu_bound(together):
        if all(finding.cause.code != "client_cpu" for finding in case.findings):
            ceiling = case.load("with no storage", "write", [host], discards=True, seconds=case.seconds / 2).total
            busy = median(seen.cpu_share for seen in together.hosts.values())
            evidence = f"{did}, with its CPUs {busy:.0%} busy. With no storage it makes {format_rate(ceiling)}."
            remedy = "The storage may be faster. Use more ranks, cores or hosts, and launch with --bind-to none."
            if together.hosts[host].is_memory:
                remedy = "This folder is in the host's own memory. Give one on the storage that you want to measure."
            case.find("client_cpu", [], evidence, remedy, 1)
        return None
    peer = next(each for each in case.sound_hosts if each != host)
    network_rate = max(case.host_to_host({host: peer} if operation == "write" else {peer: host}).values(), default=0)
    if 0 < network_rate < _NETWORK_MARGIN * host_rate:
        evidence = f"{did}, alone or with the others. One sent another no more: {format_rate(network_rate)}."
        remedy = "The network holds each host to that, whatever its link says. Add hosts, or lift the ports' limit."
        return _find_once(case, "client_links", evidence, remedy)
    if not case.rig.is_shared:
        evidence = f"{did} in a folder of its own, and more streams gave no more."
        return _find_once(case, "shared_limit", evidence, "Each host's own drives are full: add drives, or hosts.")
    network = f", and one sent another {format_rate(network_rate)}" if network_rate else ""
    note = (
        f"{did}, alone or with the others. Its link and its CPUs had room{network}. Look for a limit on each client in "
        "the mount's options, such as NFS's nconnect, or on the storage."
    )
    return case.leave_open(note) if operation == "write" else case.notes.append(note)
