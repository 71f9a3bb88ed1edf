"""Reads a spec, in its exact form or as people write one.

A line's keys and value are read together as a sentence, so `read: 2 GB/s per host`, `read_per_host: 2 GB/s`
and `- 2 GB/s read per host` are the same. It holds one quantity, and every other word must be known. The exact
form gives the parts of such a sentence by name. The sentences are not meant to grow: a refusal shows the exact form.
"""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from dlio_benchmark.config.load import closest
from dlio_benchmark.config.peer_flags import peer_size
from dlio_benchmark.config.yamlfile import read_yaml
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.schema.phases import Series
from dlio_benchmark.results.schema.probes import BandwidthSection, MetadataSection
from dlio_benchmark.units import format_seconds, format_size, parse_seconds, size_unit

PERCENTILES = ("p50", "p90", "p99", "p99.9", "max")

_WORDS = {
    "operation": {
        "read": "read reads reading load restore",
        "write": "write writes writing save",
        "create": "create creates creation creations",
        "stat": "stat stats",
        "list": "list lists listing",
        "remove": "remove removes removal delete deletes unlink unlinks",
        "samples": "samples",
        "au": "au utilisation utilization",
    },
    "restore": {"restart": "restart restarts", "serve": "model"},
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
_MEANINGS = {
    word: (role, meaning) for role, by in _WORDS.items() for meaning, words in by.items() for word in words.split()
}

_SHARERS = {word for word, (role, _) in _MEANINGS.items() if role == "per"}
_PLURAL_SHARERS = {word for word in _SHARERS if word.endswith("s")} - {"process"}
_COUNTS = {"k": 10**3, "K": 10**3, "thousand": 10**3, "M": 10**6, "million": 10**6}
_QUANTITY = re.compile(
    r"(?<![\w.])(-?[\d.][\d.,_]*(?:[eE][+-]?\d{1,2})?)\s*([^\W\d]+|%)?\s*((?:/|per |a )\s*s(?:ec(?:ond)?)?\b)?"
)

# A preset's one operation, where it has only one.
_PRESETS = {
    "checkpoint_writes": "write",
    "large_reads": "read",
    "random_reads": "read",
    "random_writes": "write",
    "reads_during_writes": "read",
    **dict.fromkeys(("small_files", "shared_directory", "checkpoint", "training"), ""),
}

_COMMENTS = ("name", "title", "description", "notes")
_EXACT_KEYS = ("metric", "statistic", "bound", "scope", "transfer_size")
_EXACT_FORM = (
    "Correct it, or write it in the exact form, as in "
    "`requirements: [{metric: large_reads.read, statistic: aggregate, bound: at least 2 GB/s, scope: host}]`"
)

# What a data sheet puts in a line's name:
_SIZE_IN_NAME = re.compile(r"(?i)(?<![^\W_])(?<!\.)(\d{1,4} ?[km](?:i?b)?)(?![^\W_]| ?/)")
_UNIT_IN_NAME = re.compile(r"[(\[] ?((?i:[kmgtp]?i?b[a-z]*(?:/s(?:ec)?)?)|[mu]s|%|(?<= .)s) ?[)\]]")
_SINGLE = re.compile(rf"(?i)(?<![^\W_])single[ _-](?=(?:{'|'.join(sorted(_SHARERS - _PLURAL_SHARERS))})(?![^\W_]))")
_PERIOD = re.compile(
    r"(?i)(?<![^\W_])(?:for|sustained over)[ _:]+([\d.]+ ?(?:s|sec|seconds?|m|min|mins|minutes?|h|hr|hours?|d|days?))\b"
)


@dataclass(frozen=True)
class Requirement:
    text: str
    measure: str  # bytes (a second), calls (a second), seconds, percent, hosts or ranks
    limit: float
    unit: tuple[str, float]  # as it was written, and what one of it is worth
    words: dict[str, str]  # by role
    statistic: str
    period_seconds: float = 0  # for which a rate must be sustained
    transfer_bytes: int | None = None

    @property
    def is_upper_bound(self) -> bool:
        return self.measure == "seconds" or self.statistic == "variation"

    def fits_size_of(self, series: Series) -> bool:
        """A line that names a size is held only against transfers, or small files, of just that size."""
        section = series.section
        if isinstance(section, MetadataSection):
            return self.transfer_bytes in (None, section.write_bytes)
        return self.transfer_bytes in (None, section.transfer_bytes if isinstance(section, BandwidthSection) else None)

    def read_as(self, sample_name: str) -> str:
        """Its statistic, its bound and its scope, in full."""
        bound = f"at {'most' if self.is_upper_bound else 'least'} {self.limit / self.unit[1]:,.6g} {self.unit[0]}"
        if self.measure in ("hosts", "ranks"):
            return bound
        if self.statistic in PERCENTILES:
            what = f"{self.statistic} of one I/O call"
        elif self.measure == "seconds":
            what = f"time of the {self.statistic} {sample_name}"
        elif self.statistic == "slowest":
            what = f"rate of the slowest {sample_name}"
        elif self.statistic == "variation":
            what = f"variation between {sample_name}s"
        else:
            what = self.statistic if self.measure == "percent" else f"{self.statistic} rate"
        period = f" over {format_seconds(self.period_seconds)}" if self.period_seconds else ""
        scope = f" per {self.words['per']}" if "per" in self.words and self.measure in ("bytes", "calls") else ""
        size = f" in transfers of {format_size(self.transfer_bytes)}" if self.transfer_bytes else ""
        return f"{what}{size}{period}, {bound}{scope}"


@dataclass(frozen=True)
class Spec:
    name: str  # of the system
    requirements: list[Requirement]


def read_spec(path: Path, probe_names: Collection[str]) -> Spec:
    document, requirements = read_yaml(path), []
    for keys, value in _lines(document, ()):
        text = ": ".join([*keys, "" if value is None else str(value)])
        try:
            if isinstance(value, dict):
                text, size = _sentence_of(value), str(value.get("transfer_size") or "")
                sentence, text = text, f"{size} {text}".strip()
            else:
                sentence, size = _from_data_sheet(text)
            requirement = _parse(sentence, {*_PRESETS, *probe_names} - _MEANINGS.keys())
            requirements.append(replace(requirement, text=text, transfer_bytes=peer_size(size) if size else None))
        except (ValueError, ArithmeticError) as error:
            raise InputError(f"cannot read {text!r:.100}: {error}. {_EXACT_FORM}.", str(path)) from None
    if not requirements:
        raise InputError("holds no requirement. Write one such as `read: 2 GB/s per host`.", str(path))
    headings = {key.lower(): value for key, value in document.items()} if isinstance(document, dict) else {}
    return Spec(str(headings.get("name") or headings.get("title") or ""), requirements)


def _lines(node: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(node, dict) and not {"metric", "bound"} & node.keys():
        for key, value in node.items():
            if key.lower() not in _COMMENTS:
                yield from _lines(value, (*keys, key))
    elif isinstance(node, list):
        for item in node:
            yield from _lines(item, keys)
    else:
        yield keys, node


def _sentence_of(entry: dict[str, Any]) -> str:
    if not {"metric", "bound"} <= entry.keys() <= {*_EXACT_KEYS, *_COMMENTS}:
        raise ValueError(
            "the exact form needs a metric and a bound, and may have a statistic, a scope and a transfer_size"
        )
    if any(isinstance(entry.get(key), dict | list) for key in _EXACT_KEYS):
        raise ValueError("each part of the exact form is one value")
    metric, statistic, bound, scope, _ = (str(entry.get(key) or "") for key in _EXACT_KEYS)
    scope = "" if scope.lower() in ("", "job", "total") else f"per {scope.removeprefix('per').strip(' _')}"
    return f"{f'{metric} {statistic}'.strip()}: {f'{bound} {scope}'.strip()}"


def _from_data_sheet(line: str) -> tuple[str, str]:
    """The plain sentence, and the transfer size if the line's name gives one, as in `4K random read (IOPS): 5000`."""
    name, colon, value = _SINGLE.sub("per ", line).rpartition(": ")
    size = ""
    if number := _QUANTITY.search(value):
        # A size is a power of two, which tells it from a count such as 100K.
        if (match := _SIZE_IN_NAME.search(name)) and peer_size(match[1]).bit_count() == 1:
            name, size = f"{name[: match.start()]} {name[match.end() :]}", match[1]
        if unit := _UNIT_IN_NAME.search(name):
            name, value = name.replace(unit[0], " "), f"{value[: number.end(1)]} {unit[1]} {value[number.end(1) :]}"
    return f"{name}{colon}{value}", size


def _parse(text: str, probes: set[str]) -> Requirement:
    period = _PERIOD.search(text)
    quantity, rest = _split_off_quantity(_PERIOD.sub(" sustained ", text, count=1))
    words = _words_by_role(rest, probes)
    if implied := _PRESETS.get(words.get("probe", "")):
        words.setdefault("operation", implied)
    measure, unit = quantity.measure, quantity.unit
    if measure == "calls" and "per" in words and not {"operation", "probe", "calls", "metadata"} & words.keys():
        measure = f"{words['per']}s"
        unit, statistic = (measure if quantity.value > 1 else words["per"], unit[1]), "count"
        if quantity.is_per_second or re.search(r"(?i)per|/", rest):
            raise ValueError("say what is measured: read, write, create, stat, list, remove, samples or au")
    elif measure == "seconds":
        statistic = _statistic_of_time(words, says_max=bool(re.search(r"\bmax", rest.lower().replace("_", " "))))
    else:
        statistic = _statistic_of_rate(words, quantity)
        if measure != "percent":
            _require_clear_scope(rest)
    seconds = parse_seconds(period[1]) if period else 0
    requirement = Requirement(text, measure, quantity.value, unit, words, statistic, seconds)
    if words.get("bound") == ("least" if requirement.is_upper_bound else "most"):
        raise ValueError("a rate can have only a lower bound, and a time or a variation only an upper one")
    return requirement


def _statistic_of_time(words: dict[str, str], says_max: bool) -> str:
    statistic = words.get("statistic")
    is_of_checkpoint = words.get("probe") == "checkpoint" and "operation" not in words and not (statistic or says_max)
    if statistic in PERCENTILES and "time" in words and words.get("probe") == "checkpoint" and "operation" not in words:
        raise ValueError("a percentile is of single I/O calls. For whole checkpoints, say slowest checkpoint")
    if statistic == "sustained":
        raise ValueError("only a rate can be sustained. For the times in a soak, say slowest checkpoint")
    if statistic in PERCENTILES:
        return statistic
    if ("time" in words or statistic == "slowest" or is_of_checkpoint) and statistic in (None, "mean", "slowest"):
        if words.get("probe") == "checkpoint":
            words.setdefault("operation", "write")
        return statistic or ("slowest" if says_max else "mean")
    if statistic or not says_max:
        raise ValueError("say which latency is meant: p50, p90, p99, p99.9 or max. For a whole checkpoint, say time")
    return "max"


@dataclass(frozen=True)
class _Quantity:
    measure: str  # bytes (a second), calls (a second), seconds or percent
    value: float
    unit: tuple[str, float]  # as it was written, and what one of it is worth
    is_per_second: bool  # whether the line says so


def _statistic_of_rate(words: dict[str, str], quantity: _Quantity) -> str:
    statistic = words.get("statistic", "mean" if quantity.measure == "percent" else "aggregate")
    if statistic in PERCENTILES:
        raise ValueError("a percentile needs a time with its unit, such as 20 ms")
    if statistic == "variation" and quantity.measure != "percent":
        raise ValueError("a variation is a percentage, such as 10%")
    if "time" in words and statistic == "aggregate":
        raise ValueError("a time needs its unit, such as 30 s")
    if words.get("probe") == "checkpoint" and statistic != "aggregate":
        words.setdefault("operation", "write")
    if "operation" not in words and not ("metadata" in words and quantity.measure == "calls"):
        raise ValueError("say what is measured: read, write, create, stat, list, remove, metadata, samples or au")
    has_unit = quantity.measure != "calls" or quantity.is_per_second or {"calls", "kind"} & words.keys()
    if words.get("operation") in ("read", "write") and not has_unit:
        raise ValueError("give a unit, such as GB/s, GiB/s or IOPS")
    return statistic


def _split_off_quantity(text: str) -> tuple[_Quantity, str]:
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
    quantity = _Quantity(measure, float(Decimal(digits)) * unit[1], unit, bool(match[3]))
    return quantity, f"{text[: match.start()]} {leftover} {text[match.end() :]}"


def _words_by_role(text: str, probes: set[str]) -> dict[str, str]:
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
        if word not in _MEANINGS:
            meant = closest(word, [*_MEANINGS, *probes])
            raise ValueError(f"{word!r} is not a known word" + (f"; did you mean {meant}" if meant else ""))
        role, meaning = _MEANINGS[word]
        if words.setdefault(role, meaning) != meaning:
            raise ValueError(f"it says both {words[role]} and {meaning}; give each a line of its own")
        if word == "restore" or role == "restore":
            words.setdefault("probe", "checkpoint")
    if "restore" in words and words.setdefault("operation", "read") != "read":
        raise ValueError("a restart or a model's load only reads")
    return words


def _require_clear_scope(text: str) -> None:
    """In "total read of the clients", the clients are named, but the rate is not that of each."""
    words = re.findall(r"/|[^\W_]+", text.lower())
    sums = [word for word in words if word in ("aggregate", "total", "job")]
    sharers = [(before, word) for before, word in itertools.pairwise(["", *words]) if word in _SHARERS]
    if any(before in ("per", "each", "a", "/") for before, _ in sharers):
        return
    for _, word in sharers:
        if sums or word in _PLURAL_SHARERS:
            each = _MEANINGS[word][1]
            raise ValueError(
                f"{word!r} could mean each {each} or all of them. Write per {each}, or leave it out for the whole job"
            )


def _unit(word: str, per_second: bool) -> tuple[str, tuple[str, float], str]:
    """The measure, the unit, and the word again if it was no unit."""
    if word == "%":
        return "percent", ("%", 1), ""
    if word in _COUNTS:
        return "calls", (f"{word} a second", _COUNTS[word]), ""
    word = re.sub(r"(?i)^([kmgtp]i?)bytes?$", r"\1B", word)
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
