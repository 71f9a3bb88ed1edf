"""The words and the quantities that a line of a spec may hold."""

import contextlib
import itertools
import re
from dataclasses import dataclass
from decimal import Decimal

from dlio_benchmark.config.load import closest
from dlio_benchmark.units import parse_seconds, size_unit

_WORDS = {
    "operation": {
        "read": "read reads reading load restore restart",
        "write": "write writes writing save",
        "create": "create creates creation creations",
        "stat": "stat stats",
        "list": "list lists listing",
        "remove": "remove removes removal delete deletes unlink unlinks",
        "samples": "samples",
        "au": "au utilisation utilization",
    },
    "kind": {"file": "file files", "directory": "directory directories dir dirs", "wall": "wall"},
    "per": {
        "host": "host hosts node nodes client clients",
        "rank": "rank ranks process processes accelerator accelerators gpu gpus",
    },
    "statistic": {
        "p50": "p50 median",
        "p90": "p90",
        "p99": "p99",
        "p99.9": "p999",
        "mean": "mean average",
        "slowest": "slowest worst",
        "sustained": "sustained",
        "variation": "variation cv",
    },
    "time": {"time": "time duration iteration epoch"},
    "order": {"random": "random", "sequential": "sequential large"},
    "bound": {
        "least": "least min minimum over above > >= \N{GREATER-THAN OR EQUAL TO}",
        "most": "most max maximum under below within < <= \N{LESS-THAN OR EQUAL TO}",
    },
    "calls": {"calls": "iops ops operations"},
    "metadata": {"metadata": "metadata"},
    "filler": {
        "": "a at per each of the s sec second rate latency bandwidth throughput aggregate total spec job requirements"
    },
}
MEANINGS = {
    word: (role, meaning) for role, by in _WORDS.items() for meaning, words in by.items() for word in words.split()
}

_SHARERS = {word for word, (role, _) in MEANINGS.items() if role == "per"}
_PLURAL_SHARERS = {word for word in _SHARERS if word.endswith("s")} - {"process"}
_COUNTS = {"k": 10**3, "K": 10**3, "thousand": 10**3, "M": 10**6, "million": 10**6}
_QUANTITY = re.compile(
    r"(?<![\w.])(-?[\d.][\d.,_]*(?:[eE][+-]?\d{1,2})?)\s*([^\W\d]+|%)?\s*((?:/|per |a )\s*s(?:ec(?:ond)?)?\b)?"
)


@dataclass(frozen=True)
class Quantity:
    measure: str  # bytes (a second), calls (a second), seconds or percent
    value: float
    unit: tuple[str, float]  # as it was written, and what one of it is worth
    is_per_second: bool  # whether the line says so


def split_off_quantity(text: str) -> tuple[Quantity, str]:
    """It also returns the rest of the line."""
    matches = list(_QUANTITY.finditer(text))
    if len(matches) != 1:
        raise ValueError("it must hold exactly one quantity, such as 2 GB/s, 100K or 20 ms")
    (match,) = matches
    measure, unit, leftover = _unit(match[2] or "", bool(match[3]))
    has_thousands = measure == "calls" and re.fullmatch(r"\d{1,3}(,\d{3})+", match[1])
    digits = match[1].replace(",", "") if has_thousands else match[1]
    if not re.fullmatch(r"(\d[\d_]*\.?\d*|\.\d+)([eE].*)?", digits) or not Decimal(digits):
        raise ValueError("expected a number above zero, with a decimal point and no commas")
    quantity = Quantity(measure, float(Decimal(digits)) * unit[1], unit, bool(match[3]))
    return quantity, f"{text[: match.start()]} {leftover} {text[match.end() :]}"


def words_by_role(text: str, probes: set[str]) -> dict[str, str]:
    words: dict[str, str] = {}
    text = text.lower().replace("p99.9", "p999")
    for probe in sorted(probes, key=len, reverse=True):
        name = re.escape(probe.lower()).replace("_", "[ _-]")
        if probe == "random_writes":  # as two words, this has always meant any probe that writes at random
            name = "random[_-]writes"
        text, found = re.subn(rf"(?<![a-z0-9]){name}(?![a-z0-9])", " ", text, count=1)
        if found:
            words["probe"] = probe
            break
    for word in re.findall(r"[<>]=?|[^\W_]+|[^\s\w:./,()-]", text):
        if word not in MEANINGS:
            meant = closest(word, [*MEANINGS, *probes])
            raise ValueError(f"{word!r} is not a known word" + (f"; did you mean {meant}" if meant else ""))
        role, meaning = MEANINGS[word]
        if words.setdefault(role, meaning) != meaning:
            raise ValueError(f"it says both {words[role]} and {meaning}; give each a line of its own")
        if word in ("restore", "restart"):
            words.setdefault("probe", "checkpoint")
    return words


def require_clear_scope(text: str) -> None:
    """In "total read of the clients", the clients are named, but the rate is not that of each."""
    words = re.findall(r"/|[^\W_]+", text.lower())
    sums = [word for word in words if word in ("aggregate", "total", "job")]
    sharers = [(before, word) for before, word in itertools.pairwise(["", *words]) if word in _SHARERS]
    if any(before in ("per", "each", "a", "/") for before, _ in sharers):
        return
    for _, word in sharers:
        if sums or word in _PLURAL_SHARERS:
            each = MEANINGS[word][1]
            raise ValueError(
                f"{word!r} could mean each {each} or all of them. Write per {each}, or leave it out for the whole job"
            )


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
