"""The memory that a rank's digests take. Tests hold these figures against real saves and restarts."""

from dlio_benchmark.config.strategy import IncrementalSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.units import format_size

_MOST_CHUNKS = 2**31 - 1  # a stored entry has 32 bits

# At the peak, working space included: for each chunk of the state, and for each that a later version adds.
_BYTES_PER_CHUNK = {"basic": 160, "list": 240, "tree": 260}
_BYTES_PER_NEW_CHUNK = {"basic": 0, "list": 48, "tree": 80}

METHODS = tuple(_BYTES_PER_CHUNK)


def bytes_per_chunk(settings: IncrementalSettings, versions: int) -> int:
    """`versions` is how many the run writes."""
    increments = max(0, min(versions, settings.full_every) - 1)
    added = increments * settings.stored_share * _BYTES_PER_NEW_CHUNK[settings.method]
    return _BYTES_PER_CHUNK[settings.method] + round(added)


def digest_bytes(settings: IncrementalSettings, versions: int, state_bytes: int) -> int:
    return -(-state_bytes // settings.chunk_size) * bytes_per_chunk(settings, versions)


def describe(settings: IncrementalSettings, versions: int, state_bytes: int) -> str:
    size = format_size(digest_bytes(settings, versions, state_bytes))
    return f"up to {size} of digests ({bytes_per_chunk(settings, versions)} bytes a chunk)"


def require_memory(settings: IncrementalSettings, versions: int, states: list[int], host_bytes: int) -> None:
    """`states` holds the size of the state of each rank on one host. They may take half of its memory."""
    needed_bytes = sum(digest_bytes(settings, versions, state_bytes) for state_bytes in states)
    excess = max(2 * needed_bytes / host_bytes, max(states) / settings.chunk_size / _MOST_CHUNKS)
    if excess > 1:
        least_bytes = 1 << int(settings.chunk_size * excess).bit_length()
        raise InputError(
            f"the digests would take {format_size(needed_bytes)} on a host with {format_size(host_bytes)}, at "
            f"{bytes_per_chunk(settings, versions)} bytes a chunk. Raise incremental.chunk_size to "
            f"{format_size(least_bytes)} or more."
        )
