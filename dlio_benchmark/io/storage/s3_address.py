"""Where S3's requests go: the endpoints, the bucket and the prefix, as users and mlpstorage give them."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dlio_benchmark.config.limits import ENDPOINT_FILE_BYTES
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.config.yamlfile import read_text
from dlio_benchmark.errors import InputError
from dlio_benchmark.notices import Notice

_KEYS = ("storage.endpoint_uris", "storage.storage_options.endpoint_url")
_VARIABLES = (
    "S3_ENDPOINT_URIS",
    "S3_ENDPOINT_TEMPLATE",
    "S3_ENDPOINT_FILE",
    "AWS_ENDPOINT_URL_S3",
    "AWS_ENDPOINT_URL",
    "S3_ENDPOINT",
)
_SOURCES = (*_KEYS, *_VARIABLES, "")
_RANGE = re.compile(r"\{(\d{1,9})\.\.\.(\d{1,9})\}")
_MOST_ENDPOINTS = 10_000
_SHOWN_ENDPOINTS = 3


@dataclass(frozen=True)
class Endpoints:
    source: str = ""  # without one, AWS's configuration files decide, or else it is AWS itself
    urls: tuple[str, ...] = ()
    overruled: tuple[str, ...] = ()  # later sources that name other endpoints

    def of_rank(self, rank: int) -> str | None:
        """Several are dealt to the ranks in turn."""
        return self.urls[rank % len(self.urls)] if self.urls else None

    def or_stronger(self, other: "Endpoints") -> "Endpoints":
        """A launcher passes on only some variables, so a rank may lack the one that rank 0 went by."""
        return min(self, other, key=lambda endpoints: _SOURCES.index(endpoints.source))

    def describe(self, default: str) -> str:
        more = f" and {len(self.urls) - _SHOWN_ENDPOINTS:,} more" if len(self.urls) > _SHOWN_ENDPOINTS else ""
        source = f"from {self.source}" if self.source else "as no key or variable names one"
        return f"S3 endpoint: {' '.join(self.urls[:_SHOWN_ENDPOINTS]) or default}{more} ({source})"

    @property
    def notices(self) -> list[Notice]:
        return [
            Notice("endpoints_disagree", f"{name} names another endpoint than {self.source}, which was used.")
            for name in self.overruled
        ]


def find_endpoints(settings: StorageSettings) -> Endpoints:
    given = dict(zip(_KEYS, (settings.endpoint_uris, settings.storage_options.get("endpoint_url")), strict=True))
    given |= {name: os.environ.get(name, "").strip() for name in _VARIABLES}
    if not (sources := [name for name, value in given.items() if value]):
        return Endpoints()
    first, *others = sources
    if not (urls := _urls(first, given[first])):
        raise InputError(f"{first} names no endpoint. Correct it, or unset it.")
    return Endpoints(first, urls, tuple(name for name in others if not _agrees(name, given[name], urls)))


def _agrees(source: str, value: object, urls: tuple[str, ...]) -> bool:
    try:
        return {url.rstrip("/") for url in _urls(source, value)} <= {url.rstrip("/") for url in urls}
    except InputError:
        return False


def _urls(source: str, value: object) -> tuple[str, ...]:
    listed = list(map(str, value)) if isinstance(value, tuple) else [str(value)]
    if source == "S3_ENDPOINT_URIS":
        listed = listed[0].split(",")
    elif source == "S3_ENDPOINT_TEMPLATE":
        listed = list(_expanded(listed[0]))
    elif source == "S3_ENDPOINT_FILE":
        try:
            lines = read_text(Path(listed[0]).expanduser(), ENDPOINT_FILE_BYTES).splitlines()
        except InputError as error:
            raise InputError(f"S3_ENDPOINT_FILE {error.message}", error.file) from None
        listed = [line.partition("#")[0] for line in lines]
    return tuple(filter(None, map(str.strip, listed)))


def _expanded(template: str) -> Iterator[str]:
    """`http://10.0.0.{1...8}:9000` stands for eight endpoints."""
    if "{" not in template:
        yield template
        return
    match = _RANGE.search(template)
    if not match or template.count("{") > 1 or not 0 <= int(match[2]) - int(match[1]) < _MOST_ENDPOINTS:
        raise InputError("S3_ENDPOINT_TEMPLATE must hold one rising range, as in http://10.0.0.{1...8}:9000.")
    for number in range(int(match[1]), int(match[2]) + 1):
        yield template.replace(match[0], str(number))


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
