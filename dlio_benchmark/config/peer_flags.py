"""IOR's and mdtest's command lines, taken apart as those programs do it."""

import re
from collections.abc import Iterable

from dlio_benchmark.units import parse_size

# The short flags that take a value.
IOR_VALUE_LETTERS = "aAbdDfGijJlMNoOQstTUX"
MDTEST_VALUE_LETTERS = "abdefGiIlnNpsVwWxz"

Flags = list[tuple[str, str | None]]


def flags_in(words: Iterable[str], value_letters: str) -> Flags:
    """Switches may share a dash, as in `-wrFe`. A value follows its letter, an equals sign or a space."""
    flags: Flags = []
    remaining = iter(words)
    for word in remaining:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            flags.append((name, value if equals else None))
        elif word.startswith("-") and word != "-":
            for place, letter in enumerate(word[1:], start=2):
                if letter in value_letters:
                    flags.append((f"-{letter}", word[place:].removeprefix("=") or next(remaining, None)))
                    break
                flags.append((f"-{letter}", None))
        else:
            flags.append((word, None))
    return flags


def directives_in(text: str) -> list[tuple[str, str]]:
    """The names and values in the argument of IOR's -O."""
    pairs = (directive.partition("=") for directive in text.split(","))
    return [(name.strip(), value.strip()) for name, _, value in pairs]


def peer_size(text: str) -> int:
    """Both programs look only at a unit's first letter, so to them 1MB is 2^20 bytes."""
    return parse_size(re.sub(r"(?i)(?<=[kmgtp])b$", "", text.strip()))
