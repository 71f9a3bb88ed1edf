"""MLPerf's figures for each checkpoint benchmark in a tree: a combined run, or a write paired with its read."""

import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from dlio_benchmark.errors import InputError
from dlio_benchmark.results.jsonfile import Json, blaming, positive
from dlio_benchmark.results.run import Run
from dlio_benchmark.results.strategy import PLAIN, label_of
from dlio_benchmark.workloads.checkpoint.rules import RULE_COUNT, Rule

MAX_GAP_SECONDS = 30


@dataclass(frozen=True)
class _Half:
    """A checkpoint run, with what decides whether another run is its other half."""

    run: Run
    system: Path
    identity: tuple[object, ...]
    seed: str | None
    write: Json | None
    read: Json | None


def score(runs: list[Run]) -> tuple[list[Json], list[str]]:
    """The rows, and the runs that were skipped. `runs` come oldest first."""
    rows: list[Json] = []
    skipped: list[str] = []
    waiting: dict[object, _Half] = {}  # the newest write-only run, by its seed or else by its place
    for run in runs:
        try:
            with blaming(run.source):
                if "training" in run.summary:
                    rows.append(_training_row(run))
                    continue
                half = _half(run)
        except InputError as error:
            skipped.append(str(error))
            continue
        key = (half.seed or half.system, half.identity)
        earlier = waiting.pop(key, None)
        if half.write and earlier:
            skipped.append(_unpaired(earlier))
        if half.write and not half.read:
            waiting[key] = half
        elif writer := half if half.write else earlier:
            rows.append(_row(writer, half))
        else:
            skipped.append(_unpaired(half))
    skipped += map(_unpaired, waiting.values())
    return sorted(rows, key=lambda row: (row["system"], row["model"], row["mode"], row["start"])), skipped


def system_folder(run: Run) -> Path:
    """SYSTEM in mlpstorage's SYSTEM/checkpointing/MODEL/STAMP; elsewhere, the folder that holds the run."""
    parents = Path(os.path.abspath(run.path)).parents
    for parent in list(parents)[:3]:
        if parent.name in ("checkpointing", "training"):
            return parent.parent
    return parents[1] if parents[0].name == run.settings.get("model.name") else parents[0]


def _half(run: Run) -> _Half:
    if "checkpointing" not in run.summary:
        raise InputError("MLPerf has no score for this workload. See dlio report.", str(run.path))
    section = run.summary["checkpointing"]
    folder = run.environment.get("storage.location") or run.settings.get("checkpoint.checkpoint_folder", "")
    seed = (section.get("payload") or {}).get("seed")
    # A seed names the very checkpoints, wherever another host mounts them.
    identity = (
        str(section["model"]),
        str(section["mode"]),
        section["size_bytes"],
        run.ranks,
        seed or os.path.normpath(folder),
    )
    write, read = (_phase(section.get(phase)) for phase in ("save", "load"))
    return _Half(run, system_folder(run), identity, seed and str(seed), write, read)


def _phase(figures: Json | None) -> Json | None:
    if not figures:
        return None
    mean, aggregate = (positive(figures[f"{name}_gib_per_second"]) for name in ("rate_mean", "aggregate"))
    optional = ("rank0_rate_mean_gib_per_second", "all_rank_estimate_gib_per_second")
    return {
        "count": int(figures.get("count") or len(figures["durations_seconds"])),
        "rate_mean_gib_per_second": mean,
        "aggregate_gib_per_second": aggregate,
        "gap_percent": 100 * (mean / aggregate - 1),
        "duration_mean_seconds": fmean(figures["durations_seconds"]),
        "timing": str(figures.get("timing", "slowest_rank")),
        **{name: figures[name] and positive(figures[name]) for name in optional if name in figures},
    }


def _unpaired(half: _Half) -> str:
    own, other = ("write", "later read") if half.write else ("read", "earlier write")
    return f"{half.run.path}: a {own}-only run, unpaired: no {other} has the same system, model, size and folder."


def _row(writer: _Half, reader: _Half) -> Json:
    assert writer.write and reader.read
    runs = [writer.run] if writer is reader else [writer.run, reader.run]
    section = writer.run.summary["checkpointing"]
    counts = writer.write["count"], reader.read["count"]
    rules = [
        Rule(
            "4.7.1",
            counts == (RULE_COUNT, RULE_COUNT),
            f"10 writes and 10 reads are required; found {counts[0]} and {counts[1]}.",
        )
    ]
    gap_seconds = None if writer is reader else (reader.run.started - writer.run.ended).total_seconds()
    if gap_seconds is None:
        rules.append(Rule("2.1.23", True, "One or two runs are allowed; this is one."))
    else:
        skew = " The hosts' clocks or time zones disagree." if gap_seconds < 0 else ""
        message = f"At most {MAX_GAP_SECONDS} s may pass between the two runs; found {gap_seconds:.1f} s.{skew}"
        rules += [
            Rule("2.1.23", True, "One or two runs are allowed; this is two."),
            Rule("4.7.1", None if skew else gap_seconds <= MAX_GAP_SECONDS, message),
        ]
    # A mode that is not MLPerf's keeps the row out of MLPerf's columns.
    other = next((found for run in runs if label_of(found := run.summary["checkpointing"]) != PLAIN), None)
    if other:
        rules.append(Rule("4.6.3", False, f"MLPerf times full, synchronous checkpoints; these are {label_of(other)}."))
    return {
        **_identity(runs, section["model"], other["strategy"] if other else section["mode"]),
        "size_bytes": section["size_bytes"],
        "write": writer.write,
        "read": reader.read,
        "gap_seconds": gap_seconds,
        "rules": [asdict(rule) for rule in rules],
    }


def _identity(runs: list[Run], model: object, mode: object) -> Json:
    return {
        "system": system_folder(runs[0]).name,
        "model": re.sub(r"^llama3?[_-](8b|70b|405b|1t)$", r"llama3-\1", str(model)),
        "mode": str(mode) if all(series.workload["stores_data"] for series in runs[0].series.values()) else "discard",
        "tool": runs[0].tool,
        "start": runs[0].when,
        "ranks": runs[0].ranks,
        "hosts": runs[0].hosts,
        "warnings": sorted({code for run in runs for code, _ in run.warnings}),
        "runs": [str(run.path) for run in runs],
    }


def _training_row(run: Run) -> Json:
    """MLPerf's training bandwidth is samples a second times their nominal size."""
    metric, au, measured = run.summary["metric"], run.series.get("training.au"), run.series.get("training.read")
    least = 100 * float(run.settings.get("metric.au", 0.9))
    found = f"{au.mean:.2f}%" if au else "none"
    rule = Rule(
        "3.3.2", bool(au and au.mean >= least), f"Accelerator utilisation must reach {least:g}%; found {found}."
    )
    return {
        **_identity([run], run.summary["training"]["model"], "training"),
        "write": None,
        "read": {
            "rate_mean_gib_per_second": positive(metric["train_io_mean_MB_per_second"]) / 1024,
            "aggregate_gib_per_second": measured and measured.aggregate,
            "timing": "slowest_rank",
        },
        "au_percent": au and au.mean,
        "samples_per_second": run.series["training.samples"].mean,
        "rules": [asdict(rule)],
    }
