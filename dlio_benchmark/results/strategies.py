"""What one checkpoint cost under any strategy, and the change at which an increment costs as much as a full save."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, linear_regression

from dlio_benchmark.results.schema.checkpointing import CheckpointSection, CheckpointSpan
from dlio_benchmark.units import format_seconds, format_size

_HEADINGS = ["", "logical", "stored", "metadata", "dedup ratio", "hash", "write", "blocked", "until durable", "restart"]

_LEAST_SPREAD = 0.2  # points closer together than this give no slope worth having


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


@dataclass(frozen=True)
class Curve:
    """An increment costs a scan, plus a write that grows with what is stored: a line through the measured points."""

    name: str
    points: list[tuple[float, float]]  # the share of the state that was stored, and the seconds that it took
    full_seconds: float
    full_is_measured: bool

    @property
    def line(self) -> tuple[float, float] | None:
        """The seconds when nothing changes, and those that storing everything adds."""
        shares, seconds = zip(*self.points, strict=True)
        if max(shares) - min(shares) < _LEAST_SPREAD:
            return None
        slope, intercept = linear_regression(shares, seconds)
        return (intercept, slope) if slope > 0 else None

    @property
    def break_even(self) -> float | None:
        line = self.line
        return None if line is None else min(1.0, max(0.0, (self.full_seconds - line[0]) / line[1]))


def cost_table(costs_by_label: dict[str, CheckpointCost]) -> list[list[str]]:
    return [_HEADINGS, *([label, *_cells(cost)] for label, cost in costs_by_label.items())]


def curve_of(name: str, runs: Sequence[Sequence[CheckpointSpan]], full_seconds: float | None = None) -> Curve:
    """Each run is its list of saves, and gives a point for its increments and one for its full saves.

    Without `full_seconds`, the time of a plain save is estimated from the chains' full saves, less their hashing.
    """
    points, estimates = [], []
    for saves in runs:
        increments, fulls = [save for save in saves if not save.full], [save for save in saves if save.full]
        for group in filter(None, (increments, fulls)):
            points.append((fmean(map(_stored_share, group)), fmean(map(_work_seconds, group))))
        estimates += [_work_seconds(save) - (save.hash_seconds or 0) for save in fulls]
    return Curve(name, points, full_seconds or fmean(estimates), bool(full_seconds))


def curves_of(sections: Sequence[CheckpointSection]) -> list[Curve]:
    """One for each method and chunk size, among runs that wrote checkpoints and are otherwise alike."""
    runs_by_name: dict[str, list[Sequence[CheckpointSpan]]] = {}
    full_seconds: list[float] = []
    for section in sections:
        if increments := section.incremental:
            name = f"{increments.method}, {format_size(increments.chunk_bytes)} chunks"
            runs_by_name.setdefault(name, []).append(section.saves)
        elif section.tiering:
            full_seconds += map(_work_seconds, section.saves)
        elif section.save:
            full_seconds += section.save.durations_seconds
    return [curve_of(name, runs, fmean(full_seconds) if full_seconds else None) for name, runs in runs_by_name.items()]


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


def _stored_share(save: CheckpointSpan) -> float:
    return (save.stored_bytes or 0) / (save.logical_bytes or 1)


def _work_seconds(save: CheckpointSpan) -> float:
    """Without the time for which it stood in line."""
    return (save.hash_seconds or 0) + (save.write_seconds or 0) + (save.drain_seconds or 0)
