"""Private: one module for each data format, imported only when it is used."""

import importlib
from typing import cast

from dlio_benchmark.config.training import DatasetSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.extras import require
from dlio_benchmark.workloads.training.dataset.formats.base import DataFormat
from dlio_benchmark.workloads.training.dataset.formats.indexed_binary import write_index
from dlio_benchmark.workloads.training.dataset.layout import OFFSETS_SUFFIX, Split
from dlio_benchmark.workloads.training.dataset.streams import Sink

_EXTRAS = {
    "jpeg": ("images", "PIL"),
    "png": ("images", "PIL"),
    "hdf5": ("hdf5", "h5py"),
    "parquet": ("parquet", "pyarrow"),
    "tfrecord": ("tfrecord", "crc32c"),
}


def load_format(settings: DatasetSettings, writing: bool) -> DataFormat:
    name = settings.format.removeprefix("mmap_")  # the files are the same, and no reader here maps them
    if name in _EXTRAS and (writing or name not in ("jpeg", "png")):  # images are read without being decoded
        require(_EXTRAS[name][0], f"the {name} format", _EXTRAS[name][1])
    module = cast(DataFormat, importlib.import_module(f"{__name__}.{name}"))
    if module.TRAITS.one_sample and settings.num_samples_per_file > 1:
        raise InputError(f"a {name} file holds one sample. Set dataset.num_samples_per_file=1.")
    if writing and settings.compression not in ("none", *module.TRAITS.compressions):
        raise InputError(
            f"{name} cannot be generated with {settings.compression} compression. Set dataset.compression=none."
        )
    return module


def write_stored_file(format: DataFormat, sink: Sink, split: Split, number: int) -> None:
    part, index = divmod(number, split.total)
    if part:
        write_index(sink, split, index, holds_offsets=split.suffixes[part] == OFFSETS_SUFFIX)
    else:
        format.write(sink, split, index)
