"""The figures of incremental and tiered checkpoints. Logical, stored and metadata bytes are kept apart."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean

from dlio_benchmark.config.strategy import IncrementalSettings, TieringSettings
from dlio_benchmark.measure.statscounter import Tally
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.payoff import curve_of
from dlio_benchmark.results.strategy import PLAIN
from dlio_benchmark.units import GIB, counted, format_seconds


@dataclass(frozen=True)
class Delay:
    """How long a checkpoint took to reach scratch, and what it met on the way."""

    blocked_seconds: float
    wait_seconds: float  # before the write could start
    drain_wait_seconds: float  # the part of that spent waiting for the drain
    backlog_checkpoints: int
    backlog_bytes: int


def save_figures(written: Tally, logical_bytes: int, is_full: bool) -> Json:
    metadata_bytes, hash_seconds = written.totals["metadata_bytes"], written.peaks.get("hash_seconds", 0.0)
    return {
        "full": is_full,
        "logical_bytes": logical_bytes,
        "stored_bytes": written.size_bytes - metadata_bytes,
        "metadata_bytes": metadata_bytes,
        "hash_seconds": hash_seconds,
        "write_seconds": written.seconds - hash_seconds,
        "blocked_seconds": written.seconds,
    }


def drain_figures(copied: Tally, durable: Tally, delay: Delay, mode: str) -> Json:
    blocked_seconds = durable.seconds if mode == "sync" else delay.blocked_seconds
    return asdict(delay) | {"blocked_seconds": blocked_seconds, "drain_seconds": copied.seconds}


def load_figures(read: Tally, logical_bytes: int, chain_length: int) -> Json:
    tiers = [tier for tier in ("scratch", "persistent") if read.totals[f"{tier}_ranks"]]
    return {
        "logical_bytes": logical_bytes,
        "chain_length": chain_length,
        "source": tiers[0] if len(tiers) == 1 else "mixed",
        "ranks_from_scratch": read.totals["scratch_ranks"],
    }


def name_of(method: str, tiering: TieringSettings) -> str:
    parts = [f"incremental {method}"] * (method != "full") + [f"tiered {tiering.mode}"] * tiering.is_on
    return ", ".join(parts) or PLAIN


def sections(phases: Json, incremental: IncrementalSettings, tiering: TieringSettings) -> Json:
    """What a strategy adds to `checkpointing`. `incremental` is as the checkpoints were written."""
    saves, loads = _spans(phases)
    added: Json = {"strategy": name_of(incremental.method, tiering)}
    if incremental.is_on or tiering.is_on:
        added["totals"] = _save_totals(saves) if saves else {}
        added["totals"] |= {"restart_mean_seconds": _mean(loads, "duration")} if loads else {}
    if incremental.is_on:
        added["incremental"] = {
            "method": incremental.method,
            "chunk_bytes": incremental.chunk_size,
            "pattern": incremental.pattern,
            "change_fraction": incremental.changed_share,
            "full_every": incremental.full_every,
        } | (_increment_figures(saves) if saves else {})
    if tiering.is_on:
        added["tiering"] = {"mode": tiering.mode, "scratch_versions": tiering.scratch_versions}
        added["tiering"] |= _tier_figures(saves) if saves else {}
        if sources := sorted({load["source"] for load in loads}):
            added["tiering"]["restart_mean_seconds"] = {
                source: _mean([load for load in loads if load["source"] == source], "duration") for source in sources
            }
    return added


def notices(section: Json) -> Iterator[Notice]:
    if "incremental" in section:
        yield Notice("incremental", "The rates are of the bytes really moved, over a time that includes other work.")
    if "tiering" not in section:
        return
    saves, loads = _spans(section)
    if saves:
        yield Notice("tiered", "The write rate counts the time in scratch, and any wait, as well as the drain.")
    if held := [save["drain_wait_seconds"] for save in saves if save["drain_wait_seconds"]]:
        waited = f"{counted(len(held), 'checkpoint')} waited {format_seconds(sum(held))} in all for room in scratch"
        yield Notice("drain_behind", f"The drain could not keep up: {waited}.")
    if local := sum(load["source"] != "persistent" for load in loads):
        yield Notice(
            "scratch_reads", f"{local} of {counted(len(loads), 'read')} came from scratch, in whole or in part."
        )


def _spans(phases: Json) -> list[list[Json]]:
    return [phases.get(phase, {}).get("checkpoints", []) for phase in ("save", "load")]


def _mean(spans: Sequence[Json], name: str) -> float:
    return fmean(span[f"{name}_seconds"] for span in spans)


def _dedup_ratio(saves: Sequence[Json]) -> float:
    return float(sum(save["logical_bytes"] for save in saves) / sum(save["bytes"] for save in saves))


def _save_totals(saves: Sequence[Json]) -> Json:
    return {
        **{name: sum(save[name] for save in saves) for name in ("logical_bytes", "stored_bytes", "metadata_bytes")},
        "dedup_ratio": _dedup_ratio(saves),
        **{f"{name}_mean_seconds": _mean(saves, name) for name in ("hash", "write", "blocked")},
        "durable_mean_seconds": _mean(saves, "duration"),
    }


def _increment_figures(saves: Sequence[Json]) -> Json:
    increments = [save for save in saves if not save["full"]]
    return {
        "increment_dedup_ratio": _dedup_ratio(increments) if increments else None,
        "break_even_change_fraction": curve_of("", [saves]).break_even,
    }


def _tier_figures(saves: Sequence[Json]) -> Json:
    drained_bytes, drain_seconds = (sum(save[name] for save in saves) for name in ("bytes", "drain_seconds"))
    return {
        "drain_gib_per_second": drained_bytes / GIB / drain_seconds,
        "drain_wait_seconds": sum(save["drain_wait_seconds"] for save in saves),
        **{f"peak_{name}": max(save[name] for save in saves) for name in ("backlog_checkpoints", "backlog_bytes")},
    }
