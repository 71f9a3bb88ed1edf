"""MLPerf's figures for a tree of runs, as rows, a table or mlpstorage's CSV.

A row is a training run, a checkpoint run that wrote and read, or a write paired with its read.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from msgspec import UNSET, UnsetType

from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.text import as_csv, number, printable
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.jsonfile import parse_as
from dlio_benchmark.results.schema.checkpointing import CheckpointPhase, CheckpointSection, Rule
from dlio_benchmark.results.schema.phases import NotNegative, Positive, Record, Series, Trust
from dlio_benchmark.results.schema.training import TrainingSection
from dlio_benchmark.trust.levels import worst
from dlio_benchmark.units import GIB, MIB, format_seconds, format_size, format_table
from dlio_benchmark.workloads.checkpoint.rules import RULE_COUNT, Official, official_named

_MAX_GAP_SECONDS = 30

_MODEL_RULE = "4.3.3"
_SIZE_TOLERANCE = 0.05  # the size varies a little with the number of ranks, and between releases of DLIO

_MODELS = {f"llama3-{label.lower()}": label for label in ("8B", "70B", "405B", "1T")}
_PHASE_COLUMNS = (
    "Mean of Rates (GiB/s)",
    "Aggregate (GiB/s)",
    "Gap (%)",
    "Duration (secs)",
    "Timing",
    "All-Rank Estimate (GiB/s)",
)


class PhaseScore(Record, kw_only=True):
    """A training row has only the two rates and the timing."""

    count: int | None = None
    rate_mean_gib_per_second: float
    aggregate_gib_per_second: float | None
    gap_percent: float | None = None
    duration_mean_seconds: float | None = None
    timing: str
    trust: Trust
    rank0_rate_mean_gib_per_second: float | None = None
    all_rank_estimate_gib_per_second: float | UnsetType | None = UNSET


class Row(Record, kw_only=True):
    """One line of the score, as `--json` prints it. A training row has no `write`."""

    system: str
    model: str
    mode: str
    tool: str
    start: str
    ranks: int
    hosts: int
    trust: Trust
    warnings: list[str]
    runs: list[str]
    size_bytes: int | None = None
    fills_mlperf_columns: bool | None = None
    write: PhaseScore | None
    read: PhaseScore | None  # a partial run may not have got that far
    partial: str | None = None
    gap_seconds: float | UnsetType | None = UNSET
    au_percent: float | UnsetType | None = UNSET
    samples_per_second: float | None = None
    rules: list[Rule]


def score(runs: list[Run]) -> tuple[list[Row], list[str]]:
    """The rows, and the runs that were skipped. `runs` come oldest first."""
    rows, skipped, checkpoint_runs = [], [], []
    for run in runs:
        try:
            if run.summary.training:
                rows.append(_training_row(run, run.summary.training))
            elif run.summary.checkpointing and run.summary.partial:
                rows.append(_partial_row(run, run.summary.checkpointing))
            elif run.summary.checkpointing:
                checkpoint_runs.append(_CheckpointRun(run, run.summary.checkpointing))
            else:
                raise InputError("MLPerf has no score for this workload. See dlio report.", str(run.path))
        except InputError as error:
            skipped.append(str(error))
    pairs, alone = _pair(checkpoint_runs)
    rows += [_checkpoint_row(writer, reader) for writer, reader in pairs]
    rows.sort(key=lambda row: (row.system, row.model, row.mode, row.start))
    return rows, skipped + [run.unpaired for run in alone]


def score_table(rows: list[Row]) -> str:
    figures_of_phase = ["mean GiB/s", "aggregate", "gap", "mean time", "trust", "timed by"]
    checkpoints = [["system", "model", "mode", "size", "ranks", "", *figures_of_phase]]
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


class _TrainingFacts(Record, rename={"least_au": "metric.au"}):
    """What a training score takes from DLIO's `metric` and from the settings."""

    train_io_mean_MB_per_second: Positive
    least_au: NotNegative = 0.9


