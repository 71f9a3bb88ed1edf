"""What one host's own counters showed in one span."""

from typing import NamedTuple


class LinkLoad(NamedTuple):
    """In the direction in which the span's data went."""

    busiest: str
    busiest_bytes: int
    all_bytes: int  # on all links
    line_bytes_per_second: float | None  # of the busiest


class CounterSample(NamedTuple):
    scope: bytes  # equal on containers that read the very same counters
    size_bytes: int
    read_requests: int | None  # None if the counters do not show them
    devices: tuple[str, ...]
    is_memory: bool  # the storage is the host's own memory
    unavailable_reason: str  # why a shortfall would prove nothing
    lag_seconds: float  # for which a counter may be behind
    link: LinkLoad | None
    # Of the CPUs that the job may use:
    program_cpu_seconds: float
    busy_cpu_seconds: float
    all_cpu_seconds: float

    def followed_by(self, later: "CounterSample") -> "CounterSample":
        link = self.link or later.link
        if self.link and later.link:
            busiest_bytes, all_bytes = (
                self.link.busiest_bytes + later.link.busiest_bytes,
                self.link.all_bytes + later.link.all_bytes,
            )
            link = self.link._replace(busiest_bytes=busiest_bytes, all_bytes=all_bytes)
        requests = self.read_requests, later.read_requests
        return self._replace(
            size_bytes=self.size_bytes + later.size_bytes,
            read_requests=None if None in requests else sum(count or 0 for count in requests),
            unavailable_reason=self.unavailable_reason or later.unavailable_reason,
            lag_seconds=self.lag_seconds + later.lag_seconds,
            link=link,
            program_cpu_seconds=self.program_cpu_seconds + later.program_cpu_seconds,
            busy_cpu_seconds=self.busy_cpu_seconds + later.busy_cpu_seconds,
            all_cpu_seconds=self.all_cpu_seconds + later.all_cpu_seconds,
        )
