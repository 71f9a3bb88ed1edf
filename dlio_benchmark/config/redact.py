"""Hides secrets where text leaves the program: on its two streams, and in the files that it writes.

Some secrets show by their form, such as a URL's password. The rest are remembered as they come in, by `secrets`.
"""

import re
from collections.abc import Mapping
from typing import Any, TextIO

HIDDEN = "REDACTED"

_SECRET_NAME = re.compile(
    r"secret|passw(?:or)?d|passphrase|token(?![a-z])|credential|(?:access|api|account|private)[_-]?key|signature"
    r"|authorization|(?<![a-z])(?:pass|pin)(?![a-z_])",
    re.IGNORECASE,
)
# No pattern takes in the quote or the tag that ends its text, so CSV, XML and HTML stay well formed.
_ASSIGNMENT = re.compile(  # but not a part of a path, nor a remedy's KEY=VALUE
    rf"""(?<![\w./-])((?=[\w.-]{{1,120}}=)[\w.-]*?(?:{_SECRET_NAME.pattern})[\w.-]*=)"""
    r"""(?!(?-i:VALUE)\b)(?:"[^"\n]*"|'[^'\n]*'|[^\s,'"<]+)""",
    re.IGNORECASE,
)
_URL_USER = re.compile(r"""://(?:[^/\s:@]{0,200}:(?:(?!</)\S){0,500}|[^/\s"<]{1,500})@""")  # a password may hold a /
_URL_QUERY = re.compile(r"""((?i:https?:/[^\s?"<]{1,2000}\?)|:/[^\s?"<]{1,2000}\?(?=[\w.-]{1,100}=))[^\s'"<]+""")
_UNMISTAKABLE_LENGTH = 16

_remembered: dict[str, str] = {}  # each with what is shown in its place


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def remember(secret: str, shown: str = HIDDEN) -> None:
    """Hide it from now on, also where `repr` has escaped it."""
    if secret.strip() and secret != shown and secret not in _remembered:
        _remembered.update({repr(secret)[1:-1]: repr(shown)[1:-1], secret: shown})


def forget_all() -> None:
    _remembered.clear()


def redact_text(text: str) -> str:
    for secret in sorted((secret for secret in list(_remembered) if secret in text), key=len, reverse=True):
        text = _remembered[secret].join(re.split(_pattern_of(secret), text))
    return redact_by_form(text)


def redact_by_form(text: str) -> str:
    if ":/" in text:
        text = _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_USER.sub(f"://{HIDDEN}@", text))
    return _ASSIGNMENT.sub(rf"\1{HIDDEN}", text) if "=" in text else text


def redact(value: Any) -> Any:
    """For a document. Its keys and its numbers stay as they are."""
    if isinstance(value, str):
        return redact_text(value)
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    if isinstance(value, Mapping):
        return {
            key: HIDDEN if isinstance(item, str) and is_secret_name(str(key)) else redact(item)
            for key, item in value.items()
        }
    return value


class RedactingStream:
    """Stands in for stdout or stderr, so it also covers tracebacks, and what libraries print."""

    def __init__(self, plain: TextIO) -> None:
        self.plain = plain

    def write(self, text: str) -> int:
        self.plain.write(redact_text(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)


def _pattern_of(secret: str) -> str:
    """A short secret can be a part of a longer word or figure by chance, and a plain word can be a part of a path."""
    if len(secret) >= _UNMISTAKABLE_LENGTH and " " not in secret:
        return re.escape(secret)
    if secret.isdigit():
        return rf"(?<!\d)(?<!\d\.){secret}(?!\.?\d)"
    edge = r"[\w/-]" if secret.isalpha() and secret.islower() else r"\w"
    return rf"(?<!{edge}){re.escape(secret)}(?!{edge})"
