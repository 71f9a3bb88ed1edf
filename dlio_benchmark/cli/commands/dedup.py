"""What each incremental method would have stored for a series of real checkpoints, beside zstd."""

import argparse
from array import array
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from dlio_benchmark import machine
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.cli.program import flag_type, print_json, reading_files
from dlio_benchmark.config import fields
from dlio_benchmark.errors import EXIT_OK, InputError
from dlio_benchmark.extras import require
from dlio_benchmark.io.tensorfiles.source import TensorReader, TensorSet, in_order, raw_tensor, sources_under
from dlio_benchmark.io.tensorfiles.tensor import Tensor
from dlio_benchmark.units import KIB, MIB, format_size, format_table
from dlio_benchmark.workloads.checkpoint.encoding.incremental.methods import History, digests_of_each
from dlio_benchmark.workloads.checkpoint.read_marks import mark_files_as_read

_METHODS = ("basic", "list", "tree", "zstd")
_MEMORY_BYTES_PER_CHUNK = 300  # at most: 72 stay for each new chunk, and the rest is working space
_READ_BYTES = 4 * MIB


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="the versions, oldest first; each is a file or a folder"
    )
    parser.add_argument(
        "--chunk-size", type=flag_type(fields.size(1, 256 * MIB)), default=64 * KIB, metavar="SIZE", help="64KiB"
    )
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    require("dedup", "dlio dedup", "zstandard")
    with reading_files():
        answer = _measure(arguments.files, arguments.chunk_size)
    if arguments.json:
        print_json(answer)
        return EXIT_OK
    sizes = [[file["size_bytes"] for file in answer["files"]]]
    sizes += [
        [entry["stored_bytes"] + entry.get("metadata_bytes", 0) for entry in answer[method]] for method in _METHODS
    ]
    rows = [[printable(file), *map(format_size, line)] for file, *line in zip(arguments.files, *sizes, strict=True)]
    if len(rows) > 1:
        later = [sum(column[1:]) for column in sizes]
        rows.append(["ratio after the first", *(f"{later[0] / size:.3g}" if size else "-" for size in later)])
    print(format_table([["stored, with metadata", "full", *_METHODS], *rows]))
    return EXIT_OK


def _measure(paths: list[Path], chunk_bytes: int) -> dict[str, Any]:
    versions = [_tensors_of(path) for path in paths]
    needed_bytes = (
        sum(-(-each.size_bytes // chunk_bytes) for tensors, _ in versions for each in tensors) * _MEMORY_BYTES_PER_CHUNK
    )
    if needed_bytes > machine.memory_limit_bytes():
        raise InputError(
            f"the digests could take {format_size(needed_bytes)}, which is more than this host has. Raise --chunk-size."
        )
    histories = {method: History(method) for method in _METHODS if method != "zstd"}
    answer = dict[str, Any](chunk_bytes=chunk_bytes, **{key: [] for key in ("files", *_METHODS)})
    for path, (tensors, size_bytes) in zip(paths, versions, strict=True):
        scan = _Scan(chunk_bytes)
        leaves = digests_of_each(scan.chunks(tensors))
        for method, history in histories.items():
            delta = history.add(leaves)
            answer[method].append(
                {
                    "stored_chunks": len(delta.stored_chunks),
                    "stored_bytes": int(np.array(scan.lengths)[delta.stored_chunks].sum()),
                    "metadata_bytes": len(delta.entries()[0]),
                }
            )
        answer["zstd"].append({"stored_bytes": scan.compressed_bytes})
        answer["files"].append({"path": str(path), "size_bytes": size_bytes})
    return answer


def _tensors_of(path: Path) -> tuple[list[Tensor], int]:
    """One version's, and the size of its files. They go by name, so that their place in a file does not matter."""
    sources = sources_under(path) if path.is_dir() else {"": TensorSet((path,))}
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
