"""Result folders with chosen figures: ours, from the stored version 1 sample, and DLIO's, made from nothing."""

import json
from datetime import datetime, timedelta
from statistics import fmean

import yaml
from support import SAMPLES

GIB = 2**30
NOON = datetime(2026, 1, 5, 12)


def our_run(folder, write=None, read=None, at=0, seed="seed", section=None, **changes):
    """`write` and `read` are rates in GiB/s. The run starts `at` seconds after noon and lasts 100."""
    summary = json.loads((SAMPLES / "result-v1/summary.json").read_text())
    checkpointing = summary["checkpointing"]
    checkpointing |= {"size_bytes": 10 * GIB, "mode": "full", "payload": {"seed": seed}} | (section or {})
    for phase, rates in (("save", write), ("load", read)):
        if not rates:
            del checkpointing[phase]
            continue
        durations = [10 / rate for rate in rates]
        checkpointing[phase] |= {
            "durations_seconds": durations,
            "rate_mean_gib_per_second": fmean(rates),
            "aggregate_gib_per_second": 10 / fmean(durations),
        }
    for key, offset in (("started_utc", at), ("ended_utc", at + 100)):
        summary[key] = f"{(NOON + timedelta(seconds=offset)).isoformat()}+00:00"
    for key, value in changes.items():
        summary[key] = summary[key] | value if isinstance(value, dict) else value
    folder.mkdir(parents=True)
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def dlio_run(folder, phases, at=0, ranks_kept=1, checkpoint_folder="/ckpt"):
    """Ten checkpoints of 100 GiB in each phase, 5 s apart. Rank 0 takes 10 s for each, and rank 1 takes 20."""
    (folder / "dlio_config").mkdir(parents=True)
    metric, clock, stats = {"checkpoint_size_GB": 100.0}, NOON + timedelta(seconds=at), [{}, {}]
    for phase in ("save", "load"):
        rate, seconds = (10.0, 10.0) if phase in phases else (float("nan"), float("nan"))
        metric |= {
            f"{phase}_checkpoint_io_mean_GB_per_second": rate,
            f"{phase}_checkpoint_duration_mean_seconds": seconds,
        }
        for number in range(1, 11) if phase in phases else ():
            for rank, own in enumerate(stats):
                own[f"{phase}_ckpt{number}"] = {"start": clock.isoformat(), "duration": 10.0 * (rank + 1)}
            clock += timedelta(seconds=25)
    times = {"start": (NOON + timedelta(seconds=at)).isoformat(), "end": clock.isoformat()}
    hosts = {"num_accelerators": 2, "num_hosts": 2, "host_memory_GB": [512.0, 0.0], "host_cpu_count": [64, 0]}
    (folder / "summary.json").write_text(json.dumps({"metric": metric, **times, **hosts}))
    for rank in range(ranks_kept):
        (folder / f"{rank}_per_epoch_stats.json").write_text(json.dumps({"1": times | stats[rank]}))
    workload = {
        "model": {"name": "llama_70b"},
        "workflow": {"train": False, "checkpoint": True},
        "checkpoint": {"checkpoint_folder": checkpoint_folder, "time_between_checkpoints": 5},
        "storage": {"storage_options": {"secret_access_key": "hunter2"}},
    }
    (folder / "dlio_config/config.yaml").write_text(yaml.safe_dump({"workload": workload}))
    return folder
