"""What a run that is still going, was stopped or failed has timed: unfinished.json and failure.json.

Both hold each section's spans under its name, by phase. Under `so-far` they hold the rest of a summary.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from msgspec import to_builtins

from dlio_benchmark.notices import Notice
from dlio_benchmark.results.jsonfile import Json, parse_as, read_json
from dlio_benchmark.results.schema.checkpointing import CheckpointPhase, CheckpointSection, CheckpointSpan, Totals
from dlio_benchmark.results.schema.phases import Record, Section, Span, TransferSpan
from dlio_benchmark.results.schema.probes import (
    BandwidthPhase,
    BandwidthSection,
    MetadataSection,
    OperationPhase,
    OperationSpan,
)
from dlio_benchmark.results.schema.summary import SCHEMA_VERSION, ResultWarning, Summary, Tool, summary_from_json
from dlio_benchmark.results.schema.training import Epoch, Passes, TrainingSection
from dlio_benchmark.units import GIB

_SO_FAR = "so-far"  # a probe's name is a word, so it cannot be this key

_Span = TypeVar("_Span", bound=Record)


class TrainingOutline(Record):
    """A TrainingSection cannot be without its epochs."""

    model: str


Outline = Section | TrainingOutline  # a section without its phases


@dataclass
class PartialResult:
    """A rank other than 0 knows only the first three fields."""

    tool: Tool
    command: str
    started_utc: str
    summary: Summary | None = None  # with no section
    outlines: Mapping[str, Outline] = field(default_factory=dict)
    spans: Mapping[str, Mapping[str, Sequence[Span | Epoch]]] = field(default_factory=dict)  # by section and phase

    def as_json(self) -> Json:
        # The first two keys are the file's signature.
        start = {"schema_version": SCHEMA_VERSION, "tool": self.tool}
        document = {**start, "command": self.command, "started_utc": self.started_utc, **self.spans}
        if self.summary:
            document[_SO_FAR] = {"summary": self.summary, "outlines": self.outlines}
        return dict(to_builtins(document))

    def as_failure_json(self, failed_utc: str, error: Json) -> Json:
        return self.as_json() | {"failed_utc": failed_utc, "error": error}


class _Error(Record):
    message: str
    kind: str = ""


class _Failure(Record):
    error: _Error
    failed_utc: str | None = None


class _SoFar(Record):
    summary: Json
    outlines: dict[str, Json]  # the type of each depends on its name


def read_failure_message(path: Path) -> str:
    return parse_as(_Failure, read_json(path), path).error.message


def read_partial_summary(path: Path, has_failed: bool) -> Summary | None:
    """None if nothing was timed, or if the first release wrote the file: it kept only the spans."""
    document = read_json(path)
    if _SO_FAR not in document:
        return None
    so_far = parse_as(_SoFar, document[_SO_FAR], path)
    summary = summary_from_json(so_far.summary, path)
    for name, outline in so_far.outlines.items():
        if phases := parse_as(dict[str, list[Json]], document.get(name, {}), path):
            _add_section(summary, name, outline, phases, path)
    if not summary.sections:
        return None

    state, failed_utc = "the run is still going, or was killed.", None
    if has_failed:
        failure = parse_as(_Failure, document, path)
        error, failed_utc = failure.error, failure.failed_utc
        state = "the run was stopped." if error.kind == "signal" else f"the run failed: {error.message:.300}"
    summary.partial = state
    summary.ended_utc = failed_utc or datetime.fromtimestamp(path.stat().st_mtime, timezone.utc).isoformat()
    summary.warnings.insert(0, ResultWarning.of(Notice("partial", f"This result is partial: {state}")))
    return summary


def _add_section(summary: Summary, name: str, outline: Json, phases: dict[str, list[Json]], path: Path) -> None:
    def spans_as(kind: type[_Span]) -> dict[str, list[_Span]]:
        return {phase: [parse_as(kind, span, path) for span in spans] for phase, spans in phases.items() if spans}

    if outline.get("kind") == "metadata":
        metadata = parse_as(MetadataSection, outline, path)
        metadata.operations = {phase: _operation_phase(spans) for phase, spans in spans_as(OperationSpan).items()}
        summary.acceptance = {**(summary.acceptance or {}), name: metadata}
    elif outline.get("kind") == "bandwidth":
        bandwidth, transfers = parse_as(BandwidthSection, outline, path), spans_as(TransferSpan)
        bandwidth.write = _bandwidth_phase(transfers.get("write"), bandwidth.transfer_bytes)
        bandwidth.read = _bandwidth_phase(transfers.get("read"), bandwidth.transfer_bytes)
        summary.acceptance = {**(summary.acceptance or {}), name: bandwidth}
    elif name == "training":
        model = parse_as(TrainingOutline, outline, path).model
        passes = {phase: Passes(epochs=epochs) for phase, epochs in spans_as(Epoch).items()}
        if "train" in passes:
            summary.training = TrainingSection(model=model, train=passes["train"], evaluation=passes.get("evaluation"))
    elif name == "checkpointing":
        section, checkpoints = parse_as(CheckpointSection, outline, path), spans_as(CheckpointSpan)
        section.save = _checkpoint_phase(checkpoints.get("save"))
        section.load = _checkpoint_phase(checkpoints.get("load"))
        if section.saves and section.saves[0].logical_bytes:
            section.totals = Totals(
                stored_bytes=sum(save.stored_bytes or 0 for save in section.saves),
                metadata_bytes=sum(save.metadata_bytes or 0 for save in section.saves),
            )
        summary.checkpointing = section


def _checkpoint_phase(spans: list[CheckpointSpan] | None) -> CheckpointPhase | None:
    if not spans:
        return None
    return CheckpointPhase(
        durations_seconds=[span.duration_seconds for span in spans],
        rate_mean_gib_per_second=fmean(span.gib_per_second for span in spans),
        aggregate_gib_per_second=_aggregate_gib_per_second(spans),
        checkpoints=spans,
    )


def _bandwidth_phase(spans: list[TransferSpan] | None, transfer_bytes: int) -> BandwidthPhase | None:
    if not spans:
        return None
    aggregate = _aggregate_gib_per_second(spans)
    return BandwidthPhase(
        durations_seconds=[span.duration_seconds for span in spans],
        rate_mean_gib_per_second=fmean(span.gib_per_second for span in spans),
        aggregate_gib_per_second=aggregate,
        iops=aggregate * GIB / max(1, transfer_bytes),
        iterations=spans,
    )


def _operation_phase(spans: list[OperationSpan]) -> OperationPhase:
    return OperationPhase(
        durations_seconds=[span.duration_seconds for span in spans],
        rates_per_second=[span.operations / span.duration_seconds for span in spans],
        iterations=spans,
    )


def _aggregate_gib_per_second(spans: Sequence[TransferSpan]) -> float:
    return sum(span.bytes for span in spans) / GIB / sum(span.duration_seconds for span in spans)
