"""Rank 0's record of the saves and loads, and the section, DLIO's keys, warnings and tables that are made from it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean, pstdev

from dlio_benchmark.config.schema import Settings
from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.measure.spanlog import Moments, SpanLog
from dlio_benchmark.measure.statscounter import Stopwatch, Tally
from dlio_benchmark.notices import Notice
from dlio_benchmark.results import figures
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.outcome import Outcome, local_stamp
from dlio_benchmark.results.schema.checkpointing import (
    PLAIN,
    CheckpointPhase,
    CheckpointSection,
    CheckpointSpan,
    PayloadRecipe,
    Totals,
)
from dlio_benchmark.results.strategies import CheckpointCost, cost_table
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.trust import symptoms
from dlio_benchmark.trust.levels import trust_table
from dlio_benchmark.trust.other_host import all_held
from dlio_benchmark.trust.rules import Evidence, judge
from dlio_benchmark.units import GIB, counted, format_rate, format_seconds, format_size, format_table
from dlio_benchmark.workloads.checkpoint.encoding import Encoding, encoding_of
from dlio_benchmark.workloads.checkpoint.manifests import Manifest
from dlio_benchmark.workloads.checkpoint.placement import Placement

_HEADINGS = ["", "count", "mean GiB/s", "aggregate GiB/s", "mean time", "p99 call", "peak RSS"]


class _PhaseRecord:
    def __init__(self, context: RunContext, phase_name: str, tuning: Tuning) -> None:
        self._most_listed = context.iterations(0).most_listed
        self._log: SpanLog[CheckpointSpan] = SpanLog(self._most_listed)
        self.epoch_stats: Json = {}  # as DLIO keeps them: by rank 0's own clock
        self._context, self._phase_name, self._tuning = context, phase_name, tuning
        self._rank0_rates = Moments()
        self._other_host: bool | None = None
        self._is_plain = context.settings.checkpoints_are_plain  # if not, logical and stored bytes are kept apart

    def add(
        self, label: str, span: CheckpointSpan, watch: Stopwatch, tally: Tally, other_host: bool | None = None
    ) -> None:
        """`other_host` is whether that proof held, if it was tried."""
        context = self._context
        self._other_host = all_held(self._other_host, other_host)
        self._log.add(tally, span)
        self._rank0_rates.add(rank0_rate := tally.size_bytes / GIB / watch.seconds)
        if self._log.count <= (self._most_listed or self._log.count):
            self.epoch_stats[f"{self._phase_name}_ckpt{self._log.count}"] = {
                "start": local_stamp(watch.started_epoch_seconds),
                "end": local_stamp(watch.started_epoch_seconds + watch.seconds),
                "duration": watch.seconds,
                "throughput": rank0_rate,
            }
        series = "checkpoint.write" if self._phase_name == "save" else "checkpoint.read"
        if not span.logical_bytes or span.bytes == span.logical_bytes:  # an increment's rate is no sign of a collapse
            context.recorder.note_rate(series, "GiB/s", span.gib_per_second, span.duration_seconds)
        if span.logical_bytes and span.blocked_seconds:
            effective_rate = span.logical_bytes / GIB / span.blocked_seconds
            context.recorder.note_rate("checkpoint.effective", "logical GiB/s", effective_rate, span.blocked_seconds)
        context.recorder.keep("checkpointing", self._phase_name, span)
        moved = f"{format_size(tally.size_bytes)} at " if span.logical_bytes else ""  # where it may vary
        context.say(
            f"{label}: {moved}{format_rate(tally.size_bytes / tally.seconds)} in "
            f"{format_seconds(tally.seconds)} (slowest: rank {span.slowest_rank} on {span.slowest_host})"
        )

    def _new_span(self, name: str, tally: Tally) -> CheckpointSpan:
        span = figures.transfer_span(CheckpointSpan, tally, self._context.cluster)
        span.name = name
        return span

    def _phase(self) -> CheckpointPhase:
        phase = figures.transfer_phase(CheckpointPhase, self._log, self._context.cluster, self._tuning)
        figures.add_timelines(self._log.records, self._log.listed)
        phase.checkpoints = self._log.records
        phase.rank0_rate_mean_gib_per_second = self._rank0_rates.mean
        return phase

    def _judge(self, phase: CheckpointPhase, evidence: Evidence) -> list[Notice]:
        """Set the phase's trust, and return the warnings that go with it."""
        return judge(phase, self._log.tallies, self._context.cluster, replace(evidence, other_host=self._other_host))


class SaveRecord(_PhaseRecord):
    def __init__(self, context: RunContext, tuning: Tuning) -> None:
        super().__init__(context, "save", tuning)

    def new_span(self, name: str, durable: Tally, written: Tally, logical_bytes: int, is_full: bool) -> CheckpointSpan:
        """`written` is the write that held training up, and `durable` lasts until the checkpoint folder has it."""
        span = self._new_span(name, durable)
        if self._is_plain:
            span.blocked_seconds = written.peaks.get("blocked_seconds") or None  # by an asynchronous engine
            return span
        span.full, span.logical_bytes = is_full, logical_bytes
        span.metadata_bytes = written.totals["metadata_bytes"]
        span.stored_bytes = written.size_bytes - span.metadata_bytes
        span.hash_seconds = written.peaks.get("hash_seconds", 0.0)
        span.write_seconds = written.seconds - span.hash_seconds
        span.blocked_seconds = written.seconds
        return span

    def phase(self, outcome: Outcome, keeps_data: bool, unsynced: str) -> CheckpointPhase:
        phase, is_reducible = self._phase(), self._context.recipe.is_reducible
        outcome.notices += self._judge(phase, Evidence("write", "write", keeps_data, is_reducible, unsynced))
        return phase


