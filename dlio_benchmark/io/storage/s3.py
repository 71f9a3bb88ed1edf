"""A prefix in a bucket, on any store that speaks S3."""

import contextlib
import copy
import http.client
import io
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.errors import CorruptError, InputError, MissingError, StorageError
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.storage import OpenOptions
from dlio_benchmark.io.storage.base import FileStatus, Reader, Storage, Traits, Upload, UploadPart, Writer
from dlio_benchmark.io.storage.oserrors import wrong_length
from dlio_benchmark.io.storage.s3_bucket import (
    OWN_MARK,
    BucketRules,
    Checksums,
    Versions,
    ask_for_rules,
    listable_prefix,
)
from dlio_benchmark.io.storage.s3_client import (
    Client,
    Endpoints,
    ShortBody,
    asks_to_slow_down,
    expects_tls,
    find_endpoints,
)
from dlio_benchmark.notices import Notice
from dlio_benchmark.terminal import tell
from dlio_benchmark.units import MIB

_MOST_PARTS = 10_000
_SLICE_BYTES = MIB  # between two signs of life


_SCHEME = "s3://"

_FIRST_CONTACT_ATTEMPTS = 4
_FIRST_CONTACT_SECONDS = 3


@dataclass(frozen=True)
class Location:
    bucket: str
    prefix: str

    def object_key(self, key: str) -> str:
        return "/".join(filter(None, (self.prefix, key)))

    def url(self, key: str = "") -> str:
        return f"{_SCHEME}{self.bucket}/{self.object_key(key)}"


def _parts(path: str) -> list[str]:
    return [part for part in path.removeprefix(_SCHEME).split("/") if part not in ("", ".")]


def resolve(root: str, folder: str) -> Location:
    """The folder may be `s3://bucket/prefix`, `prefix` or `bucket/prefix`. The root is a bucket, or empty."""
    for path in (folder,) if folder.startswith(_SCHEME) else (folder, root):
        if re.match(r"\w[\w+]+:/", path) and not path.startswith(_SCHEME):
            raise InputError(f"{path} is not in a store that speaks S3. Write s3://BUCKET/PREFIX, or file:///PATH.")
    base, parts = _parts(root), _parts(folder)
    if not folder.startswith(_SCHEME) and parts[:1] != base[:1]:
        parts = base + parts
    if not parts or not re.fullmatch(r"[\w.-]{3,255}", parts[0], re.ASCII):
        raise InputError(
            f"{folder!r} under {root!r} names no bucket. Write s3://BUCKET/PREFIX, or set storage.storage_root."
        )
    if not "".join(parts).isprintable():
        raise InputError(f"{folder!r} is not plain UTF-8 text, as an object's key must be. Choose another prefix.")
    return Location(parts[0], "/".join(parts[1:]))


@dataclass(frozen=True)
class _Setup:
    endpoints: Endpoints
    rules: BucketRules

    @property
    def notices(self) -> list[Notice]:
        return self.endpoints.notices + self.rules.notices


def find_setup(settings: StorageSettings, folder: str) -> _Setup:
    location, endpoints = resolve(settings.storage_root, folder), find_endpoints(settings)
    client = Client(settings, endpoints.of_rank(0), Activity(), _FIRST_CONTACT_SECONDS)
    _tell_once(endpoints.describe(client.endpoint))
    return _Setup(endpoints, ask_for_rules(client, location.bucket))


def open_folder(settings: StorageSettings, folder: str, activity: Activity, options: OpenOptions) -> Storage:
    location, endpoints, rules = resolve(settings.storage_root, folder), find_endpoints(settings), BucketRules()
    if isinstance(options.setup, _Setup):
        endpoints, rules = endpoints.or_stronger(options.setup.endpoints), options.setup.rules
    else:  # no job is there to put these in a result
        for notice in endpoints.notices:
            _tell_once(str(notice))
    return S3Storage(settings, location, activity, options.rank, endpoints, rules)


