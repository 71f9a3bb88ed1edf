"""Which of the things that a user gave may be secret.

A list of secret names would always miss one. So of storage options, unknown keys and the arguments of commands, only
what is known to be public is recorded. What these functions hide they also remember, so that `redact` hides it in any
message. That is done with care, as most of it is no secret, and may be an ordinary word, path or figure elsewhere.
"""

import itertools
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from dlio_benchmark.config.legacy import IGNORED_KEYS, PUBLIC_OPTIONS, SECTION, SILENT_KEYS, modern_key
from dlio_benchmark.config.load import known_keys
from dlio_benchmark.config.redact import (
    HIDDEN,
    RedactingStream,
    forget_all,
    is_secret_name,
    redact_by_form,
    redact_text,
    remember,
)

_COMMAND_KEY = "run.flush_command"
_COMMAND_FLAGS = ("--switch-a", "--switch-b")
_KEY_FLAGS = ("--a", "--b", "--over")
_JOB_VARIABLES = "hydra.job.env_set"
_FLAG_NAME = re.compile(r"-[A-Za-z]|--[a-z][a-z-]{0,30}")
_BACK_END_VALUE = re.compile(r"((?<!\S)--[\w-]{1,40}\.[\w.-]{1,60}(?:=| (?!-)))\S+")
_PROGRAM = re.compile(r"[\w./+~@-]+")  # and not `PIN=1234`, nor a whole command that was quoted twice
# A longer number with neither a name nor a unit could be a PIN.
_TUNABLE = re.compile(r"(?i)[\w*-]*[./][\w./*-]+=(?:\d{1,12}[kmg]?|on|off)|\d{1,4}[kmg]|\d{1,2}|on|off")
_NAME_OF_PATH = re.compile(r"(?i)(?:file|path|dir|directory|credentials)$")
_URL_PASSWORD = re.compile(r"(://[^/\s:@]{0,200}:)(?!\d{1,5}[\s,])(.{1,500})@")
_SHORTEST_SECRET = 8  # hiding a shorter value everywhere would garble ordinary words
_SHORTEST_QUOTED = 4
_LONGEST_SECRET = 8192  # a session token is shorter


def start_redacting(arguments: Sequence[str]) -> None:
    """A process calls this first. From then on, no secret of its arguments or its environment reaches its streams."""
    forget_all()
    for name, value in os.environ.items():
        if is_secret_name(name):
            _remember_named(name, value)
    redact_arguments(arguments)
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) and not isinstance(stream, RedactingStream):
            setattr(sys, name, RedactingStream(stream))


def is_public(key: str) -> bool:
    """Whether any value of this key can be shown, but for the passwords in its URLs."""
    key = modern_key(key)
    if key.startswith(f"{SECTION}."):
        return key.removeprefix(f"{SECTION}.") in PUBLIC_OPTIONS
    if key in (SECTION, _COMMAND_KEY) or is_secret_name(key):
        return False
    if key.partition(".")[0] == "model" or key in SILENT_KEYS:
        return True
    enclosing = [key.rsplit(".", cut)[0] for cut in range(key.count(".") + 1)]
    return any(each in IGNORED_KEYS or not isinstance(known_keys().get(each, type), type) for each in enclosing)


