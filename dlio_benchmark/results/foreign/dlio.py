"""Results of DLIO 2.0 and 3.0, whose clock is rank 0's."""

import itertools
import re
import shlex
from datetime import datetime
from pathlib import Path
from statistics import fmean

from dlio_benchmark.config.load import flatten
from dlio_benchmark.config.redact import redact
from dlio_benchmark.config.yamlfile import read_yaml
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.folder import SCHEMA_VERSION
from dlio_benchmark.results.jsonfile import Json, blaming, positive, read_json
from dlio_benchmark.units import GIB

_CONFIG_FOLDERS = ("dlio_config", ".hydra")


def recorded_settings(folder: Path) -> tuple[Json, str] | None:
    """The workload's keys and the command, from Hydra's record."""
    for name in _CONFIG_FOLDERS:
        if (path := folder / name / "config.yaml").is_file():
            with blaming(path):
                settings = redact(flatten(read_yaml(path)["workload"]))
            with blaming(path := path.with_name("overrides.yaml")):
                overrides = redact(read_yaml(path)) if path.is_file() else []
                return settings, shlex.join(["dlio_benchmark", *overrides])
    return None


def translate(folder: Path, summary: Json) -> Json:
    if not (recorded := recorded_settings(folder)):
        raise InputError("has no dlio_config/config.yaml beside it, so its workload is unknown.", str(folder))
    settings, command = recorded
    hosts = positive(summary["num_hosts"])
    translated = {key: summary[key] for key in ("start", "end", "num_accelerators", "num_hosts", "metric")} | {
        "schema_version": SCHEMA_VERSION,
        "tool": {"name": "DLIO", "version": ""},
        "command": command,
        "settings": settings,
        "warnings": [],
        "environment": {
            "cpu_model": summary.get("host_cpuinfo", {}).get("model name"),
            # Its lists may pile several hosts into one slot and leave zeros, but their sums are right.
            "host_memory_gib": round(sum(filter(None, summary.get("host_memory_GB", []))) / hosts),
            "host_cpu_count": round(sum(filter(None, summary.get("host_cpu_count", []))) / hosts),
        },
    }
    if rates := summary["metric"].get("train_throughput_samples_per_second"):
        percents = summary["metric"]["train_au_percentage"]
        if not all(rates):
            raise InputError(
                "DLIO reported a throughput of 0, as it does with too few steps. Use more files.", str(folder)
            )
        epochs = [{"samples_per_second": rate, "au_percent": au} for rate, au in zip(rates, percents, strict=True)]
        translated["training"] = {"model": settings.get("model.name", "default"), "train": {"epochs": epochs}}
    if section := _checkpointing(folder, summary, settings):
        translated["checkpointing"] = section
        if any(section[phase]["timing"] == "rank0" for phase in ("save", "load") if phase in section):
            message = (
                "DLIO timed rank 0 alone, so slower ranks are not counted. Keep every rank's files for the true figure."
            )
            translated["warnings"] = [{"code": "rank0_timing", "message": message}]
    return translated


def _checkpointing(folder: Path, summary: Json, settings: Json) -> Json | None:
    metric = summary["metric"]
    phases = [phase for phase in ("save", "load") if metric.get(f"{phase}_checkpoint_io_mean_GB_per_second")]
    if not phases or not metric.get("checkpoint_size_GB"):
        return None
    paths = [folder / f"{rank}_per_epoch_stats.json" for rank in range(min(summary["num_accelerators"], 10**6))]
    every_rank = all(path.is_file() for path in paths)
    by_rank = [_spans(path) for path in (paths if every_rank else paths[:1]) if path.is_file()]
    subset = settings.get("checkpoint.mode") == "subset"
    return {
        "model": settings.get("model.name", "default"),
        "mode": "subset" if subset else "full",
        "subset": subset,
        "scale": 1.0,
        "size_bytes": round(positive(metric["checkpoint_size_GB"]) * GIB),
        **{phase: _phase(phase, metric, settings, [spans[phase] for spans in by_rank], every_rank) for phase in phases},
    }


def _spans(path: Path) -> dict[str, list[tuple[datetime, float]]]:
    """For each phase, the start and duration of one rank's checkpoints."""
    spans: dict[str, list[tuple[datetime, float]]] = {"save": [], "load": []}
    with blaming(path):
        for epoch in read_json(path).values():
            for key, span in epoch.items():
                if match := re.fullmatch(r"(save|load)_ckpt\d+", key):
                    spans[match[1]].append((datetime.fromisoformat(span["start"]), positive(float(span["duration"]))))
    return {phase: sorted(found) for phase, found in spans.items()}


def _phase(
    phase: str, metric: Json, settings: Json, by_rank: list[list[tuple[datetime, float]]], every_rank: bool
) -> Json:
    size_gib, published = metric["checkpoint_size_GB"], positive(metric[f"{phase}_checkpoint_io_mean_GB_per_second"])
    own = by_rank[0] if by_rank else []
    if every_rank and own and all(len(spans) == len(own) for spans in by_rank):
        durations = [max(seconds for _, seconds in spans) for spans in zip(*by_rank, strict=True)]
        return {
            "timing": "slowest_rank",
            "durations_seconds": durations,
            "rate_mean_gib_per_second": fmean(size_gib / seconds for seconds in durations),
            "aggregate_gib_per_second": size_gib / fmean(durations),
            "rank0_rate_mean_gib_per_second": published,
        }
    mean_seconds = positive(metric[f"{phase}_checkpoint_duration_mean_seconds"])
    figures = {
        "timing": "slowest_rank" if settings.get("checkpoint.rank_sync") is True else "rank0",
        "durations_seconds": [seconds for _, seconds in own] or [mean_seconds],
        "count": len(own) or settings.get(f"checkpoint.num_checkpoints_{'write' if phase == 'save' else 'read'}"),
        "rate_mean_gib_per_second": published,
        "aggregate_gib_per_second": size_gib / mean_seconds,
        "rank0_rate_mean_gib_per_second": published,
    }
    if figures["timing"] == "rank0":
        # DLIO pauses and meets at a barrier before each checkpoint, so from one start to the next, less the
        # pause, is the slowest rank's time.
        pause = float(settings.get("checkpoint.time_between_checkpoints", -1))
        gaps = [(b - a).total_seconds() - (1 if pause < 0 else pause) for (a, _), (b, _) in itertools.pairwise(own)]
        usable = gaps and min(gaps) > 0 and not settings.get("workflow.train", True)
        figures["all_rank_estimate_gib_per_second"] = size_gib / fmean(gaps) if usable else None
    return figures