class _Body(io.RawIOBase):
    """A buffer as a request's body, sent without a copy. A part that is moving counts as progress."""

    def __init__(self, data: Buffer, activity: Activity) -> None:
        self._view, self._position, self._activity = data.data, 0, activity

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, len(self._view))[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        self._activity.advance()
        piece = self._view[self._position :][: size if size >= 0 else None]
        self._position += len(piece)
        return piece


class _ObjectWriter(Writer):
    """Each write is one part, and all but the last are `part_bytes` long. A lone short one is a plain PUT."""

    def __init__(
        self, client: Client, place: dict[str, str], url: str, part_bytes: int, activity: Activity, checksums: Checksums
    ) -> None:
        self._client, self._place, self._url, self._checksums = client, place, url, checksums
        self._part_bytes, self._activity = part_bytes, activity
        self._lock = threading.Lock()
        self._upload_id: str | None = None
        self._parts: dict[int, str] = {}
        self._written_bytes = 0
        self._may_have_orphans = False
        self._created_at = time.monotonic()

    def write_at(self, offset: int, data: Buffer) -> None:
        if not len(data):  # the commit stores an empty object, and twice would leave a version behind
            return
        api, number = self._client.api, offset // self._part_bytes + 1
        if number > _MOST_PARTS:
            raise StorageError(f"an object has at most {_MOST_PARTS:,} parts. Raise streaming.chunk_size.", self._url)
        if offset == 0 and len(data) < self._part_bytes:
            self._activity.before_change()
            self._send("PUT", partial(api.put_object, Metadata=OWN_MARK), data)
        else:
            request = partial(api.upload_part, UploadId=self._start(), PartNumber=number)
            self._parts[number] = self._send(f"upload of the part at offset {offset}", request, data)["ETag"]
        with self._lock:
            self._written_bytes += len(data)

    def commit(self, durable: bool) -> None:
        """An object counts once the store has completed it and shows its right length. That is always durable."""
        api, call = self._client.api, self._client.call
        self._activity.before_change()
        own_tag = None
        if self._upload_id:
            parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._parts.items())]
            upload = {**self._place, "UploadId": self._upload_id, "MultipartUpload": {"Parts": parts}}
            with contextlib.suppress(MissingError):  # an earlier try completed it, and its answer was lost
                answer = call("completing the upload", self._url, lambda: api.complete_multipart_upload(**upload))
                own_tag = answer.get("ETag")
        elif not self._written_bytes:
            request = partial(api.put_object, **self._place, Body=b"", Metadata=OWN_MARK)
            call("PUT", self._url, partial(self._checksums.send, request, b""))
        head = call("HEAD", self._url, lambda: api.head_object(**self._place))
        if head["ContentLength"] != self._written_bytes:
            if own_tag and own_tag == head.get("ETag"):  # or else another client may have put it there since
                call("DELETE", self._url, lambda: api.delete_object(**self._place))
            found = f"{head['ContentLength']} bytes"
            raise CorruptError(
                f"the store kept {found}, not the {self._written_bytes} that were sent. Check the store.", self._url
            )
        self._forget()

    def close(self) -> None:
        pass

    def abort(self) -> None:
        """If it fails, the writer stays among the activity's clean-ups, and the job's error says so."""
        with self._lock, contextlib.suppress(StorageError):
            if self._upload_id:
                _abort_upload(self._client, self._place, self._upload_id, self._url)
            elif self._may_have_orphans and self.abort in self._activity.on_cancel:
                self._abort_orphans()
            self._forget()

    def _send(self, verb: str, request: Callable[..., Any], data: Buffer) -> Any:
        def attempt(**checksum: str) -> Any:
            return request(**self._place, **checksum, Body=_Body(data, self._activity))

        return self._client.call(verb, self._url, partial(self._checksums.send, attempt, data.data))

    def _start(self) -> str:
        with self._lock:
            self._activity.advance()  # nothing may be started once the job is ending
            if not self._upload_id:
                self._activity.before_change()
                self._activity.on_cancel.add(self.abort)
                self._upload_id = self._create_upload()
            return self._upload_id

    def _create_upload(self) -> str:
        def create() -> str:
            if self._may_have_orphans:
                with contextlib.suppress(StorageError):  # a job need not have the right to list uploads
                    self._abort_orphans()
            had_orphans, self._may_have_orphans = self._may_have_orphans, True
            try:
                upload_id: str = self._client.api.create_multipart_upload(**self._place, Metadata=OWN_MARK)["UploadId"]
            except Exception as error:
                self._may_have_orphans = had_orphans or not asks_to_slow_down(error)
                raise
            return upload_id

        return self._client.call("starting the upload", self._url, create)

    def _abort_orphans(self) -> None:
        """A request whose answer was lost may still have opened an upload, which nothing else would close.

        Such an upload has no parts, and by the store's clock it is no older than this writer.
        """
        client, place = self._client, self._place
        page = client.call(
            "listing the open uploads",
            self._url,
            lambda: client.api.list_multipart_uploads(
                Bucket=place["Bucket"], Prefix=listable_prefix(place["Bucket"], place["Key"])
            ),
            cancellable=False,
        )
        date = page["ResponseMetadata"]["HTTPHeaders"].get("date")
        now = parsedate_to_datetime(date).timestamp() if date else time.time()
        earliest = now - (time.monotonic() - self._created_at) - 1  # some stores keep only whole seconds
        for upload in page.get("Uploads", []):
            is_new = "Initiated" in upload and upload["Initiated"].timestamp() >= earliest
            if is_new and upload["Key"] == place["Key"] and not _parts_of(client, place, upload["UploadId"], self._url):
                _abort_upload(client, place, upload["UploadId"], self._url)

    def _forget(self) -> None:
        self._upload_id = None
        self._activity.on_cancel.discard(self.abort)


