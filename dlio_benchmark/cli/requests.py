"""From `dlio_benchmark`'s command line to checked requests, with the config files that record each."""

import os
import shlex

import yaml

from dlio_benchmark.cli.compose import Composed, compose_workload, expand_sweeps, split_override
from dlio_benchmark.config.load import load_settings
from dlio_benchmark.config.redact import redact
from dlio_benchmark.workloads.job import Request


def read_requests(argv: list[str], overrides: list[str], config_dir: str | None, multirun: bool) -> list[Request]:
    """Every run of a sweep is checked before the first one starts."""
    command = shlex.join(["dlio_benchmark", *redact(argv)])
    if not multirun:
        composed = compose_workload(overrides, config_dir)
        return [_request(command, overrides, composed, None)]
    runs = [(run, compose_workload(run, config_dir)) for run in expand_sweeps(overrides)]
    keys, first = {split_override(override)[0] for override in overrides}, runs[0][1]
    sweep_dir = first.run_dir if "hydra.run.dir" in keys and "hydra.sweep.dir" not in keys else first.sweep_dir
    return [_request(command, run, composed, (sweep_dir, number)) for number, (run, composed) in enumerate(runs)]


def as_yaml(content: object) -> str:
    return yaml.safe_dump(redact(content), sort_keys=False, allow_unicode=True)


def _request(command: str, overrides: list[str], composed: Composed, sweep: tuple[str, int] | None) -> Request:
    settings, notices = load_settings(composed.workload)
    folder = settings.output.folder or (sweep[0] if sweep else composed.run_dir)
    folder = os.path.abspath(os.path.expanduser(os.path.join(folder, str(sweep[1])) if sweep else folder))
    own = [override for override in overrides if not split_override(override)[0].startswith("hydra")]
    records = {
        "config.yaml": {"workload": composed.workload},
        "overrides.yaml": own,
        "hydra.yaml": {"hydra": {"run": {"dir": folder}, "output_subdir": composed.output_subdir}},
    }
    subdir = composed.output_subdir
    files = {f"{subdir}/{name}": as_yaml(content) for name, content in records.items()} if subdir else {}
    return Request(settings, command, folder, notices, files)
