"""A dataset's files. Names are DLIO's, and come from indices, so that no list of them is ever held."""

import math
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from dlio_benchmark.config.training import DatasetSettings
from dlio_benchmark.io.storage.base import Storage

OFFSETS_SUFFIX = ".off.idx"

_PEEKED_NAMES = 1000


@dataclass(frozen=True)
class Split:
    """`train` or `valid`."""

    name: str
    files: int
    subfolders: int
    settings: DatasetSettings
    total: int  # the count in each file's name; a run may use only the first files of a larger dataset

    @classmethod
    def of(cls, name: str, settings: DatasetSettings) -> "Split":
        if name == "train":
            return cls(
                name, settings.num_files_train, settings.num_subfolders_train, settings, settings.num_files_train
            )
        return cls(name, settings.num_files_eval, settings.num_subfolders_eval, settings, settings.num_files_eval)

    @property
    def samples(self) -> int:
        return self.files * self.settings.num_samples_per_file

    @property
    def folders(self) -> int:
        return max(1, self.subfolders)

    def folder(self, index: int) -> str:
        if self.subfolders <= 1:
            return self.name
        return f"{self.name}/{index % self.subfolders:0{len(str(self.subfolders))}d}"

    def key(self, index: int) -> str:
        return f"{self.folder(index)}/{self.settings.file_prefix}_{index:0{len(str(self.total))}d}{self._ending}"

    @property
    def suffixes(self) -> tuple[str, ...]:
        """Of the stored files that make up one file of the dataset: itself, and any indexes."""
        return ("", OFFSETS_SUFFIX, ".sz.idx") if self.settings.format_entry.has_indexes else ("",)

    @property
    def stored_files(self) -> int:
        """They are numbered with all the data files first."""
        return self.total * len(self.suffixes)

    def stored_numbers(self, share: slice) -> Iterator[int]:
        """Those of a share of the files. A file's indexes stay with it, so that no rank looks at another's data."""
        for part in range(len(self.suffixes)):
            yield from range(part * self.total, (part + 1) * self.total)[share]

    def stored_key(self, number: int) -> str:
        part, index = divmod(number, self.total)
        return self.key(index) + self.suffixes[part]

    @property
    def manifest_key(self) -> str:
        """Outside the split's folder, since DLIO takes everything in there for data."""
        return f".{self.name}.{self.settings.file_prefix}{self._ending}.json"

    def shape(self, index: int) -> tuple[int, ...]:
        """Of one sample in the file. As in DLIO, a square whose sides vary if the record's length does."""
        settings = self.settings
        if settings.record_dims:
            return settings.record_dims
        side = max(1, math.isqrt(int(settings.record_length_bytes)))
        if not settings.record_length_bytes_stdev:
            return side, side
        generator, spread = random.Random(f"{self.name}{index}"), settings.record_length_bytes_stdev / 2 / side
        return max(1, int(generator.gauss(side, spread))), max(1, int(generator.gauss(side, spread)))

    @property
    def record_bytes(self) -> float:
        """The nominal size of a sample, which DLIO's bandwidth is worked out from."""
        dims = self.settings.record_dims
        return math.prod(dims) * self.element.itemsize if dims else self.settings.record_length_bytes

    @cached_property
    def element(self) -> np.dtype[np.generic]:
        return np.dtype(self.settings.record_element_type)

    def as_stored(self, storage: Storage) -> "Split | None":
        """This split, or the smallest larger one in its place. None if there is neither."""
        if storage.size(self.key(0)) is not None:
            return self
        pattern = re.compile(rf"{re.escape(self.settings.file_prefix)}_\d+_of_(\d+)\.{self.settings.format}")
        matches = map(pattern.fullmatch, islice(storage.list(self.folder(0)), _PEEKED_NAMES))
        totals = [int(match[1]) for match in matches if match and int(match[1]) >= self.files]
        return replace(self, total=min(totals)) if totals else None

    @cached_property
    def _ending(self) -> str:
        return f"_of_{self.total}.{self.settings.format}"
