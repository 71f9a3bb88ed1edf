"""The first sheet of a sign-off, which is the whole answer."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from dlio_benchmark.analysis.acceptance import Acceptance
from dlio_benchmark.analysis.checks import Check, worst_of
from dlio_benchmark.analysis.report.subject import subject_of
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.config.redact import redact_text
from dlio_benchmark.units import counted

# The signer may never have seen these codes.
MEANINGS = {
    "cache_unknown": "a cache on the client may have answered",
    "cached_metadata": "the client's cache may have answered the look-ups",
    "cached_reads": "data was read from the client's memory",
    "deadline": "a deadline cut the timed work short",
    "discard": "nothing was stored or read",
    "fsync_off": "the writes were not synced",
    "held_back": "synced data had not all left the client",
    "hidden_cache": "data was read from a cache on the client",
    "holes": "parts of the files had never been written",
    "idle": "the rate is met only if the pauses are left out",
    "in_memory": "the folder lies in the client's memory",
    "io_uncounted": "much of the reading fell outside the counted steps",
    "other_traffic": "other I/O hid the job's own from the counters",
    "partial": "the run did not finish",
    "reducible_payload": "the data could be reduced on its way",
    "scaled": "the time is that of a scaled-down size",
    "scratch_reads": "data was read from the scratch folder",
    "small_data": "the data was small enough to stay in a cache",
    "subset": "only some of the job's ranks ran",
    "unverified": "what was read was not checked",
    "unwitnessed": "nothing showed that the data reached the storage",
}
_PROOFS = {"other_host": "another host", "counters": "counters"}

_MOST_VALUES = 3  # of one fact
_MOST_CHARACTERS = 170  # of one value
# Letter is the shorter paper, and A4 the narrower. These were measured in DejaVu Sans, which is wider than most fonts.
_FONT_PIXELS, _LEAST_FONT_PIXELS = 11, 8
_FREE_LINES = 52
_ROW_PADDING_LINES = 0.35
_TITLE_WIDTH, _PAGE_WIDTH, _REQUIREMENT_WIDTH, _PROOF_WIDTH = 42, 100, 58, 25  # in characters


@dataclass(frozen=True)
class Line:
    """One requirement. It may be held against several metrics, and the worst of them counts."""

    number: int
    checks: list[Check]
    check: Check  # the worst

    @property
    def outcome(self) -> str:
        """A pass that rests on a waiver, or on another tool's word, must not look like the others."""
        check = self.check
        is_qualified = check.doubts.waived or (check.trust and check.trust.level != "proved")
        return "pass*" if check.outcome == "pass" and is_qualified else check.outcome

    @property
    def style(self) -> str:
        return "qualified" if self.outcome == "pass*" else self.outcome.lower()

    @property
    def figure(self) -> tuple[str, str]:
        """What was measured, and apart from it such words as "per host", so that the column stays narrow."""
        amount = re.split(" (?=a second|per )", shown := self.check.shown)[0]
        return amount, shown.removeprefix(amount).strip()

    @property
    def margin(self) -> str:
        """Thousands of per cent would outgrow the column, and read better as a multiple of the limit."""
        check = self.check
        if check.measured and abs(check.margin_percent or 0) >= 1000:
            return f"{check.measured / check.requirement.limit:,.0f} \N{MULTIPLICATION SIGN}"
        return check.margin

    @property
    def reading(self) -> str:
        check = self.check
        among = f", worst of {len(self.checks)}" if len(self.checks) > 1 else ""
        text = check.read_as.replace(" %", "%")  # or else the sign may get a line to itself
        return f"{check.series.name}{among}: {text}" if check.series else text

    @property
    def reservations(self) -> dict[str, list[str]]:
        """The codes that speak against its figure, by what became of them."""
        check = self.check
        reasons = {code for _, series in check.figures for code in series.trust.reasons}
        others = sorted(reasons - {*check.doubts.standing, *check.doubts.waived})
        found = {"doubt": list(check.doubts.standing), "waived": list(check.doubts.waived), "not proved": others}
        return {kind: codes for kind, codes in found.items() if codes}

    @property
    def proof_notes(self) -> list[str]:
        """Only a proof that held in every run is named."""
        if self.reservations:
            return [f"{kind}: {', '.join(codes)}" for kind, codes in self.reservations.items()]
        trusts = [series.trust for _, series in self.check.figures]
        held = [words for code, words in _PROOFS.items() if all(code in (trust.proofs or ()) for trust in trusts)]
        return [", ".join(held)] if trusts and held else []


