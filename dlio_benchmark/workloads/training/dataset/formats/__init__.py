"""What a data format is, and what several share. A format's module is imported only when it is used."""

import struct
from collections.abc import Callable
from dataclasses import dataclass

from dlio_benchmark.config.training import DatasetSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.extras import load_named, require
from dlio_benchmark.workloads.training.dataset.layout import OFFSETS_SUFFIX, Split
from dlio_benchmark.workloads.training.dataset.streams import Sink, Source, crc32

_SEAL = struct.Struct("<I")


@dataclass(frozen=True)
class SampleSelection:
    """Which samples of a file to read, and how."""

    split: Split
    samples: range
    deliver: Callable[[int], None]  # call with the number of samples just read; it waits while enough are ready
    check: bool
    ours: bool
    shuffle_seed: str | None


@dataclass(frozen=True)
class DataFormat:
    write: Callable[[Sink, Split, int], None]  # the file with that index
    read: Callable[[Source, SampleSelection], None]
    write_index: Callable[[Sink, Split, int, bool], None] | None = None  # of that file's offsets, or else its sizes
    is_checked: bool = True  # if not, a read cannot tell that a sample's content is wrong
    is_reducible: bool = False  # even when the payload is not
    one_sample: bool = False  # a file holds no more
    own_checksums: bool = False  # so files that another tool wrote can be checked too
    holds_payload: bool = False  # as it is, so that `Source.confirm_origin` can tell one file from another
    by_library: bool = False  # then another version of the library may frame the same noise otherwise
    size_varies: bool = False  # between files of one shape, or versions of a library
    repeats: bool = False  # a file is its samples' records, end to end
    compressions: tuple[str, ...] = ()


def load_format(settings: DatasetSettings, writing: bool) -> DataFormat:
    entry = settings.format_entry
    name = entry.place.partition(":")[2].lower()
    if entry.library and (writing or entry.reads_with_library):
        require(entry.extra, f"the {name} format", entry.library)
    found: DataFormat = load_named(__name__, entry.place)
    if found.one_sample and settings.num_samples_per_file > 1:
        raise InputError(f"a {name} file holds one sample. Set dataset.num_samples_per_file=1.")
    if writing and settings.compression not in ("none", *found.compressions):
        raise InputError(
            f"{name} cannot be generated with {settings.compression} compression. Set dataset.compression=none."
        )
    return found


def write_stored_file(format: DataFormat, sink: Sink, split: Split, number: int) -> None:
    part, index = divmod(number, split.total)
    if part and format.write_index:
        format.write_index(sink, split, index, split.suffixes[part] == OFFSETS_SUFFIX)
    else:
        format.write(sink, split, index)


def write_sealed(sink: Sink, size_bytes: int) -> None:
    """For a format with no checksum: noise whose last four bytes are the CRC of the rest."""
    if size_bytes > _SEAL.size:
        sink.write(_SEAL.pack(sink.write_noise(size_bytes - _SEAL.size, crc32, 1)))
    else:
        sink.write_noise(size_bytes)


def read_sealed(source: Source, size_bytes: int, check: bool, stream_start: int | None = None) -> None:
    """`stream_start` is the noise's place in the payload, if that is not its place in the file."""
    noise_bytes = size_bytes - _SEAL.size
    if not check or noise_bytes <= 0:
        source.digest(size_bytes, None)
        return
    crc = source.digest(noise_bytes, crc32, 1)
    source.confirm_origin(noise_bytes, None if stream_start is None else stream_start + noise_bytes)
    if _SEAL.pack(crc) != source.take(_SEAL.size):
        raise source.damaged("its checksum does not match")
