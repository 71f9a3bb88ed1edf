"""A folder that checkpoints are streamed to or from."""

from dataclasses import dataclass

from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.streaming import Streamer


@dataclass(frozen=True)
class Tier:
    storage: Storage
    streamer: Streamer  # with the threads and buffers that suit this storage
    memory_share: float = 1.0  # of streaming.memory_limit
