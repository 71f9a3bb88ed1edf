"""A summary as series of samples: all that comparing, accepting and plotting need to know of a workload.

A workload plugs in with one function in `_EXTRACTORS`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import fmean

from dlio_benchmark.results.jsonfile import Json, positive
from dlio_benchmark.results.strategy import PLAIN, check_figures, label_of
from dlio_benchmark.stall import StallModel
from dlio_benchmark.units import GIB

_TRAINING_KEYS = ("dataset.format", "dataset.num_files_train", "dataset.num_samples_per_file", "reader.batch_size")


@dataclass(frozen=True)
class Series:
    name: str
    unit: str
    samples: list[float]  # higher is better
    workload: Json  # two series can be compared only if these agree
    durations_seconds: list[float] = field(default_factory=list)
    figures: Json = field(default_factory=dict)  # the phase's part of the summary
    spans: list[Json] = field(default_factory=list)  # one for each sample, where the tool recorded them
    sample_name: str = "iteration"

    def __post_init__(self) -> None:
        if not [positive(value) for value in self.samples] or not all(map(positive, self.durations_seconds)):
            raise ValueError(f"{self.name} has no samples")

    @property
    def operation(self) -> str:
        """Such as `read` or `file_create`."""
        return self.name.rpartition(".")[2]

    @property
    def is_plain(self) -> bool:
        """If not, it is of increments or tiers, whose rates are not the storage's."""
        return bool(self.workload.get("strategy", PLAIN) == PLAIN)

    @property
    def mean(self) -> float:
        return fmean(self.samples)

    @property
    def aggregate(self) -> float:
        """All the work over all the time."""
        durations = self.durations_seconds or [1 / sample for sample in self.samples]
        return sum(sample * seconds for sample, seconds in zip(self.samples, durations, strict=True)) / sum(durations)


def _checkpointing(summary: Json, section: Json) -> Iterator[Series]:
    if "totals" in section:
        check_figures(section)
    for phase, label in (("save", "write"), ("load", "read")):
        if figures := section.get(phase):
            workload = {name: section[name] for name in ("model", "mode", "size_bytes")}
            workload["timing"] = figures.get("timing", "slowest_rank")
            workload["strategy"] = label_of(section)
            durations = [positive(seconds) for seconds in figures["durations_seconds"]]
            spans, is_plain = figures.get("checkpoints", []), workload["strategy"] == PLAIN
            sizes = [section["size_bytes"]] * len(durations) if is_plain else [span["bytes"] for span in spans]
            rates = [size / GIB / seconds for size, seconds in zip(sizes, durations, strict=True)]
            yield Series(f"checkpoint.{label}", "GiB/s", rates, workload, durations, figures, spans, "checkpoint")
            if phase == "save" and not is_plain:  # the rate that training sees, which is no storage's bandwidth
                blocked = [positive(span["blocked_seconds"]) for span in spans]
                rates = [section["size_bytes"] / GIB / seconds for seconds in blocked]
                yield Series(
                    "checkpoint.effective", "logical GiB/s", rates, dict(workload), blocked, sample_name="checkpoint"
                )


def _bandwidth(summary: Json, section: Json) -> Iterator[Series]:
    for phase in ("write", "read"):
        if figures := section.get(phase):
            workload = {
                key: section[key] for key in ("block_bytes", "transfer_bytes", "segments", "file_per_process", "random")
            }
            spans = figures["iterations"]
            rates = [span["bytes"] / GIB / span["duration_seconds"] for span in spans]
            yield Series(
                f"{section['name']}.{phase}", "GiB/s", rates, workload, figures["durations_seconds"], figures, spans
            )


def _metadata(summary: Json, section: Json) -> Iterator[Series]:
    for operation, figures in section["operations"].items():
        workload = {key: section[key] for key in ("items", "directory_per_rank", "depth", "branching", "write_bytes")}
        if operation == "file_read":
            workload["read_bytes"] = section["read_bytes"]
        durations, spans = figures.get("durations_seconds", []), figures.get("iterations", [])
        yield Series(
            f"{section['name']}.{operation}", "ops/s", figures["rates_per_second"], workload, durations, figures, spans
        )


def _training(summary: Json, section: Json) -> Iterator[Series]:
    settings = summary["settings"]
    workload = {"model": section["model"], **{key: settings.get(key) for key in _TRAINING_KEYS}}
    workload["record_bytes"] = settings.get("dataset.record_length_bytes") or settings.get("dataset.record_length")
    figures, epochs = section["train"], section["train"]["epochs"]
    workload["computation_time"] = settings.get("train.computation_time.parameters") or [
        settings.get("train.computation_time"),
        0,
    ]
    yield Series(
        "training.samples",
        "samples/s",
        [each["samples_per_second"] for each in epochs],
        dict(workload),
        sample_name="epoch",
    )
    if all(each["au_percent"] for each in epochs):
        yield Series("training.au", "%", [each["au_percent"] for each in epochs], dict(workload), sample_name="epoch")
    if all(each.get("bytes") for each in epochs):
        durations = [each["duration_seconds"] for each in epochs]
        rates = [each["bytes"] / GIB / each["duration_seconds"] for each in epochs]
        yield Series("training.read", "GiB/s", rates, workload, durations, figures, epochs, "epoch")


def stall_model_of(summary: Json) -> StallModel | None:
    """A training run's mean compute and I/O time for a step, where it recorded them."""
    epochs = summary["training"]["train"]["epochs"]
    if "io_seconds_per_step" not in epochs[0]:
        return None
    return StallModel(*(fmean(each[f"{part}_seconds_per_step"] for each in epochs) for part in ("compute", "io")))


def _acceptance(summary: Json, section: Json) -> Iterator[Series]:
    for probe in section.values():
        yield from _EXTRACTORS[probe["kind"]](summary, probe)


_EXTRACTORS: dict[str, Callable[[Json, Json], Iterator[Series]]] = {
    "checkpointing": _checkpointing,
    "training": _training,
    "bandwidth": _bandwidth,
    "metadata": _metadata,
    "acceptance": _acceptance,
}


def series_of(summary: Json) -> dict[str, Series]:
    found = [
        series for key, extract in _EXTRACTORS.items() if key in summary for series in extract(summary, summary[key])
    ]
    stores = summary["settings"].get("storage.storage_type") != "discard"
    stores &= not any(warning["code"] == "discard" for warning in summary["warnings"])
    for series in found:
        series.workload.update(ranks=summary["num_accelerators"], stores_data=stores)
    return {series.name: series for series in found}
