"""Rank 0's record of the checkpoints that were saved, and of those that were loaded. No other rank imports it."""

from collections.abc import Sequence
from dataclasses import replace

from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.measure.spanlog import Moments, SpanLog
from dlio_benchmark.measure.statscounter import Stopwatch, Tally
from dlio_benchmark.notices import Notice
from dlio_benchmark.results import figures
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.outcome import Outcome, local_stamp
from dlio_benchmark.results.schema.checkpointing import (
    CheckpointPhase,
    CheckpointSpan,
)
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.trust.other_host import all_held
from dlio_benchmark.trust.rules import Evidence, judge
from dlio_benchmark.units import GIB, counted, format_rate, format_seconds, format_size
from dlio_benchmark.workloads.checkpoint.manifests import Manifest


def dedup_ratio(saves: Sequence[CheckpointSpan]) -> float:
    return sum(save.logical_bytes or 0 for save in saves) / sum(save.bytes for save in saves)


class _PhaseRecord:
    def __init__(self, context: RunContext, phase_name: str, tuning: Tuning) -> None:
        self._most_listed = context.laps(0).most_listed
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


def _from_scratch(loads: Sequence[CheckpointSpan]) -> str:
    count = sum(load.source in ("scratch", "mixed") for load in loads)
    return f"{count} of {counted(len(loads), 'read')} came from scratch, in whole or in part." if count else ""
