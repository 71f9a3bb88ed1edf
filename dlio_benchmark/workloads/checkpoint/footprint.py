"""What a run's checkpoints take in space, files and memory. `dlio plan` uses this, so it does not import numpy."""

from dlio_benchmark.config.strategy import IncrementalSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.units import MIB, counted, format_size
from dlio_benchmark.workloads.checkpoint.encoding.incremental import memory
from dlio_benchmark.workloads.checkpoint.plan import Plan

_LIBRARY_BYTES = 400 * MIB
_MOST_MEMORY_SHARE = 0.8  # the page cache needs room too
_MOST_ENTRY_BYTES = 8
_MOST_OTHER_BYTES = 4096  # the header, and a line for each version referred to


class Footprint:
    """Of full checkpoints. It also serves any encoding that stores no more, and builds on no other checkpoint."""

    has_model_files = True

    def chain_start(self, number: int) -> int:
        """The first checkpoint that this one needs. Checkpoints are numbered from 0."""
        return number

    def stored_bytes(self, number: int, state_bytes: int) -> int:
        """The most that a rank stores for that checkpoint."""
        return state_bytes

    def work_bytes(self, number: int, state_bytes: int) -> int:
        """The bytes that a save goes through, for the progress display."""
        return state_bytes

    def files_by_rank(self, plan: Plan) -> list[int]:
        return plan.files_by_rank

    def largest_file_bytes(self, plan: Plan) -> int:
        return plan.largest_file_bytes

    def memory_bytes(self, count: int, state_bytes: int) -> int:
        """What a rank holds beside its buffers, to write that many checkpoints."""
        return 0

    def describe_memory(self, count: int, state_bytes: int) -> str:
        return ""

    def require_memory(self, count: int, states: list[int], host_bytes: int) -> None:
        """`states` holds the size of the state of each rank on one host."""


class IncrementalFootprint(Footprint):
    has_model_files = False

    def __init__(self, settings: IncrementalSettings) -> None:
        self._settings = settings

    def chain_start(self, number: int) -> int:
        return number - number % self._settings.full_every

    def stored_bytes(self, number: int, state_bytes: int) -> int:
        if not state_bytes:
            return 0
        settings = self._settings
        stored_chunks = entries = -(-state_bytes // settings.chunk_size)
        if self.chain_start(number) != number:  # the two more allow for rounding, and for the smallest move
            stored_chunks = 2 + int(stored_chunks * settings.stored_share)
            entries = 2 + int(entries * settings.changed_share)
        return min(state_bytes, stored_chunks * settings.chunk_size) + entries * _MOST_ENTRY_BYTES + _MOST_OTHER_BYTES

    def work_bytes(self, number: int, state_bytes: int) -> int:
        """All of the state is hashed, and then the changes are written."""
        return state_bytes + self.stored_bytes(number, state_bytes)

    def files_by_rank(self, plan: Plan) -> list[int]:
        return [min(1, files) for files in plan.files_by_rank]

    def largest_file_bytes(self, plan: Plan) -> int:
        return self.stored_bytes(0, max(plan.bytes_by_rank))

    def memory_bytes(self, count: int, state_bytes: int) -> int:
        return memory.digest_bytes(self._settings, count, state_bytes)

    def describe_memory(self, count: int, state_bytes: int) -> str:
        return memory.describe(self._settings, count, state_bytes)

    def require_memory(self, count: int, states: list[int], host_bytes: int) -> None:
        memory.require_memory(self._settings, count, states, host_bytes)


class EngineFootprint(Footprint):
    """A real writer holds the rank's whole state in memory, and an asynchronous one a copy of it too."""

    def __init__(self, is_asynchronous: bool) -> None:
        self._copies = 2 if is_asynchronous else 1

    def memory_bytes(self, count: int, state_bytes: int) -> int:
        return _LIBRARY_BYTES + (self._copies if count else 1) * state_bytes

    def describe_memory(self, count: int, state_bytes: int) -> str:
        return f"{format_size(self.memory_bytes(count, state_bytes))} of tensors and PyTorch"

    def require_memory(self, count: int, states: list[int], host_bytes: int) -> None:
        needed_bytes = sum(self.memory_bytes(count, state_bytes) for state_bytes in states)
        if needed_bytes > _MOST_MEMORY_SHARE * host_bytes:
            raise InputError(
                f"the tensors of {counted(len(states), 'rank')} would take {format_size(needed_bytes)} on a host with "
                f"{format_size(host_bytes)}. Lower run.scale, use more hosts, or set run.engine=stream."
            )


def footprint_of(settings: IncrementalSettings, engine: str = "stream", is_asynchronous: bool = False) -> Footprint:
    if engine != "stream":
        return EngineFootprint(is_asynchronous)
    return IncrementalFootprint(settings) if settings.method in memory.METHODS else Footprint()
