"""The keys of datasets and training."""

import random
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from dlio_benchmark.config import fields
from dlio_benchmark.config.fields import FileName, Flag, Positive, Text, choice, list_of, real, seconds, unless, whole
from dlio_benchmark.units import GIB, KIB, size_unit, split_quantity


class FormatEntry(NamedTuple):
    """What is known of a data format without loading its code."""

    place: str  # MODULE:NAME of its `DataFormat`, in workloads/training/dataset/formats/
    library: str = ""
    extra: str = ""  # that installs the library
    reads_with_library: bool = True
    has_indexes: bool = False  # two files beside each data file
    holds_samples: bool = True  # if not, its files are never opened


_INDEXED = FormatEntry("indexed_binary:INDEXED_BINARY", has_indexes=True)

FORMATS = {
    "npz": FormatEntry("arrays:NPZ"),
    "npy": FormatEntry("arrays:NPY"),
    "jpeg": FormatEntry("images:JPEG", "PIL", "images", reads_with_library=False),
    "png": FormatEntry("images:PNG", "PIL", "images", reads_with_library=False),
    "tfrecord": FormatEntry("tfrecord:TFRECORD", "crc32c", "tfrecord"),
    "parquet": FormatEntry("parquet:PARQUET", "pyarrow", "parquet"),
    "hdf5": FormatEntry("hdf5:HDF5", "h5py", "hdf5"),
    "csv": FormatEntry("text:CSV"),
    "synthetic": FormatEntry("text:SYNTHETIC", holds_samples=False),
    "indexed_binary": _INDEXED,
    "mmap_indexed_binary": _INDEXED,  # the files are the same, and no reader here maps them
}
ELEMENT_TYPES = tuple(
    f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (8, 16, 32, 64) if (kind, bits) != ("float", 8)
)

DISTRIBUTIONS = {
    "normal": ("mean", "stdev"),
    "uniform": ("min", "max"),
    "gamma": ("shape", "scale"),
    "exponential": ("scale",),
}


@dataclass(frozen=True)
class Duration:
    """A fixed time, or one drawn afresh for each use."""

    distribution: str = "normal"
    parameters: tuple[float, ...] = (0.0, 0.0)

    def __bool__(self) -> bool:
        return any(self.parameters)

    @property
    def mean(self) -> float:
        first, last = self.parameters[0], self.parameters[-1]
        return {"uniform": (first + last) / 2, "gamma": first * last}.get(self.distribution, first)

    def with_spread(self, stdev: float) -> "Duration":
        return Duration("normal", (self.parameters[0], stdev)) if stdev and self.distribution == "normal" else self

    def draw(self, generator: random.Random) -> float:
        if self.distribution == "exponential":
            return self.parameters[0] * generator.expovariate(1)
        draw = {"normal": generator.gauss, "uniform": generator.uniform, "gamma": generator.gammavariate}
        return abs(draw[self.distribution](*self.parameters))


def _duration(value: Any) -> Duration:
    if not isinstance(value, dict):
        return Duration("normal", (seconds()(value), 0.0))
    kind = choice(*DISTRIBUTIONS)(value.get("type", "normal"))
    given = {"stdev": 0} | value if kind == "normal" else value
    if given.keys() - {"type"} != set(DISTRIBUTIONS[kind]):
        raise ValueError(f"a {kind} distribution takes {' and '.join(DISTRIBUTIONS[kind])}")
    return Duration(kind, tuple(seconds(1e-12 if kind == "gamma" else 0)(given[name]) for name in DISTRIBUTIONS[kind]))


@dataclass(frozen=True)
class Column:
    name: str
    dtype: str
    size: int
    read: bool


def _column(value: Any) -> Column:
    given = {"dtype": "float32", "size": 1, "read": True} | (value if isinstance(value, dict) else {"name": value})
    if given.keys() != {"name", "dtype", "size", "read"}:
        raise ValueError("each column has a name, and may have dtype, size and read")
    dtype = choice(*ELEMENT_TYPES, "binary", "string", "bool", list="float32")(given["dtype"])
    return Column(fields.text(given["name"]), dtype, whole(1, 2**28)(given["size"]), fields.flag(given["read"]))


