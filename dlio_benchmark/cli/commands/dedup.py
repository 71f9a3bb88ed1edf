"""What each incremental method would have stored for a series of real checkpoints, beside zstd."""

import argparse
from pathlib import Path

import msgspec

from dlio_benchmark.analysis.text import printable
from dlio_benchmark.cli.program import flag_type, print_json, reading_files
from dlio_benchmark.config import fields
from dlio_benchmark.errors import EXIT_OK
from dlio_benchmark.extras import require
from dlio_benchmark.tools.dedup import Savings, measure_savings
from dlio_benchmark.units import KIB, MIB, format_size, format_table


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
        savings = measure_savings(arguments.files, arguments.chunk_size)
    if arguments.json:
        lists = {"files": savings.versions, **savings.by_method}
        print_json({"chunk_bytes": arguments.chunk_size, **msgspec.to_builtins(lists)})
    else:
        print(_savings_table(savings))
    return EXIT_OK


def _savings_table(savings: Savings) -> str:
    columns = [[version.size_bytes for version in savings.versions]]
    columns += [[stored.total_bytes for stored in column] for column in savings.by_method.values()]
    rows = [
        [printable(version.path), *map(format_size, sizes)]
        for version, *sizes in zip(savings.versions, *columns, strict=True)
    ]
    if len(rows) > 1:
        later = [sum(column[1:]) for column in columns]
        rows.append(["ratio after the first", *(f"{later[0] / size:.3g}" if size else "-" for size in later)])
    return format_table([["stored, with metadata", "full", *savings.by_method], *rows])
