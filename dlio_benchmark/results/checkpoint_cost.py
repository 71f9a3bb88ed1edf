"""What one checkpoint cost under any strategy, a plain one too, so that strategies can stand side by side."""

from dataclasses import dataclass, field

from dlio_benchmark.results.schema.checkpointing import CheckpointSection
from dlio_benchmark.units import format_seconds, format_size

_HEADINGS = ["", "logical", "stored", "metadata", "dedup ratio", "hash", "write", "blocked", "until durable", "restart"]


@dataclass
class CheckpointCost:
    """Means for one checkpoint. None stands for what was not measured."""

    logical_bytes: int = 0
    stored_bytes: float | None = None
    metadata_bytes: float | None = None
    hash_seconds: float | None = None
    write_seconds: float | None = None
    blocked_seconds: float | None = None
    durable_seconds: float | None = None
    restart_seconds: float | None = None
    restart_sources: list[str] = field(default_factory=list)

    def update(self, section: CheckpointSection) -> None:
        """Take what a run measured. A read-only run leaves the figures of the writes as they were."""
        self.logical_bytes = section.size_bytes
        if section.load:
            self.restart_seconds = section.load.mean_seconds
            self.restart_sources = list(section.tiering.restart_mean_seconds or ()) if section.tiering else []
        if section.save and (totals := section.totals):
            self.stored_bytes = (totals.stored_bytes or 0) / len(section.saves)
            self.metadata_bytes = (totals.metadata_bytes or 0) / len(section.saves)
            self.hash_seconds, self.write_seconds = totals.hash_mean_seconds, totals.write_mean_seconds
            self.blocked_seconds, self.durable_seconds = totals.blocked_mean_seconds, totals.durable_mean_seconds
        elif section.save:
            self.stored_bytes, self.metadata_bytes = section.size_bytes, 0
            self.write_seconds = self.blocked_seconds = self.durable_seconds = section.save.mean_seconds


def cost_table(costs_by_label: dict[str, CheckpointCost]) -> list[list[str]]:
    return [_HEADINGS, *([label, *_cells(cost)] for label, cost in costs_by_label.items())]


def _cells(cost: CheckpointCost) -> list[str]:
    sizes = (cost.logical_bytes, cost.stored_bytes, cost.metadata_bytes)
    times = (cost.hash_seconds, cost.write_seconds, cost.blocked_seconds, cost.durable_seconds, cost.restart_seconds)
    moved_bytes = (cost.stored_bytes or 0) + (cost.metadata_bytes or 0)
    cells = ["-" if size is None else format_size(size) for size in sizes]
    cells.append(f"{cost.logical_bytes / moved_bytes:.3g}" if moved_bytes else "-")
    cells += [format_seconds(seconds) if seconds else "-" for seconds in times]
    if cost.restart_sources:
        cells[-1] += f" ({', '.join(cost.restart_sources)})"
    return cells
