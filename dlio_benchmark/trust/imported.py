"""Trust and warnings for results that were made without a witness: other tools', and those of our first release."""

from dlio_benchmark.notices import Notice
from dlio_benchmark.results.schema.checkpointing import CheckpointSection
from dlio_benchmark.results.schema.phases import TransferSpan, Trust
from dlio_benchmark.results.schema.probes import BandwidthSection, MetadataSection
from dlio_benchmark.results.schema.section import Series
from dlio_benchmark.results.schema.summary import Summary
from dlio_benchmark.results.schema.training import TrainingSection
from dlio_benchmark.trust import symptoms
from dlio_benchmark.units import GIB, format_size


def imported_trust(series: Series, warnings: list[tuple[str, str]], stores_data: bool) -> Trust:
    """Only a warning that is about this very figure refutes it."""
    codes = {code for code, _ in warnings}
    reasons = [] if stores_data else ["discard"]
    if "cached_reads" in codes and _was_cached(series):
        reasons.append("cached_reads")
    if "fsync_off" in codes and _was_unsynced(series, [message for code, message in warnings if code == "fsync_off"]):
        reasons.append("fsync_off")
    if reasons:
        return Trust("refuted", sorted(reasons))
    return Trust("unproved", ["partial" if "partial" in codes else "unwitnessed"])


def imported_notices(summary: Summary, every: list[Series]) -> list[Notice]:
    """The warnings that a run of ours with the same figures would have had."""
    notices = [notice for series in every for notice in symptoms.rate_step(series.name, series.phase, _spans(series))]
    settings = summary.settings
    if settings.get("storage.storage_type") == "discard":
        notices.append(symptoms.DISCARDED)
    is_synced = settings.get("bandwidth.fsync") is not False or settings.get("bandwidth.direct")
    if summary.bandwidth and summary.bandwidth.write and not is_synced:
        notices.append(Notice("fsync_off", "The writes were not synced, so they may be only in memory."))
    looks_up = summary.metadata and any(name.endswith(("stat", "read")) for name in summary.metadata.operations)
    if looks_up and (summary.num_hosts == 1 or not settings.get("metadata.stride")):
        notices.append(symptoms.CACHED_METADATA)
    if section := summary.checkpointing:
        if section.subset:
            notices.append(Notice("subset", "Only the first ranks of a larger job ran."))
        notices += _small_data(summary, section)
    return notices


def _spans(series: Series) -> list[TransferSpan]:
    if series.unit != "GiB/s":
        return []
    pairs = zip(series.samples, series.durations_seconds, strict=True)
    return [TransferSpan(bytes=rate * GIB * seconds, duration_seconds=seconds) for rate, seconds in pairs]


def _small_data(summary: Summary, section: CheckpointSection) -> list[Notice]:
    phase, memory_bytes = section.save or section.load, (summary.environment.host_memory_gib or 0) * GIB
    count = (phase.count or len(phase.durations_seconds)) if phase else 0
    host_bytes = count * section.size_bytes / summary.num_hosts
    if host_bytes >= symptoms.CACHE_MARGIN * memory_bytes:
        return []
    data, memory = format_size(host_bytes), format_size(memory_bytes)
    return [Notice("small_data", f"A host's data is {data}, under 3 times its {memory} of RAM.")]


def _was_cached(series: Series) -> bool:
    if isinstance(series.section, TrainingSection):
        fractions = [epoch.cached_fraction for epoch in series.section.train.epochs]
    else:
        fractions = [series.phase.cached_fraction]
    return any((fraction or 0) > symptoms.CACHED_LIMIT for fraction in fractions)


def _was_unsynced(series: Series, messages: list[str]) -> bool:
    section = series.section
    if isinstance(section, MetadataSection):
        return series.operation == "file_create" and any(f"The {section.name} files" in text for text in messages)
    if isinstance(section, BandwidthSection):
        return series.operation == "write" and not section.fsync and section.io_mode != "direct"
    return isinstance(section, CheckpointSection) and series.operation != "read"
