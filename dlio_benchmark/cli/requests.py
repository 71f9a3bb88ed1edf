"""From a command line, or a result that is to be run again, to checked requests with the files that record each."""

import os
import secrets
import shlex
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import yaml

from dlio_benchmark.cli.compose import Composed, compose_overrides, compose_workload, expand_sweeps, split_override
from dlio_benchmark.config import fields, limits
from dlio_benchmark.config.legacy import modern_key
from dlio_benchmark.config.load import flatten, load_settings, nested
from dlio_benchmark.config.redact import HIDDEN, redact
from dlio_benchmark.config.schema import BandwidthSettings, MetadataSettings, Settings
from dlio_benchmark.config.secrets import redact_arguments, redact_settings
from dlio_benchmark.config.training import DISTRIBUTIONS
from dlio_benchmark.config.usage import (
    check_empty_folders,
    model_type_notices,
    storage_option_notices,
    unused_key_notices,
    with_run_folder,
)
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.schema.probes import BandwidthSection, MetadataSection
from dlio_benchmark.results.schema.summary import Summary, Sweep
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.workloads.checkpoint.models.loading import with_model_loaded

# These belong to the one run, and not to its workload. A model's shape is recorded in model.tensors.
_NOT_REPEATED = ("output.folder", "output.log_file", "run.repeat", "run.label", "run.metrics_file", "run.model_from")
_ACTING_KEYS = {
    "run.flush_command": "a command",
    "run.replace_unmarked": "consent to replacing files",
    "storage.endpoint_uris": "an endpoint",
}

_PROBE_KINDS = ("bandwidth", "metadata")


def read_requests(argv: list[str], overrides: list[str], config_dir: str | None, multirun: bool) -> list[Request]:
    command = shlex.join(["dlio_benchmark", *redact_arguments(argv)])
    if not multirun:
        return _repeated(read_request(command, overrides, config_dir))
    runs, sweep = [], expand_sweeps(overrides)
    for run in sweep:  # each is taken to stand for all, so that a refusal need not wait for the last
        runs.append((run, composed := compose_workload(run, config_dir)))
        limits.SWEEP_TEXT.check(len(sweep) * limits.check_settings_size(composed.workload, "the sweep"), "the sweep")
        limits.SWEEP_REPEATS.check(len(sweep) * load_settings(composed.workload)[0].run.repeat, "the sweep")
    values = [dict(map(split_override, run)) for run, _ in runs]
    swept = [key for key in values[0] if len({own[key] for own in values}) > 1]
    first, sweep_id = runs[0][1], secrets.token_hex(8)
    sweep_dir = (
        first.run_dir if "hydra.run.dir" in values[0] and "hydra.sweep.dir" not in values[0] else first.sweep_dir
    )
    requests = []
    for number, (run, composed) in enumerate(runs):
        request = _request(command, run, replace(composed, run_dir=sweep_dir), config_dir, str(number))
        own = redact_settings({key.removeprefix("workload."): values[number][key] for key in swept})
        requests += _repeated(replace(request, sweep=Sweep(sweep_id, number, own)))
    return requests


def read_request(command: str, overrides: list[str], config_dir: str | None) -> Request:
    return _request(command, overrides, compose_workload(overrides, config_dir), config_dir)


def request_again(
    command: str, summary: Summary, changes: dict[str, Any], overrides: list[str], config_dir: str | None
) -> Request:
    """The request that made a result, with `changes` to its dotted keys, and then the user's overrides."""
    given = compose_overrides(overrides)
    workload = workload_again(summary.settings | changes, given.workload)
    load_settings(workload)  # to refuse a bad override before it is laid over a probe
    probes = []
    for section in summary.sections:
        if isinstance(section, BandwidthSection | MetadataSection):
            kind = "bandwidth" if isinstance(section, BandwidthSection) else "metadata"
            keys = _probe_keys(summary, kind, section.name, config_dir) | (given.workload.get(kind) or {})
            probes.append(getattr(load_settings({kind: keys})[0], kind))
    return _request(command, overrides, replace(given, workload=workload), config_dir, probes=probes)


