"""Results of DLIO 1 to 3, whose clock is rank 0's."""

import itertools
import re
import shlex
from datetime import datetime
from pathlib import Path
from statistics import fmean

from dlio_benchmark.config.legacy import modernised
from dlio_benchmark.config.load import flatten
from dlio_benchmark.config.secrets import redact_arguments, redact_settings
from dlio_benchmark.config.yamlfile import read_yaml
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.foreign import parsing, positive
from dlio_benchmark.results.jsonfile import Json, read_json
from dlio_benchmark.results.schema.checkpointing import CheckpointPhase, CheckpointSection
from dlio_benchmark.results.schema.summary import SCHEMA_VERSION, Environment, ResultWarning, Summary, Tool
from dlio_benchmark.results.schema.training import Epoch, Passes, TrainingSection
from dlio_benchmark.units import GIB

_CONFIG_FOLDERS = ("dlio_config", ".hydra", "configs")
_RANK0_TIMING = ResultWarning(
    "rank0_timing",
    "DLIO timed rank 0 alone, so slower ranks are not counted. Keep every rank's files for the true figure.",
)

_Spans = list[tuple[datetime, float]]  # the start and the duration of each of one rank's checkpoints


def recorded_settings(folder: Path) -> tuple[Json, str] | None:
    """The workload's keys and the command, from Hydra's record."""
    for name in _CONFIG_FOLDERS:
        if (path := folder / name / "config.yaml").is_file():
            with parsing(path):
                settings = flatten(redact_settings(modernised(read_yaml(path)["workload"])[0]))
            with parsing(path := path.with_name("overrides.yaml")):
                overrides = redact_arguments(read_yaml(path)) if path.is_file() else []
                return settings, shlex.join(["dlio_benchmark", *overrides])
    return None


def translate(folder: Path, document: Json) -> Summary:
    if not (recorded := recorded_settings(folder)):
        raise InputError("has no dlio_config/config.yaml beside it, so its workload is unknown.", str(folder))
    settings, command = recorded
    checkpointing = _checkpointing(folder, document, settings)
    phases = (checkpointing.save, checkpointing.load) if checkpointing else ()
    warnings = [_RANK0_TIMING] if any(phase and phase.timing == "rank0" for phase in phases) else []
    if "num_hosts" not in document:
        warnings.append(ResultWarning("hosts_unknown", "DLIO 1 does not count its hosts. Run it again to get that."))
    return Summary(
        schema_version=SCHEMA_VERSION,
        tool=Tool("DLIO", ""),
        command=command,
        start=document["start"],
        end=document["end"],
        num_accelerators=document["num_accelerators"],
        num_hosts=document.get("num_hosts", 1),
        metric=document["metric"],
        settings=settings,
        warnings=warnings,
        environment=_environment(document),
        training=_training(folder, document["metric"], settings),
        checkpointing=checkpointing,
    )


def _environment(document: Json) -> Environment:
    """DLIO's lists may pile several hosts into one slot and leave zeros, but their sums are right."""
    hosts = positive(document.get("num_hosts", 1))
    return Environment(
        cpu_model=document.get("host_cpuinfo", {}).get("model name"),
        host_memory_gib=round(sum(filter(None, document.get("host_memory_GB", []))) / hosts),
        host_cpu_count=round(sum(filter(None, document.get("host_cpu_count", []))) / hosts),
    )


def _training(folder: Path, metric: Json, settings: Json) -> TrainingSection | None:
    if not (rates := metric.get("train_throughput_samples_per_second")):
        return None
    percents = metric["train_au_percentage"]
    if not all(rates):
        raise InputError("DLIO reported a throughput of 0, as it does with too few steps. Use more files.", str(folder))
    epochs = [Epoch(samples_per_second=rate, au_percent=au) for rate, au in zip(rates, percents, strict=True)]
    return TrainingSection(model=str(settings.get("model.name", "default")), train=Passes(epochs=epochs))


