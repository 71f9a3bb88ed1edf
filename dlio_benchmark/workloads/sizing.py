"""What a run of probes or of training needs, with no I/O. `dlio plan` prints it."""

from dataclasses import dataclass

from dlio_benchmark.config.schema import BandwidthSettings, MetadataSettings, Settings
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.units import counted, format_rate, format_seconds, format_size
from dlio_benchmark.workloads.bandwidth.background import background_pattern
from dlio_benchmark.workloads.bandwidth.pattern import make_pattern
from dlio_benchmark.workloads.metadata.tree import make_shape
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.schedule import schedules_of


@dataclass(frozen=True)
class DataNeed:
    name: str
    size_bytes: int
    files: int
    note: str
    is_kept: bool  # when the next part begins


def parts_of(request: Request, ranks: int) -> list[DataNeed]:
    settings = request.settings
    if request.probes:
        return [
            _bandwidth(options, ranks, settings.run.scale)
            if isinstance(options, BandwidthSettings)
            else _metadata(options, ranks, settings.run.scale)
            for options in request.probes
        ]
    splits = [Split.of(name, settings.dataset) for name in ("train", "valid")]
    return [_dataset(settings, split, ranks) for split in splits if split.files]


def space_needed_bytes(parts: list[DataNeed]) -> int:
    passing = [part.size_bytes for part in parts if not part.is_kept]
    return sum(part.size_bytes for part in parts if part.is_kept) + max(passing, default=0)


def _bandwidth(options: BandwidthSettings, ranks: int, scale: float) -> DataNeed:
    pattern = make_pattern(options, ranks, scale)
    size_bytes, files = pattern.rank_bytes * ranks, ranks if pattern.file_per_process else 1
    if options.background_writes:
        size_bytes, files = size_bytes + ranks * background_pattern(ranks, pattern.rank_bytes).rank_bytes, files + ranks
    note = f"{counted(options.iterations, 'iteration')} in transfers of {format_size(pattern.transfer_bytes)}"
    note += f", of at most {format_seconds(options.deadline)} each" if options.deadline else ""
    return DataNeed(options.name, size_bytes, files, note, options.keep_files)


def _metadata(options: MetadataSettings, ranks: int, scale: float) -> DataNeed:
    shape = make_shape(options, ranks, scale)
    files = shape.items * ranks * shape.files * (1 if options.remove else options.iterations)
    return DataNeed(
        options.name, files * shape.write_bytes, files, counted(options.iterations, "iteration"), not options.remove
    )


def _dataset(settings: Settings, split: Split, ranks: int) -> DataNeed:
    note = counted(split.samples, "sample")
    if settings.workflow.train and (schedule := schedules_of(settings, ranks).get(split.name)):
        note += f", {counted(schedule.steps, 'step')} a pass"
        if step_seconds := schedule.compute.mean:
            rate = schedule.batch * ranks * split.record_bytes / step_seconds
            note += f"; {format_seconds(schedule.steps * step_seconds)} a pass if the storage gives {format_rate(rate)}"
    return DataNeed(split.name, round(split.samples * split.record_bytes), split.files, note, True)
