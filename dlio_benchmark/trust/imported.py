"""Trust and warnings for results that were made without a witness: other tools', and those of our first release.

Such a figure is never proved. It is `unwitnessed`, unless its own output shows it to be cached or unsynced.
"""

from collections.abc import Collection

from dlio_benchmark.config.back_ends import recorded_back_end
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.schema.checkpointing import CheckpointSection
from dlio_benchmark.results.schema.phases import Series, TransferSpan, Trust
from dlio_benchmark.results.schema.probes import BandwidthSection, MetadataSection
from dlio_benchmark.results.schema.summary import Summary
from dlio_benchmark.results.schema.training import TrainingSection
from dlio_benchmark.trust import symptoms
from dlio_benchmark.units import GIB, format_size

_STRIDES = {"stat": 1, "list": 1, "read": 2}  # how many of them mdtest moves on from an item's maker, to look it up
_UNSYNCED = Notice("fsync_off", "The writes were not synced, so they may be only in memory.")
_READ_BY_WRITER = Notice(
    "cached_reads",
    "IOR read its files on the hosts that had just written them, with no O_DIRECT, so its reads were probably cached.",
    "Add -C on two or more hosts, or --posix.odirect.",
)
_FITS_IN_MEMORY = Notice(
    "cached_reads",
    "DLIO's checkpoints fit in the memory of the hosts that wrote and read them, so its reads were probably cached.",
    "Use more data than the hosts' memory holds, or run it again with this tool.",
)


def imported_trust(summary: Summary, series: Series, codes: Collection[str]) -> Trust:
    """`codes` are those of the run's warnings. Only one that is about this very figure counts against it."""
    is_metadata = isinstance(series.section, MetadataSection)
    is_unsynced = "fsync_off" in codes and _is_unsynced(summary, series)
    refutations = {
        "cached_reads": "cached_reads" in codes and _was_found_in_cache(series),
        "discard": "discard" in codes,
        "fsync_off": is_unsynced and not is_metadata,
    }
    doubts = {
        "cached_metadata": "cached_metadata" in codes and _may_be_makers_lookup(summary, series),
        "cached_reads": series.operation == "read"
        and summary.tool.name != "dlio_benchmark"
        and "cached_reads" in codes,
        "fsync_off": is_unsynced,
        "partial": "partial" in codes,
    }
    if reasons := [code for code, holds in refutations.items() if holds]:
        return Trust("refuted", reasons)
    return Trust("unproved", [code for code, holds in doubts.items() if holds] or ["unwitnessed"])


def imported_notices(summary: Summary, every: list[Series]) -> list[Notice]:
    """For another tool's result, the warnings that a run of ours with the same figures would have had."""
    notices = [notice for series in every for notice in symptoms.rate_step(series.name, series.phase, _spans(series))]
    if any(_is_unsynced(summary, series) for series in every):
        notices.append(_UNSYNCED)
    if any(_may_be_makers_lookup(summary, series) for series in every):
        notices.append(symptoms.CACHED_METADATA)
    if section := summary.checkpointing:
        if section.subset:
            notices.append(Notice("subset", "Only the first ranks of a larger job ran."))
        notices += _small_data(summary, section)
    return notices + _probably_cached(summary)


def syncs_files(summary: Summary, section: MetadataSection) -> bool | None:
    """None if the result does not say."""
    return summary.settings.get("metadata.fsync") if section.fsync is None else section.fsync


def _is_unsynced(summary: Summary, series: Series) -> bool:
    section, settings = series.section, summary.settings
    if isinstance(section, MetadataSection):
        return series.operation == "file_create" and section.write_bytes > 0 and syncs_files(summary, section) is False
    if isinstance(section, BandwidthSection):
        syncs = settings.get("bandwidth.fsync") if section.fsync is None else section.fsync
        is_direct = section.io_mode == "direct" if section.io_mode else settings.get("bandwidth.direct")
        return series.operation == "write" and syncs is False and not is_direct
    is_save = isinstance(section, CheckpointSection) and series.operation != "read"
    return is_save and not recorded_back_end(settings).is_object_store and not settings.get("checkpoint.fsync")


def _probably_cached(summary: Summary) -> list[Notice]:
    """Neither IOR nor DLIO looks into the cache, so this follows from how they ran."""
    settings, probe, section = summary.settings, summary.bandwidth, summary.checkpointing
    if probe:
        is_buffered = settings.get("bandwidth.direct") is False
        is_own = probe.write and probe.read and not _changes_host(summary, "bandwidth.rank_shift")
        return [_READ_BY_WRITER] if is_buffered and is_own else []
    if not (section and section.save and section.load) or _changes_host(summary, "checkpoint.recovery_rank_shift"):
        return []
    is_buffered = recorded_back_end(settings).is_buffered
    fits = _checkpoint_bytes_per_host(summary, section) < _memory_bytes(summary)
    return [_FITS_IN_MEMORY] if is_buffered and fits else []


def _changes_host(summary: Summary, shift_key: str) -> bool:
    return summary.num_hosts > 1 and bool(summary.settings.get(shift_key))


def _may_be_makers_lookup(summary: Summary, series: Series) -> bool:
    """Whether items may have been looked up on the host that made them. A stride can come full circle."""
    strides = _STRIDES.get(series.operation.partition("_")[2])
    if not strides or summary.tool.name != "mdtest" or summary.num_hosts == 1:
        return bool(strides)
    circle = summary.num_hosts if summary.tool.version >= "3.3" else summary.num_accelerators  # before, it was in ranks
    return bool(strides * summary.settings.get("metadata.stride", 0) % circle == 0)


def _was_found_in_cache(series: Series) -> bool:
    if isinstance(series.section, TrainingSection):
        fractions = [epoch.cached_fraction for epoch in series.section.train.epochs]
    else:
        fractions = [series.phase.cached_fraction]
    return any((fraction or 0) > symptoms.CACHED_LIMIT for fraction in fractions)


def _spans(series: Series) -> list[TransferSpan]:
    if series.unit != "GiB/s":
        return []
    pairs = zip(series.samples, series.durations_seconds, strict=True)
    return [TransferSpan(bytes=rate * GIB * seconds, duration_seconds=seconds) for rate, seconds in pairs]


def _small_data(summary: Summary, section: CheckpointSection) -> list[Notice]:
    host_bytes, memory_bytes = _checkpoint_bytes_per_host(summary, section), _memory_bytes(summary)
    if host_bytes >= symptoms.CACHE_MARGIN * memory_bytes:
        return []
    data, memory = format_size(host_bytes), format_size(memory_bytes)
    return [Notice("small_data", f"A host's data is {data}, under 3 times its {memory} of RAM.")]


def _checkpoint_bytes_per_host(summary: Summary, section: CheckpointSection) -> float:
    phase = section.save or section.load
    count = (phase.count or len(phase.durations_seconds)) if phase else 0
    return count * section.size_bytes / summary.num_hosts


def _memory_bytes(summary: Summary) -> int:
    return (summary.environment.host_memory_gib or 0) * GIB
