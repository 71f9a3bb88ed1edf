"""One finished run, of this tool or another, in the shape of our summary.json."""

from datetime import datetime, timezone
from pathlib import Path

from dlio_benchmark.config.load import flatten
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.folder import SCHEMA_VERSION
from dlio_benchmark.results.jsonfile import Json, blaming, positive
from dlio_benchmark.results.series import series_of


class Run:
    def __init__(self, path: Path, summary: Json, source: Path) -> None:
        """`path` is where the run was made, and `source` the file to blame for what is wrong with it."""
        self.path, self.summary, self.source = path, summary, source
        with blaming(source):
            if summary["schema_version"] > SCHEMA_VERSION:
                raise InputError("a newer release wrote this result. Upgrade dlio_benchmark.", str(source))
            self.tool = f"{summary['tool']['name']} {summary['tool']['version']}".strip()
            self.command = str(summary["command"])
            self.ranks, self.hosts = (int(positive(summary[key])) for key in ("num_accelerators", "num_hosts"))
            self.started, self.ended = _moment(summary, "started_utc", "start"), _moment(summary, "ended_utc", "end")
            self.settings: Json = dict(summary["settings"])
            self.environment = _flat_environment(summary) | {"tool": self.tool}
            self.warnings = {(str(warning["code"]), str(warning["message"])): None for warning in summary["warnings"]}
            self.series = series_of(summary)
            if not self.series:
                raise InputError("holds no measurement of a kind that this release knows.", str(source))

    @property
    def when(self) -> str:
        return f"{self.started:%Y-%m-%d %H:%M:%S}{' UTC' if 'started_utc' in self.summary else ''}"


def _moment(summary: Json, utc_key: str, local_key: str) -> datetime:
    """In UTC where the run recorded it. Other tools give only local time, which is taken as it stands."""
    moment = datetime.fromisoformat(summary.get(utc_key) or summary[local_key])
    return moment.astimezone(timezone.utc) if moment.tzinfo else moment.replace(tzinfo=timezone.utc)


def _flat_environment(summary: Json) -> Json:
    environment = dict(summary["environment"])
    hosts = environment.pop("hosts", [])
    flat = flatten(environment) | {"host_count": summary["num_hosts"]}
    if hosts:
        names = sorted(str(host["name"]) for host in hosts)
        flat["hosts"] = ", ".join(names)
        flat["usable_cpus"] = sum(host["usable_cpus"] for host in hosts)
        flat["memory_gib"] = round(sum(host["memory_bytes"] for host in hosts) / 2**30)
    return flat
