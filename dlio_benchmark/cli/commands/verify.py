"""Check stored checkpoints, every byte. Exits 1 if one is corrupt or missing, and 3 if that cannot be told."""

import argparse
import os
from dataclasses import asdict
from functools import partial

from dlio_benchmark import machine
from dlio_benchmark.activity import Activity
from dlio_benchmark.cli.program import print_json
from dlio_benchmark.config.schema import StorageSettings, StreamingSettings
from dlio_benchmark.errors import EXIT_FAILED, EXIT_INCONCLUSIVE, EXIT_OK, InputError
from dlio_benchmark.io.storage import open_storage
from dlio_benchmark.io.streaming import Streamer, tune
from dlio_benchmark.workloads.checkpoint.verify import verify_folder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a checkpoint folder, or one checkpoint in it; or s3://BUCKET/PREFIX")
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    if os.path.isfile(arguments.folder):
        raise InputError("this is a file. Give the folder of its checkpoint.", arguments.folder)
    activity = Activity()
    settings = StorageSettings("s3" if arguments.folder.startswith("s3://") else "local_fs")
    open_folder = partial(open_storage, settings, activity=activity)
    storage = open_folder(arguments.folder)
    streamer = Streamer(
        tune(StreamingSettings(), storage.traits.for_reading(), len(machine.usable_cpus()), spares=True), activity
    )
    findings = []
    for finding in verify_folder(storage, streamer, open_folder):
        findings.append(finding)
        if not arguments.json:
            print(f"{finding.verdict:10}  {finding.checkpoint}: {finding.detail}", flush=True)
    if arguments.json:
        print_json([asdict(finding) for finding in findings])
    verdicts = {finding.verdict for finding in findings}
    return (
        EXIT_FAILED if verdicts & {"corrupt", "missing"} else EXIT_INCONCLUSIVE if "unverified" in verdicts else EXIT_OK
    )
