"""List the benchmark's own files in a folder, and remove them with --yes. On S3, abort the uploads that a killed
job left open; do not run it while a job is writing there."""

import argparse
import os
from functools import partial

from dlio_benchmark.activity import Activity
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.errors import EXIT_OK, InputError
from dlio_benchmark.io.storage import open_storage
from dlio_benchmark.tools.cleaning import Leftover, find_leftovers, sort_uploads
from dlio_benchmark.units import counted, format_size

_LISTED_FILES = 20  # for each manifest


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("place", metavar="FOLDER", help="a folder, or s3://BUCKET/PREFIX with the AWS variables set")
    parser.add_argument("--yes", action="store_true", help="remove the files, and not only list them")


def run(arguments: argparse.Namespace) -> int:
    if arguments.place.startswith("s3://"):
        _abort_uploads(arguments.place)
    else:
        _clean_folder(arguments.place, arguments.yes)
    return EXIT_OK


def _clean_folder(place: str, removes: bool) -> None:
    folder = os.path.abspath(os.path.expanduser(place.removeprefix("file://")))
    if not place or not os.path.isdir(folder):
        raise InputError("there is no such folder. Check the path; for a bucket, write s3://BUCKET/PREFIX.", place)
    leftovers = find_leftovers(folder)
    files = sum(_list_and_remove(leftover, removes) for leftover in leftovers)
    amount = f"{counted(files, 'file')}, {format_size(sum(leftover.usage.size_bytes for leftover in leftovers))}"
    if not files:
        print("The benchmark has no files here.")
    elif removes:
        print(f"Removed {amount}.")
    else:
        print(f"The benchmark has {amount} here. Add --yes to remove them.")


def _list_and_remove(leftover: Leftover, removes: bool) -> int:
    storage, count = leftover.storage, 0
    for count, key in enumerate(leftover.files(), start=1):
        if removes:
            storage.remove(key)
        if count <= _LISTED_FILES:
            print(printable(storage.locate(key)))
    if count > _LISTED_FILES:
        print(f"... and {count - _LISTED_FILES:,} more under {printable(storage.locate())}")
    for key in sorted(leftover.foreign):
        print(f"left alone, as not ours: {printable(storage.locate(key))}")
    if removes:
        leftover.remove_folders()
    return count


def _abort_uploads(url: str) -> None:
    open_folder = partial(open_storage, StorageSettings("s3"), activity=Activity())
    storage, aborted = open_folder(url), 0
    for upload, is_ours in sort_uploads(storage, open_folder):
        if is_ours:
            storage.abort_upload(upload)
            aborted += 1
        print(f"{'aborted' if is_ours else 'left alone, as not ours:'} {printable(storage.locate(upload.key))}")
    print(f"Aborted {counted(aborted, 'upload')}.")
