"""Reads a spec as people write one.

A line's keys and value are read together as a sentence, so `read: 2 GB/s per host`, `read_per_host: 2 GB/s`
and `- 2 GB/s read per host` are the same. It holds one quantity, and every other word must be known.
"""

import contextlib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from dlio_benchmark.config.load import closest
from dlio_benchmark.config.yamlfile import read_yaml
from dlio_benchmark.errors import InputError
from dlio_benchmark.units import parse_seconds, size_unit

PRESETS = (
    "checkpoint_writes",
    "large_reads",
    "random_reads",
    "small_files",
    "shared_directory",
    "checkpoint",
    "training",
)

_WORDS = {
    "operation": {
        "read": "read reads reading load",
        "write": "write writes writing save",
        "create": "create creates creation creations",
        "stat": "stat stats",
        "list": "list lists listing",
        "remove": "remove removes removal delete deletes unlink unlinks",
        "samples": "samples",
        "au": "au utilisation utilization",
    },
    "kind": {"file": "file files", "directory": "directory directories dir dirs"},
    "per": {"host": "host node client", "rank": "rank process accelerator"},
    "percentile": {"p50": "p50 median", "p90": "p90", "p99": "p99"},
    "order": {"random": "random", "sequential": "sequential large"},
    "bound": {
        "least": "least min minimum over above > >= \N{GREATER-THAN OR EQUAL TO}",
        "most": "most max maximum under below within < <= \N{LESS-THAN OR EQUAL TO}",
    },
    "calls": {"calls": "iops ops operations"},
    "filler": {"": "a at per each of the s sec second rate latency bandwidth throughput metadata aggregate total spec"},
}
_MEANINGS = {
    word: (role, meaning) for role, by in _WORDS.items() for meaning, words in by.items() for word in words.split()
}
_COMMENTS = ("name", "title", "description", "notes")
_COUNTS = {"k": 10**3, "K": 10**3, "thousand": 10**3, "M": 10**6, "million": 10**6}
_QUANTITY = re.compile(
    r"(?<![\w.])(-?[\d.][\d.,_]*(?:[eE][+-]?\d{1,2})?)\s*([^\W\d]+|%)?\s*((?:/|per |a )\s*s(?:ec(?:ond)?)?\b)?"
)


@dataclass(frozen=True)
class Requirement:
    text: str
    measure: str  # bytes (a second), calls (a second), seconds or percent
    limit: float
    unit: tuple[str, float]  # as it was written, and what one of it is worth
    words: dict[str, str]  # by role


def read_spec(path: Path, probe_names: Collection[str]) -> list[Requirement]:
    requirements = []
    for keys, value in _lines(read_yaml(path), ()):
        text = ": ".join([*keys, "" if value is None else str(value)])
        try:
            requirements.append(_parse(text, {*PRESETS, *probe_names} - _MEANINGS.keys()))
        except (ValueError, ArithmeticError) as error:
            raise InputError(f"cannot read {text!r:.100}: {error}.", str(path)) from None
    if not requirements:
        raise InputError("holds no requirement. Write one such as `read: 2 GB/s per host`.", str(path))
    return requirements


def _lines(node: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(node, dict):
        for key, value in node.items():
            if key.lower() not in _COMMENTS:
                yield from _lines(value, (*keys, key))
    elif isinstance(node, list):
        for item in node:
            yield from _lines(item, keys)
    else:
        yield keys, node


def _parse(text: str, probes: set[str]) -> Requirement:
    matches = list(_QUANTITY.finditer(text))
    if len(matches) != 1:
        raise ValueError("it must hold exactly one quantity, such as 2 GB/s, 100K or 20 ms")
    (match,) = matches
    measure, unit, leftover = _unit(match[2] or "", bool(match[3]))
    digits = (
        match[1].replace(",", "") if measure == "calls" and re.fullmatch(r"\d{1,3}(,\d{3})+", match[1]) else match[1]
    )
    if not re.fullmatch(r"(\d[\d_]*\.?\d*|\.\d+)([eE].*)?", digits) or not Decimal(digits):
        raise ValueError("expected a number above zero, with a decimal point and no commas")
    words = _words(f"{text[: match.start()]} {leftover} {text[match.end() :]}".lower(), probes)
    if measure == "seconds":
        if "percentile" not in words and not re.search(r"\bmax", text.lower().replace("_", " ")):
            raise ValueError("say which latency is meant: p50, p90, p99 or max")
        words.setdefault("percentile", "max")
    elif "percentile" in words:
        raise ValueError("a percentile needs a time with its unit, such as 20 ms")
    elif "operation" not in words:
        raise ValueError("say what is measured: read, write, create, stat, list, remove, samples or au")
    elif (
        measure == "calls"
        and words["operation"] in ("read", "write")
        and not ({"calls", "kind"} & words.keys() or match[3])
    ):
        raise ValueError("give a unit, such as GB/s, GiB/s or IOPS")
    if words.get("bound") == ("least" if measure == "seconds" else "most"):
        raise ValueError("a rate can have only a lower bound, and a latency only an upper one")
    return Requirement(text, measure, float(Decimal(digits)) * unit[1], unit, words)


def _unit(word: str, per_second: bool) -> tuple[str, tuple[str, float], str]:
    """The measure, the unit, and the word again if it was no unit."""
    if word == "%":
        return "percent", ("%", 1), ""
    if word in _COUNTS:
        return "calls", (f"{word} a second", _COUNTS[word]), ""
    if re.fullmatch(r"(?i)[kmgtp]?i?(b|bit|bits|bps)", word):
        if not re.fullmatch(r"[kKMGTP]?i?B(ps)?", word):
            raise ValueError(f"{word} could mean bits or bytes; write GB/s (10^9 bytes) or GiB/s (2^30)")
        if not per_second and not word.endswith("ps"):
            raise ValueError(f"a rate needs a time, as in {word}/s")
        return "bytes", (f"{word.removesuffix('ps')}/s", size_unit(word.removesuffix("ps"))), ""
    if word and not per_second and word != "m":
        with contextlib.suppress(ValueError):
            return "seconds", (word, parse_seconds(f"1{word}")), ""
    return "calls", ("a second", 1), word


def _words(text: str, probes: set[str]) -> dict[str, str]:
    words: dict[str, str] = {}
    for probe in sorted(probes, key=len, reverse=True):
        text, found = re.subn(
            rf"(?<![a-z0-9]){re.escape(probe.lower()).replace('_', '[ _-]')}(?![a-z0-9])", " ", text, count=1
        )
        if found:
            words["probe"] = probe
            break
    for word in re.findall(r"[<>]=?|[^\W_]+|[^\s\w:./,()-]", text):
        if word not in _MEANINGS:
            meant = closest(word, [*_MEANINGS, *probes])
            raise ValueError(f"{word!r} is not a known word" + (f"; did you mean {meant}" if meant else ""))
        role, meaning = _MEANINGS[word]
        if words.setdefault(role, meaning) != meaning:
            raise ValueError(f"it says both {words[role]} and {meaning}; give each a line of its own")
    if implied := {"checkpoint_writes": "write", "large_reads": "read", "random_reads": "read"}.get(
        words.get("probe", "")
    ):
        words.setdefault("operation", implied)
    return words
