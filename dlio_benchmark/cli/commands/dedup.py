"""What each incremental method would have stored for a series of real checkpoints, beside zstd."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dlio_benchmark import machine
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.cli.program import flag_type, print_json, reading_files
from dlio_benchmark.config import fields
from dlio_benchmark.errors import EXIT_OK, InputError
from dlio_benchmark.extras import require
from dlio_benchmark.units import KIB, MIB, format_size, format_table
from dlio_benchmark.workloads.checkpoint.encoding.incremental.merkle import digests_of_each
from dlio_benchmark.workloads.checkpoint.encoding.incremental.methods import History

_METHODS = ("basic", "list", "tree", "zstd")
_MEMORY_BYTES_PER_CHUNK = 300  # at most: 72 stay for each new chunk, and the rest is working space
_READ_BYTES = 4 * MIB
_SHIFTED_DATA = (
    "the files' headers differ in length, so equal tensors fall into other chunks and are stored again. "
    "Pad the metadata to one length to see what the tensors alone would take."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="the versions, oldest first")
    parser.add_argument(
        "--chunk-size", type=flag_type(fields.size(1, 256 * MIB)), default=64 * KIB, metavar="SIZE", help="64KiB"
    )
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    require("dedup", "dlio dedup", "zstandard")
    with reading_files():
        answer = _measure(arguments.files, arguments.chunk_size)
        if len({_header_length(path) for path in arguments.files if path.suffix == ".safetensors"}) > 1:
            print(f"warning: {_SHIFTED_DATA}", file=sys.stderr)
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


def _header_length(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def _measure(paths: list[Path], chunk_bytes: int) -> dict[str, Any]:
    import zstandard

    needed_bytes = sum(path.stat().st_size for path in paths) // chunk_bytes * _MEMORY_BYTES_PER_CHUNK
    if needed_bytes > machine.memory_limit_bytes():
        raise InputError(
            f"the digests could take {format_size(needed_bytes)}, which is more than this host has. Raise --chunk-size."
        )

    def chunks(path: Path, sizes: dict[str, int]) -> Iterator[memoryview]:
        """One pass serves the hashing and zstd."""
        compressor = zstandard.ZstdCompressor(level=3).compressobj()
        with path.open("rb") as file:
            while data := memoryview(file.read(max(1, _READ_BYTES // chunk_bytes) * chunk_bytes)):
                sizes["full"] += len(data)
                sizes["zstd"] += len(compressor.compress(data))
                yield from (data[at : at + chunk_bytes] for at in range(0, len(data), chunk_bytes))
        sizes["zstd"] += len(compressor.flush())

    histories = {method: History(method) for method in _METHODS if method != "zstd"}
    answer = dict[str, Any](chunk_bytes=chunk_bytes, **{key: [] for key in ("files", *_METHODS)})
    for path in paths:
        sizes = {"full": 0, "zstd": 0}
        leaves = digests_of_each(chunks(path, sizes))
        for method, history in histories.items():
            delta = history.add(leaves)
            answer[method].append(
                {
                    "stored_chunks": len(delta.stored_chunks),
                    "stored_bytes": delta.stored_bytes(chunk_bytes, sizes["full"]),
                    "metadata_bytes": len(delta.entries()[0]),
                }
            )
        answer["zstd"].append({"stored_bytes": sizes["zstd"]})
        answer["files"].append({"path": str(path), "size_bytes": sizes["full"]})
    return answer
