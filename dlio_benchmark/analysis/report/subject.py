"""What was tested, in a few words for each fact. Each is a list, as the runs may differ."""

from collections.abc import Iterable

from dlio_benchmark.analysis.run import Run
from dlio_benchmark.results.schema.probes import BandwidthSection, MetadataSection
from dlio_benchmark.units import counted, format_seconds, format_size, marked_as_scaled

_UNKNOWN = "not recorded"
_USUAL_MODES = (None, "", "full", "scaled")  # the scale is given anyway


def subject_of(runs: list[Run]) -> dict[str, list[str]]:
    return {
        "Folder": _distinct(folder for run in runs for folder in _folders(run)),
        "File system": _distinct(map(_file_system, runs)),
        "Hosts": [_hosts(runs)],
        "Workload": _distinct(workload for run in runs for workload in _workloads(run)),
    }


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts)) or [_UNKNOWN]


def _counts(values: list[int], noun: str) -> str:
    return (f"{min(values):,} to " if min(values) < max(values) else "") + counted(max(values), noun)


def _folders(run: Run) -> list[str]:
    """The environment has only the first folder that a run opened, and nothing of another tool's."""
    summary, settings, first = run.summary, run.settings, run.environment.get("storage.location")
    if summary.training:
        found = [first or settings.get("dataset.data_folder")]
        found += [settings.get("checkpoint.checkpoint_folder")] if summary.checkpointing else []
    else:
        found = [first or settings.get("checkpoint.checkpoint_folder" if summary.checkpointing else "run.folder")]
    return [str(folder or _UNKNOWN) for folder in found]


def _file_system(run: Run) -> str:
    facts = run.summary.environment.storage or {}
    if facts.get("io_mode") == "s3":
        return f"S3 at {facts.get('endpoint') or 'the default endpoint'}"
    if not run.stores_data:
        return "none: the data was discarded"
    return ", mounted at ".join(str(facts[key]) for key in ("file_system", "mount_point") if facts.get(key)) or _UNKNOWN


def _hosts(runs: list[Run]) -> str:
    counts = [run.hosts for run in runs if "hosts_unknown" not in run.warning_codes]
    hosts = _counts(counts, "host") if counts else "an unknown number of hosts"
    size = f"{_counts([run.ranks for run in runs], 'rank')} on {hosts}"
    names = sorted({host.name for run in runs for host in run.summary.environment.hosts or ()})
    return f"{size}: {', '.join(names)}" if names else size


def _workloads(run: Run) -> list[str]:
    summary, settings, found = run.summary, run.settings, []
    if section := summary.checkpointing:
        marks = "".join(f" ({mark})" for mark in (section.mode, section.variant) if mark not in _USUAL_MODES)
        phases = [run.series[name] for name in ("checkpoint.write", "checkpoint.read") if name in run.series]
        counts = ", ".join(counted(series.count, series.operation) for series in phases)
        name = f"{section.model}{marks} checkpoints of {format_size(section.size_bytes)}"
        found.append((name, section.scale, counts))
    scale = given if isinstance(given := settings.get("run.scale"), int | float) else 1
    if training := summary.training:
        files = summary.num_files_train
        epochs = counted(len(training.train.epochs), "epoch")
        found.append((f"{training.model} training" + (f" on {counted(files, 'file')}" if files else ""), scale, epochs))
    if probes := [each for each in summary.sections if isinstance(each, BandwidthSection | MetadataSection)]:
        name = counted(len(probes), "probe") if len(probes) > 1 else f"{probes[0].name} probe"
        found.append((name if run.is_ours else summary.tool.name, scale, _probe_sizes(probes)))
    duration = settings.get("run.duration")
    soak = f", in a soak of {format_seconds(duration)}" if summary.soak and isinstance(duration, int | float) else ""
    return [f"{marked_as_scaled(name, scale)}: {size}{soak}" for name, scale, size in found]


def _probe_sizes(probes: list[BandwidthSection | MetadataSection]) -> str:
    data = sorted(probe.block_bytes * probe.segments for probe in probes if isinstance(probe, BandwidthSection))
    items = [probe.items for probe in probes if isinstance(probe, MetadataSection)]
    sizes = [" to ".join(dict.fromkeys(map(format_size, data[:1] + data[-1:]))), items and _counts(items, "item")]
    return ", or ".join(f"{size} a rank" for size in sizes if size)