def redact_settings(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested, or by dotted names."""
    return {name: _value(f"{prefix}{name}", value) for name, value in tree.items()}


def redact_arguments(words: Sequence[str]) -> list[str]:
    """Of a command line, or of a list of Hydra's overrides."""
    kept, is_after_secret = [], False
    for before, word in itertools.pairwise(["", *words]):
        flag, equals, rest = word.partition("=")
        if equals and flag in (*_COMMAND_FLAGS, *_KEY_FLAGS):
            before, shown = flag, f"{flag}={_argument(flag, rest)}"
        elif is_after_secret and not word.startswith(("-", "+", "~", "workload", "hydra")) and not _is_key(flag):
            shown = _hide(before, word)  # a flag's value, or the rest of one whose quotes were forgotten
        else:
            shown = _argument(before, word)
        is_secret_flag = word.startswith("-") and not equals and is_secret_name(word)
        is_command = before in _COMMAND_FLAGS or _COMMAND_KEY in flag
        is_after_secret = is_secret_flag or is_command or shown == HIDDEN or shown.endswith(f"={HIDDEN}")
        kept.append(shown)
    return kept


def redact_command(line: str) -> str:
    """The program, the names of its flags, and settings such as `vm.drop_caches=3`."""
    try:
        words = shlex.split(line)
    except ValueError:
        remember(line)
        return HIDDEN
    kept = words[:1]
    if words and not (_PROGRAM.fullmatch(words[0]) or shutil.which(words[0])):
        remember(words[0])
        kept = [HIDDEN]
    for before, word in itertools.pairwise(words):
        name = word if "=" in word and not before.startswith("-") else f"{before} {word}"
        is_setting = _TUNABLE.fullmatch(word) and ("=" in word or not before.startswith("-"))
        is_plain = _FLAG_NAME.fullmatch(word) or (is_setting and not is_secret_name(name))
        kept.append(word if is_plain else _hide(before if before.startswith("-") else "", word))
    if kept == words:
        return line
    remember(line, shlex.join(kept))
    return shlex.join(kept)


def redact_output(line: str, output: str) -> str:
    """What the user's command printed, which may repeat any part of its arguments. Paths are left in."""
    public = set(shlex.split(redact_command(line)))
    hidden = [word for word in shlex.split(line) if word not in public]
    parts = {part for word in hidden for part in (word, *re.split(r"^-\w|[\s=:,]", word))}
    output = redact_text(output)
    for part in sorted(parts, key=len, reverse=True):
        if len(part) >= _SHORTEST_QUOTED and not part.startswith(("/", "./")):
            output = output.replace(part, HIDDEN)
    return output


def redact_peer_command(line: str) -> str:
    """IOR's and mdtest's back ends have long options of their own, with keys among them."""
    return redact_by_form(_BACK_END_VALUE.sub(rf"\1{HIDDEN}", line))


def _is_key(written: str) -> bool:
    """One of ours, written without `workload.`."""
    return "." in written and written.partition(".")[0] in known_keys()


def _argument(before: str, word: str) -> str:
    if before in _COMMAND_FLAGS:
        return redact_command(word)
    written, equals, value = word.partition("=")
    key = written.lstrip("+~")
    is_setting = key.startswith(("workload.", _JOB_VARIABLES)) or before in _KEY_FLAGS or _is_key(key)
    if not equals or not (is_setting or (is_secret_name(key) and "/" not in key)):
        return _public(word)
    quote = value[0] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else ""
    bare = value.removeprefix(quote).removesuffix(quote)
    shown = f"{written}={quote}{_value(key.removeprefix('workload.'), bare)}{quote}"
    if bare:
        remember(word, shown)
    return shown


def _value(key: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return redact_settings(value, f"{key}.")
    if value is None or isinstance(value, bool):
        return value
    if key == _COMMAND_KEY and isinstance(value, str):
        return redact_command(value)
    if not is_public(key):
        return _hide(key, str(value))
    if isinstance(value, list | tuple):
        return [item if isinstance(item, int | float) else _value(key, item) for item in value]
    return _public(value) if isinstance(value, str) else value


def _public(text: str) -> str:
    if password := _URL_PASSWORD.search(text):  # it may hold what would end a URL in other text, such as a space
        _remember_named("", password[2])
    return redact_by_form(_URL_PASSWORD.sub(rf"\1{HIDDEN}@", text))


def _hide(name: str, value: str) -> str:
    """Unless its name shows it to be a secret, it is hidden in messages only where they quote it."""
    if is_secret_name(name):
        _remember_named(name, value)
    if _SHORTEST_QUOTED <= len(value) <= _LONGEST_SECRET:
        remember(repr(value), repr(HIDDEN))
    return HIDDEN


def _remember_named(name: str, value: str) -> None:
    is_path = value.startswith("/") and _NAME_OF_PATH.search(name)
    if _SHORTEST_SECRET <= len(value.strip()) <= _LONGEST_SECRET and not is_path:
        remember(value.strip())
