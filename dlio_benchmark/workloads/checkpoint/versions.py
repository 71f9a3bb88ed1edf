"""A run's checkpoints by number, from 0: which of them must be kept, and the space that takes."""

from itertools import accumulate

from dlio_benchmark.config.schema import Settings
from dlio_benchmark.workloads.checkpoint.footprint import footprint_of

_TRAINING_SOAK_KEEP = 10


class Versions:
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
