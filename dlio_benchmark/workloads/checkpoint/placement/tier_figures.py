"""The figures and warnings of checkpoints that went through scratch."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from dlio_benchmark.config.strategy import TieringSettings
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.schema.checkpointing import CheckpointSection, CheckpointSpan, TieringFigures
from dlio_benchmark.units import GIB, counted, format_seconds


def tiering_figures(settings: TieringSettings, section: CheckpointSection) -> TieringFigures:
    figures = TieringFigures(mode=settings.mode, scratch_versions=settings.scratch_versions)
    if saves := section.saves:
        drain_seconds = sum(save.drain_seconds or 0 for save in saves)
        figures.drain_gib_per_second = sum(save.bytes for save in saves) / GIB / drain_seconds
        figures.drain_wait_seconds = sum(save.drain_wait_seconds or 0.0 for save in saves)
        figures.peak_backlog_checkpoints = max(save.backlog_checkpoints or 0 for save in saves)
        figures.peak_backlog_bytes = max(save.backlog_bytes or 0 for save in saves)
    if loads := section.loads:
        figures.restart_mean_seconds = {
            source: fmean(load.duration_seconds for load in loads if load.source == source)
            for source in sorted({load.source for load in loads if load.source})
        }
    return figures


def tiering_notices(section: CheckpointSection) -> Iterator[Notice]:
    if section.saves:
        yield Notice("tiered", "The write rate counts the time in scratch, and any wait, as well as the drain.")
    if waits := [save.drain_wait_seconds for save in section.saves if save.drain_wait_seconds]:
        waited = f"{counted(len(waits), 'checkpoint')} waited {format_seconds(sum(waits))} in all for room in scratch"
        yield Notice("drain_behind", f"The drain could not keep up: {waited}.")


def scratch_reads(loads: Sequence[CheckpointSpan]) -> Iterator[Notice]:
    if from_scratch := sum(load.source in ("scratch", "mixed") for load in loads):
        reads = counted(len(loads), "read")
        yield Notice("scratch_reads", f"{from_scratch} of {reads} came from scratch, in whole or in part.")
