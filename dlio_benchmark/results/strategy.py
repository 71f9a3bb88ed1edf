"""The figures of incremental and tiered checkpoints. Logical, stored and metadata bytes are kept apart."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean

from dlio_benchmark.config.strategy import IncrementalSettings, TieringSettings
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.payoff import curve_of
from dlio_benchmark.statscounter import Tally
from dlio_benchmark.units import GIB, counted, format_seconds, format_size

PLAIN = "full"


@dataclass(frozen=True)
class Delay:
    """What a checkpoint met before it could be written to scratch."""

    wait_seconds: float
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


def drain_figures(written: Tally, copied: Tally, durable: Tally, delay: Delay, mode: str) -> Json:
    blocked_seconds = durable.seconds if mode == "sync" else delay.wait_seconds + written.seconds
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


def label_of(section: Json) -> str:
    """A `checkpointing` section's strategy, with the settings that decide what it stores."""
    name = str(section.get("strategy", PLAIN))
    if not (found := section.get("incremental")):
        return name
    changes = f"{100 * found['change_fraction']:g}% {found['pattern']}, full every {found['full_every']}"
    return f"{name} ({format_size(found['chunk_bytes'])} chunks, {changes})"


def means_of(section: Json) -> Json:
    """For one checkpoint of any `checkpointing` section, a plain one too."""
    saves, loads = (section.get(phase, {}).get("durations_seconds") for phase in ("save", "load"))
    means: Json = {"logical_bytes": section["size_bytes"]} | ({"restart_seconds": fmean(loads)} if loads else {})
    if saves and (totals := section.get("totals")):
        means |= {name: totals[name] / len(saves) for name in ("stored_bytes", "metadata_bytes")}
        means |= {f"{name}_seconds": totals[f"{name}_mean_seconds"] for name in ("hash", "write", "blocked", "durable")}
    elif saves:
        means |= {"stored_bytes": section["size_bytes"], "metadata_bytes": 0}
        means |= {f"{name}_seconds": fmean(saves) for name in ("write", "blocked", "durable")}
    return means


def cost_table(means_by_label: dict[str, Json]) -> list[list[str]]:
    rows = [
        ["", "logical", "stored", "metadata", "dedup ratio", "hash", "write", "blocked", "until durable", "restart"]
    ]
    for label, means in means_by_label.items():
        sizes = [means.get(f"{name}_bytes") for name in ("logical", "stored", "metadata")]
        times = [means.get(f"{name}_seconds") for name in ("hash", "write", "blocked", "durable", "restart")]
        moved_bytes = means.get("stored_bytes", 0) + means.get("metadata_bytes", 0)
        rows.append(
            [
                label,
                *("-" if size is None else format_size(size) for size in sizes),
                f"{means['logical_bytes'] / moved_bytes:.3g}" if moved_bytes else "-",
                *(format_seconds(seconds) if seconds else "-" for seconds in times),
            ]
        )
    return rows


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
