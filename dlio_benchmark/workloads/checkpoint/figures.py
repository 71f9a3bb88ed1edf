"""The figures that a run with increments or tiers adds. Logical, stored and metadata bytes are kept apart."""

from collections.abc import Sequence
from statistics import fmean

from dlio_benchmark.measure.statscounter import Tally
from dlio_benchmark.results.schema.checkpointing import CheckpointSection, CheckpointSpan, Totals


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


def totals_of(section: CheckpointSection) -> Totals:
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
