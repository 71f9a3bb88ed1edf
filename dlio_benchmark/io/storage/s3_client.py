"""The connection to an S3 store: which endpoint a rank uses, and botocore, set up for bulk data.

The retries are our own, so that they are bounded and counted, and cover a body's download too.
"""

import copy
import http.client
import math
import os
import random
import re
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import botocore.config
import botocore.exceptions as failures
import botocore.session
import urllib3.exceptions

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.legacy import OBEYED_OPTIONS
from dlio_benchmark.config.limits import ENDPOINT_FILE_BYTES
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.config.yamlfile import read_text
from dlio_benchmark.errors import InputError, MissingError, StorageError
from dlio_benchmark.notices import Notice

T = TypeVar("T")

_ATTEMPTS = 8
_SLOW_DOWN_ATTEMPTS = 32  # over a minute, even if every pause is at its shortest
_FIRST_PAUSE_SECONDS = 0.05
_MOST_DOUBLINGS = 6
_NAP_SECONDS = 0.1
_CONNECT_SECONDS = 3
_HANDSHAKE_SECONDS = 1
_READ_SECONDS = 120

_MISSING = ("NoSuchKey", "NoSuchUpload")
_SLOW_DOWN = ("SlowDown", "SlowDownRead", "SlowDownWrite", "Throttling", "ThrottlingException")
_PASSING = ("RequestTimeout", "InternalError")
_BROKEN = (
    failures.ConnectionError,
    failures.HTTPClientError,
    failures.IncompleteReadError,
    urllib3.exceptions.HTTPError,
    http.client.HTTPException,
    OSError,
)
_NO_TLS = re.compile("(?i)wrong.version.number|record.layer.failure")  # OpenSSL's words for a plain answer
_REFUSALS = {
    "NoSuchBucket": "there is no such bucket. Create it, or correct its name.",
    "InvalidAccessKeyId": "the store does not know this access key. Correct AWS_ACCESS_KEY_ID on every host.",
    "SignatureDoesNotMatch": "the secret key is wrong. Correct AWS_SECRET_ACCESS_KEY on every host.",
    "AuthorizationHeaderMalformed": "the region is wrong. Correct AWS_REGION.",
    "PermanentRedirect": "the bucket is in another region. Correct AWS_REGION.",
    "RequestTimeTooSkewed": "this host's clock is too far from the store's. Set it.",
    "AccessDenied": "access is denied. Let this key list, read, write and delete under the prefix.",
}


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


class ShortBody(OSError):
    """A response ended early, which is worth another try."""


def asks_to_slow_down(error: BaseException) -> bool:
    """Such a request was turned away, so it changed nothing. The answer to a HEAD has no code."""
    if not isinstance(error, failures.ClientError):
        return False
    code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
    return status in (429, 503) or code in _SLOW_DOWN


def expects_tls(endpoint: str) -> bool:
    """Whether a plain endpoint answers a TLS handshake. To plain HTTP, such a port only hangs up or says 400."""
    url, context = urlsplit(endpoint), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # nothing is sent over it
    if url.scheme != "http":
        return False
    try:
        with socket.create_connection((url.hostname, url.port or 80), _HANDSHAKE_SECONDS) as plain:
            context.wrap_socket(plain, server_hostname=url.hostname).close()
    except (OSError, ValueError) as error:
        return "ALERT" in str(error)  # TLS's own refusal
    return True


def _check_settings(given: dict[str, Any]) -> None:
    """Mistakes that would otherwise look like a broken connection."""
    for name in ("access_key_id", "secret_access_key", "session_token"):
        if re.search(r"^\s|\s$", given.get(name) or os.environ.get(f"AWS_{name.upper()}", "")):
            raise InputError(
                f"AWS_{name.upper()} starts or ends with white space, perhaps a Windows line end. Remove it."
            )
    if (bundle := given["ca_bundle"] or os.environ.get("AWS_CA_BUNDLE")) and not os.path.exists(bundle):
        raise InputError("the CA bundle does not exist. Correct AWS_CA_BUNDLE.", bundle)