def workload_again(recorded: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A result may come from anywhere, so whatever would run a program or reach a server must be given again."""
    given = {modern_key(key): value for key, value in flatten(overrides).items()}
    kept = {
        key: value
        for key, value in _with_plain_durations(recorded).items()
        if key not in _NOT_REPEATED and not any(f"{key}.".startswith(f"{other}.") for other in given)
    }
    if risks := {key: risk for key, value in kept.items() if (risk := _risk(key, value))}:
        held = " and ".join(f"{key} ({risk})" for key, risk in risks.items())
        remedy = " ".join(f"workload.{key}=VALUE" for key in risks)
        raise InputError(
            f"the baseline sets {held}, and such a value is never taken from a file. Give it again: {remedy}"
        )
    return nested(kept | given)


def as_yaml(content: object) -> str:
    return yaml.safe_dump(redact(content), sort_keys=False, allow_unicode=True)


def _request(
    command: str,
    overrides: list[str],
    composed: Composed,
    config_dir: str | None,
    subfolder: str = "",
    probes: list[BandwidthSettings | MetadataSettings] | None = None,
) -> Request:
    for key, path in (("hydra.sweep.dir", composed.sweep_dir), ("hydra.run.dir", composed.run_dir)):
        try:
            fields.output_path(path)
        except ValueError as error:
            raise InputError(f"{key} is {path!r}: {error}.") from None
    settings, notices = load_settings(composed.workload)
    if probes is None:
        probes = _probes(settings, composed.workload, config_dir)
    notices += check_empty_folders(composed.given, settings, bool(probes))
    workload = with_run_folder(composed.workload, composed.given, settings, bool(probes))
    settings = with_model_loaded(load_settings(workload)[0])
    folder = os.path.abspath(os.path.expanduser(os.path.join(settings.output.folder or composed.run_dir, subfolder)))
    own = [override for override in overrides if not split_override(override)[0].startswith("hydra")]
    records = {
        "config.yaml": {"workload": redact_settings(workload)},
        "overrides.yaml": redact_arguments(own),
        "hydra.yaml": {"hydra": {"run": {"dir": folder}, "output_subdir": composed.output_subdir}},
    }
    subdir = composed.output_subdir
    if subdir and ("/" in subdir or subdir in (".", "..")):
        raise InputError(f"hydra.output_subdir is {subdir!r}: expected the name of one subfolder.")
    files = {f"{subdir}/{name}": as_yaml(content) for name, content in records.items()} if subdir else {}
    chosen = settings.output.folder or any(split_override(override)[0].endswith(".dir") for override in overrides)
    notices += storage_option_notices(workload, settings) + unused_key_notices(composed.given, settings, probes)
    notices += model_type_notices(settings, bool(probes))
    return Request(settings, command, folder, notices, files, probes, folder_is_default=not chosen)


def _repeated(request: Request) -> list[Request]:
    if (count := request.settings.run.repeat) == 1:
        return [request]
    return [
        replace(request, result_folder=os.path.join(request.result_folder, str(number + 1))) for number in range(count)
    ]


def _probes(
    settings: Settings, raw: dict[str, Any], config_dir: str | None
) -> list[BandwidthSettings | MetadataSettings]:
    """A name in `run.probes` is one of this workload's own sections, or a preset that those sections override."""
    implied = () if "workflow" in raw else [kind for kind in _PROBE_KINDS if kind in raw]
    limits.PROBES.check(len(settings.run.probes), "the workload")
    probes = []
    for name in settings.run.probes or implied:
        if name in _PROBE_KINDS:
            probes.append(getattr(settings, name))
            continue
        preset = compose_workload([f"workload={name}"], config_dir).workload
        if not (kinds := [kind for kind in _PROBE_KINDS if isinstance(preset.get(kind), dict)]):
            raise InputError(f"run.probes names {name}, which has no bandwidth or metadata section. Remove it.")
        for kind in kinds:
            probes.append(getattr(load_settings({kind: preset[kind] | (raw.get(kind) or {})})[0], kind))
    if len({probe.name for probe in probes}) < len(probes):
        raise InputError("two probes have the same name. Give each its own bandwidth.name or metadata.name.")
    return probes


def _risk(key: str, value: object) -> str | None:
    if key in _ACTING_KEYS and value:
        return _ACTING_KEYS[key]
    if HIDDEN in str(value):
        return "a redacted value"
    if key.startswith("storage.storage_options.") and ("endpoint" in key.lower() or "://" in str(value)):
        return "an endpoint"
    return None


def _with_plain_durations(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """A time that is drawn is recorded by its distribution and parameters, but given by their names."""
    settings = dict(recorded)
    for key in [key.removesuffix(".distribution") for key in recorded if key.endswith(".distribution")]:
        kind, parameters = settings.pop(f"{key}.distribution"), settings.pop(f"{key}.parameters", None)
        names = DISTRIBUTIONS.get(str(kind), ())
        settings[f"{key}.type"] = kind
        if isinstance(parameters, list | tuple):
            settings |= {f"{key}.{name}": value for name, value in zip(names, parameters, strict=False)}
    return settings


def _probe_keys(summary: Summary, kind: str, name: str, config_dir: str | None) -> dict[str, Any]:
    """As a probe ran. The first release recorded only the suite's own keys, which override each preset's."""
    if summary.suite_settings and name in summary.suite_settings:
        return summary.suite_settings[name]
    own: dict[str, Any] = nested(summary.settings).get(kind) or {}
    if own.get("name") == name:
        return own
    defaults = asdict(getattr(Settings(), kind))
    preset: dict[str, Any] = compose_workload([f"workload={name}"], config_dir).workload.get(kind) or {}
    preset.pop("queue_depth", None)  # that release had none
    return preset | {key: value for key, value in own.items() if value != defaults.get(key)}
