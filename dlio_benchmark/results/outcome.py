"""What rank 0 gathers for the result files and the terminal. Each workload adds its part."""

from dataclasses import dataclass, field
from datetime import datetime, timezone

from dlio_benchmark.notices import Notice
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.schema.summary import Summary


@dataclass
class Outcome:
    summary: Summary
    shares_file_system: bool  # whether the results lie on the file system under test
    notices: list[Notice] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    # These three have DLIO's shapes: the summary's `metric`, 0_per_epoch_stats.json and 0_output.json.
    metric: Json = field(default_factory=dict)
    epoch_stats: Json = field(default_factory=dict)
    rank_output: Json = field(default_factory=dict)


def local_stamp(epoch_seconds: float) -> str:
    """Local time with no zone, which is what mlpstorage subtracts from its own stamps."""
    return datetime.fromtimestamp(epoch_seconds).isoformat(timespec="microseconds")


def utc_stamp(epoch_seconds: float) -> str:
    return datetime.fromtimestamp(epoch_seconds, timezone.utc).isoformat(timespec="microseconds")
