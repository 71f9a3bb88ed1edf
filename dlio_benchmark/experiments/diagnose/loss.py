"""Packet loss. Any full link drops packets, so only loss that stays under a light load shows a fault."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import reduce
from typing import TypeVar

import numpy as np

from dlio_benchmark.experiments.diagnose.case import Case, past_tense
from dlio_benchmark.experiments.diagnose.hosts import suspects_in
from dlio_benchmark.experiments.diagnose.over_time import queues_seen
from dlio_benchmark.trust.counters.connections import Traffic
from dlio_benchmark.units import KIB, format_rate
from dlio_benchmark.workloads.load.types import Loaded

Key = TypeVar("Key", int, str)

_LEAST_LOSS = 0.002
_HARMFUL_LOSS = 0.01  # from here on it stalls single files, even if many streams still fill the link
_LEAST_LOST_PACKETS = 8
_STANDS_OUT = 4  # times the loss of its cleaner peers
_QUEUE_RATIO = 1.5  # of a round trip to its peers'
_LIGHT_FILE_BYTES = 128 * KIB
_MOST_TRIED_HOSTS = 3
_REMEDY = (
    "Check the cables, optics and switch ports on that path for errors, and that the MTU is the same all along it."
)


def look_for_loss(case: Case, together: Loaded, are_links_full: bool) -> None:
    least_loss, operation = _HARMFUL_LOSS if are_links_full else _LEAST_LOSS, together.load.operation
    by_host = {host: together.hosts[host].traffic for host in case.sound_hosts}
    suspects = _standing_out(by_host, least_loss)[:_MOST_TRIED_HOSTS]
    if operation == "read":  # one lost packet puts many after a gap, so their count says little by itself
        suspects = [host for host in suspects if host in suspects_in(case, together.rates)]
    if found := {host: light for host in suspects if (light := _light_loss(case, host, together, least_loss))}:
        worst = next(iter(found))
        rate, others = together.rates[worst], [each for host, each in together.rates.items() if host not in found]
        evidence = (
            f"{case.named([worst])} {past_tense(operation)} {format_rate(rate)}, and the best of its peers "
            f"{format_rate(max(others))}. {found[worst]}"
        )
        case.blame("packet_loss", list(found), evidence, _REMEDY, rate / max(others))
    if operation == "read":
        return
    by_server: dict[str, Traffic] = defaultdict(Traffic)
    for host in case.sound_hosts:
        for server, traffic in together.hosts[host].servers.items():
            by_server[server] = by_server[server].plus(traffic)
    servers = _standing_out(by_server, least_loss)
    if not servers and (suspects or not _is_lossy(reduce(Traffic.plus, by_server.values(), Traffic()), least_loss)):
        return
    light = _light_loss(case, case.sound_hosts[0], together, least_loss, servers)
    if servers and not any(server in case.loads[-1].hosts[case.sound_hosts[0]].servers for server in servers):
        light = _loss_without_queue(by_server, servers)  # the storage steered the light load past them
    if light and not servers and queues_seen(case):
        case.is_disturbed = True
        case.leave_open(
            f"{light} Requests also waited in a queue once while this job was idle, so other clients' load may have "
            "filled a link. Run this again when they are quiet."
        )
    elif light:
        place = "The other servers' connections lost far fewer." if servers else "No host or server stands out."
        limits = sum(seen.link_limit or 0 for seen in together.hosts.values())
        evidence = f"{light} {place} All hosts together {past_tense(operation)} {format_rate(together.total)}."
        case.is_disturbed = True
        case.find("packet_loss", sorted(servers), evidence, _REMEDY, together.total / max(limits, together.total))


def _standing_out(traffic: Mapping[Key, Traffic], least_loss: float) -> list[Key]:
    """The worst first."""
    clean_loss = np.quantile([each.loss for each in traffic.values()] or [0], 0.25, method="lower")
    lossy = [key for key, each in traffic.items() if _is_lossy(each, max(least_loss, _STANDS_OUT * clean_loss))]
    return sorted(lossy, key=lambda key: -traffic[key].loss)


def _light_loss(case: Case, host: int, together: Loaded, least_loss: float, servers: Collection[str] = ()) -> str:
    """The evidence, if one small file at a time still loses packets: to those servers, or else to any."""
    options = {"streams": 1, "file_bytes": _LIGHT_FILE_BYTES}
    light, fate = case.load("a light load", "write", [host], **options), "had to be sent again"
    if together.load.operation == "read":
        light = case.load("a light load", "read", [host], batch=light.batch, writers={host: [host]}, **options)
        fate = "came after a gap"
    every = (each for server, each in light.hosts[host].servers.items() if server in servers or not servers)
    traffic = reduce(Traffic.plus, every, Traffic())
    return (
        f"Even under a light load, {traffic.loss:.1%} of the packets {fate}." if _is_lossy(traffic, least_loss) else ""
    )


def _loss_without_queue(by_server: Mapping[str, Traffic], servers: Collection[str]) -> str:
    """A link that drops packets because it is full also delays the rest."""
    lossy, clean = (
        reduce(Traffic.plus, (each for server, each in by_server.items() if (server in servers) == is_lossy))
        for is_lossy in (True, False)
    )
    if lossy.loss < _HARMFUL_LOSS or lossy.round_trip_seconds > _QUEUE_RATIO * clean.round_trip_seconds:
        return ""
    return f"{lossy.loss:.1%} of the packets had to be sent again, though the round trips show no queue."


def _is_lossy(traffic: Traffic, least_loss: float) -> bool:
    return traffic.loss >= least_loss and traffic.lost_packets >= _LEAST_LOST_PACKETS
