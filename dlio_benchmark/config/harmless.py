"""What may be recorded of the things that a user gave.

A list of secret names would always miss one. So of storage options, unknown keys and the arguments of commands,
only what is known to be harmless is kept.
"""

import itertools
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from dlio_benchmark.config.legacy import IGNORED_KEYS, SILENT_KEYS, modern_key
from dlio_benchmark.config.load import known_keys
from dlio_benchmark.config.redact import HIDDEN, is_secret_name, redact, redact_text
from dlio_benchmark.config.storage_options import HARMLESS_OPTIONS, SECTION

_COMMAND_KEY = "run.flush_command"
_COMMAND_FLAGS = ("--switch-a", "--switch-b")
_KEY_FLAGS = ("--a", "--b", "--over")
_FLAG_NAME = re.compile(r"-[A-Za-z]|--[a-z][a-z-]{0,30}")
_BACK_END_VALUE = re.compile(r"((?<!\S)--[\w-]{1,40}\.[\w.-]{1,60}(?:=| (?!-)))\S+")
_PROGRAM = re.compile(r"[\w./+~@ -]+")  # and not `PIN=1234`, which a shell would take before the program
_JOB_VARIABLES = "hydra.job.env_set"
_TUNABLE = re.compile(r"(?i)(?:[\w*-]*[./][\w./*-]+=)?(?:\d{1,12}[kmg]?|on|off)")


def harmless_settings(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested, or by dotted names."""
    return {name: _value(f"{prefix}{name}", value) for name, value in tree.items()}


def is_harmless(key: str) -> bool:
    """Whether any value of this key can be shown, but for the passwords in its URLs."""
    key = modern_key(key)
    if key.startswith(f"{SECTION}."):
        return key.removeprefix(f"{SECTION}.") in HARMLESS_OPTIONS
    if key in (SECTION, _COMMAND_KEY) or is_secret_name(key):
        return False
    if key.partition(".")[0] == "model" or key in SILENT_KEYS:
        return True
    enclosing = [key.rsplit(".", cut)[0] for cut in range(key.count(".") + 1)]
    return any(each in IGNORED_KEYS or not isinstance(known_keys().get(each, type), type) for each in enclosing)


def harmless_command(line: str) -> str:
    """The program, the names of its flags, and settings such as `vm.drop_caches=3`."""
    try:
        words = shlex.split(line)
    except ValueError:
        return HIDDEN
    kept = [harmless_program(word) for word in words[:1]]
    for before, word in itertools.pairwise(words):
        is_setting = _TUNABLE.fullmatch(word) and ("=" in word or not before.startswith("-"))
        is_plain = _FLAG_NAME.fullmatch(word) or (is_setting and not is_secret_name(f"{before} {word}"))
        kept.append(word if is_plain else HIDDEN)
    return redact_text(line if kept == words else shlex.join(kept))


def harmless_program(first_word: str) -> str:
    return first_word if _PROGRAM.fullmatch(first_word) else HIDDEN


def harmless_peer_command(line: str) -> str:
    """IOR's and mdtest's back ends have long options of their own, with keys among them."""
    return redact_text(_BACK_END_VALUE.sub(rf"\1{HIDDEN}", line))


def harmless_arguments(words: Sequence[str]) -> list[str]:
    """Of a command line, or of a list of Hydra's overrides."""
    kept = []
    for before, word in zip(["", *words], words, strict=False):
        flag, equals, rest = word.partition("=")
        if equals and flag in (*_COMMAND_FLAGS, *_KEY_FLAGS):
            kept.append(f"{flag}={_argument(flag, rest)}")
        else:
            kept.append(_argument(before, word))
    return kept


def _argument(before: str, word: str) -> str:
    if before in _COMMAND_FLAGS:
        return harmless_command(word)
    written, equals, value = word.partition("=")
    key = written.lstrip("+~")
    if equals and key.startswith(_JOB_VARIABLES):
        return f"{written}={HIDDEN}"
    if not equals or not (key.startswith("workload.") or before in _KEY_FLAGS or is_secret_name(key)):
        return redact_text(word)
    key = key.removeprefix("workload.")
    if key == _COMMAND_KEY and value[:1] in ("'", '"') and value[-1] == value[0]:
        return f"{written}={value[0]}{harmless_command(value[1:-1])}{value[0]}"
    return f"{written}={_value(key, value)}"


def _value(key: str, value: Any) -> Any:
    if key == _COMMAND_KEY and isinstance(value, str):
        return harmless_command(value)
    if is_harmless(key) and not isinstance(value, Mapping):
        return redact_text(value) if isinstance(value, str) else redact(value)
    if isinstance(value, Mapping):
        return harmless_settings(value, f"{key}.")
    return value if value is None or isinstance(value, bool) else HIDDEN
