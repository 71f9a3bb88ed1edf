"""Takes a job's log back to what IOR and mdtest printed.

Launchers, remote shells, CI systems and tickets each put something before every line. No list of those is kept:
what stands before a run's first line shows the form of what stands before the rest.
"""

import re

_LONGEST_PREFIX = 200
_COLOURS = re.compile(r"\x1b\[[\d;]{0,20}[mK]")
_FIRST_LINE = re.compile(
    r"IOR-\S{1,40}: MPI Coordinated|-- started at |mdtest-\S{1,40} was launched with "
    r'|\{? ?"Version": ?"|"?access"? ?(?P<separator>[,;\t]) ?"?bw\W'
)
_CALENDAR = "(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|AM|PM)"
_NAME = r"(?:[A-Za-z][\w-]*|\d+(?:\.\d+){3})(?![\w-])"  # of a host or a pod, perhaps
# Each pattern can match in only one way, so that no line makes a prefix backtrack for long.
_PATTERNS = {
    "calendar": rf"{_CALENDAR}\b",
    "name": _NAME,
    "number": r"\d[\dTZ]*(?![\dTZ])",  # with the letters of an ISO time
    "space": r"[ \t]+",
}
_PARTS = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PATTERNS.items()) + "|.")
_ANY_SPACE = r"[ \t]*(?![ \t])"


def printed_texts(log: str) -> list[str]:
    """One for each source that the prefixes name, as pdsh mixes the lines of several hosts' runs."""
    lines_by_source: dict[tuple[str, ...], list[str]] = {(): []}
    prefix, latest = _pattern_of(""), lines_by_source[()]
    for line in _COLOURS.sub("", log).replace("\N{NO-BREAK SPACE}", " ").splitlines():
        if first := _FIRST_LINE.search(line, 0, 2 * _LONGEST_PREFIX):
            before = line[: first.start()]
            is_column = first["separator"] and before.endswith(first["separator"])
            prefix = _pattern_of("" if is_column else before)
        match = prefix.match(line, 0, 2 * _LONGEST_PREFIX)
        if first and match:
            latest = lines_by_source.setdefault(match.groups(), [])
        if match and match.groups() in lines_by_source:
            lines_by_source[match.groups()].append(line[match.end() :].strip(" "))
        else:  # such as another host's complaint
            latest.append(line.strip(" "))
    return ["\n".join(lines) for lines in lines_by_source.values()]


def _pattern_of(prefix: str) -> re.Pattern[str]:
    """Times and counts change from line to line, and numbers may be padded. Each name is a group."""
    patterns = _PATTERNS | {"name": f"({_NAME})", "number": _ANY_SPACE + _PATTERNS["number"], "space": _ANY_SPACE}
    return re.compile(
        "".join(patterns.get(part.lastgroup or "") or re.escape(part[0]) for part in _PARTS.finditer(prefix))
    )
