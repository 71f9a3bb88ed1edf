"""One run, of this tool or another, as the commands that read results see it."""

from dataclasses import replace
from pathlib import Path

from dlio_benchmark.config.back_ends import recorded_back_end
from dlio_benchmark.config.load import flatten
from dlio_benchmark.errors import InputError
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.schema.phases import Trust
from dlio_benchmark.results.schema.summary import Summary, summary_from_json, to_json
from dlio_benchmark.trust import symptoms
from dlio_benchmark.trust.imported import imported_notices, imported_trust
from dlio_benchmark.trust.levels import worst
from dlio_benchmark.units import GIB


class _StoredNotice(Notice):
    """A result holds a warning's finding and its remedy as one text."""

    @property
    def message(self) -> str:
        return self.finding


class Run:
    def __init__(self, path: Path, document: Json, source: Path) -> None:
        """`path` is where the run was made, and `source` the file that the document was read from."""
        self.path, self.source = path, source
        self.document = document  # for baselines, which must also keep fields that this release does not know
        self.summary = summary = summary_from_json(document, source)
        self.tool = f"{summary.tool.name} {summary.tool.version}".strip()
        self.is_ours = summary.tool.name == "dlio_benchmark"
        self.label = str(summary.settings.get("run.label") or "")
        self.ranks, self.hosts = summary.num_accelerators, summary.num_hosts
        self.started, self.ended = summary.started, summary.ended
        self.settings = summary.settings
        self.environment = _flat_environment(summary) | {"tool": self.tool}
        self.has_witness = summary.trust is not None
        stored = dict.fromkeys((warning.code, warning.message) for warning in summary.warnings)
        self.warnings: list[Notice] = [_StoredNotice(code, message) for code, message in stored]
        if not recorded_back_end(self.settings).keeps_data and "discard" not in self.warning_codes:
            self.warnings.append(symptoms.DISCARDED)
        self.stores_data = "discard" not in self.warning_codes
        shared_facts = {"ranks": self.ranks, "stores_data": self.stores_data}
        every = [replace(series, workload=series.workload | shared_facts) for series in summary.series()]
        if not self.is_ours:
            self.warnings += imported_notices(summary, every)
        if not self.has_witness:
            codes = self.warning_codes
            every = [replace(series, given_trust=imported_trust(summary, series, codes)) for series in every]
        self.series = {series.name: series for series in every}
        if not self.series:
            raise InputError("holds no measurement of a kind that this release knows.", str(source))

    @property
    def warning_codes(self) -> set[str]:
        return {notice.code for notice in self.warnings}

    @property
    def trust(self) -> Trust:
        return self.summary.trust or worst(series.trust for series in self.series.values())

    @property
    def identity(self) -> tuple[object, ...]:
        """The same for every copy of this run, such as one in a baseline."""
        return self.started, repr([series.samples for series in self.series.values()])

    @property
    def seconds(self) -> float:
        return (self.ended - self.started).total_seconds()

    @property
    def when(self) -> str:
        return f"{self.started:%Y-%m-%d %H:%M:%S}{' UTC' if self.summary.started_utc else ''}"


def _flat_environment(summary: Summary) -> dict[str, object]:
    """By dotted names, with the hosts summed up."""
    facts = to_json(summary.environment)
    facts.pop("hosts", None)
    flat = flatten(facts) | {"host_count": summary.num_hosts}
    if hosts := summary.environment.hosts:
        flat["hosts"] = ", ".join(sorted(host.name for host in hosts))
        flat["usable_cpus"] = sum(host.usable_cpus for host in hosts)
        flat["memory_gib"] = round(sum(host.memory_bytes for host in hosts) / GIB)
    return flat