class Client:
    def __init__(
        self, settings: StorageSettings, endpoint: str | None, activity: Activity, read_seconds: float = _READ_SECONDS
    ) -> None:
        self._activity, options = activity, settings.storage_options
        style = {True: "path", False: "virtual", None: "auto"}[settings.s3_force_path_style]
        if style == "auto" and str(options.get("s3_force_path_style")).lower() == "true":
            style = "path"
        config = botocore.config.Config(
            retries={"total_max_attempts": 1},
            connect_timeout=_CONNECT_SECONDS,
            read_timeout=read_seconds,
            max_pool_connections=256,
            # Hashing every part would make the client the limit. The data is checked when it is read back.
            s3={"addressing_style": style, "payload_signing_enabled": False},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        given = {name: options.get(name) and str(options[name]) for name in OBEYED_OPTIONS}
        _check_settings(given)
        try:
            self.api: Any = botocore.session.get_session().create_client(
                "s3",
                region_name=given["region"] or given["s3_region"] or os.environ.get("AWS_REGION"),
                endpoint_url=endpoint,
                verify=given["ca_bundle"],
                aws_access_key_id=given["access_key_id"],
                aws_secret_access_key=given["secret_access_key"],
                aws_session_token=given["session_token"],
                config=config,
            )
        except (ValueError, failures.BotoCoreError) as error:
            # An endpoint is not quoted, as it may hold a password.
            reason = (
                "write the endpoint as https://HOST:PORT"
                if "endpoint" in str(error).lower()
                else f"{error} Correct that"
            )
            raise InputError(f"the S3 settings are wrong: {reason}.") from None
        self.endpoint: str = self.api.meta.endpoint_url

    def reporting_to(self, activity: Activity) -> "Client":
        other = copy.copy(self)
        other._activity = activity
        return other

    def call(
        self, verb: str, url: str, request: Callable[[], T], attempts: int = _ATTEMPTS, cancellable: bool = True
    ) -> T:
        """The store's own message is never passed on, as it may quote a key or a signature."""
        tries = slow_downs = 0
        while tries - slow_downs < attempts and slow_downs < _SLOW_DOWN_ATTEMPTS:
            if tries:
                self._pause(tries, cancellable)
            tries += 1
            try:
                return request()
            except failures.ClientError as error:
                code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
                reason = f"the store answered {status} {code}"
                if asks_to_slow_down(error):
                    slow_downs += cancellable  # a job that is ending cannot wait that long
                elif status < 500 and code not in _PASSING:
                    # The answer to a HEAD has no body, and so no code of its own.
                    kind = MissingError if code in _MISSING or (status == 404 and verb == "HEAD") else StorageError
                    advice = (
                        "No such object. Check the prefix, and that the data was written."
                        if kind is MissingError
                        else f"{reason}. Check the endpoint, and the store's log."
                    )
                    raise kind(f"{verb} failed: {_REFUSALS.get(code, advice)}", url) from None
            except failures.NoCredentialsError:
                advice = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY on every host (mpirun -x)."
                raise StorageError(f"{verb} failed: there are no credentials. {advice}", url) from None
            except _BROKEN as error:
                if isinstance(error, failures.SSLError) and "CERTIFICATE" in str(error).upper():
                    raise StorageError(
                        f"{verb} failed: the certificate of {self.endpoint} is not trusted. Set AWS_CA_BUNDLE.", url
                    ) from None
                if isinstance(error, failures.SSLError) and _NO_TLS.search(str(error)):
                    advice = "Write it with http://, or give the TLS port."
                    raise StorageError(f"{verb} failed: {self.endpoint} does not speak TLS. {advice}", url) from None
                reason = f"the endpoint {self.endpoint} cannot be reached, or broke off ({type(error).__name__})"
            except failures.BotoCoreError as error:
                raise StorageError(f"{verb} failed: {error}. Check the S3 settings.", url) from None
        raise StorageError(f"{verb} failed {tries} times: {reason}. Check the endpoint and the store.", url)

    def _pause(self, tries: int, cancellable: bool) -> None:
        self._activity.retries += 1
        seconds = _FIRST_PAUSE_SECONDS * 2 ** min(tries - 1, _MOST_DOUBLINGS) * random.uniform(0.8, 1.2)
        naps = math.ceil(seconds / _NAP_SECONDS) or 1
        for _ in range(naps):
            time.sleep(seconds / naps)
            if cancellable:
                self._activity.advance()