class LoadRecord(_PhaseRecord):
    def __init__(self, context: RunContext, tuning: Tuning) -> None:
        super().__init__(context, "load", tuning)

    def new_span(self, name: str, read: Tally, manifest: Manifest | None) -> CheckpointSpan:
        span = self._new_span(name, read)
        if self._context.settings.run.restores_replicas:
            span.distinct_bytes = sum(host.distinct_bytes for host in read.hosts.values())
        if manifest and not self._is_plain:
            span.logical_bytes, span.chain_length = manifest.plan.size_bytes, len(manifest.chain)
            span.ranks_from_scratch = read.totals["scratch_ranks"]
            if not span.ranks_from_scratch:
                span.source = "persistent"
            else:
                span.source = "mixed" if read.totals["persistent_ranks"] else "scratch"
        return span

    def phase(
        self, outcome: Outcome, manifests: list[Manifest | None], keeps_data: bool, verify: str, is_shifted: bool
    ) -> CheckpointPhase:
        phase, unchecked = self._phase(), "streaming.verify is none" if verify == "none" else ""
        if not all(manifests):
            verify, unchecked = "none", "the checkpoints have no manifest, as when DLIO wrote them"
        figures.add_read_evidence(phase, self._log.tallies, verify, is_shifted)
        is_reducible = any(manifest and manifest.recipe.is_reducible for manifest in manifests)
        unchecked = unchecked and f"The content that was read was not checked: {unchecked}."
        evidence = Evidence("read", "read", keeps_data, is_reducible, "", unchecked, _from_scratch(phase.spans))
        outcome.notices += self._judge(phase, evidence)
        return phase


def report_checkpoints(
    outcome: Outcome,
    settings: Settings,
    placement: Placement,
    manifest: Manifest | None,
    load: CheckpointPhase | None = None,
) -> CheckpointSection:
    """`manifest` is that of one of the checkpoints. They are described as they were written, perhaps by another job."""
    plan, encoding = placement.plan, encoding_of(manifest)
    section = _outline(settings, placement, encoding)
    section.payload = PayloadRecipe(**asdict(manifest.recipe)) if manifest else None
    section.save, section.load = placement.save_phase(outcome), load
    if not section.is_plain:
        section.totals = _totals_of(section)
    outcome.summary.checkpointing = section
    outcome.notices += encoding.add_figures(section) + placement.add_figures(section)
    # mlpstorage takes this size for what a checkpoint moves, so for increments it is not the logical one.
    spans = section.saves or section.loads
    outcome.metric["checkpoint_size_GB"] = (
        plan.size_bytes if section.restore else fmean(span.bytes for span in spans)
    ) / GIB
    rows, phases = [_HEADINGS], {}
    for name, label, phase in (("save", "write", section.save), ("load", "read", section.load)):
        if phase:
            outcome.metric |= _dlio_metrics(name, phase)
            outcome.notices += symptoms.transfer_symptoms(label, phase)
            rows.append([label, *_cells(phase)])
            phases[label] = phase
    outcome.tables.append(f"{plan.describe(encoding.footprint.has_model_files)}\n{format_table(rows)}")
    outcome.tables.append(trust_table(phases, placement.is_durable))
    if section.restore and load:
        outcome.tables.append(_restore_text(section.restore, load))
    if not section.is_plain:
        outcome.tables.append(_strategy_text(section))
    elif blocked := [save.blocked_seconds for save in section.saves if save.blocked_seconds]:
        outcome.tables.append(f"Training is blocked for {format_seconds(fmean(blocked))} of each write.")
    return section


def outline_checkpoints(context: RunContext, placement: Placement) -> None:
    context.recorder.outline("checkpointing", _outline(context.settings, placement, placement.encoding))


def _outline(settings: Settings, placement: Placement, encoding: Encoding) -> CheckpointSection:
    plan, run = placement.plan, settings.run
    reads = settings.checkpoint.num_checkpoints_read and not settings.workflow.train
    return CheckpointSection(
        model=plan.model.name,
        mode=plan.mode,
        subset=plan.subset,
        scale=plan.scale,
        size_bytes=plan.size_bytes,
        files=sum(encoding.footprint.files_by_rank(plan)),
        strategy=", ".join(filter(None, [encoding.name, placement.name])) or PLAIN,
        engine=placement.encoding.engine_name,
        restore=run.restore if reads and run.restores_replicas else None,
        restore_access=run.restore_access if reads and run.maps_files else None,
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


def _restore_text(restore: str, load: CheckpointPhase) -> str:
    count, what = load.count or len(load.spans), "A restart" if restore == "restart" else "Loading the model"
    text = f"{what} takes {format_seconds(load.mean_seconds)}, until the last rank is ready. The ranks read "
    text += format_size(fmean(span.bytes for span in load.spans))
    if load.witness and load.witness.bytes:
        return f"{text}, and {format_size(load.witness.bytes / count)} crossed from the storage."
    return (
        f"{text}, of which {format_size(fmean(span.distinct_bytes or span.bytes for span in load.spans))} had to cross."
    )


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


def dedup_ratio(saves: Sequence[CheckpointSpan]) -> float:
    return sum(save.logical_bytes or 0 for save in saves) / sum(save.bytes for save in saves)


def _from_scratch(loads: Sequence[CheckpointSpan]) -> str:
    count = sum(load.source in ("scratch", "mixed") for load in loads)
    return f"{count} of {counted(len(loads), 'read')} came from scratch, in whole or in part." if count else ""