def _mean_size(value: Any) -> float:
    """A size that may be an average, and so fractional."""
    number, unit = split_quantity(fields.text(value))
    return real(0, 2 * GIB - 1)(number * size_unit(unit))


Time = Annotated[Duration, _duration]
Seconds = Annotated[float, seconds()]
Count = Annotated[int, whole(0, 2**40)]
Shuffle = Annotated[str, choice("off", "seed", "random", false="off", true="seed")]


@dataclass(frozen=True)
class Parquet:
    columns: Annotated[tuple[Column, ...], list_of(_column)] = ()
    row_group_size: Positive = 1024


@dataclass(frozen=True)
class DatasetSettings:
    data_folder: Text = "./data/"
    format: Annotated[str, choice(*FORMATS, jpg="jpeg")] = "tfrecord"
    num_files_train: Count = 8
    num_files_eval: Count = 0
    num_subfolders_train: Annotated[int, whole(0, 10**6)] = 0
    num_subfolders_eval: Annotated[int, whole(0, 10**6)] = 0
    num_samples_per_file: Positive = 1
    record_length_bytes: Annotated[float, _mean_size] = 64.0 * KIB
    record_length_bytes_stdev: Annotated[float, _mean_size] = 0.0
    record_dims: Annotated[tuple[int, ...], list_of(whole(1, 2**31))] = ()
    record_element_type: Annotated[str, choice(*ELEMENT_TYPES)] = "uint8"
    compression: Annotated[str, choice("none", "gzip", "snappy", "lz4", "zstd", "zip")] = "none"
    file_prefix: FileName = "img"
    keep_files: Flag = True
    parquet: Parquet = field(default_factory=Parquet)

    @property
    def format_entry(self) -> FormatEntry:
        return FORMATS[self.format]


@dataclass(frozen=True)
class ReaderSettings:
    data_loader: Annotated[str, choice("pytorch", "tensorflow", "dali", "native_dali", "synthetic", "none")] = (
        "tensorflow"
    )
    batch_size: Positive = 1
    batch_size_eval: Positive = 1
    read_threads: Annotated[int, whole(0, 256)] = 1
    write_threads: Annotated[int, whole(0, 256)] = 1
    prefetch_size: Annotated[int, whole(0, 10**6)] = 2
    transfer_size: Annotated[int | None, fields.size(4 * KIB, GIB)] = None
    odirect: Flag = False
    file_shuffle: Shuffle = "off"
    sample_shuffle: Shuffle = "off"
    preprocess_time: Time = field(default_factory=Duration)
    preprocess_time_stdev: Seconds = 0.0


@dataclass(frozen=True)
class TrainSettings:
    epochs: Annotated[int, whole(1, 100_000)] = 1
    computation_time: Time = field(default_factory=Duration)
    computation_time_stdev: Seconds = 0.0
    total_training_steps: Annotated[int | None, unless(-1, None, whole(1))] = None
    seed: Annotated[int, whole(0)] = 123
    seed_change_epoch: Flag = True


@dataclass(frozen=True)
class EvaluationSettings:
    eval_time: Time = field(default_factory=Duration)
    eval_time_stdev: Seconds = 0.0
    eval_after_epoch: Positive = 1
    epochs_between_evals: Annotated[int, unless(0, 1, whole(1, 2**31))] = 1

    def is_due(self, epoch: int) -> bool:
        return epoch >= self.eval_after_epoch and (epoch - self.eval_after_epoch) % self.epochs_between_evals == 0


@dataclass(frozen=True)
class MetricSettings:
    au: Annotated[float, real(0, 1)] = 0.9


@dataclass(frozen=True)
class ExcludedSteps:
    exclude_start_steps: Count = 1
    exclude_end_steps: Count = 0