def _checkpointing(folder: Path, document: Json, settings: Json) -> CheckpointSection | None:
    metric = document["metric"]
    names = [name for name in ("save", "load") if metric.get(f"{name}_checkpoint_io_mean_GB_per_second")]
    if not names or not metric.get("checkpoint_size_GB"):
        return None
    names_by_rank = (folder / f"{rank}_per_epoch_stats.json" for rank in range(document["num_accelerators"]))
    paths = list(itertools.takewhile(Path.is_file, names_by_rank))
    every_rank = len(paths) == document["num_accelerators"]
    by_rank = [_spans(path) for path in (paths if every_rank else paths[:1])]
    size_bytes = round(positive(metric["checkpoint_size_GB"]) * GIB)
    phases = {name: _phase(name, metric, settings, [spans[name] for spans in by_rank], every_rank) for name in names}
    subset = settings.get("checkpoint.mode") == "subset"
    return CheckpointSection(
        model=str(settings.get("model.name", "default")),
        mode="subset" if subset else "full",
        subset=subset,
        scale=1.0,
        size_bytes=size_bytes,
        save=phases.get("save"),
        load=phases.get("load"),
    )


def _spans(path: Path) -> dict[str, _Spans]:
    """One rank's, for each phase."""
    spans: dict[str, _Spans] = {"save": [], "load": []}
    with parsing(path):
        for epoch in read_json(path).values():
            for key, span in epoch.items():
                if match := re.fullmatch(r"(save|load)_ckpt\d+", key):
                    spans[match[1]].append((datetime.fromisoformat(span["start"]), positive(float(span["duration"]))))
    return {phase: sorted(found) for phase, found in spans.items()}


def _phase(name: str, metric: Json, settings: Json, by_rank: list[_Spans], every_rank: bool) -> CheckpointPhase:
    size_gib, published = metric["checkpoint_size_GB"], positive(metric[f"{name}_checkpoint_io_mean_GB_per_second"])
    rank0_spans = by_rank[0] if by_rank else []
    if every_rank and rank0_spans and all(len(spans) == len(rank0_spans) for spans in by_rank):
        durations = [max(seconds for _, seconds in spans) for spans in zip(*by_rank, strict=True)]
        return CheckpointPhase(
            timing="slowest_rank",
            durations_seconds=durations,
            rate_mean_gib_per_second=fmean(size_gib / seconds for seconds in durations),
            aggregate_gib_per_second=size_gib / fmean(durations),
            rank0_rate_mean_gib_per_second=published,
        )
    mean_seconds = positive(metric[f"{name}_checkpoint_duration_mean_seconds"])
    asked = settings.get("checkpoint.num_checkpoints_write" if name == "save" else "checkpoint.num_checkpoints_read")
    phase = CheckpointPhase(
        timing="slowest_rank" if settings.get("checkpoint.rank_sync") is True else "rank0",
        durations_seconds=[seconds for _, seconds in rank0_spans] or [mean_seconds],
        count=len(rank0_spans) or (asked and int(asked)),
        rate_mean_gib_per_second=published,
        aggregate_gib_per_second=size_gib / mean_seconds,
        rank0_rate_mean_gib_per_second=published,
    )
    if phase.timing == "rank0":
        seconds = _slowest_rank_estimate(rank0_spans, settings)
        phase.all_rank_estimate_gib_per_second = size_gib / seconds if seconds else None
    return phase


def _slowest_rank_estimate(rank0_spans: _Spans, settings: Json) -> float | None:
    """The slowest rank's mean seconds for a checkpoint.

    DLIO pauses and meets at a barrier before each checkpoint. So that is the time from one start to the next, less
    the pause, unless training lies between them.
    """
    pause = float(settings.get("checkpoint.time_between_checkpoints", -1))
    if pause < 0:
        pause = 1  # DLIO's default
    starts = [start for start, _ in rank0_spans]
    gaps = [(later - earlier).total_seconds() - pause for earlier, later in itertools.pairwise(starts)]
    if not gaps or min(gaps) <= 0 or settings.get("workflow.train", True):
        return None
    return fmean(gaps)
