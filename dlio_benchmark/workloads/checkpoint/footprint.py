"""What a run's checkpoints take in space, files and memory. `dlio plan` uses this, so it does not import numpy."""

from itertools import accumulate

from dlio_benchmark.config.schema import IncrementalSettings, RunSettings, Settings
from dlio_benchmark.errors import InputError
from dlio_benchmark.units import MIB, counted, format_size
from dlio_benchmark.workloads.checkpoint.engines import ENGINES
from dlio_benchmark.workloads.checkpoint.plan import Plan

_MOST_CHUNKS = 2**31 - 1  # a stored entry has 32 bits

# At the peak, working space included: for each chunk of the state, and for each that a later version adds.
_BYTES_PER_CHUNK = {"basic": 160, "list": 240, "tree": 260}
_BYTES_PER_NEW_CHUNK = {"basic": 0, "list": 48, "tree": 80}

METHODS = tuple(_BYTES_PER_CHUNK)
_LIBRARY_BYTES = 400 * MIB
_MOST_MEMORY_SHARE = 0.8  # the page cache needs room too
_MOST_ENTRY_BYTES = 8
_MOST_OTHER_BYTES = 4096  # the header, and a line for each version referred to
_TRAINING_SOAK_KEEP = 10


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
        return self.stored_bytes(0, plan.largest_rank_bytes)

    def memory_bytes(self, count: int, state_bytes: int) -> int:
        """Of the digests. Tests hold it against real saves and restarts."""
        return -(-state_bytes // self._settings.chunk_size) * self._bytes_per_chunk(count)

    def describe_memory(self, count: int, state_bytes: int) -> str:
        size = format_size(self.memory_bytes(count, state_bytes))
        return f"up to {size} of digests ({self._bytes_per_chunk(count)} bytes a chunk)"

    def require_memory(self, count: int, states: list[int], host_bytes: int) -> None:
        """The digests may take half of a host's memory."""
        chunk_bytes = self._settings.chunk_size
        needed_bytes = sum(self.memory_bytes(count, state_bytes) for state_bytes in states)
        excess = max(2 * needed_bytes / host_bytes, max(states) / chunk_bytes / _MOST_CHUNKS)
        if excess > 1:
            least_bytes = 1 << int(chunk_bytes * excess).bit_length()
            raise InputError(
                f"the digests would take {format_size(needed_bytes)} on a host with {format_size(host_bytes)}, at "
                f"{self._bytes_per_chunk(count)} bytes a chunk. Raise incremental.chunk_size to "
                f"{format_size(least_bytes)} or more."
            )

    def _bytes_per_chunk(self, count: int) -> int:
        settings = self._settings
        increments = max(0, min(count, settings.full_every) - 1)
        added = increments * settings.stored_share * _BYTES_PER_NEW_CHUNK[settings.method]
        return _BYTES_PER_CHUNK[settings.method] + round(added)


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


def footprint_of(
    settings: IncrementalSettings, engine: str = RunSettings.engine, is_asynchronous: bool = False
) -> Footprint:
    if engine in ENGINES:
        return EngineFootprint(is_asynchronous)
    return IncrementalFootprint(settings) if settings.method in METHODS else Footprint()


class Versions:
    """A run's checkpoints by number, from 0: which of them must be kept, and the space that takes."""

    def __init__(self, settings: Settings, count: int) -> None:
        self.count = count
        # A soak holds as much as the same run would without a duration.
        soak_keep = settings.run.duration and (settings.checkpoint.num_checkpoints_write or _TRAINING_SOAK_KEEP)
        self.keep = min(settings.run.keep_checkpoints or int(soak_keep or count), count)
        self.footprint = footprint_of(settings.incremental, settings.run.engine, settings.run.engine_async)
        # A plain run removes the oldest before it writes the next, so that a big model runs on a small disk.
        # Otherwise an old one goes only once a new one is whole, so that a crash always leaves one to restart from.
        self.removes_before_writing = settings.checkpoints_are_plain
        self._chain_length = settings.incremental.full_every if settings.incremental.is_on else 1
        self._scratch_versions = settings.tiering.scratch_versions if settings.tiering.is_on else 0

    def end_at(self, count: int) -> None:
        """A soak learns its count only when its time is up."""
        self.count, self.keep = count, min(self.keep, count)

    def chain_start(self, number: int) -> int:
        """To keep a checkpoint is to keep everything from here up to it."""
        return self.footprint.chain_start(max(0, number))

    @property
    def most_held(self) -> int:
        """The number of checkpoints in the checkpoint folder at one time."""
        return min(self.count, self._held + self._chain_length - 1)

    @property
    def most_in_scratch(self) -> int:
        return min(self.count, self._scratch_versions + self._chain_length - 1)

    def space_bytes(self, state_bytes: int) -> int:
        """The most that a rank holds in the checkpoint folder."""
        return self._peak_bytes(state_bytes, self._held)

    def scratch_bytes(self, state_bytes: int) -> int:
        """The most that a rank holds in scratch."""
        return self._peak_bytes(state_bytes, self._scratch_versions) if self._scratch_versions else 0

    def kept_bytes(self, state_bytes: int) -> int:
        """What is left when the run ends."""
        kept = range(self.chain_start(self.count - self.keep), self.count)
        return sum(self.footprint.stored_bytes(number, state_bytes) for number in kept)

    @property
    def _held(self) -> int:
        return self.keep if self.removes_before_writing else self.keep + 1

    def _peak_bytes(self, state_bytes: int, held: int) -> int:
        count = min(self.count, held + 2 * self._chain_length)  # from there on, the pattern repeats
        sizes = (self.footprint.stored_bytes(number, state_bytes) for number in range(count))
        before = [0, *accumulate(sizes)]
        return max((before[end] - before[self.chain_start(end - held)] for end in range(1, count + 1)), default=0)
