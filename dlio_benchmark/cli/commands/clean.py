"""Abort the multipart uploads that a killed job left open. Do not run it while a job is writing there."""

import argparse
import re

from dlio_benchmark.activity import Activity
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.errors import EXIT_OK
from dlio_benchmark.extras import require
from dlio_benchmark.probe.pattern import manifest_key
from dlio_benchmark.storage.base import Storage
from dlio_benchmark.units import counted

# A checkpoint's file, or a dataset's.
_OURS = re.compile(
    r"(^|/)(global_epoch\d+_step\d+/([\w-]+\.pt|rank_\d+\.delta)|(train|valid)/(\d+/)?[^/]+_\d+_of_\d+\.\w+)$"
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="s3://BUCKET/PREFIX", help="the endpoint and keys come from the AWS variables")


def run(arguments: argparse.Namespace) -> int:
    require("s3", "object storage", "botocore")
    from dlio_benchmark.storage.s3 import S3Storage

    storage, aborted = S3Storage(StorageSettings("s3"), arguments.url, Activity(), 0), 0
    for key, upload_id in storage.open_uploads():
        if ours := bool(_OURS.search(storage.locate(key))) or _is_probe_file(storage, key):
            storage.abort_upload(key, upload_id)
        aborted += ours
        print(f"{'aborted' if ours else 'left alone, as not ours:'} {printable(storage.locate(key))}")
    print(f"Aborted {counted(aborted, 'upload')}.")
    return EXIT_OK


def _is_probe_file(storage: Storage, key: str) -> bool:
    """Its name is the user's choice, so only the manifest beside it can tell."""
    match = re.fullmatch(r"(.*/)?([^/]+)\.\d{8}", key)
    return match is not None and storage.size(f"{match[1] or ''}{manifest_key(match[2])}") is not None
