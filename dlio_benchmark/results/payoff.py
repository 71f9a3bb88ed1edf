"""The change fraction at which an increment costs as much as a full save.

An increment costs a scan, plus a write that grows with what is stored: a line through the measured points.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, linear_regression

from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.units import format_size

_LEAST_SPREAD = 0.2  # points closer together than this give no slope worth having


@dataclass(frozen=True)
class Curve:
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


def curve_of(name: str, runs: Sequence[Sequence[Json]], full_seconds: float | None = None) -> Curve:
    """Each run is its list of saves. Without a measured full save, the chains' own, less their hashing, stand in."""
    kinds = [[save for save in saves if save["full"] is full] for saves in runs for full in (False, True)]
    points = [
        (fmean(save["stored_bytes"] / save["logical_bytes"] for save in kind), fmean(map(_work_seconds, kind)))
        for kind in filter(None, kinds)
    ]
    estimate = fmean(_work_seconds(save) - save["hash_seconds"] for saves in runs for save in saves if save["full"])
    return Curve(name, points, full_seconds or estimate, bool(full_seconds))


def curves_of(sections: Sequence[Json]) -> list[Curve]:
    """One for each method and chunk size among `checkpointing` sections that are otherwise alike."""
    by_name: dict[str, list[list[Json]]] = {}
    full: list[float] = []
    for section in sections:
        if found := section.get("incremental"):
            name = f"{found['method']}, {format_size(found['chunk_bytes'])} chunks"
            by_name.setdefault(name, []).append(section["save"]["checkpoints"])
        elif "tiering" in section:
            full += map(_work_seconds, section["save"]["checkpoints"])
        else:
            full += section["save"]["durations_seconds"]
    return [curve_of(name, runs, fmean(full) if full else None) for name, runs in by_name.items()]


def _work_seconds(save: Json) -> float:
    """Without the time for which it stood in line."""
    return float(save["hash_seconds"] + save["write_seconds"] + save.get("drain_seconds", 0.0))
