"""Which settings and facts of the environment differ between runs."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dlio_benchmark.analysis.run import Run
from dlio_benchmark.results.schema.probes import MetadataSection
from dlio_benchmark.trust.imported import syncs_files

# These set how many samples are taken or where results go, or they repeat a setting.
_NOT_CHANGES = (
    "checkpoint.num_checkpoints_",
    "bandwidth.iterations",
    "metadata.iterations",
    "train.epochs",
    "output.folder",
    "output.log_file",
    "run.stall_timeout",
    "run.repeat",
    "run.model_from",
    "run.metrics_file",
    "storage.location",
    "storage.io_mode",
)


@dataclass(frozen=True)
class Change:
    kind: str  # setting or environment
    name: str
    base: str
    new: str


def changes_between(base: list[Run], new: list[Run]) -> list[Change]:
    settings = _changes("setting", base, new, _settings_of)
    follows = {"storage.write_behind" for change in settings if change.name == "streaming.write_behind"}
    facts = _changes("environment", base, new, lambda run: run.environment)
    return settings + [change for change in facts if change.name not in follows]


def is_change(key: str) -> bool:
    """Whether another value of it makes another set-up."""
    return not key.startswith(_NOT_CHANGES)


def mixed_settings(runs: list[Run]) -> list[str]:
    """The keys that do not have one value in all the runs."""
    values = _fact_values(runs, _settings_of)
    return sorted(name for name in values if len(values[name]) > 1 and is_change(name))


def _settings_of(run: Run) -> Mapping[str, object]:
    """Every run has a label, so that one is also shown against a tool or a release that has none."""
    switch = {"switch command": run.summary.pair.switch} if run.summary.pair and run.summary.pair.switch else {}
    return run.settings | {"run.label": run.label or "none"} | switch | _suite_settings(run)


def _suite_settings(run: Run) -> dict[str, object]:
    """A suite's probes have settings of their own."""
    settings: dict[str, object] = {}
    for name, section in (run.summary.acceptance or {}).items():
        if not isinstance(section, MetadataSection):
            settings[f"{name}.queue_depth"] = section.queue_depth or 1
        elif section.write_bytes:
            settings[f"{name}.fsync"] = syncs_files(run.summary, section)
    return settings


def _fact_values(runs: list[Run], facts_of: Callable[[Run], Mapping[str, object]]) -> dict[str, set[str]]:
    values: dict[str, set[str]] = {}
    for run in runs:
        for name, value in facts_of(run).items():
            values.setdefault(name, set()).add(value if isinstance(value, str) else json.dumps(value))
    return values


def _changes(
    kind: str, base: list[Run], new: list[Run], facts_of: Callable[[Run], Mapping[str, object]]
) -> list[Change]:
    """Different tools record different facts, so between tools only those that both have count."""
    before, after = _fact_values(base, facts_of), _fact_values(new, facts_of)
    same_tool = len({run.tool for run in base + new}) == 1
    names = before.keys() | after.keys() if same_tool else before.keys() & after.keys()
    return [
        Change(kind, name, *(" or ".join(sorted(side.get(name, {"not set"}))) for side in (before, after)))
        for name in sorted(names)
        if before.get(name) != after.get(name) and is_change(name)
    ]
