"""Chooses each experiment from the answers so far, until the limit is known or the budget is spent."""

from dataclasses import dataclass, field
from statistics import fmean, median, median_high

from dlio_benchmark.experiments.diagnose import hosts, loss, over_time, servers
from dlio_benchmark.experiments.diagnose.case import Case, OutOfTime, gigabits, link_share, past_tense, usual
from dlio_benchmark.experiments.diagnose.hosts import FULL_LINK
from dlio_benchmark.trust.symptoms import CPU_LIMIT
from dlio_benchmark.units import counted, format_rate, format_seconds, format_size
from dlio_benchmark.workloads.load.types import Loaded, Operation

_SURELY_FULL_LINK = 0.9  # then no other limit can be near
_SCALES = 0.9  # of the sum of the hosts' rates alone
_GAIN = 1.15  # that counts as one
_MORE_STREAMS = 4
_SHORT_SHARE = 0.9  # of the long write's time
_FEW_HOSTS = 8
_ENOUGH_EXPERIMENTS = 96
_NETWORK_MARGIN = 1.25


@dataclass
class Limits:
    """In bytes a second, by operation. One that was not reached is missing."""

    host: dict[Operation, float] = field(default_factory=dict)
    storage: dict[Operation, float] = field(default_factory=dict)


def search(case: Case, long_seconds: float) -> Limits:
    limits, reads = Limits(), None
    try:
        case.idle(case.seconds / 2)
        long_write = case.load("over time", "write", case.everyone, seconds=long_seconds)
        if not _reached_storage(case, long_write):
            case.leave_open("So these are not the storage's rates. Mount it so that fsync reaches the storage.")
            return limits
        if long_write.seconds < _SHORT_SHARE * long_seconds:
            case.notes.append(
                f"The long write ended at {format_size(long_write.size_bytes)}, after "
                f"{format_seconds(long_write.seconds)}, to leave space free. A larger cache would not have shown."
            )
        opening = together = long_write
        if step := over_time.step_in(long_write):
            opening, together = over_time.split_at(long_write, step)
            case.loads[0] = together
            over_time.look_for_cache(case, long_write, step)
        hosts.blame_slow_links(case, opening)
        _examine(case, together, limits)
        reads = case.load("reading", "read", case.everyone)
        if _reached_storage(case, reads):
            _examine(case, reads, limits)
    except OutOfTime:
        more = f"Try --budget {format_seconds(_ENOUGH_EXPERIMENTS * case.seconds).replace(' ', '')} or more."
        if reads and not hosts.suspects_in(case, reads.rates):  # the answer for the writes stands
            case.notes.append(f"The budget ran out before the limit of the reads was known. {more}")
        else:
            case.leave_open(f"The budget ran out before every experiment was made. {more}")
    return limits


def _reached_storage(case: Case, loaded: Loaded) -> bool:
    shares = [seen.seen_share or 0 for seen in loaded.hosts.values() if not seen.has_crossed]
    if 2 * len(shares) >= len(loaded.hosts):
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
    is_full = usual(together.rates[host] for host in case.sound_hosts) < _SCALES * alone.total
    if writes and is_full:
        _scale_up(case, together)
    if writes and is_full and not case.is_disturbed:  # else a host that is only a little slow would not show anyway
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
    return _is_cpu_bound(loaded) or median_high(link_share(loaded, host) for host in loaded.hosts) >= FULL_LINK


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
        together = alone if len(together.hosts) == 1 else case.load("with more streams", operation, case.everyone)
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
    (seen, *others) = together.hosts.values()
    if is_full and not others and seen.is_remote and not seen.line_rate and seen.link != "lo":
        case.notes.append(
            f"The host {past_tense(operation)} {format_rate(together.total)}. Its link's rate is not known, so it "
            "takes a second host to tell its own limit from the storage's."
        )
    elif is_full:
        limits.storage[operation] = together.total
    is_own_limit = _is_client_bound(alone) or together.total >= _GAIN * host_rate
    if min(link_share(alone, host) for host in alone.hosts) >= _SURELY_FULL_LINK if case.is_disturbed else is_own_limit:
        limits.host[operation] = host_rate
    if is_full and not case.is_disturbed:
        _find_shared_limit(case, alone, together)
    elif not case.has_fault and case.is_settled:
        _find_client_limit(case, alone, together)


