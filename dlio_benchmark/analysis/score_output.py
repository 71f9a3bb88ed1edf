"""Score rows as a table, and as CSV with mlpstorage's columns."""

from collections.abc import Iterator

from dlio_benchmark.analysis.text import as_csv, number, printable
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.units import GIB, format_seconds, format_size, format_table

_MODELS = {f"llama3-{label.lower()}": label for label in ("8B", "70B", "405B", "1T")}
_MLPERF_MODES = ("full", "subset", "scaled")
_PHASES = ("write", "read")
_PHASE_COLUMNS = {
    "Mean of Rates (GiB/s)": "rate_mean_gib_per_second",
    "Aggregate (GiB/s)": "aggregate_gib_per_second",
    "Gap (%)": "gap_percent",
    "Duration (secs)": "duration_mean_seconds",
    "Timing": "timing",
    "All-Rank Estimate (GiB/s)": "all_rank_estimate_gib_per_second",
}


def _broken_rules(row: Json) -> list[str]:
    return [f"{rule['id']}: {rule['message']}" for rule in row["rules"] if not rule["ok"]]


def _timing(phase: Json) -> str:
    if phase["timing"] != "rank0":
        return "slowest rank"
    estimate = phase.get("all_rank_estimate_gib_per_second")
    return "rank 0 only" + (f"; all ranks: {number(estimate)} (estimate)" if estimate else "")


def _checkpoint_lines(row: Json) -> Iterator[list[str]]:
    lead = [
        *(printable(row[name]) for name in ("system", "model", "mode")),
        format_size(row["size_bytes"]),
        str(row["ranks"]),
    ]
    for name in _PHASES:
        phase = row[name]
        rates = [number(phase[f"{kind}_gib_per_second"]) for kind in ("rate_mean", "aggregate")]
        yield [
            *lead,
            name,
            *rates,
            f"{phase['gap_percent']:.1f}%",
            format_seconds(phase["duration_mean_seconds"]),
            _timing(phase),
        ]
        lead = [""] * len(lead)


def _training_line(row: Json) -> list[str]:
    rates = [row["read"][f"{kind}_gib_per_second"] for kind in ("rate_mean", "aggregate")]
    figures = map(number, [row["ranks"], row["au_percent"], row["samples_per_second"], *rates])
    return [*(printable(row[name]) for name in ("system", "model", "mode")), *figures]


def score_table(rows: list[Json]) -> str:
    checkpoints = [
        ["system", "model", "mode", "size", "ranks", "", "mean GiB/s", "aggregate", "gap", "mean time", "timed by"]
    ]
    checkpoints += [line for row in rows if row["write"] for line in _checkpoint_lines(row)]
    training = [["system", "model", "mode", "ranks", "AU %", "samples/s", "read GiB/s", "measured GiB/s"]]
    training += [_training_line(row) for row in rows if not row["write"]]
    notes = []
    for row in rows:
        findings = [f"rule {rule}" for rule in _broken_rules(row)]
        findings += [f"warnings: {', '.join(row['warnings'])}"] if row["warnings"] else []
        notes += [printable(f"{row['system']} {row['model']}, {row['start']}: {finding}") for finding in findings]
    return "\n\n".join(
        filter(None, [*(format_table(table) for table in (checkpoints, training) if table[1:]), "\n".join(notes)])
    )


def score_csv(rows: list[Json]) -> str:
    header = ["System", "Model", "Mode", "Start", "Ranks", "Hosts", "Checkpoint Size (GiB)"]
    header += [f"{label} - {phase.title()} B/W (GiB/s)" for label in _MODELS.values() for phase in _PHASES]
    header += [f"{phase.title()} {column}" for phase in _PHASES for column in _PHASE_COLUMNS]
    lines: list[list[object]] = [[*header, "AU (%)", "Samples per Second", "Broken Rules", "Warnings"]]
    for row in rows:
        line = [
            *(row[name] for name in ("system", "model", "mode", "start", "ranks", "hosts")),
            row["size_bytes"] / GIB if row["write"] else None,
        ]
        for model in _MODELS:
            counts = row["model"] == model and row["mode"] in _MLPERF_MODES
            line += [row[phase]["rate_mean_gib_per_second"] if counts else None for phase in _PHASES]
        line += [(row[phase] or {}).get(key) for phase in _PHASES for key in _PHASE_COLUMNS.values()]
        lines.append(
            [
                *line,
                row.get("au_percent"),
                row.get("samples_per_second"),
                " ".join(_broken_rules(row)),
                " ".join(row["warnings"]),
            ]
        )
    return as_csv(lines)