@dataclass(frozen=True)
class Sheet:
    system: str
    tools: str
    dates: str
    verdict: str
    tally: str
    facts: dict[str, list[str]]
    lines: list[Line]
    reservations: list[tuple[str, str]]  # such as "waived: scaled", and what that means for which lines
    warning_codes: list[str]

    @property
    def qualifier(self) -> str:
        if self.verdict != "pass" or all(line.outcome == "pass" for line in self.lines):
            return ""
        return "with waivers" if any(line.check.doubts.waived for line in self.lines) else "not proved"

    @property
    def font_pixels(self) -> float:
        """For print. The page has no script to measure itself, so this estimates how many lines it needs."""
        texts = [self.tally, " ".join(self.warning_codes), *map(" ".join, self.reservations)]
        texts += [value for values in self.facts.values() for value in values]
        needed = 2 * _wrapped([self.system], _TITLE_WIDTH) + _wrapped(texts, _PAGE_WIDTH)
        for line in self.lines:
            asked = _wrapped([line.check.requirement.text, line.reading], _REQUIREMENT_WIDTH)
            needed += max(asked, 1 + _wrapped(line.proof_notes, _PROOF_WIDTH))
        needed_lines = needed + _ROW_PADDING_LINES * len(self.lines)
        # Smaller type also wraps less, so it need not shrink in proportion.
        return round(max(_LEAST_FONT_PIXELS, _FONT_PIXELS * min(1, math.pow(_FREE_LINES / needed_lines, 0.7))), 1)


def lines_of(acceptance: Acceptance) -> list[Line]:
    return [Line(number, checks, worst_of(checks)) for number, checks in enumerate(acceptance.checks_by_line, start=1)]


def first_sheet(acceptance: Acceptance, all_runs: list[Run]) -> Sheet:
    runs, lines = acceptance.runs or all_runs, lines_of(acceptance)
    facts = subject_of(runs)
    codes = [each.code for each in acceptance.findings] + [each.code for each in acceptance.warnings]
    return Sheet(
        system=_cut(acceptance.spec.name or runs[-1].label or facts["Folder"][-1]),
        tools=", ".join(_first_few(list(dict.fromkeys(run.tool for run in runs)))),
        dates=" to ".join(dict.fromkeys(f"{run.started:%Y-%m-%d}" for run in (runs[0], runs[-1]))),
        verdict=acceptance.verdict,
        tally=_tally(lines, len(acceptance.failed_runs)),
        facts={name: _first_few(values) for name, values in facts.items()},
        lines=lines,
        reservations=_reservations(lines),
        warning_codes=list(dict.fromkeys(codes)),
    )


def _tally(lines: list[Line], failed_runs: int) -> str:
    counts = Counter(line.outcome for line in lines)
    text = f"{counts['pass'] + counts['pass*']} of {counted(len(lines), 'requirement')} passed"
    if counts["pass*"]:
        text += f", {counts['pass*']} of them (*) by a waiver or without proof"
    sentences = [
        text,
        counts["FAIL"] and f"{counts['FAIL']} failed",
        counts["DOUBT"] and f"{counts['DOUBT']} in doubt: met, but not proved, or not of what the line asks",
        failed_runs and f"{counted(failed_runs, 'run')} did not finish or could not be read, which fails the whole",
    ]
    return " ".join(f"{sentence}." for sentence in sentences if sentence)


def _reservations(lines: list[Line]) -> list[tuple[str, str]]:
    numbers = defaultdict(list)
    for line in lines:
        for kind, codes in line.reservations.items():
            for code in codes:
                numbers[kind, code].append(str(line.number))
    return [
        (f"{kind}: {code}", f"{MEANINGS.get(code, 'see the warnings')} (no. {', '.join(own)})")
        for (kind, code), own in sorted(numbers.items())
    ]


def _first_few(values: list[str]) -> list[str]:
    more = [f"and {len(values) - _MOST_VALUES:,} more"] if len(values) > _MOST_VALUES else []
    return [_cut(value) for value in values[:_MOST_VALUES]] + more


def _cut(text: str) -> str:
    """After a whole word or part of a path, if there is one."""
    text = redact_text(text)  # once it is cut, or has line breaks marked, a secret in a URL would not be found
    if len(text) <= _MOST_CHARACTERS:
        return text
    end = max(text.rfind(mark, _MOST_CHARACTERS // 2, _MOST_CHARACTERS) for mark in " /") + 1
    return f"{text[: end or _MOST_CHARACTERS]}\N{HORIZONTAL ELLIPSIS}"


def _wrapped(texts: list[str], width: int) -> int:
    return sum(math.ceil(len(text) / width) for text in texts)
