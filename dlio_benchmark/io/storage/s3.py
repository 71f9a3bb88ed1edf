"""A prefix in a bucket, on any store that speaks S3."""

import contextlib
import copy
import secrets
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.errors import InputError, MissingError, StorageError
from dlio_benchmark.io.storage.base import FileStatus, Part, Reader, Storage, Traits, Upload, Writer
from dlio_benchmark.io.storage.oserrors import wrong_length
from dlio_benchmark.io.storage.s3_client import Client
from dlio_benchmark.io.storage.s3_endpoints import Endpoints, find_endpoints
from dlio_benchmark.io.storage.s3_location import resolve
from dlio_benchmark.io.storage.s3_objects import (
    MOST_PARTS,
    ObjectReader,
    ObjectWriter,
    abort_upload,
    open_uploads,
    parts_of,
)
from dlio_benchmark.terminal import tell
from dlio_benchmark.units import MIB

_FIRST_CONTACT_ATTEMPTS = 4
_FIRST_CONTACT_SECONDS = 3


@cache
def _tell_once(line: str) -> None:
    tell(line)


def _nanoseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1e9)


class S3Storage(Storage):
    traits = Traits(
        chunk_bytes=16 * MIB,
        least_threads=4,
        most_threads=8,
        least_part_bytes=5 * MIB,
        most_parts=MOST_PARTS,
        client_cache=False,
        is_remote=True,
    )

    def __init__(
        self, settings: StorageSettings, folder: str, activity: Activity, rank: int, endpoints: Endpoints | None = None
    ) -> None:
        """A job gives the `endpoints` that its ranks agreed on."""
        self._location, self._activity = resolve(settings.storage_root, folder), activity
        if not endpoints:
            endpoints = find_endpoints(settings)
            for notice in endpoints.notices:
                _tell_once(f"warning [{notice.code}]: {notice.message}")
        self._client = Client(settings, endpoints.of_rank(rank), activity)
        if rank == 0:
            _tell_once(endpoints.describe(self._client.endpoint))
        self._api, self._call = self._client.api, self._client.call
        self._check_access(Client(settings, endpoints.of_rank(rank), activity, _FIRST_CONTACT_SECONDS))

    def locate(self, key: str = "") -> str:
        return self._location.url(key)

    def create(self, key: str, size_bytes: int, chunk_bytes: int) -> Writer:
        if self.size(key) is not None:
            raise StorageError(
                "the object exists. Something else made it; give each job a prefix of its own.", self.locate(key)
            )
        return self.create_whole(key, chunk_bytes)

    def create_whole(self, key: str, chunk_bytes: int) -> Writer:
        return ObjectWriter(self._client, self._place(key), self.locate(key), chunk_bytes, self._activity)

    def open(self, key: str, size_bytes: int | None = None, cold: bool = False) -> Reader:
        found_bytes = self._head(key).size_bytes
        if size_bytes is not None and found_bytes != size_bytes:
            raise wrong_length(self.locate(key), found_bytes, size_bytes)
        return ObjectReader(self._client, self._place(key), self.locate(key), found_bytes, self._activity)

    def status(self, key: str) -> FileStatus | None:
        with contextlib.suppress(MissingError):
            return self._head(key)
        return None

    def list(self, folder: str = "", prefix: str = "") -> Iterator[str]:
        above = f"{self._location.object_key(folder)}/".lstrip("/")
        request: dict[str, Any] = {"Bucket": self._location.bucket, "Prefix": above + prefix, "Delimiter": "/"}
        while True:
            page = self._call("listing", self.locate(folder), partial(self._api.list_objects_v2, **request))
            if "IsTruncated" not in page:
                raise StorageError("the answer was no listing. Check the endpoint, and any proxy.", self.locate(folder))
            keys = [entry["Key"] for entry in page.get("Contents", [])] + [
                entry["Prefix"] for entry in page.get("CommonPrefixes", [])
            ]
            yield from filter(None, (key.removeprefix(above).rstrip("/") for key in keys))
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]
            self._activity.advance()

    def remove(self, key: str) -> None:
        self._activity.before_change()
        with contextlib.suppress(MissingError):
            self._call("DELETE", self.locate(key), lambda: self._api.delete_object(**self._place(key)))

    def put(self, key: str, content: bytes, durable: bool) -> None:
        self._activity.before_change()
        self._call("PUT", self.locate(key), lambda: self._api.put_object(**self._place(key), Body=content))

    def get(self, key: str, limit_bytes: int) -> bytes | None:
        def fetch() -> bytes:
            response = self._api.get_object(**self._place(key))
            with contextlib.closing(response["Body"]) as body:
                # Reading to the end is what makes botocore notice a body that was cut short.
                content: bytes = body.read(limit_bytes if response["ContentLength"] > limit_bytes else None)
                return content

        with contextlib.suppress(MissingError):
            return self._call("GET", self.locate(key), fetch)
        return None

    def describe(self) -> dict[str, str | bool | None]:
        return {"location": self.locate(), "io_mode": "s3", "endpoint": self._client.endpoint}

    def open_uploads(self) -> Sequence[Upload]:
        """MinIO lists by exact key or not at all, so the whole bucket's are fetched."""
        prefix = f"{self._location.prefix}/".lstrip("/")
        return [
            Upload(
                upload["Key"].removeprefix(prefix),
                upload["UploadId"],
                _nanoseconds(upload["Initiated"]) if "Initiated" in upload else None,
            )
            for upload in open_uploads(self._client, self._location.bucket, "", self.locate())
            if upload["Key"].startswith(prefix)
        ]

    def parts_of(self, upload: Upload) -> Sequence[Part]:
        return parts_of(self._client, self._place(upload.key), upload.id, self.locate(upload.key))

    def abort_upload(self, upload: Upload) -> None:
        self._activity.before_change()
        abort_upload(self._client, self._place(upload.key), upload.id, self.locate(upload.key))

    def reporting_to(self, activity: Activity) -> Storage:
        other = copy.copy(self)
        other._activity, other._client = activity, self._client.reporting_to(activity)
        other._call = other._client.call
        return other

    def _place(self, key: str) -> dict[str, str]:
        return {"Bucket": self._location.bucket, "Key": self._location.object_key(key)}

    def _head(self, key: str) -> FileStatus:
        head = self._call("HEAD", self.locate(key), lambda: self._api.head_object(**self._place(key)))
        modified_ns = _nanoseconds(head["LastModified"])
        return FileStatus(int(head["ContentLength"]), modified_ns, modified_ns)

    def _check_access(self, client: Client) -> None:
        """A GET of a key that is not there: unlike HEAD its refusals give a reason, and unlike LIST it is cheap."""
        if urlsplit(client.endpoint).path.strip("/").rpartition("/")[2] == self._location.bucket:
            raise InputError("the endpoint ends in the bucket's name. Write it as https://HOST:PORT.", self.locate())
        try:
            request = partial(client.api.get_object, **self._place(f".dlio-access-check-{secrets.token_hex(4)}"))
            client.call("the first request", self.locate(), request, _FIRST_CONTACT_ATTEMPTS)["Body"].close()
        except MissingError:
            return
        except StorageError as error:
            raise InputError(error.message, error.file) from None
        raise InputError(f"{client.endpoint} does not answer as S3 does. Correct the endpoint.", self.locate())
