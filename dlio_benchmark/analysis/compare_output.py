"""A comparison as a table, JSON, Markdown or JUnit XML."""

from dataclasses import asdict

from dlio_benchmark.analysis.compare import STALLS, Comparison, Metric
from dlio_benchmark.analysis.doubts import with_waiver
from dlio_benchmark.analysis.text import TestCase, junit, markdown, markdown_table, number, printable
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.trust.levels import worst
from dlio_benchmark.units import counted, format_seconds, format_table

_NO_CHANGE = "No recorded setting or fact of the environment changed."


def as_table(comparison: Comparison) -> str:
    changes = format_table(change_rows(comparison)) if comparison.changes else _NO_CHANGE
    warnings = "\n".join(f"warning: {printable(warning)}" for warning in comparison.warnings)
    ending = "\n".join([_headline(comparison), *map(printable, _advice(comparison))])
    return "\n\n".join(filter(None, [format_table(metric_rows(comparison)), changes, warnings, ending]))


def as_markdown(comparison: Comparison) -> str:
    changes = markdown_table(change_rows(comparison)) if comparison.changes else _NO_CHANGE
    warnings = "\n".join(f"- {markdown(warning)}" for warning in comparison.warnings)
    parts = [f"**{_headline(comparison)}**", markdown_table(metric_rows(comparison)), changes, warnings]
    return "\n\n".join(filter(None, [*parts, *map(markdown, _advice(comparison))]))


def as_json(comparison: Comparison) -> Json:
    metrics = [
        {
            "name": metric.name,
            "unit": metric.unit,
            **asdict(metric.judgement),
            "verdict": metric.verdict,
            "reason": metric.reason,
            "where": metric.where and metric.where._asdict(),
            "doubts": list(metric.doubts.standing),
            "waived": list(metric.doubts.waived),
            "trust": to_json(worst([metric.base_trust, metric.new_trust])),
            "base_trust": to_json(metric.base_trust),
            "new_trust": to_json(metric.new_trust),
        }
        for metric in comparison.metrics
    ]
    return {
        "verdict": comparison.verdict,
        "threshold_percent": comparison.threshold_percent,
        **({"pairs": comparison.pairs} if comparison.pairs else {}),
        "waived": list(comparison.doubts.waived),
        "metrics": metrics,
        "missing": comparison.missing,
        "changes": list(map(asdict, comparison.changes)),
        "warnings": comparison.warnings,
        "advice": next(iter(_advice(comparison)), None),
    }


def as_junit(comparison: Comparison) -> str:
    """It is green only if the exit status is 0: a regression is a failure, and what is inconclusive is an error."""
    problems = {"regressed": "failure", "inconclusive": "error"}
    cases = [
        TestCase(row[0], problems.get(row[5]), "{1} to {2}: {3} ({4}), {7}; {6}".format(*row))
        for row in metric_rows(comparison)[1:]
    ]
    cases += [TestCase(name, "error", "not measured on the new side") for name in comparison.missing]
    cases += [TestCase("the new side's runs", "error", reason) for reason in comparison.obstacles]
    return junit("dlio compare", cases, as_table(comparison))


def metric_rows(comparison: Comparison) -> list[list[str]]:
    rows = [["metric", "base", "new", "change", "interval", "verdict", "trust", "why"]]
    for metric in comparison.metrics:
        found = metric.judgement
        interval, levels = _interval(metric), [amount(level, metric.unit) for level in (found.base, found.new)]
        if metric.name.endswith(STALLS):
            levels = [f"{level:.1f}% more time" for level in (found.base, found.new)]
        trust = " to ".join(dict.fromkeys([metric.base_trust.level, metric.new_trust.level]))
        change = f"{found.change_percent:+.1f}%"
        why = with_waiver(printable(metric.reason), metric.doubts)
        rows.append([printable(metric.name), *levels, change, interval, metric.verdict, trust, why])
    return rows


def amount(value: float, unit: str) -> str:
    return format_seconds(value) if unit == "s" else f"{number(value)} {unit}"


def progress_line(comparison: Comparison) -> str:
    """Of many metrics, only the two that are furthest from passing."""
    metrics = [
        each for each in comparison.metrics if not each.name.endswith(STALLS) or each.judgement.verdict != "unchanged"
    ]
    metrics = metrics or comparison.metrics
    shown = sorted(metrics, key=lambda metric: metric.judgement.verdict in ("unchanged", "improved"))
    return ", ".join(
        f"{printable(metric.name)} {metric.judgement.change_percent:+.1f}%"
        + (f" ({_interval(metric)})" if metric.judgement.interval_percent else "")
        for metric in (shown[:2] if len(shown) > 2 else metrics)
    )


def change_rows(comparison: Comparison) -> list[list[str]]:
    rows = [[printable(cell)[:100] for cell in (change.name, change.base, change.new)] for change in comparison.changes]
    return [["what changed", "base", "new"], *rows]


def _interval(metric: Metric) -> str:
    interval = metric.judgement.interval_percent
    return "{:+.1f}% to {:+.1f}%".format(*interval) if interval else "-"


def _headline(comparison: Comparison) -> str:
    thresholds = " and ".join(dict.fromkeys(f"{metric.goal.threshold_percent:g}%" for metric in comparison.metrics))
    pairs = f" after {counted(comparison.pairs, 'pair')}" if comparison.pairs else ""
    return with_waiver(f"Verdict: {comparison.verdict}{pairs} (threshold {thresholds})", comparison.doubts)


def _advice(comparison: Comparison) -> list[str]:
    return [comparison.diagnose_advice] if comparison.verdict == "regressed" else []