def _abort_upload(client: Client, place: dict[str, str], upload_id: str, url: str) -> None:
    with contextlib.suppress(MissingError):
        client.call(
            "aborting the upload", url, lambda: client.api.abort_multipart_upload(**place, UploadId=upload_id), 5, False
        )


def _open_uploads(client: Client, bucket: str, prefix: str, url: str) -> list[dict[str, Any]]:
    def list_all() -> list[dict[str, Any]]:
        pages = client.api.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=prefix)
        return [upload for page in pages for upload in page.get("Uploads", [])]

    return client.call("listing the open uploads", url, list_all, cancellable=False)


def _parts_of(client: Client, place: dict[str, str], upload_id: str, url: str) -> list[UploadPart]:
    """The first thousand."""
    with contextlib.suppress(MissingError):
        page = client.call(
            "listing the parts", url, lambda: client.api.list_parts(**place, UploadId=upload_id), cancellable=False
        )
        return [UploadPart(part["PartNumber"], part["Size"], part["ETag"].strip('"')) for part in page.get("Parts", [])]
    return []


class _ObjectReader(Reader):
    def __init__(self, client: Client, place: dict[str, str], url: str, size_bytes: int, activity: Activity) -> None:
        self._client, self._place, self._url, self.size_bytes, self._activity = client, place, url, size_bytes, activity

    def read_into(self, offset: int, out: Buffer) -> None:
        if offset + len(out) > self.size_bytes:
            raise wrong_length(self._url, self.size_bytes, offset + len(out))
        if len(out):
            self._client.call(f"GET at offset {offset}", self._url, lambda: self._get(offset, out.data))

    def close(self) -> None:
        pass

    def _get(self, offset: int, out: memoryview) -> None:
        response = self._client.api.get_object(**self._place, Range=f"bytes={offset}-{offset + len(out) - 1}")
        with contextlib.closing(response["Body"]) as body:
            if response["ContentLength"] != len(out):
                raise ShortBody
            # urllib3's readinto copies every byte twice; the http.client response under it receives in place.
            # These attributes are private, so the public way stands ready.
            wrapper = getattr(body, "_raw_stream", None)
            direct = getattr(wrapper, "_fp", None)
            stream = direct if isinstance(direct, http.client.HTTPResponse) else body
            while out:
                if not (count := stream.readinto(out[:_SLICE_BYTES])):
                    raise ShortBody
                out = out[count:]
                self._activity.advance()
            if wrapper and stream is direct:
                wrapper.release_conn()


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
        most_parts=_MOST_PARTS,
        client_cache=False,
        is_remote=True,
    )

    def __init__(
        self,
        settings: StorageSettings,
        location: Location,
        activity: Activity,
        rank: int,
        endpoints: Endpoints,
        rules: BucketRules,
    ) -> None:
        self._location, self._activity = location, activity
        self._client = Client(settings, endpoints.of_rank(rank), activity)
        if rank == 0:
            _tell_once(endpoints.describe(self._client.endpoint))
        self._api, self._call = self._client.api, self._client.call
        self._checksums = Checksums(rules)
        self._versions = Versions(rules, _tell_once if rank == 0 else lambda _: None)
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
        return _ObjectWriter(
            self._client, self._place(key), self.locate(key), chunk_bytes, self._activity, self._checksums
        )

    def open(self, key: str, size_bytes: int | None = None, cold: bool = False) -> Reader:
        found_bytes = self._head(key).size_bytes
        if size_bytes is not None and found_bytes != size_bytes:
            raise wrong_length(self.locate(key), found_bytes, size_bytes)
        return _ObjectReader(self._client, self._place(key), self.locate(key), found_bytes, self._activity)

    def status(self, key: str) -> FileStatus | None:
        with contextlib.suppress(MissingError):
            return self._head(key)
        return None

    def list(self, folder: str = "", prefix: str = "") -> Iterator[str]:
        above = f"{self._location.object_key(folder)}/".lstrip("/")
        bucket, start = self._location.bucket, above + prefix
        request: dict[str, Any] = {"Bucket": bucket, "Prefix": listable_prefix(bucket, start), "Delimiter": "/"}
        while True:
            page = self._call("listing", self.locate(folder), partial(self._api.list_objects_v2, **request))
            if "IsTruncated" not in page:
                raise StorageError("the answer was no listing. Check the endpoint, and any proxy.", self.locate(folder))
            keys = [entry["Key"] for entry in page.get("Contents", [])] + [
                entry["Prefix"] for entry in page.get("CommonPrefixes", [])
            ]
            yield from filter(None, (key.removeprefix(above).rstrip("/") for key in keys if key.startswith(start)))
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]
            self._activity.advance()

    def remove(self, key: str) -> None:
        place, url = self._place(key), self.locate(key)
        version = self._versions.own_version(self._client, place, url)
        self._activity.before_change()
        with contextlib.suppress(MissingError):
            answer = self._call("DELETE", url, lambda: self._api.delete_object(**place))
            self._versions.erase(self._client, place, url, version)
            self._versions.erase_lone_marker(self._client, place, url, answer)

    def put(self, key: str, content: bytes, durable: bool) -> None:
        place, url = self._place(key), self.locate(key)
        replaced = self._versions.own_version(self._client, place, url)
        self.add(key, content)
        self._versions.erase(self._client, place, url, replaced)

    def add(self, key: str, content: bytes) -> None:
        self._activity.before_change()
        request = partial(self._api.put_object, **self._place(key), Body=content, Metadata=OWN_MARK)
        self._call("PUT", self.locate(key), partial(self._checksums.send, request, content))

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
            for upload in _open_uploads(self._client, self._location.bucket, "", self.locate())
            if upload["Key"].startswith(prefix)
        ]

    def parts_of(self, upload: Upload) -> Sequence[UploadPart]:
        return _parts_of(self._client, self._place(upload.key), upload.id, self.locate(upload.key))

    def abort_upload(self, upload: Upload) -> None:
        self._activity.before_change()
        _abort_upload(self._client, self._place(upload.key), upload.id, self.locate(upload.key))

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
            if expects_tls(client.endpoint):
                message = f"{client.endpoint} expects TLS, and was sent plain HTTP. Write the endpoint with https://."
                raise InputError(message, error.file) from None
            raise InputError(error.message, error.file) from None
        raise InputError(f"{client.endpoint} does not answer as S3 does. Correct the endpoint.", self.locate())
