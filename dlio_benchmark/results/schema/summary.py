"""The whole of summary.json, and its one way to JSON and back.

`python -m dlio_benchmark.results.schema.summary` prints the JSON Schema that is kept in the docs.
"""

import json
import shlex
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec

from dlio_benchmark.errors import InputError
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.jsonfile import Json, parse_as
from dlio_benchmark.results.schema.checkpointing import CheckpointSection
from dlio_benchmark.results.schema.phases import Count, NotNegative, PositiveCount, Record, Section, Series, Soak, Trust
from dlio_benchmark.results.schema.probes import BandwidthSection, MetadataSection
from dlio_benchmark.results.schema.training import TrainingSection

SCHEMA_VERSION = 1


class Tool(Record):
    name: str
    version: str


class ResultWarning(Record):
    """A reason to doubt a figure. The code is stable, and the message ends with a remedy."""

    code: str
    message: str
    figures: dict[str, float] | None = None  # those that it rests on

    @classmethod
    def of(cls, notice: Notice) -> "ResultWarning":
        return cls(notice.code, notice.message, dict(notice.figures) or None)


class HostFacts(Record, kw_only=True):
    name: str
    ranks: Count
    usable_cpus: Count | NotNegative  # a container's quota need not be whole
    memory_bytes: Count
    memory_limit_bytes: Count | None = None


class Environment(Record, kw_only=True):
    """Where the run was made."""

    python: str | None = None
    mpi: str | None = None
    kernel: str | None = None
    cpu_model: str | None = None
    hosts: list[HostFacts] | None = None
    storage: dict[str, Any] | None = None  # each back end gives its own facts
    # Only in results imported from DLIO:
    host_memory_gib: Count | None = None
    host_cpu_count: Count | None = None


class Sweep(Record):
    """A run's place in a --multirun."""

    id: str
    number: Count
    values: dict[str, Any]


class Pair(Record):
    """A run's place in a `dlio ab` job."""

    id: str
    number: PositiveCount
    side: str
    switch: str | None = None  # the command that put its side in force


class Summary(Record, kw_only=True):
    """The result of one run."""

    trust: Trust | None = None  # the worst of any figure
    partial: str | None = None  # what became of the run; never in a stored summary

    # DLIO's keys. Its GB is GiB, and its times are local, with no zone.
    start: str
    end: str
    metric: dict[str, Any] | None = None
    num_accelerators: PositiveCount
    num_hosts: PositiveCount
    hostname: str | None = None
    host_cpu_count: list[Count] | None = None
    host_memory_GB: list[NotNegative] | None = None
    host_processor_name: str | None = None
    host_cpuinfo: dict[str, Any] | None = None
    host_meminfo: dict[str, Any] | None = None
    epochs: Count | None = None
    num_files_train: Count | None = None
    num_files_eval: Count | None = None
    num_samples_per_file: Count | None = None
    data_size_per_host_GB: NotNegative | None = None
    potential_caching: list[Count] | None = None

    schema_version: Count
    tool: Tool
    command: str
    launch: str | None = None  # the launcher's part of the command line
    started_utc: str | None = None
    ended_utc: str | None = None
    retries: Count | None = None
    warnings: list[ResultWarning]
    environment: Environment
    settings: dict[str, Any]
    suite_settings: dict[str, dict[str, Any]] | None = None  # of each probe that is a preset, by its name
    sweep: Sweep | None = None
    pair: Pair | None = None
    soak: dict[str, Soak] | None = None  # by the name of the series

    # A section for each workload that ran.
    checkpointing: CheckpointSection | None = None
    training: TrainingSection | None = None
    bandwidth: BandwidthSection | None = None
    metadata: MetadataSection | None = None
    acceptance: dict[str, BandwidthSection | MetadataSection] | None = None

    def __post_init__(self) -> None:
        for name in ("start", "end", "started_utc", "ended_utc"):
            try:
                if (stamp := getattr(self, name)) is not None:
                    _moment(stamp)
            except (ValueError, OverflowError):
                raise ValueError(f"`{name}` is not a time") from None

    @property
    def started(self) -> datetime:
        return _moment(self.started_utc or self.start)

    @property
    def ended(self) -> datetime:
        return _moment(self.ended_utc or self.end)

    @property
    def diagnose_advice(self) -> str:
        """For what a run has seen, and cannot explain."""
        folder = (self.environment.storage or {}).get("location") if self.tool.name == "dlio_benchmark" else None
        launcher = self.launch or (f"mpirun -n {self.num_accelerators}" if self.num_accelerators > 1 else "")
        line = f"{launcher} dlio diagnose {shlex.quote(str(folder or 'FOLDER'))}"
        return f"To find the cause, run: {line.strip()}"

    @property
    def sections(self) -> list[Section]:
        own = [value for value in msgspec.structs.astuple(self) if isinstance(value, Section)]
        return [*own, *(self.acceptance or {}).values()]

    def series(self) -> list[Series]:
        every = [series for section in self.sections for series in section.series(self.settings)]
        soaks = self.soak or {}
        return [series.over(soaks[series.name]) if series.name in soaks else series for series in every]


def to_json(record: Record) -> Json:
    document: Json = msgspec.to_builtins(record)
    return document


def summary_from_json(document: Json, source: Path) -> Summary:
    """Raises an InputError that names `source`, and the field at fault."""
    if isinstance(version := document.get("schema_version"), int) and version > SCHEMA_VERSION:
        raise InputError("a newer release wrote this result. Upgrade dlio_benchmark.", str(source))
    return parse_as(Summary, document, source)


def json_schema() -> Json:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Summary)}


def _moment(stamp: str) -> datetime:
    """In UTC. Other tools give only local time, which is taken as it stands."""
    moment = datetime.fromisoformat(stamp)
    return moment.astimezone(timezone.utc) if moment.tzinfo else moment.replace(tzinfo=timezone.utc)


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
