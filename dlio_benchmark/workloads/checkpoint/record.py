"""Rank 0's record of one phase: all the checkpoints that were saved, or all that were loaded."""

from collections.abc import Sequence
from dataclasses import replace

from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.measure.spanlog import Moments, SpanLog
from dlio_benchmark.measure.statscounter import Stopwatch, Tally
from dlio_benchmark.notices import Notice
from dlio_benchmark.results import figures
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.outcome import local_stamp
from dlio_benchmark.results.schema.checkpointing import (
    CheckpointPhase,
    CheckpointSpan,
)
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.trust.other_host import all_held
from dlio_benchmark.trust.rules import Evidence, judge
from dlio_benchmark.units import GIB, format_rate, format_seconds, format_size


def add_save_cost(span: CheckpointSpan, written: Tally, logical_bytes: int, is_full: bool) -> None:
    """`written` is the write that held training up."""
    span.full, span.logical_bytes = is_full, logical_bytes
    span.metadata_bytes = written.totals["metadata_bytes"]
    span.stored_bytes = written.size_bytes - span.metadata_bytes
    span.hash_seconds = written.peaks.get("hash_seconds", 0.0)
    span.write_seconds = written.seconds - span.hash_seconds
    span.blocked_seconds = written.seconds


def add_restart_source(span: CheckpointSpan, read: Tally, logical_bytes: int, chain_length: int) -> None:
    span.logical_bytes, span.chain_length = logical_bytes, chain_length
    span.ranks_from_scratch = read.totals["scratch_ranks"]
    if not span.ranks_from_scratch:
        span.source = "persistent"
    else:
        span.source = "mixed" if read.totals["persistent_ranks"] else "scratch"


def dedup_ratio(saves: Sequence[CheckpointSpan]) -> float:
    return sum(save.logical_bytes or 0 for save in saves) / sum(save.bytes for save in saves)


class PhaseRecord:
    def __init__(self, context: RunContext, phase_name: str, tuning: Tuning) -> None:
        self._most_listed = context.laps(0).most_listed
        self._log: SpanLog[CheckpointSpan] = SpanLog(self._most_listed)
        self.epoch_stats: Json = {}  # as DLIO keeps them: by rank 0's own clock
        self._context, self._phase_name, self._tuning = context, phase_name, tuning
        self._rank0_rates = Moments()
        self._other_host: bool | None = None

    @property
    def tallies(self) -> list[Tally]:
        return self._log.tallies

    def new_span(self, name: str, tally: Tally) -> CheckpointSpan:
        span = figures.transfer_span(CheckpointSpan, tally, self._context.cluster)
        span.name = name
        return span

    def add(self, label: str, span: CheckpointSpan, watch: Stopwatch, tally: Tally) -> None:
        context = self._context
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

    def judge(self, phase: CheckpointPhase, evidence: Evidence) -> list[Notice]:
        """Set the phase's trust, and return the warnings that go with it."""
        return judge(phase, self.tallies, self._context.cluster, replace(evidence, other_host=self._other_host))

    def note_other_host(self, held: bool | None) -> None:
        self._other_host = all_held(self._other_host, held)

    def phase(self) -> CheckpointPhase:
        phase = figures.transfer_phase(CheckpointPhase, self._log, self._context.cluster, self._tuning)
        figures.add_timelines(self._log.records, self._log.listed)
        phase.checkpoints = self._log.records
        phase.rank0_rate_mean_gib_per_second = self._rank0_rates.mean
        return phase
