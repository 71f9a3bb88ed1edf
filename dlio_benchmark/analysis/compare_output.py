"""A comparison as a table, JSON, Markdown or JUnit XML."""

import json
from dataclasses import asdict
from xml.etree import ElementTree

from dlio_benchmark.analysis.compare import Comparison
from dlio_benchmark.analysis.text import markdown, markdown_table, number, printable
from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.results.trust import worst
from dlio_benchmark.units import format_table


def metric_rows(comparison: Comparison) -> list[list[str]]:
    rows = [["metric", "base", "new", "change", "95% interval", "verdict", "trust", "why"]]
    for metric in comparison.metrics:
        found = metric.judgement
        interval = "{:+.1f}% to {:+.1f}%".format(*found.interval_percent) if found.interval_percent else "-"
        levels = [f"{number(level)} {metric.unit}" for level in (found.base, found.new)]
        trust = " to ".join(dict.fromkeys([metric.base_trust.level, metric.new_trust.level]))
        change = f"{found.change_percent:+.1f}%"
        rows.append([printable(metric.name), *levels, change, interval, found.verdict, trust, found.reason])
    return rows


def change_rows(comparison: Comparison) -> list[list[str]]:
    rows = [[printable(cell)[:100] for cell in (change.name, change.base, change.new)] for change in comparison.changes]
    return [["what changed", "base", "new"], *rows]


def _headline(comparison: Comparison) -> str:
    return f"Verdict: {comparison.verdict} (threshold {comparison.threshold_percent:g}%)"


_NO_CHANGE = "No recorded setting or fact of the environment changed."


def as_table(comparison: Comparison) -> str:
    changes = format_table(change_rows(comparison)) if comparison.changes else _NO_CHANGE
    warnings = "\n".join(f"warning: {printable(warning)}" for warning in comparison.warnings)
    return "\n\n".join(filter(None, [format_table(metric_rows(comparison)), changes, warnings, _headline(comparison)]))


def as_markdown(comparison: Comparison) -> str:
    changes = markdown_table(change_rows(comparison)) if comparison.changes else _NO_CHANGE
    warnings = "\n".join(f"- {markdown(warning)}" for warning in comparison.warnings)
    return "\n\n".join(
        filter(None, [f"**{_headline(comparison)}**", markdown_table(metric_rows(comparison)), changes, warnings])
    )


def as_json(comparison: Comparison) -> str:
    metrics = [
        {
            "name": metric.name,
            "unit": metric.unit,
            **asdict(metric.judgement),
            "trust": to_json(worst([metric.base_trust, metric.new_trust])),
            "base_trust": to_json(metric.base_trust),
            "new_trust": to_json(metric.new_trust),
        }
        for metric in comparison.metrics
    ]
    return json.dumps(asdict(comparison) | {"metrics": metrics}, indent=2, allow_nan=False)


def as_junit(comparison: Comparison) -> str:
    """A regression is a failure, and an inconclusive metric is skipped."""
    suite = ElementTree.Element("testsuite", name="dlio compare")
    cases = [(row[0], row[5], "{1} to {2}: {3} ({4}), {7}; {6}".format(*row)) for row in metric_rows(comparison)[1:]]
    cases += [(printable(name), "inconclusive", "not measured on the new side") for name in comparison.missing]
    for name, verdict, message in cases:
        case = ElementTree.SubElement(suite, "testcase", classname="storage", name=name)
        if tag := {"regressed": "failure", "inconclusive": "skipped"}.get(verdict):
            ElementTree.SubElement(case, tag, message=message)
    for attribute, path in (("tests", "testcase"), ("failures", "*/failure"), ("skipped", "*/skipped")):
        suite.set(attribute, str(len(suite.findall(path))))
    ElementTree.SubElement(suite, "system-out").text = as_table(comparison)
    ElementTree.indent(suite)
    return str(ElementTree.tostring(suite, encoding="us-ascii", xml_declaration=True), "ascii")


FORMATS = {"table": as_table, "json": as_json, "markdown": as_markdown, "junit": as_junit}
