"""What one rank writes for a checkpoint, and reads back: the model's files, or one link of a chain.

Making a step is not timed. Running it is.
"""

from dataclasses import dataclass
from functools import partial

from dlio_benchmark.checkpoint.manifest import Manifest
from dlio_benchmark.checkpoint.plan import Plan
from dlio_benchmark.incremental.restart import restart
from dlio_benchmark.incremental.save import Increments, identity_of
from dlio_benchmark.statscounter import Step, Stopwatch
from dlio_benchmark.storage.base import Storage
from dlio_benchmark.streaming import Streamer, checker


@dataclass(frozen=True)
class Tier:
    """A folder, with the threads and buffers that suit it."""

    storage: Storage
    streamer: Streamer


class RankWriter:
    def __init__(self, tier: Tier, rank: int, durable: bool) -> None:
        self._tier, self._rank, self._durable = tier, rank, durable
        self._increments: Increments | None = None

    def step(self, stamp: Manifest) -> Step:
        storage, streamer, link = self._tier.storage, self._tier.streamer, stamp.link
        if not link or not stamp.own_keys(self._rank):
            files = [(file, stamp.payload_of(file.name)) for file in stamp.plan.files_of(self._rank)]

            def write(watch: Stopwatch) -> None:
                for file, payload in files:
                    key = f"{stamp.name}/{file.name}"
                    streamer.write(storage, key, file.size_bytes, payload.fill, self._durable, watch)

            return write
        if not self._increments:
            state = stamp.state_of(self._rank)
            self._increments = Increments(state, link.settings.method, storage, streamer, self._durable)
        self._increments.state.evolve_to(link.number)
        return partial(self._increments.save, stamp.own_keys(self._rank)[0], len(link.earlier))


def reading_steps(tier: Tier, folder: str, plan: Plan, stamp: Manifest | None, rank: int, verify: str) -> list[Step]:
    """One for each of the rank's files, or one for its chain. With no manifest, nothing can be checked."""
    if stamp and stamp.link and (keys := stamp.needed_keys(rank)):
        state = stamp.state_of(rank)
        state.evolve_to(stamp.link.number, tier.streamer.activity.advance)
        target = identity_of(state, len(keys) - 1, state.number)
        return [partial(restart, tier.storage, keys, target, tier.streamer, checker(state, verify))]
    return [
        partial(
            tier.streamer.read,
            tier.storage,
            f"{folder}/{file.name}".lstrip("/"),
            file.size_bytes,
            checker(stamp.payload_of(file.name), verify) if stamp else None,
        )
        for file in plan.files_of(rank)
    ]
