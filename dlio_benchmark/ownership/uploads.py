"""The rule for an upload that is still open, whose parts cannot be read but do show their MD5."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

from dlio_benchmark.errors import StorageError
from dlio_benchmark.io.storage.base import Part, Storage, Upload
from dlio_benchmark.ownership.proof import Content, ManifestFiles


def own_uploads(storage: Storage, listed: ManifestFiles, uploads: Iterable[Upload]) -> Iterator[Upload]:
    """Those of an unfinished manifest's files that hold its content, or are empty and began after it was written."""
    by_key: dict[str, list[Upload]] = {}
    for upload in uploads:
        by_key.setdefault(upload.key, []).append(upload)
    if listed.is_finished or not by_key or not (manifest := storage.status(listed.manifest_key)):
        return
    for key, content in listed.files():
        for upload in by_key.get(key, ()) if content else ():
            parts = storage.parts_of(upload)
            began_later = upload.started_ns is not None and upload.started_ns >= manifest.modified_ns
            if _holds(content(), parts[0]) if parts and content else began_later:
                yield upload


def abort_own_uploads(storage: Storage, listed: ManifestFiles) -> None:
    if not listed.is_finished:
        with contextlib.suppress(StorageError):  # a job need not have the right to list uploads
            for upload in list(own_uploads(storage, listed, storage.open_uploads())):
                storage.abort_upload(upload)


def _holds(content: Content, part: Part) -> bool:
    """Parts are of one size, but for the last."""
    wanted = np.empty(part.size_bytes, np.uint8)
    for offset in ((part.number - 1) * part.size_bytes, max(0, content.size_bytes - part.size_bytes)):
        content.fill(wanted, offset)
        if hashlib.md5(wanted.data, usedforsecurity=False).hexdigest() == part.md5:
            return True
    return False
