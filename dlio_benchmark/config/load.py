"""Checks a plain mapping against the schema, and freezes it."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, TypeVar, cast, get_type_hints

from dlio_benchmark.config import fields
from dlio_benchmark.config.legacy import ALIASES, IGNORED_KEYS, SILENT_KEYS, modernised, with_plain_storage_type
from dlio_benchmark.config.redact import redact
from dlio_benchmark.config.schema import Settings
from dlio_benchmark.errors import InputError
from dlio_benchmark.notices import Notice

T = TypeVar("T")


@cache
def _members(section: type) -> dict[str, Any]:
    """For each name, its parser or the dataclass of its subsection."""
    hints = get_type_hints(section, include_extras=True)
    return {name: hint if dataclasses.is_dataclass(hint) else hint.__metadata__[0] for name, hint in hints.items()}


@cache
def known_keys(section: type = Settings, prefix: str = "") -> dict[str, Any]:
    """Every dotted key and section, with its parser or dataclass."""
    keys = {}
    for name, member in _members(section).items():
        keys[prefix + name] = member
        if isinstance(member, type):
            keys |= known_keys(member, f"{prefix}{name}.")
    return keys


def is_text_key(key: str) -> bool:
    return known_keys().get(key) in (fields.text, fields.command, fields.file_name, fields.output_path)


def load_settings(raw: Mapping[str, Any]) -> tuple[Settings, list[Notice]]:
    modern, notices = modernised(with_plain_storage_type(raw))
    return load_section(Settings, modern, "", notices), notices


def load_section(section: type[T], raw: Any, prefix: str, notices: list[Notice]) -> T:
    if not isinstance(raw, Mapping):
        raise InputError(f"{prefix.rstrip('.')} is {_shown(prefix, raw)}, but it is a section: give keys under it.")
    members, values = _members(cast(type, section)), {}
    for written, value in raw.items():
        key = ALIASES.get(f"{prefix}{written}", f"{prefix}{written}")
        name = key.removeprefix(prefix)
        if name not in members:
            notices += _unknown_key(key, value)
        elif value is None or (value == "~" and not is_text_key(key)):
            continue  # a key with no value keeps its default
        elif key != f"{prefix}{written}" and name in raw:
            notices.append(Notice("ignored_key", f"{prefix}{written} has no effect: {key} is given too."))
        elif isinstance(members[name], type):
            values[name] = load_section(members[name], value, f"{key}.", notices)
        else:
            try:
                values[name] = members[name](value)
            except ValueError as error:
                raise InputError(f"{key} is {_shown(key, value)}: {error}.") from None
    return section(**values)


def _shown(key: str, value: Any) -> str:
    if key.rstrip(".") in ("storage", "storage.storage_options", "run.flush_command"):  # they may hold secrets
        return "of the wrong form"
    shown = repr(redact(value))  # before it is cut, perhaps through a secret
    return shown if len(shown) <= 60 else f"{shown[:57]}..."


def _unknown_key(key: str, value: Any) -> list[Notice]:
    if key in SILENT_KEYS:
        return []
    if key in IGNORED_KEYS:
        return [Notice("ignored_key", f"{key} has no effect: {IGNORED_KEYS[key]}.")]
    if key in known_keys():
        raise InputError(f"{key} is written as one name. In a file, nest each part under the one before it.")
    if meant := _nearly(key, isinstance(value, Mapping)):
        raise InputError(f"{key} is not a known key. Did you mean {meant}?")
    return [Notice("unknown_key", f"{key} is not a known key, and has no effect.")]


def _nearly(key: str, is_section: bool) -> str | None:
    """A misspelt key in its own section, or a rightly spelt one in the wrong section."""
    section, _, name = key.lower().replace("-", "_").rpartition(".")
    candidates = [*known_keys(), *IGNORED_KEYS]
    siblings = {other.rpartition(".")[2]: other for other in candidates if other.rpartition(".")[0] == section}
    in_full = f"{section}_{name}"
    if meant := (in_full if in_full in siblings else closest(name, siblings)):
        return siblings[meant]
    elsewhere = [
        other
        for other, member in known_keys().items()
        if other.rpartition(".")[2] == name and isinstance(member, type) == is_section
    ]
    # Bare words such as `name` and `type` are too common to be taken for a misplaced key.
    return " or ".join(elsewhere) if name not in ("name", "type", "mode", "seed", "data") else None


def closest(word: str, options: Iterable[str]) -> str | None:
    options = list(options)
    swapped = (word[:at] + word[at + 1] + word[at] + word[at + 2 :] for at in range(min(len(word) - 1, 50)))
    return next(
        iter(difflib.get_close_matches(word, options, n=1, cutoff=0.8) or (w for w in swapped if w in options)), None
    )


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `flatten`. Of a key and another below it, the later one stays."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            if not isinstance(branch.get(section), dict):
                branch[section] = {}
            branch = branch[section]
        branch[name] = value
    return tree
