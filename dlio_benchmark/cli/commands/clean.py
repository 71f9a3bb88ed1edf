"""List the benchmark's own files in a folder, and remove them with --yes. On S3, list the uploads that a killed job
left open, and abort them with --yes."""

import argparse
import os
from functools import partial

from dlio_benchmark.activity import Activity
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.errors import EXIT_OK, InputError
from dlio_benchmark.io.storage import open_storage
from dlio_benchmark.ownership.proof import Usage
from dlio_benchmark.tools.clean import Leftover, clean_folder, clean_uploads
from dlio_benchmark.units import counted, format_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("place", metavar="FOLDER", help="a folder, or s3://BUCKET/PREFIX with the AWS variables set")
    parser.add_argument("--yes", action="store_true", help="remove them, and not only list them")


def run(arguments: argparse.Namespace) -> int:
    if arguments.place.startswith("s3://"):
        _clean_uploads(arguments.place, arguments.yes)
    else:
        _clean_folder(arguments.place, arguments.yes)
    return EXIT_OK


def _clean_folder(place: str, removes: bool) -> None:
    folder = os.path.abspath(os.path.expanduser(place.removeprefix("file://")))
    if not place or not os.path.isdir(folder):
        raise InputError("there is no such folder. Check the path; for a bucket, write s3://BUCKET/PREFIX.", place)
    total = sum(map(_show, clean_folder(folder, removes)), Usage())
    amount = f"{counted(total.files, 'file')}, {format_size(total.size_bytes)}"
    if not total.files:
        print("The benchmark has no files here.")
    elif removes:
        print(f"Removed {amount}.")
    else:
        print(f"The benchmark has {amount} here. Add --yes to remove them.")


def _show(leftover: Leftover) -> Usage:
    storage = leftover.storage
    for key in leftover.first_keys:
        print(printable(storage.locate(key)))
    if (more := leftover.usage.files - len(leftover.first_keys)) > 0:
        print(f"... and {more:,} more under {printable(storage.locate())}")
    for key in sorted(leftover.foreign):
        print(f"left alone, as not ours: {printable(storage.locate(key))}")
    return leftover.usage


def _clean_uploads(url: str, aborts: bool) -> None:
    count = 0
    for where, is_ours in clean_uploads(url, partial(open_storage, StorageSettings("s3"), activity=Activity()), aborts):
        count += is_ours
        verdict = "left alone, as not ours:" if not is_ours else "aborted" if aborts else "open"
        print(f"{verdict} {printable(where)}")
    if aborts:
        print(f"Aborted {counted(count, 'upload')}.")
    else:
        print(f"The benchmark has {counted(count, 'open upload')} here.{' Add --yes to abort them.' if count else ''}")