@dataclass(frozen=True)
class _CheckpointRun:
    run: Run
    section: CheckpointSection

    @property
    def pairing_key(self) -> tuple[object, ...]:
        """Equal for a write-only run and the run that read its checkpoints."""
        run, section = self.run, self.section
        shape = section.model, section.mode, section.size_bytes, run.ranks
        if section.payload and section.payload.seed:  # it names the very checkpoints, wherever they are mounted
            return *shape, section.payload.seed
        folder = run.environment.get("storage.location") or run.settings.get("checkpoint.checkpoint_folder", "")
        return *shape, _system_folder(run), os.path.normpath(str(folder))

    @property
    def unpaired(self) -> str:
        own, other = ("write", "later read") if self.section.save else ("read", "earlier write")
        return f"{self.run.path}: a {own}-only run, unpaired: no {other} has the same system, model, size and folder."


def _system_folder(run: Run) -> Path:
    """SYSTEM in mlpstorage's SYSTEM/checkpointing/MODEL/STAMP; elsewhere, the folder that holds the run."""
    parents = Path(os.path.abspath(run.path)).parents
    for parent in list(parents)[:3]:
        if parent.name in ("checkpointing", "training"):
            return parent.parent
    if not parents:
        return run.path
    return parents[0].parent if parents[0].name == run.settings.get("model.name") else parents[0]


def _pair(runs: list[_CheckpointRun]) -> tuple[list[tuple[_CheckpointRun, _CheckpointRun]], list[_CheckpointRun]]:
    """Each writer with its reader, which may be the same run; and the runs that have no other half."""
    pairs, alone = [], []
    waiting: dict[object, _CheckpointRun] = {}  # the newest write-only run
    for run in runs:
        earlier = waiting.pop(run.pairing_key, None)
        if run.section.save and earlier:
            alone.append(earlier)
        if run.section.save and run.section.load:
            pairs.append((run, run))
        elif run.section.save:
            waiting[run.pairing_key] = run
        elif earlier:
            pairs.append((earlier, run))
        else:
            alone.append(run)
    return pairs, [*alone, *waiting.values()]


def _phase_score(phase: CheckpointPhase, trust: Trust) -> PhaseScore:
    return PhaseScore(
        count=phase.count or len(phase.durations_seconds),
        rate_mean_gib_per_second=phase.rate_mean_gib_per_second,
        aggregate_gib_per_second=phase.aggregate_gib_per_second,
        gap_percent=100 * (phase.rate_mean_gib_per_second / phase.aggregate_gib_per_second - 1),
        duration_mean_seconds=phase.mean_seconds,
        timing=phase.timed_by,
        trust=trust,
        rank0_rate_mean_gib_per_second=phase.rank0_rate_mean_gib_per_second,
        all_rank_estimate_gib_per_second=phase.all_rank_estimate_gib_per_second,
    )


def _checkpoint_row(writer: _CheckpointRun, reader: _CheckpointRun) -> Row:
    assert writer.section.save and reader.section.load
    write = _phase_score(writer.section.save, writer.run.series["checkpoint.write"].trust)
    read = _phase_score(reader.section.load, reader.run.series["checkpoint.read"].trust)
    halves = [writer] if writer is reader else [writer, reader]
    gap_seconds = None if writer is reader else (reader.run.started - writer.run.ended).total_seconds()
    counts = f"10 writes and 10 reads are required; found {write.count} and {read.count}."
    rules = [Rule("4.7.1", write.count == read.count == RULE_COUNT, counts), *_gap_rules(gap_seconds)]
    mode = writer.section.mode
    for section in (writer.section, reader.section):
        if section.variant and section.variant_rule:
            rules.append(section.variant_rule)
            mode = section.variant  # which keeps the row out of MLPerf's columns
            break
    rules += _own_broken_rules(halves, {rule.id for rule in rules if not rule.ok})
    row = _row([half.run for half in halves], writer.section.model, mode, write, read, rules)
    if not any(rule.id == _MODEL_RULE for rule in rules):
        rules += _size_rule(row.model, writer.section, row.ranks)
    is_real_model = bool(_official(row.model)) and not any(rule.id == _MODEL_RULE for rule in rules)
    row.fills_mlperf_columns = is_real_model and row.mode in ("full", "subset")
    row.size_bytes, row.gap_seconds = writer.section.size_bytes, gap_seconds
    return row


def _partial_row(run: Run, section: CheckpointSection) -> Row:
    write = _partial_score(section.save, run.series["checkpoint.write"]) if section.save else None
    read = _partial_score(section.load, run.series["checkpoint.read"]) if section.load else None
    row = _row([run], section.model, "partial", write, read, [Rule("4.7.1", False, "The run did not finish.")])
    row.size_bytes, row.fills_mlperf_columns = section.size_bytes, False
    return row


