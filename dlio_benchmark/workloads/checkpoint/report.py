"""From the phases to the `checkpointing` section, DLIO's keys, the warnings and the printed tables."""

from dataclasses import asdict
from statistics import fmean, pstdev

from dlio_benchmark.results.outcome import Outcome
from dlio_benchmark.results.schema.checkpointing import PLAIN, CheckpointPhase, CheckpointSection, PayloadRecipe, Totals
from dlio_benchmark.results.strategies import CheckpointCost, cost_table
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.trust import symptoms
from dlio_benchmark.trust.levels import trust_table
from dlio_benchmark.units import GIB, format_rate, format_seconds, format_size, format_table
from dlio_benchmark.workloads.checkpoint.encoding import Encoding, encoding_of
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.placement import Placement
from dlio_benchmark.workloads.checkpoint.record import dedup_ratio

_HEADINGS = ["", "count", "mean GiB/s", "aggregate GiB/s", "mean time", "p99 call", "peak RSS"]


def report_checkpoints(
    outcome: Outcome, placement: Placement, manifest: Manifest | None, load: CheckpointPhase | None = None
) -> CheckpointSection:
    """`manifest` is that of one of the checkpoints. They are described as they were written, perhaps by another job."""
    plan, encoding = placement.plan, encoding_of(manifest)
    section = _outline(placement, encoding)
    section.payload = PayloadRecipe(**asdict(manifest.recipe)) if manifest else None
    section.save, section.load = placement.save_phase(outcome), load
    if not section.is_plain:
        section.totals = _totals_of(section)
    outcome.summary.checkpointing = section
    outcome.notices += encoding.add_figures(section) + placement.add_figures(section)
    # mlpstorage takes this size for what a checkpoint moves, so for increments it is not the logical one.
    outcome.metric["checkpoint_size_GB"] = fmean(span.bytes for span in section.saves or section.loads) / GIB
    rows, phases = [_HEADINGS], {}
    for name, label, phase in (("save", "write", section.save), ("load", "read", section.load)):
        if phase:
            outcome.metric |= _dlio_metrics(name, phase)
            outcome.notices += symptoms.transfer_symptoms(label, phase)
            rows.append([label, *_cells(phase)])
            phases[label] = phase
    outcome.tables.append(f"{plan.describe(encoding.footprint.has_model_files)}\n{format_table(rows)}")
    outcome.tables.append(trust_table(phases, placement.is_durable))
    if not section.is_plain:
        outcome.tables.append(_strategy_text(section))
    elif blocked := [save.blocked_seconds for save in section.saves if save.blocked_seconds]:
        outcome.tables.append(f"Training is blocked for {format_seconds(fmean(blocked))} of each write.")
    return section


def outline_checkpoints(context: RunContext, placement: Placement) -> None:
    context.recorder.outline("checkpointing", _outline(placement, placement.encoding))


def _outline(placement: Placement, encoding: Encoding) -> CheckpointSection:
    plan = placement.plan
    return CheckpointSection(
        model=plan.model.name,
        mode=plan.mode,
        subset=plan.subset,
        scale=plan.scale,
        size_bytes=plan.size_bytes,
        files=sum(encoding.footprint.files_by_rank(plan)),
        strategy=", ".join(filter(None, [encoding.name, placement.name])) or PLAIN,
        engine=placement.encoding.engine_name,
    )


def _dlio_metrics(name: str, phase: CheckpointPhase) -> dict[str, float | None]:
    """DLIO's GB is GiB. Only plain numbers may go into `metric`: mlpstorage averages lists."""
    return {
        f"{name}_checkpoint_io_mean_GB_per_second": phase.rate_mean_gib_per_second,
        f"{name}_checkpoint_io_stdev_GB_per_second": phase.rate_stdev_gib_per_second,
        f"{name}_checkpoint_io_aggregate_GB_per_second": phase.aggregate_gib_per_second,
        f"{name}_checkpoint_duration_mean_seconds": phase.mean_seconds,
        f"{name}_checkpoint_duration_stdev_seconds": pstdev(phase.durations_seconds),
    }


def _cells(phase: CheckpointPhase) -> list[str]:
    assert phase.latency_seconds and phase.peak_rss_bytes
    return [
        f"{phase.count or len(phase.spans):,}",
        f"{phase.rate_mean_gib_per_second:.4g}",
        f"{phase.aggregate_gib_per_second:.4g}",
        format_seconds(phase.mean_seconds),
        format_seconds(phase.latency_seconds.p99),
        format_size(phase.peak_rss_bytes),
    ]


def _strategy_text(section: CheckpointSection) -> str:
    cost = CheckpointCost()
    cost.update(section)
    lines = [section.label, format_table(cost_table({"mean": cost}))]
    if section.incremental and isinstance(share := section.incremental.break_even_change_fraction, float):
        lines.append(f"By this run's estimate, increments stop paying when {share:.0%} of the chunks have new content.")
    if (tiering := section.tiering) and tiering.drain_gib_per_second:
        rate, backlog = format_rate(tiering.drain_gib_per_second * GIB), format_size(tiering.peak_backlog_bytes or 0)
        lines.append(f"The drain ran at {rate}. The largest backlog that a checkpoint met was {backlog}.")
    return "\n".join(lines)


def _totals_of(section: CheckpointSection) -> Totals:
    totals = Totals()
    if saves := section.saves:
        totals.logical_bytes = sum(save.logical_bytes or 0 for save in saves)
        totals.stored_bytes = sum(save.stored_bytes or 0 for save in saves)
        totals.metadata_bytes = sum(save.metadata_bytes or 0 for save in saves)
        totals.dedup_ratio = dedup_ratio(saves)
        totals.hash_mean_seconds = fmean(save.hash_seconds or 0 for save in saves)
        totals.write_mean_seconds = fmean(save.write_seconds or 0 for save in saves)
        totals.blocked_mean_seconds = fmean(save.blocked_seconds or 0 for save in saves)
        totals.durable_mean_seconds = fmean(save.duration_seconds for save in saves)
    if section.load:
        totals.restart_mean_seconds = section.load.mean_seconds
    return totals
