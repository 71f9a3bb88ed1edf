"""Hides the secrets that can be recognised in any text. What users give is also sifted by `harmless`."""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "REDACTED"

_SECRET_NAME = re.compile(
    r"secret|passw(?:or)?d|passphrase|token(?![a-z])|credential|(?:access|api|account|private)_?key|signature",
    re.IGNORECASE,
)
_ASSIGNMENT = re.compile(rf"""((?:{_SECRET_NAME.pattern})[\w.-]{{0,50}}=)("[^"]*"|[^\s,]+)""", re.IGNORECASE)
_URL_USER = re.compile(r"(?<=://)(?:[^/\s:@]{0,200}:\S{0,500}|[^/\s]{1,500})@")  # a password may hold a slash
_URL_QUERY = re.compile(r"(?i)(https?://[^\s?]{1,2000}\?)[^\s'\"]+")
_SHORTEST_SECRET = 8  # replacing a shorter value everywhere would garble ordinary words


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def redact_text(text: str) -> str:
    """Hide a URL's password and query, and any secret that the environment holds."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and is_secret_name(name) and value[0] != "/":
            text = text.replace(value, HIDDEN)
    return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_USER.sub(f"{HIDDEN}@", text))


def redact(value: Any) -> Any:
    """For facts that the host gives, such as mount options. It also hides what is under or after a telling name."""
    if isinstance(value, Mapping):
        return {key: HIDDEN if is_secret_name(str(key)) else redact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    return redact_text(_ASSIGNMENT.sub(rf"\1{HIDDEN}", value)) if isinstance(value, str) else value
