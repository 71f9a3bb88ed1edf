"""JUnit XML, which CI systems show."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from dlio_benchmark.analysis.text import printable


class TestCase(NamedTuple):
    name: str
    problem: str | None  # "failure" or "error"
    message: str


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
