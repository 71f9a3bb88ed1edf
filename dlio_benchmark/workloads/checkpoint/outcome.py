"""From the phases' figures to the `checkpointing` section, DLIO's keys, warnings and the printed tables."""

from dataclasses import asdict
from statistics import fmean
from typing import Any

from dlio_benchmark.results import figures, strategy, symptoms
from dlio_benchmark.results.summary import Outcome
from dlio_benchmark.runtime.job import Job
from dlio_benchmark.units import GIB, format_rate, format_seconds, format_size, format_table
from dlio_benchmark.workloads.checkpoint import figures as strategy_figures
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.plan import Plan

_LABELS = {"save": "write", "load": "read"}


def checkpoint_outcome(job: Job, plan: Plan, phases: dict[str, Any], manifest: Manifest | None) -> Outcome:
    incremental = manifest.link.settings if manifest and manifest.link else job.settings.incremental
    section = {
        "model": plan.model.name,
        "mode": plan.mode,
        "subset": plan.subset,
        "scale": plan.scale,
        "size_bytes": plan.size_bytes,
        "files": len(manifest.file_names()) if manifest and manifest.link else plan.file_count,
        "payload": asdict(manifest.recipe) if manifest else None,
        **strategy_figures.sections(phases, incremental, job.settings.tiering),
        **phases,
    }
    # mlpstorage takes this size for what a checkpoint moves, so for increments it is not the logical one.
    moved_bytes = fmean(span["bytes"] for span in next(iter(phases.values()))["checkpoints"])
    outcome = Outcome({"checkpointing": section}, {"checkpoint_size_GB": moved_bytes / GIB})
    outcome.notices += strategy_figures.notices(section)
    rows = [["", "count", "mean GiB/s", "aggregate GiB/s", "mean time", "p99 call", "peak RSS", ""]]
    for phase, found in phases.items():
        outcome.metric |= figures.checkpoint_metrics(phase, found)
        outcome.notices += symptoms.transfer_symptoms(_LABELS[phase], found, found["checkpoints"])
        rows.append(
            [
                _LABELS[phase],
                str(len(found["checkpoints"])),
                f"{found['rate_mean_gib_per_second']:.4g}",
                f"{found['aggregate_gib_per_second']:.4g}",
                format_seconds(fmean(found["durations_seconds"])),
                format_seconds(found["latency_seconds"]["p99"]),
                format_size(found["peak_rss_bytes"]),
                figures.evidence(found, job.settings.checkpoint.fsync),
            ]
        )
    outcome.tables.append(f"{plan.describe(incremental.is_on)}\n{format_table(rows)}")
    if job.settings.has_strategy:
        outcome.tables.append(_strategy_text(section))
    return outcome


def _strategy_text(section: dict[str, Any]) -> str:
    lines = [strategy.label_of(section), format_table(strategy.cost_table({"mean": strategy.means_of(section)}))]
    if (fraction := section.get("incremental", {}).get("break_even_change_fraction")) is not None:
        lines.append(
            f"By this run's estimate, increments stop paying when {fraction:.0%} of the chunks have new content."
        )
    if "drain_gib_per_second" in (tiering := section.get("tiering", {})):
        rate, backlog = format_rate(tiering["drain_gib_per_second"] * GIB), format_size(tiering["peak_backlog_bytes"])
        lines.append(f"The drain ran at {rate}. The largest backlog that a checkpoint met was {backlog}.")
    return "\n".join(lines)