def _partial_score(phase: CheckpointPhase, series: Series) -> PhaseScore:
    score = _phase_score(phase, series.trust)
    if series.count > len(phase.spans):  # the phase has only those that were listed
        score.count, score.aggregate_gib_per_second = series.count, series.aggregate
    return score


def _own_broken_rules(halves: list[_CheckpointRun], already_broken: set[str]) -> list[Rule]:
    """As the runs themselves judged them. The counts of writes and reads are judged here, for the pair."""
    own = {rule.id: rule for half in halves for rule in half.section.rules or () if rule.ok is False}
    return [rule for rule in own.values() if rule.id not in already_broken | {"4.7.1"}]


def _official(model: str) -> Official | None:
    return official_named(model.removeprefix("llama3-")) if model.startswith("llama3-") else None


def _size_rule(model: str, section: CheckpointSection, ranks: int) -> list[Rule]:
    """DLIO's results judge no rules, and a model's name alone shows nothing. Empty if the size is right."""
    if not (official := _official(model)):
        return []
    true_bytes = official.size_bytes(ranks if section.subset else None)
    if abs(section.size_bytes / true_bytes - 1) <= _SIZE_TOLERANCE:
        return []
    sizes = f"{format_size(true_bytes)}; this one is {format_size(section.size_bytes)}"
    return [Rule(_MODEL_RULE, False, f"This checkpoint of {official.label} should be {sizes}.")]


def _gap_rules(gap_seconds: float | None) -> list[Rule]:
    if gap_seconds is None:
        return [Rule("2.1.23", True, "One or two runs are allowed; this is one.")]
    message = f"At most {_MAX_GAP_SECONDS} s may pass between the two runs; found {gap_seconds:.1f} s."
    if gap_seconds < 0:
        in_time = Rule("4.7.1", None, f"{message} The hosts' clocks or time zones disagree.")
    else:
        in_time = Rule("4.7.1", gap_seconds <= _MAX_GAP_SECONDS, message)
    return [Rule("2.1.23", True, "One or two runs are allowed; this is two."), in_time]


def _training_row(run: Run, section: TrainingSection) -> Row:
    """MLPerf's training bandwidth is samples a second times their nominal size."""
    metric = run.summary.metric or {}
    if run.summary.partial:
        sample_bytes = parse_as(float, run.settings.get("dataset.record_length_bytes"), run.source)
        metric = {"train_io_mean_MB_per_second": run.series["training.samples"].mean * sample_bytes / MIB}
    facts = parse_as(_TrainingFacts, run.settings | metric, run.source)
    au, measured = run.series.get("training.au"), run.series.get("training.read")
    least, found = 100 * facts.least_au, f"{au.mean:.2f}%" if au else "none"
    message = f"Accelerator utilisation must reach {least:g}%; found {found}."
    read = PhaseScore(
        rate_mean_gib_per_second=facts.train_io_mean_MB_per_second / 1024,
        aggregate_gib_per_second=measured.aggregate if measured else None,
        timing="slowest_rank",
        trust=run.series["training.samples"].trust,
    )
    row = _row(
        [run],
        section.model,
        "partial training" if run.summary.partial else "training",
        None,
        read,
        [Rule("3.3.2", bool(au and au.mean >= least), message)],
    )
    row.au_percent, row.samples_per_second = au.mean if au else None, run.series["training.samples"].mean
    return row


def _row(
    runs: list[Run], model: str, mode: str, write: PhaseScore | None, read: PhaseScore | None, rules: list[Rule]
) -> Row:
    first = runs[0]
    return Row(
        system=_system_folder(first).name,
        model=re.sub(r"^llama3?[_-](8b|70b|405b|1t)$", r"llama3-\1", model),
        mode=mode if first.stores_data else "discard",
        tool=first.tool,
        start=first.when,
        ranks=first.ranks,
        hosts=first.hosts,
        trust=worst(phase.trust for phase in (write, read) if phase),
        warnings=sorted({code for run in runs for code in run.warning_codes}),
        runs=[str(run.path) for run in runs],
        write=write,
        read=read,
        partial=first.summary.partial,
        rules=rules,
    )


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
