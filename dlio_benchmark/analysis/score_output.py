"""Score rows as a table, and as CSV with mlpstorage's columns."""

from dlio_benchmark.analysis.score import PhaseScore, Row
from dlio_benchmark.analysis.text import as_csv, number, printable
from dlio_benchmark.units import GIB, format_seconds, format_size, format_table

_MODELS = {f"llama3-{label.lower()}": label for label in ("8B", "70B", "405B", "1T")}
_PHASE_COLUMNS = (
    "Mean of Rates (GiB/s)",
    "Aggregate (GiB/s)",
    "Gap (%)",
    "Duration (secs)",
    "Timing",
    "All-Rank Estimate (GiB/s)",
)


def score_table(rows: list[Row]) -> str:
    checkpoints = [
        [
            "system",
            "model",
            "mode",
            "size",
            "ranks",
            "",
            "mean GiB/s",
            "aggregate",
            "gap",
            "mean time",
            "trust",
            "timed by",
        ]
    ]
    training = [["system", "model", "mode", "ranks", "AU %", "samples/s", "read GiB/s", "measured GiB/s", "trust"]]
    notes = []
    for row in rows:
        names = [printable(name) for name in (row.system, row.model, row.mode)]
        if row.size_bytes:
            lead = [*names, format_size(row.size_bytes), str(row.ranks)]
            for name, phase in (("write", row.write), ("read", row.read)):
                if phase:
                    checkpoints.append([*lead, name, *_table_cells(phase)])
                    lead = [""] * len(lead)
        elif row.read:
            rates = row.read.rate_mean_gib_per_second, row.read.aggregate_gib_per_second
            figures = map(number, [row.ranks, row.au_percent or None, row.samples_per_second, *rates])
            training.append([*names, *figures, printable(row.trust)])
        findings = [f"rule {rule}" for rule in _broken_rules(row)]
        if row.warnings:
            findings.append(f"warnings: {', '.join(row.warnings)}")
        notes += [printable(f"{row.system} {row.model}, {row.start}: {finding}") for finding in findings]
    tables = [format_table(table) for table in (checkpoints, training) if len(table) > 1]
    return "\n\n".join(filter(None, [*tables, "\n".join(notes)]))


def score_csv(rows: list[Row]) -> str:
    header = ["System", "Model", "Mode", "Start", "Ranks", "Hosts", "Checkpoint Size (GiB)"]
    header += [f"{label} - {phase} B/W (GiB/s)" for label in _MODELS.values() for phase in ("Write", "Read")]
    header += [f"{phase} {column}" for phase in ("Write", "Read") for column in _PHASE_COLUMNS]
    header += ["AU (%)", "Samples per Second", "Broken Rules", "Warnings", "Trust"]
    return as_csv([header, *map(_csv_line, rows)])


def _broken_rules(row: Row) -> list[str]:
    return [f"{rule.id}: {rule.message}" for rule in row.rules if not rule.ok]


def _table_cells(phase: PhaseScore) -> list[str]:
    timed_by = "rank 0 only" if phase.timing == "rank0" else "slowest rank"
    if phase.all_rank_estimate_gib_per_second:
        timed_by += f"; all ranks: {number(phase.all_rank_estimate_gib_per_second)} (estimate)"
    return [
        number(phase.rate_mean_gib_per_second),
        number(phase.aggregate_gib_per_second),
        f"{phase.gap_percent:.1f}%",
        format_seconds(phase.duration_mean_seconds or 0),
        printable(phase.trust),
        timed_by,
    ]


def _csv_line(row: Row) -> list[object]:
    line: list[object] = [row.system, row.model, row.mode, row.start, row.ranks, row.hosts]
    line.append(row.size_bytes / GIB if row.size_bytes else None)
    for model in _MODELS:
        if row.write and row.read and row.model == model and row.fills_mlperf_columns:
            line += [row.write.rate_mean_gib_per_second, row.read.rate_mean_gib_per_second]
        else:
            line += [None, None]
    line += _csv_cells(row.write) + _csv_cells(row.read)
    line += [row.au_percent or None, row.samples_per_second]
    return [*line, " ".join(_broken_rules(row)), " ".join(row.warnings), str(row.trust)]


def _csv_cells(phase: PhaseScore | None) -> list[object]:
    if not phase:
        return [None] * len(_PHASE_COLUMNS)
    return [
        phase.rate_mean_gib_per_second,
        phase.aggregate_gib_per_second,
        phase.gap_percent,
        phase.duration_mean_seconds,
        phase.timing,
        phase.all_rank_estimate_gib_per_second or None,
    ]
