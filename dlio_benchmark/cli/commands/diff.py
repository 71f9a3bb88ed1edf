"""Where two checkpoints, or two folders of them, differ: exactly, or past a bound. Exits 1 if they do."""

import argparse
import codecs
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from dlio_benchmark.analysis.text import printable
from dlio_benchmark.cli.program import flag_type, output_path, print_json, reading_files
from dlio_benchmark.config import fields
from dlio_benchmark.config.training import ELEMENT_TYPES
from dlio_benchmark.errors import EXIT_FAILED, EXIT_OK, InputError
from dlio_benchmark.io.tensorfiles.source import TensorSet, in_order, sources_under
from dlio_benchmark.io.tensorfiles.tensor import Tensor
from dlio_benchmark.tools.diff import Difference, Method, compare_files
from dlio_benchmark.units import KIB, MIB, counted, format_size, format_table
from dlio_benchmark.workloads.checkpoint.read_marks import mark_files_as_read

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b\x08")  # zip, which torch.save writes, and gzip
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_MOST_ROWS = 40


def configure(parser: argparse.ArgumentParser) -> None:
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


def run(arguments: argparse.Namespace) -> int:
    if arguments.chunk_size % 8:
        raise InputError("--chunk-size must be a multiple of 8, so that no value is split. Change it.")
    with reading_files():
        answer = _compare(arguments)
    if arguments.json:
        print_json(answer)
    else:
        print(_as_text(answer))
    return EXIT_FAILED if answer["differences"] else EXIT_OK


def _pairs(first: Path, second: Path, trees: Path | None) -> dict[str, tuple[TensorSet | None, TensorSet | None]]:
    """By relative path."""
    if not first.is_dir() and not second.is_dir():
        return {first.name: (TensorSet((first,)), TensorSet((second,)))}
    own, other = (sources_under(folder, trees) for folder in (first, second))
    if not own and not other:
        raise InputError("neither folder holds a file. Check the paths.")
    return {name: (own.get(name), other.get(name)) for name in sorted(own | other, key=in_order)}


def _method_for(arguments: argparse.Namespace, paths: tuple[Path, Path]) -> Method:
    """In folders, --dtype does not apply to the settings and notes that lie beside the tensors."""
    method = Method(arguments.chunk_size, arguments.tolerance, arguments.dtype)
    item_bytes = Tensor("", method.raw_dtype, "").item_bytes
    fits = not any(path.stat().st_size % item_bytes for path in paths)
    is_side_file = arguments.first.is_dir() and (not fits or all(map(_is_text_or_archive, paths)))
    return replace(method, raw_dtype=None) if is_side_file else method


def _is_text_or_archive(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(4 * KIB)
    try:
        return head.startswith(_ARCHIVES) or not _CONTROL_BYTE.search(codecs.utf_8_decode(head)[0].encode())
    except UnicodeDecodeError:
        return False


def _compare(arguments: argparse.Namespace) -> dict[str, Any]:
    rows, bytes_read = [], 0
    pairs = _pairs(arguments.first, arguments.second, arguments.trees)
    mark_files_as_read(source.paths[0] for pair in pairs.values() for source in pair if source)
    for name, (first, second) in pairs.items():
        differences = [Difference("", mismatch=f"only in {arguments.first if first else arguments.second}")]
        if first and second:
            differences, count = compare_files(
                first, second, _method_for(arguments, (first.paths[0], second.paths[0])), arguments.trees
            )
            bytes_read += count
        rows += [{"file": name, **asdict(difference)} for difference in differences]
    return {
        "files": len(pairs),
        "differing_elements": sum(row["differing_elements"] for row in rows),
        "largest_error": max((row["largest_error"] for row in rows), default=0.0),
        "first_diverging": rows[0]["file"] if rows else None,
        "bytes_read": bytes_read,
        "differences": rows,
    }


def _as_text(answer: dict[str, Any]) -> str:
    effort = f"{counted(answer['files'], 'file')} compared, {format_size(answer['bytes_read'])} read"
    if not answer["differences"]:
        return f"No difference ({effort})."
    table = [["file", "tensor", "elements", "first offset", "largest error", ""]]
    for row in answer["differences"][:_MOST_ROWS]:
        note = row["mismatch"] or (f"{row['non_finite']:,} with NaN or infinity" if row["non_finite"] else "")
        if not note and row["as_bytes"]:
            note = "compared as bytes, with no tolerance"
        offset = "-" if row["first_offset"] is None else row["first_offset"]
        cells = [
            row["file"],
            row["tensor"] or "-",
            f"{row['differing_elements']:,}",
            offset,
            f"{row['largest_error']:.6g}" if row["largest_error"] else "-",
            note,
        ]
        table.append(list(map(printable, cells)))
    left_out = len(answer["differences"]) - _MOST_ROWS
    more = f"\n... and {left_out:,} more; see --json" if left_out > 0 else ""
    count, first = answer["differing_elements"], printable(answer["first_diverging"])
    verdict = f"They differ in {counted(count, 'element') if count else 'their files'}, first in {first}"
    return f"{format_table(table)}{more}\n\n{verdict} ({effort})."
