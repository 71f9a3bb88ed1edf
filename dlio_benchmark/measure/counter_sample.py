"""What one host's own counters showed in one span."""

from typing import NamedTuple


class LinkLoad(NamedTuple):
    """In the direction in which the span's data went."""

    busiest: str
    busiest_bytes: int
    all_bytes: int  # on all links
    line_bytes_per_second: float | None  # of the busiest


class CounterSample(NamedTuple):
    scope: bytes = b""  # equal on containers that read the very same counters
    size_bytes: int = 0
    other_bytes: float = 0  # the part that other work accounts for, at the rate seen before and after the span
    read_requests: int | None = None  # None if the counters do not show them
    devices: tuple[str, ...] = ()
    is_memory: bool = False  # the storage is the host's own memory
    counts: bool = True  # whether they are known, or were shown, to count this storage's bytes
    unavailable_reason: str = ""  # why a shortfall would prove nothing
    copies: float = 1  # the bytes that cross for each one, as when the client sends the replicas
    lag_seconds: float = 0  # for which a counter may be behind
    link: LinkLoad | None = None
    other_link_bytes: float = 0
    # Of the CPUs that the job may use:
    program_cpu_seconds: float = 0
    busy_cpu_seconds: float = 0
    all_cpu_seconds: float = 0

    def followed_by(self, later: "CounterSample") -> "CounterSample":
        link = self.link or later.link
        if self.link and later.link:
            link = self.link._replace(
                busiest_bytes=self.link.busiest_bytes + later.link.busiest_bytes,
                all_bytes=self.link.all_bytes + later.link.all_bytes,
            )
        requests = self.read_requests, later.read_requests
        return self._replace(
            read_requests=None if None in requests else sum(count or 0 for count in requests),
            counts=self.counts and later.counts,
            unavailable_reason=self.unavailable_reason or later.unavailable_reason,
            link=link,
            **{name: getattr(self, name) + getattr(later, name) for name in _ADDED},
        )


_ADDED = (
    "size_bytes",
    "other_bytes",
    "lag_seconds",
    "other_link_bytes",
    "program_cpu_seconds",
    "busy_cpu_seconds",
    "all_cpu_seconds",
)
