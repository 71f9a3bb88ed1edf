"""`dlio verify` and `clean`, which look after what the benchmark has stored."""

import argparse
import os
from dataclasses import asdict
from functools import partial

from dlio_benchmark import machine
from dlio_benchmark.activity import Activity
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.cli.program import print_json
from dlio_benchmark.config.schema import StorageSettings, StreamingSettings
from dlio_benchmark.errors import EXIT_FAILED, EXIT_INCONCLUSIVE, EXIT_OK, InputError
from dlio_benchmark.io.storage import open_storage
from dlio_benchmark.io.streaming import Streamer, tune
from dlio_benchmark.ownership.proof import Usage
from dlio_benchmark.tools.clean import Leftover, clean_folder, clean_uploads
from dlio_benchmark.units import counted, format_size
from dlio_benchmark.workloads.checkpoint.verify import verify_folder


def configure_verify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a checkpoint folder, or one checkpoint in it; or s3://BUCKET/PREFIX")
    parser.add_argument("--json", action="store_true")


def run_verify(arguments: argparse.Namespace) -> int:
    """Check stored checkpoints, every byte. Exits 1 if one is corrupt or missing, and 3 if that cannot be told."""
    if os.path.isfile(arguments.folder):
        raise InputError("this is a file. Give the folder of its checkpoint.", arguments.folder)
    activity = Activity()
    open_folder = partial(open_storage, _settings_for(arguments.folder), activity=activity)
    storage = open_folder(arguments.folder)
    tuning = tune(StreamingSettings(), storage.traits.for_reading(), len(machine.usable_cpus()), spares=True)
    findings = []
    for finding in verify_folder(storage, Streamer(tuning, activity), open_folder):
        findings.append(finding)
        if not arguments.json:
            print(f"{finding.verdict:10}  {finding.checkpoint}: {finding.detail}", flush=True)
    if arguments.json:
        print_json([asdict(finding) for finding in findings])
    verdicts = {finding.verdict for finding in findings}
    if verdicts & {"corrupt", "missing"}:
        return EXIT_FAILED
    return EXIT_INCONCLUSIVE if "unverified" in verdicts else EXIT_OK


def configure_clean(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("place", metavar="FOLDER", help="a folder, or s3://BUCKET/PREFIX with the AWS variables set")
    parser.add_argument("--yes", action="store_true", help="remove them, and not only list them")


def run_clean(arguments: argparse.Namespace) -> int:
    """List the benchmark's own files in a folder, and remove them with --yes.

    On S3, list the uploads that a killed job left open, and abort them with --yes.
    """
    if _settings_for(arguments.place).back_end.is_object_store:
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
    count, open_folder = 0, partial(open_storage, _settings_for(url), activity=Activity())
    for where, is_ours in clean_uploads(url, open_folder, aborts):
        count += is_ours
        verdict = "left alone, as not ours:" if not is_ours else "aborted" if aborts else "open"
        print(f"{verdict} {printable(where)}")
    if aborts:
        print(f"Aborted {counted(count, 'upload')}.")
    else:
        print(f"The benchmark has {counted(count, 'open upload')} here.{' Add --yes to abort them.' if count else ''}")


def _settings_for(place: str) -> StorageSettings:
    return StorageSettings("s3") if place.startswith("s3://") else StorageSettings()
