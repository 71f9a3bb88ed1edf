"""Where buckets differ: directory buckets list by whole folders, Object Lock wants checksums, and versions stay."""

import base64
import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from botocore.exceptions import ClientError

from dlio_benchmark.errors import MissingError, StorageError
from dlio_benchmark.io.storage.s3_client import Client
from dlio_benchmark.notices import Notice
from dlio_benchmark.units import counted

OWN_MARK = {"writer": "dlio_benchmark"}  # the metadata of each version that we store
_DIRECTORY_BUCKET_SUFFIX = "--x-s3"
_VERSIONS_KEPT = (
    "warning [versions_kept]: The bucket keeps versions, and did not let the benchmark delete its own, so what it "
    "removes is still stored and billed. Allow s3:DeleteObjectVersion, or expire them with a lifecycle rule."
)


@dataclass(frozen=True)
class BucketRules:
    may_keep_versions: bool = True  # also where the key may not ask
    retention: str = ""  # for which Object Lock holds each new object, such as "30 days"

    @property
    def notices(self) -> list[Notice]:
        finding = (
            f"Object Lock holds all that this run writes for {self.retention}, so it is billed even once removed. "
            "It also needs an MD5 of each part, which counts in the write's time."
        )
        return [Notice("object_lock", finding, "Use a bucket with no default retention.")] if self.retention else []


def ask_for_rules(client: Client, bucket: str) -> BucketRules:
    """A refusal is no fault: the key need not have these rights, and not every store has these requests."""

    def ask(request: Callable[..., Any]) -> Any:
        return client.call("asking about the bucket", bucket, partial(request, Bucket=bucket), 1, cancellable=False)

    if bucket.endswith(_DIRECTORY_BUCKET_SUFFIX):
        return BucketRules(may_keep_versions=False)
    with contextlib.suppress(StorageError):
        if not ask(client.api.get_bucket_versioning).get("Status"):
            return BucketRules(may_keep_versions=False)
        lock = ask(client.api.get_object_lock_configuration).get("ObjectLockConfiguration", {})
        period = lock.get("Rule", {}).get("DefaultRetention", {})
        for key, unit in (("Days", "day"), ("Years", "year")):
            if period.get(key):
                return BucketRules(retention=counted(period[key], unit))
    return BucketRules()


def listable_prefix(bucket: str, prefix: str) -> str:
    """A directory bucket takes only prefixes that end in a slash. The caller then picks from the whole folder."""
    return prefix[: prefix.rfind("/") + 1] if bucket.endswith(_DIRECTORY_BUCKET_SUFFIX) else prefix


class Checksums:
    """Hashing can make the client the limit, so an MD5 goes only to a bucket that demands one."""

    def __init__(self, rules: BucketRules) -> None:
        self._are_needed = bool(rules.retention)

    def send(self, request: Callable[..., Any], body: bytes | memoryview) -> Any:
        if not self._are_needed:
            try:
                return request()
            except ClientError as error:  # where the key could not ask about the lock, this is how we learn of it
                if "content-md5" not in str(error.response["Error"].get("Message")).lower():
                    raise
                self._are_needed = True
        return request(ContentMD5=base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode())


class Versions:
    """In a versioned bucket, a DELETE or a PUT only hides the old bytes. This deletes them, if they are ours.

    A version goes only if it was the current one, which the caller has proved, and if it also carries our mark.
    It is hidden first, so that no older version shows even for a moment.
    """

    def __init__(self, rules: BucketRules, warn: Callable[[str], None]) -> None:
        self._can_erase, self._warn = rules.may_keep_versions and not rules.retention, warn

    def own_version(self, client: Client, place: dict[str, str], url: str) -> str | None:
        if self._can_erase:
            with contextlib.suppress(MissingError):
                head = client.call("HEAD", url, partial(client.api.head_object, **place))
                metadata = {name.lower(): value for name, value in head.get("Metadata", {}).items()}
                # With versioning suspended, "null" would next name whatever took this one's place.
                if OWN_MARK.items() <= metadata.items() and head.get("VersionId", "null") != "null":
                    return str(head["VersionId"])
        return None

    def erase(self, client: Client, place: dict[str, str], url: str, version: str | None) -> None:
        try:
            if version:
                client.call("DELETE", url, partial(client.api.delete_object, **place, VersionId=version))
        except StorageError:
            self._warn(_VERSIONS_KEPT)

    def erase_lone_marker(self, client: Client, place: dict[str, str], url: str, deletion: dict[str, Any]) -> None:
        """The marker that our DELETE made, unless it hides something. A lease would leave one every second."""
        if not (self._can_erase and deletion.get("DeleteMarker")):
            return
        request = partial(client.api.list_object_versions, Bucket=place["Bucket"], Prefix=place["Key"], MaxKeys=2)
        with contextlib.suppress(StorageError):  # a marker holds no data
            page = client.call("listing the versions", url, request)
            entries = [*page.get("Versions", []), *page.get("DeleteMarkers", [])]
            marker = deletion.get("VersionId", "null")
            if marker != "null" and [each["VersionId"] for each in entries if each["Key"] == place["Key"]] == [marker]:
                self.erase(client, place, url, marker)
