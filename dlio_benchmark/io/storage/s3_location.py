"""The one resolver from settings, as users and mlpstorage give them, to a bucket and a prefix."""

import re
from dataclasses import dataclass

from dlio_benchmark.errors import InputError

SCHEME = "s3://"


@dataclass(frozen=True)
class Location:
    bucket: str
    prefix: str

    def object_key(self, key: str) -> str:
        return "/".join(filter(None, (self.prefix, key)))

    def url(self, key: str = "") -> str:
        return f"{SCHEME}{self.bucket}/{self.object_key(key)}"


def _parts(path: str) -> list[str]:
    return [part for part in path.removeprefix(SCHEME).split("/") if part not in ("", ".")]


def resolve(root: str, folder: str) -> Location:
    """The folder may be `s3://bucket/prefix`, `prefix` or `bucket/prefix`. The root is a bucket, or empty."""
    for path in (folder,) if folder.startswith(SCHEME) else (folder, root):
        if re.match(r"\w[\w+]+:/", path) and not path.startswith(SCHEME):
            raise InputError(f"{path} is not in a store that speaks S3. Write s3://BUCKET/PREFIX, or file:///PATH.")
    base, parts = _parts(root), _parts(folder)
    if not folder.startswith(SCHEME) and parts[:1] != base[:1]:
        parts = base + parts
    if not parts or not re.fullmatch(r"[\w.-]{3,255}", parts[0], re.ASCII):
        raise InputError(
            f"{folder!r} under {root!r} names no bucket. Write s3://BUCKET/PREFIX, or set storage.storage_root."
        )
    if not "".join(parts).isprintable():
        raise InputError(f"{folder!r} is not plain UTF-8 text, as an object's key must be. Choose another prefix.")
    return Location(parts[0], "/".join(parts[1:]))
