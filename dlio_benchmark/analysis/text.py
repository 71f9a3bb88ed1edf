"""Text for a terminal, Markdown, CSV and JUnit XML. What came from a user stays text in each of them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class TestCase(NamedTuple):
    name: str
    problem: str | None  # "failure" or "error"
    message: str


def printable(value: object) -> str:
    """One line, free of the control characters that a terminal would obey or XML would reject."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", str(value))


def markdown(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~!#$@:])", r"\\\1", printable(value))


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(markdown, row))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """A leading apostrophe keeps a spreadsheet from taking text for a formula."""

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        return ("'" if value.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(value)

    csv.writer(out := io.StringIO(), lineterminator="\n").writerows(map(cell, row) for row in rows)
    return out.getvalue()


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def junit(name: str, cases: Sequence[TestCase], output: str) -> str:
    suite = ElementTree.Element("testsuite", name=name, tests=str(len(cases)), skipped="0")
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", classname="storage", name=printable(case.name))
        if case.problem:
            ElementTree.SubElement(element, case.problem, message=printable(case.message))
    for problem in ("failure", "error"):
        suite.set(f"{problem}s", str(sum(case.problem == problem for case in cases)))
    ElementTree.SubElement(suite, "system-out").text = output
    ElementTree.indent(suite)
    return str(ElementTree.tostring(suite, encoding="us-ascii", xml_declaration=True), "ascii")
