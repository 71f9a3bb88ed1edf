"""A run's checkpoints by number, from 0: which ones each needs, which must be kept, and the space that takes."""

from itertools import accumulate

from dlio_benchmark.config.schema import Settings

_MOST_ENTRY_BYTES = 8
_MOST_OTHER_BYTES = 4096  # the header, and a line for each version referred to


class Versions:
    def __init__(self, settings: Settings, count: int) -> None:
        self.count = count
        self.keep = min(settings.run.keep_checkpoints or count, count)
        self._incremental, self._tiering = settings.incremental, settings.tiering
        self._full_every = settings.incremental.full_every if settings.incremental.is_on else 1

    def chain_start(self, number: int) -> int:
        """The full checkpoint that this one builds on. To keep a version is to keep everything from there on."""
        return max(0, number - number % self._full_every)

    def space_bytes(self, state_bytes: int) -> int:
        """The most that a rank holds in the checkpoint folder.

        With increments or tiers an old version goes only once a new one is whole, so a crash always leaves one.
        """
        return self._peak_bytes(state_bytes, self.keep + (self._incremental.is_on or self._tiering.is_on))

    def kept_bytes(self, state_bytes: int) -> int:
        """What is left when the run ends."""
        kept = range(self.chain_start(self.count - self.keep), self.count)
        return sum(self.expected_bytes(number, state_bytes) for number in kept)

    def scratch_bytes(self, state_bytes: int) -> int:
        return self._peak_bytes(state_bytes, self._tiering.scratch_versions) if self._tiering.is_on else 0

    def expected_bytes(self, number: int, state_bytes: int) -> int:
        """At most, for one rank."""
        if not self._incremental.is_on or not state_bytes:
            return state_bytes
        settings, is_full = self._incremental, self.chain_start(number) == number
        chunks = -(-state_bytes // settings.chunk_size)
        stored = chunks if is_full else 2 + int(chunks * settings.stored_share)
        entries = chunks if is_full else 2 + int(chunks * settings.changed_share)
        return min(state_bytes, stored * settings.chunk_size) + entries * _MOST_ENTRY_BYTES + _MOST_OTHER_BYTES

    def _peak_bytes(self, state_bytes: int, held: int) -> int:
        before = [0, *accumulate(self.expected_bytes(number, state_bytes) for number in range(self.count))]
        return max((before[end] - before[self.chain_start(end - held)] for end in range(1, self.count + 1)), default=0)
