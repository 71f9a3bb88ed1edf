"""What `dlio dedup` does: finding what each incremental method, and zstd, would store for a series of real files."""

from array import array
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dlio_benchmark import machine
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.tensorfiles.source import TensorReader, TensorSet, in_order, raw_tensor, tensor_sets_under
from dlio_benchmark.io.tensorfiles.tensor import Tensor
from dlio_benchmark.results.schema.phases import Record
from dlio_benchmark.units import MIB, format_size
from dlio_benchmark.workloads.checkpoint.encoding.incremental.delta import History, digests_of_each
from dlio_benchmark.workloads.checkpoint.manifests import mark_files_as_read

_INCREMENTAL_METHODS = ("basic", "list", "tree")
_MEMORY_BYTES_PER_CHUNK = 300  # at most: 72 stay for each new chunk, and the rest is working space
_READ_BYTES = 4 * MIB


class Version(Record):
    path: str
    size_bytes: int


class Stored(Record, kw_only=True):
    """What one method would store for one version. zstd has no chunks, and no metadata."""

    stored_chunks: int | None = None
    stored_bytes: int
    metadata_bytes: int | None = None

    @property
    def total_bytes(self) -> int:
        return self.stored_bytes + (self.metadata_bytes or 0)


@dataclass
class Savings:
    versions: list[Version] = field(default_factory=list)
    by_method: dict[str, list[Stored]] = field(default_factory=dict)  # one for each version


def measure_savings(paths: list[Path], chunk_bytes: int) -> Savings:
    """Each path is a version, oldest first: a file or a folder."""
    contents = [_tensors_of(path) for path in paths]
    chunks = sum(-(-tensor.size_bytes // chunk_bytes) for tensors, _ in contents for tensor in tensors)
    if (needed_bytes := chunks * _MEMORY_BYTES_PER_CHUNK) > machine.memory_limit_bytes():
        raise InputError(
            f"the digests could take {format_size(needed_bytes)}, which is more than this host has. Raise --chunk-size."
        )
    histories, savings = {method: History(method) for method in _INCREMENTAL_METHODS}, Savings()
    for path, (tensors, size_bytes) in zip(paths, contents, strict=True):
        scan = _Scan(chunk_bytes)
        digests = digests_of_each(scan.chunks(tensors))
        for method, history in histories.items():
            delta = history.add(digests)
            stored = Stored(
                stored_chunks=len(delta.stored_chunks),
                stored_bytes=int(np.array(scan.lengths)[delta.stored_chunks].sum()),
                metadata_bytes=len(delta.entries()[0]),
            )
            savings.by_method.setdefault(method, []).append(stored)
        savings.by_method.setdefault("zstd", []).append(Stored(stored_bytes=scan.compressed_bytes))
        savings.versions.append(Version(str(path), size_bytes))
    return savings


def _tensors_of(path: Path) -> tuple[list[Tensor], int]:
    """One version's, and the size of its files. They go by name, so that their place in a file does not matter."""
    sources = tensor_sets_under(path) if path.is_dir() else {"": TensorSet((path,))}
    mark_files_as_read(source.paths[0] for source in sources.values())
    tensors = []
    for name in sorted(sources, key=in_order):
        first = sources[name].paths[0]
        found = None if first.suffix == ".npy" else sources[name].tensors()
        tensors += [raw_tensor(first, None)] if found is None else [found[key] for key in sorted(found, key=in_order)]
    return tensors, sum(file.stat().st_size for source in sources.values() for file in source.paths)


class _Scan:
    """One pass serves the hashing and zstd. Each tensor starts a new chunk."""

    def __init__(self, chunk_bytes: int) -> None:
        self.lengths, self.compressed_bytes, self._chunk_bytes = array("q"), 0, chunk_bytes

    def chunks(self, tensors: list[Tensor]) -> Iterator[memoryview]:
        import zstandard

        compressor, step = zstandard.ZstdCompressor(level=3).compressobj(), self._chunk_bytes
        read_bytes = max(1, _READ_BYTES // step) * step
        with closing(TensorReader()) as reader:
            for tensor in tensors:
                for start in range(0, tensor.size_bytes, read_bytes):
                    data = memoryview(reader.read(tensor, start, read_bytes))
                    self.compressed_bytes += len(compressor.compress(data))
                    for at in range(0, len(data), step):
                        self.lengths.append(len(chunk := data[at : at + step]))
                        yield chunk
        self.compressed_bytes += len(compressor.flush())
