"""The keys for ways to checkpoint other than full, synchronous writes."""

from dataclasses import dataclass
from typing import Annotated, Any

from dlio_benchmark.config.fields import choice, real, size, text, whole
from dlio_benchmark.units import GIB, KIB

MOST_CHAIN_LENGTH = 500  # a restart holds every file of the chain open

_pattern = choice(
    "scattered",
    "contiguous",
    "frozen_prefix",
    "moved",
    "all",
    range="contiguous",
    frozen="frozen_prefix",
    everything="all",
)


def _chunk_size(value: Any) -> int:
    if (size_bytes := size(32, GIB)(value)) % 8:
        raise ValueError("expected a multiple of 8 bytes")
    return size_bytes


@dataclass(frozen=True)
class IncrementalSettings:
    method: Annotated[str, choice("full", "basic", "list", "tree")] = "full"
    chunk_size: Annotated[int, _chunk_size] = 64 * KIB
    pattern: Annotated[str, _pattern] = "scattered"
    change_fraction: Annotated[float, real(0, 1)] = 0.1
    full_every: Annotated[int, whole(1, MOST_CHAIN_LENGTH)] = 10

    @property
    def is_on(self) -> bool:
        return self.method != "full"

    @property
    def changed_share(self) -> float:
        return 1.0 if self.pattern == "all" else self.change_fraction

    @property
    def stored_share(self) -> float:
        """What an increment should come to. It sizes space and memory; no figure comes from it."""
        return 0.0 if self.pattern == "moved" and self.method != "basic" else self.changed_share


@dataclass(frozen=True)
class TieringSettings:
    scratch_folder: Annotated[str, text] = ""
    mode: Annotated[str, choice("sync", "async")] = "async"
    scratch_versions: Annotated[int, whole(1, 1000)] = 2

    @property
    def is_on(self) -> bool:
        return bool(self.scratch_folder)
