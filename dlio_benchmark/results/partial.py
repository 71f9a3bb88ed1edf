"""A result from the notes of a run that is still going, was stopped, or failed."""

from datetime import datetime, timezone
from pathlib import Path
from statistics import fmean

from dlio_benchmark.notices import Notice
from dlio_benchmark.results.jsonfile import Json, parse_as
from dlio_benchmark.results.schema.checkpointing import CheckpointSpan
from dlio_benchmark.results.schema.phases import Record, TransferSpan
from dlio_benchmark.results.schema.probes import OperationSpan
from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.results.schema.training import Epoch
from dlio_benchmark.units import GIB


class _SoFar(Record):
    summary: Json
    outlines: dict[str, Json]


def partial_summary(notes: Json, state: str, source: Path) -> Json | None:
    """None if nothing was timed, or if the first release wrote the notes. `state` says what became of the run."""
    if "so-far" not in notes:
        return None
    so_far = parse_as(_SoFar, notes["so-far"], source)
    sections = {
        name: outline | _figures(name, outline, phases, source)
        for name, outline in so_far.outlines.items()
        if (phases := parse_as(dict[str, list[Json]], notes.get(name, {}), source))
    }
    if not sections:
        return None
    probes = {name: section for name, section in sections.items() if "kind" in section}
    summary = so_far.summary | {name: section for name, section in sections.items() if name not in probes}
    summary |= {"acceptance": probes} if probes else {}
    ended = notes.get("failed_utc") or datetime.fromtimestamp(source.stat().st_mtime, timezone.utc).isoformat()
    earlier = parse_as(list[Json], summary.get("warnings", []), source)
    warnings = [Notice("partial", f"This result is partial: {state}").as_json(), *earlier]
    return summary | {"partial": state, "ended_utc": ended, "warnings": warnings}


def _figures(name: str, outline: Json, phases: dict[str, list[Json]], source: Path) -> Json:
    phases = {phase: spans for phase, spans in phases.items() if spans}
    if outline.get("kind") == "metadata":
        operations = parse_as(dict[str, list[OperationSpan]], phases, source)
        return {"operations": {phase: _operation(spans) for phase, spans in operations.items()}}
    if outline.get("kind") == "bandwidth":
        transfers = parse_as(dict[str, list[TransferSpan]], phases, source)
        transfer_bytes = parse_as(int, outline.get("transfer_bytes"), source)
        return {phase: _bandwidth(spans, transfer_bytes) for phase, spans in transfers.items()}
    if name == "training":
        parse_as(dict[str, list[Epoch]], phases, source)
        return {phase: {"epochs": epochs} for phase, epochs in phases.items()}
    checkpoints = parse_as(dict[str, list[CheckpointSpan]], phases, source)
    figures = {phase: _transfers(spans, "checkpoints") for phase, spans in checkpoints.items()}
    if (saves := checkpoints.get("save")) and saves[0].logical_bytes:
        stored = sum(save.stored_bytes or 0 for save in saves)
        figures["totals"] = {"stored_bytes": stored, "metadata_bytes": sum(save.metadata_bytes or 0 for save in saves)}
    return figures


def _transfers(spans: list[TransferSpan] | list[CheckpointSpan], key: str) -> Json:
    durations = [span.duration_seconds for span in spans]
    return {
        "durations_seconds": durations,
        "rate_mean_gib_per_second": fmean(span.gib_per_second for span in spans),
        "aggregate_gib_per_second": sum(span.bytes for span in spans) / GIB / sum(durations),
        key: list(map(to_json, spans)),
    }


def _bandwidth(spans: list[TransferSpan], transfer_bytes: int) -> Json:
    phase = _transfers(spans, "iterations")
    return phase | {"iops": phase["aggregate_gib_per_second"] * GIB / max(1, transfer_bytes)}


def _operation(spans: list[OperationSpan]) -> Json:
    return {
        "durations_seconds": [span.duration_seconds for span in spans],
        "rates_per_second": [span.operations / span.duration_seconds for span in spans],
        "iterations": list(map(to_json, spans)),
    }
