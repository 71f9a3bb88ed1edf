"""Where a regression lies: in which part of a span, and on which hosts. It says what was seen, and not why."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from dlio_benchmark.results.schema.phases import Series

_MOST_SHARE = 2 / 3  # of the added time
_LAST_SHARE = 0.9  # of the spans
_APART = 3  # times the others' slowing, for some hosts alone to be named
_NAMED = 4


class Where(NamedTuple):
    part: str | None  # writing, syncing, "writing and syncing" or reading
    hosts: list[str] | None  # those that slowed, if the others did not. Empty for all; None if that is not known

    def __str__(self) -> str:
        more = f" and {len(self.hosts) - _NAMED:,} more" if self.hosts and len(self.hosts) > _NAMED else ""
        hosts = f"only on {', '.join(self.hosts[:_NAMED])}{more}" if self.hosts else "on all hosts"
        return ", ".join(filter(None, [self.part and f"in {self.part}", None if self.hosts is None else hosts]))


def where_of(before: Sequence[Series], after: Sequence[Series], are_stalls: bool) -> Where:
    return Where(_part(before, after, are_stalls), _hosts(before, after))


def _part(before: Sequence[Series], after: Sequence[Series], are_stalls: bool) -> str | None:
    """A level is in the median span, and stalls are in the mean."""
    if not after[0].phase.transfers:
        return None
    if after[0].phase.verified is not None:
        return "reading"
    spans = [[span for series in side for span in series.phase.spans] for side in (before, after)]
    if any(not side or any(span.sync_seconds is None for span in side) for side in spans):
        return None
    centre = fmean if are_stalls else median
    old, new = (centre([span.duration_seconds for span in side]) for side in spans)
    old_sync, new_sync = (centre([span.sync_seconds or 0 for span in side]) for side in spans)
    if new <= old:
        return None
    share = (new_sync - old_sync) / (new - old)
    return "syncing" if share >= _MOST_SHARE else "writing" if share <= 1 - _MOST_SHARE else "writing and syncing"


def _hosts(before: Sequence[Series], after: Sequence[Series]) -> list[str] | None:
    """Hosts that share a full link take turns at being slow, so those that are named must also come last each time."""
    old, new = _host_rates(before), _host_rates(after)
    slowing = {host: old[host] / new[host] - 1 for host in new if host in old}
    if len(slowing) < 2 or (most := max(slowing.values())) <= 0:
        return None
    slowed = sorted(host for host in slowing if slowing[host] > most / _APART)
    were_last = [span.slowest_host in slowed for series in after for span in series.phase.spans]
    if 2 * len(slowed) <= len(slowing) and were_last and sum(were_last) >= _LAST_SHARE * len(were_last):
        return slowed
    return [] if median(slowing.values()) > most / _APART else None


def _host_rates(side: Sequence[Series]) -> dict[str, float]:
    rates = defaultdict(list)
    for series in side:
        for host in series.phase.hosts or ():
            if host.rate:
                rates[host.host].append(host.rate)
    return {host: median(each) for host, each in rates.items()}
