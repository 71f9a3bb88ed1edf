"""What one rank writes for a checkpoint, and reads back: the model's files, or one link of a chain.

Making a step is not timed. Running it is.
"""

from dataclasses import dataclass
from functools import partial

from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.streaming import Streamer, checker
from dlio_benchmark.measure.statscounter import Stopwatch, TimedStep
from dlio_benchmark.workloads.checkpoint.encoding.incremental.restart import restart
from dlio_benchmark.workloads.checkpoint.encoding.incremental.save import Increments, identity_of
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.plan import Plan


@dataclass(frozen=True)
class Tier:
    """A folder, with the threads and buffers that suit it."""

    storage: Storage
    streamer: Streamer


class RankWriter:
    def __init__(self, tier: Tier, rank: int, durable: bool) -> None:
        self._tier, self._rank, self._durable = tier, rank, durable
        self._increments: Increments | None = None

    def step(self, manifest: Manifest) -> TimedStep:
        storage, streamer, link = self._tier.storage, self._tier.streamer, manifest.link
        if not link or not manifest.own_keys(self._rank):
            files = [(file, manifest.payload_of(file.name)) for file in manifest.plan.files_of(self._rank)]

            def write(watch: Stopwatch) -> None:
                for file, payload in files:
                    key = f"{manifest.name}/{file.name}"
                    streamer.write(storage, key, file.size_bytes, payload.fill, self._durable, watch)

            return write
        if not self._increments:
            state = manifest.state_of(self._rank)
            self._increments = Increments(state, link.settings.method, storage, streamer, self._durable)
        self._increments.state.evolve_to(link.number)
        return partial(self._increments.save, manifest.own_keys(self._rank)[0], len(link.earlier))


def reading_steps(
    tier: Tier, folder: str, plan: Plan, manifest: Manifest | None, rank: int, verify: str
) -> list[TimedStep]:
    """One for each of the rank's files, or one for its chain. With no manifest, nothing can be checked."""
    if manifest and manifest.link and (keys := manifest.needed_keys(rank)):
        state = manifest.state_of(rank)
        state.evolve_to(manifest.link.number, tier.streamer.activity.advance)
        target = identity_of(state, len(keys) - 1, state.number)
        return [partial(restart, tier.storage, keys, target, tier.streamer, checker(state, verify))]
    return [
        partial(
            tier.streamer.read,
            tier.storage,
            f"{folder}/{file.name}".lstrip("/"),
            file.size_bytes,
            checker(manifest.payload_of(file.name), verify) if manifest else None,
        )
        for file in plan.files_of(rank)
    ]
