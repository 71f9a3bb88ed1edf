"""The rule for an upload that is still open, whose parts cannot be read but do show their MD5."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

from dlio_benchmark.errors import StorageError
from dlio_benchmark.io.storage.base import Part, Storage, Upload
from dlio_benchmark.runtime.ownership.proof import Coverage, CoveredFile


def own_uploads(storage: Storage, coverage: Coverage, uploads: Iterable[Upload]) -> Iterator[Upload]:
    """Those of an unfinished manifest's files that hold its content, or are empty and began after it was written."""
    by_key: dict[str, list[Upload]] = {}
    for upload in uploads:
        by_key.setdefault(upload.key, []).append(upload)
    if coverage.finished or not by_key or not (manifest := storage.status(coverage.manifest_key)):
        return
    for file in coverage.files():
        for upload in by_key.get(file.key, ()):
            parts = storage.parts_of(upload)
            began_later = upload.started_ns is not None and upload.started_ns >= manifest.modified_ns
            if _holds(file, parts[0]) if parts else began_later:
                yield upload


def abort_own_uploads(storage: Storage, coverage: Coverage) -> None:
    """Before an unfinished manifest is replaced, as nothing could show afterwards whose they were."""
    if not coverage.finished:
        with contextlib.suppress(StorageError):  # a job need not have the right to list uploads
            for upload in list(own_uploads(storage, coverage, storage.open_uploads())):
                storage.abort_upload(upload)


def _holds(file: CoveredFile, part: Part) -> bool:
    """Parts are of one size, but for the last."""
    wanted, content = np.empty(part.size_bytes, np.uint8), file.content()
    for offset in ((part.number - 1) * part.size_bytes, max(0, file.nominal_bytes - part.size_bytes)):
        content.fill(wanted, offset)
        if hashlib.md5(wanted.data, usedforsecurity=False).hexdigest() == part.md5:
            return True
    return False