def _find_limit(case: Case, code: str, together: Loaded, evidence: str, remedy: str, allowed_share: float = 1) -> None:
    """If writes and reads have one limit, the writes' figures stand for both."""
    if same := [finding.cause for finding in case.findings if finding.cause.code == code]:
        same[0].operation = None
    else:
        case.find(code, [], evidence, remedy, allowed_share)
        case.findings[-1].cause.operation = together.load.operation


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
    if not any(seen.is_remote for seen in together.hosts.values()):
        remedy = "The drives under this folder are at their limit: use more of them, or faster ones."
    # A job waits for its reads less often than for its writes, so the writes' limit goes first.
    allowed_share = together.total / (count * alone.total) if operation == "write" else 1
    _find_limit(case, "shared_limit", together, evidence, remedy, allowed_share)


def _find_client_links(case: Case, together: Loaded) -> None:
    host = sorted(together.hosts, key=lambda host: link_share(together, host))[len(together.hosts) // 2]
    evidence = (
        f"{_each_did(together, together.rates[host])}, which is {link_share(together, host):.0%} of its link's "
        f"{gigabits(together.hosts[host].line_rate or 0)}."
    )
    _find_limit(case, "client_links", together, evidence, "The storage keeps up. For more, add hosts or faster links.")


def _each_did(together: Loaded, rate: float) -> str:
    who = "Each host" if len(together.hosts) > 1 else "The host"
    return f"{who} {past_tense(together.load.operation)} about {format_rate(rate)}"


def _find_client_cpu(case: Case, together: Loaded, host: int) -> None:
    busy = median(seen.cpu_share for seen in together.hosts.values())
    evidence = f"{_each_did(together, usual(together.rates.values()))}, with its CPUs {busy:.0%} busy."
    if not case.findings:
        ceiling = case.load("with no storage", "write", [host], discards=True, seconds=case.seconds / 2).total
        share = together.rates[host] / ceiling
        evidence += f" With no storage it makes {format_rate(ceiling)}"
        evidence += ", so most of that time goes to the kernel or the storage's client." if share < 0.5 else "."
    remedy = "The storage may be faster. Use more ranks, cores or hosts, and launch with --bind-to none."
    if together.hosts[host].is_memory:
        remedy = "This folder is in the host's own memory. Give one on the storage that you want to measure."
    _find_limit(case, "client_cpu", together, evidence, remedy)


def _find_client_limit(case: Case, alone: Loaded, together: Loaded) -> None:
    """The rate grows with the hosts, so something holds each of them back."""
    operation, (host, *_), host_rate = together.load.operation, alone.hosts, usual(together.rates.values())
    did = _each_did(together, host_rate)
    if median_high(link_share(together, each) for each in together.hosts) >= FULL_LINK:
        return _find_client_links(case, together)
    if _is_cpu_bound(together):
        return _find_client_cpu(case, together, host)
    peer = (host + 1) % len(case.everyone)
    network_rate = max(case.host_to_host({host: peer} if operation == "write" else {peer: host}).values(), default=0)
    if 0 < network_rate < _NETWORK_MARGIN * host_rate:
        evidence = f"{did}, alone or with the others. One sent another no more: {format_rate(network_rate)}."
        remedy = "The network holds each host to that, whatever its link says. Add hosts, or lift the ports' limit."
        return _find_limit(case, "client_links", together, evidence, remedy)
    if not case.rig.is_shared:
        evidence = f"{did} in a folder of its own, and more streams gave no more."
        return _find_limit(
            case, "shared_limit", together, evidence, "Each host's own drives are full: add drives, or hosts."
        )
    network = f", and one sent another {format_rate(network_rate)}" if network_rate else ""
    note = (
        f"{did}, alone or with the others. Its link and its CPUs had room{network}. Look for a limit on each client in "
        "the mount's options, such as NFS's nconnect, or on the storage."
    )
    return case.leave_open(note) if operation == "write" else case.notes.append(note)
