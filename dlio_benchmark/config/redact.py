"""Keeps secrets out of logs and results. Whatever a user typed passes through here before it is stored."""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "REDACTED"

_NAME = r"(?:secret|passw(?:or)?d|token(?![a-z])|credential|access_?key|api_?key|account_?key|signature)"
_SECRET_NAME = re.compile(_NAME, re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"""({_NAME}[\w.-]*['"]?\s*(?:=|:\s*))('[^']*'|"[^"]*"|[^\s,&}}]+)""", re.IGNORECASE)
_URL_USER = re.compile(r"(?<=://)[^/\s]+@")
_SHORTEST_SECRET = 8  # replacing a shorter value everywhere would garble ordinary words


def redact_text(text: str) -> str:
    """Hide the password in a URL, and any secret that the environment holds."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and _SECRET_NAME.search(name) and value[0] != "/":
            text = text.replace(value, HIDDEN)
    return _URL_USER.sub(f"{HIDDEN}@", text)


def redact(value: Any) -> Any:
    """A copy with secrets hidden, whether under a telling key or as `key=value` within text."""
    if isinstance(value, Mapping):
        return {key: HIDDEN if _SECRET_NAME.search(str(key)) else redact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    if isinstance(value, str):
        key, equals, _ = value.partition("=")
        if equals and re.fullmatch(r"[\w.+~@-]+", key) and _SECRET_NAME.search(key):
            return f"{key}={HIDDEN}"
        return redact_text(_ASSIGNMENT.sub(rf"\1{HIDDEN}", value))
    return value
