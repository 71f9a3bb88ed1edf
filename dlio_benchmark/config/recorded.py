"""From the settings that a result recorded back to a workload, so that it can be run again."""

from collections.abc import Mapping
from typing import Any

from dlio_benchmark.config.legacy import modern_key
from dlio_benchmark.config.load import flatten, nested
from dlio_benchmark.config.redact import HIDDEN
from dlio_benchmark.config.training import DISTRIBUTIONS
from dlio_benchmark.errors import InputError

# These belong to the one run, and not to its workload. A model's shape is recorded in model.tensors.
_NOT_REPEATED = ("output.folder", "output.log_file", "run.repeat", "run.label", "run.metrics_file", "run.model_from")
_ACTING_KEYS = {
    "run.flush_command": "a command",
    "run.replace_unmarked": "consent to replacing files",
    "storage.endpoint_uris": "an endpoint",
}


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
