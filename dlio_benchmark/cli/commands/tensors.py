"""`dlio diff` and `dedup`, which read the user's own checkpoints, tensor by tensor."""

import argparse
from dataclasses import asdict
from pathlib import Path

import msgspec

from dlio_benchmark.analysis.text import printable
from dlio_benchmark.cli.program import flag_type, output_path, print_json, reading_files
from dlio_benchmark.config import fields
from dlio_benchmark.config.training import ELEMENT_TYPES
from dlio_benchmark.errors import EXIT_FAILED, EXIT_OK, InputError
from dlio_benchmark.extras import require
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.tools.dedup import Savings, measure_savings
from dlio_benchmark.tools.diff import Difference, Differences, Method, compare_paths
from dlio_benchmark.units import KIB, MIB, counted, format_size, format_table

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_MOST_ROWS = 40


def configure_diff(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "first",
        type=Path,
        metavar="A",
        help="a pt, safetensors, npz, npy or raw file, a distributed checkpoint, or a folder",
    )
    parser.add_argument("second", type=Path, metavar="B")
    parser.add_argument(
        "--dtype",
        type=flag_type(fields.choice(*ELEMENT_TYPES, "bfloat16", **_SHORT_NAMES)),
        help="of raw files (bytes)",
    )
    parser.add_argument(
        "--tolerance",
        type=flag_type(fields.real(0)),
        default=0.0,
        metavar="E",
        help="the absolute bound for floats (0)",
    )
    parser.add_argument(
        "--chunk-size", type=flag_type(fields.size(8, 64 * MIB)), default=256 * KIB, metavar="SIZE", help="256KiB"
    )
    parser.add_argument(
        "--trees",
        type=output_path,
        metavar="FOLDER",
        help="keep the digests here, so that a second comparison reads little",
    )
    parser.add_argument("--json", action="store_true")


def run_diff(arguments: argparse.Namespace) -> int:
    """Where two checkpoints, or two folders of them, differ: exactly, or past a bound. Exits 1 if they do."""
    if arguments.chunk_size % 8:
        raise InputError("--chunk-size must be a multiple of 8, so that no value is split. Change it.")
    method = Method(arguments.chunk_size, arguments.tolerance, arguments.dtype)
    with reading_files():
        found = compare_paths(arguments.first, arguments.second, method, arguments.trees)
    if arguments.json:
        print_json(_differences_json(found))
    else:
        print(_differences_text(found))
    return EXIT_FAILED if found.differences else EXIT_OK


def _differences_json(found: Differences) -> Json:
    return {
        "files": found.files,
        "differing_elements": found.differing_elements,
        "largest_error": found.largest_error,
        "first_diverging": found.first_diverging,
        "bytes_read": found.bytes_read,
        "differences": list(map(asdict, found.differences)),
    }


def _differences_text(found: Differences) -> str:
    effort = f"{counted(found.files, 'file')} compared, {format_size(found.bytes_read)} read"
    if not found.differences:
        return f"No difference ({effort})."
    heading = ["file", "tensor", "elements", "first offset", "largest error", ""]
    table = format_table([heading, *map(_difference_cells, found.differences[:_MOST_ROWS])])
    left_out = len(found.differences) - _MOST_ROWS
    more = f"\n... and {left_out:,} more; see --json" if left_out > 0 else ""
    where = counted(found.differing_elements, "element") if found.differing_elements else "their files"
    return f"{table}{more}\n\nThey differ in {where}, first in {printable(found.first_diverging)} ({effort})."


def _difference_cells(difference: Difference) -> list[str]:
    note = difference.mismatch or (f"{difference.non_finite:,} with NaN or infinity" if difference.non_finite else "")
    if not note and difference.as_bytes:
        note = "compared as bytes, with no tolerance"
    cells = [
        difference.file,
        difference.tensor or "-",
        f"{difference.differing_elements:,}",
        "-" if difference.first_offset is None else difference.first_offset,
        f"{difference.largest_error:.6g}" if difference.largest_error else "-",
        note,
    ]
    return list(map(printable, cells))


def configure_dedup(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="the versions, oldest first; each is a file or a folder"
    )
    parser.add_argument(
        "--chunk-size", type=flag_type(fields.size(1, 256 * MIB)), default=64 * KIB, metavar="SIZE", help="64KiB"
    )
    parser.add_argument("--json", action="store_true")


def run_dedup(arguments: argparse.Namespace) -> int:
    """What each incremental method would have stored for a series of real checkpoints, beside zstd."""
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
