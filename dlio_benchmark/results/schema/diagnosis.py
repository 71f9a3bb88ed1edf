"""diagnosis.json, which `dlio diagnose` writes and `dlio report` and `dlio plan` read."""

import re
from pathlib import Path
from typing import Literal

from dlio_benchmark.errors import InputError
from dlio_benchmark.results.jsonfile import damaged, parse_as, read_json
from dlio_benchmark.results.schema.phases import Count, NotNegative, Positive, PositiveCount, Record
from dlio_benchmark.results.schema.summary import Tool

FORMAT, VERSION = "dlio_benchmark diagnosis", 1
FILE_NAME = re.compile(r"diagnosis(?:-(\d{1,9}))?\.json")
HEALTHY = ("client_links", "client_cpu", "shared_limit")


class Cause(Record):
    code: str
    where: list[str]
    evidence: str
    remedy: str
    operation: Literal["write", "read"] | None = None  # of a healthy limit that is not known to hold for both


class Rates(Record):
    """In GiB/s. Null for a limit that was not reached."""

    write: Positive | None
    read: Positive | None


class HostEvidence(Record, kw_only=True):
    name: str
    write_gib_per_second: NotNegative  # the most that it reached, in any experiment
    read_gib_per_second: NotNegative | None = None
    link: str | None = None
    link_gbit_per_second: Positive | None = None
    link_errors: int | None = None


class ServerEvidence(Record, kw_only=True):
    """Of the connections to one address, over all hosts and writes."""

    address: str
    bytes: Count
    round_trip_seconds: NotNegative
    retransmitted_fraction: NotNegative
    file_gib_per_second: Positive | None = None  # the usual rate of one file there, with one stream on each host


class NfsOperation(Record):
    """Means for one call, over all hosts."""

    name: str
    calls: PositiveCount
    queue_seconds: NotNegative
    server_seconds: NotNegative


class Step(Record, kw_only=True):
    """One experiment."""

    purpose: str
    operation: Literal["write", "read"] | None = None  # these are of a load on the storage
    hosts: PositiveCount | None = None
    streams: PositiveCount | None = None
    gib_per_second: NotNegative | None = None


class ScalingStep(Record):
    hosts: PositiveCount
    gib_per_second: NotNegative


class Course(Record):
    """The rate of all hosts in each slice of the long write."""

    slice_seconds: Positive
    gib_per_second: list[NotNegative]


class Diagnosis(Record, kw_only=True):
    format: str
    version: PositiveCount
    tool: Tool
    command: str
    started_utc: str
    folder: str
    verdict: Literal["healthy", "fault", "not settled"]
    causes: list[Cause]  # the one that costs most first
    notes: list[str]  # what was not settled, or not tried
    host_gib_per_second: Rates
    storage_gib_per_second: Rates
    hosts: list[HostEvidence]
    servers: list[ServerEvidence]
    nfs: list[NfsOperation]
    scaling: list[ScalingStep]  # of writes
    course: Course | None
    experiments: list[Step]


def find_diagnosis(path: Path) -> Diagnosis | None:
    """In that file, or the newest in that folder. None if the path is of something else."""
    files = path.glob("diagnosis*.json") if path.is_dir() else [path]
    by_number = {int(match[1] or 1): file for file in files if (match := FILE_NAME.fullmatch(file.name))}
    if not by_number:
        return None
    document = read_json(source := by_number[max(by_number)])
    if document.get("format") != FORMAT:
        raise damaged(source, "it is not a diagnosis")
    if isinstance(version := document.get("version"), int) and version > VERSION:
        raise InputError("a newer release wrote this diagnosis. Upgrade dlio_benchmark.", str(source))
    return parse_as(Diagnosis, document, source)
