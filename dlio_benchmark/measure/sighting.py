"""What one host's own counters showed in one span."""

from typing import NamedTuple


class LinkLoad(NamedTuple):
    """In the direction in which the span's data went."""

    busiest: str
    busiest_bytes: int
    all_bytes: int  # on all links
    line_bytes_per_second: float | None  # of the busiest


class Sighting(NamedTuple):
    scope: bytes  # equal on containers that read the very same counters
    size_bytes: int
    read_requests: int | None  # None if the counters do not show them
    devices: tuple[str, ...]
    is_memory: bool  # the storage is the host's own memory
    blindness: str  # why a shortfall would prove nothing
    lag_seconds: float  # for which a counter may be behind
    link: LinkLoad | None
    # Of the CPUs that the job may use:
    program_cpu_seconds: float
    busy_cpu_seconds: float
    all_cpu_seconds: float
