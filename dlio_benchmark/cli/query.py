"""The `dlio_benchmark_query` program, with which job scripts ask for one of a workload's values. It starts no MPI."""

import sys
from functools import reduce

from dlio_benchmark.cli.program import Parser, exit_status_of
from dlio_benchmark.config.legacy import IGNORED_KEYS, SILENT_KEYS, modern_key
from dlio_benchmark.config.load import closest, flatten, known_keys, nested
from dlio_benchmark.config.secrets import redact_settings
from dlio_benchmark.config.training import DISTRIBUTIONS, Duration
from dlio_benchmark.errors import EXIT_BAD_INPUT, EXIT_OK, InputError

PROGRAM = "dlio_benchmark_query"

_DLIOS_UNSET = {"model.parallelism.data": -1}  # scripts do arithmetic on it


def _run(argv: list[str]) -> int:
    from dlio_benchmark.cli.compose import compose_workload
    from dlio_benchmark.cli.requests import read_request

    parser = Parser(prog=PROGRAM, description="Print one value of a workload, as DLIO does.", allow_abbrev=False)
    parser.add_argument("overrides", nargs="*", help="workload=NAME, any overrides, and ++workload.workflow.query=KEY")
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", help="also look in its subfolder workload/")
    arguments = parser.parse_intermixed_args(argv)
    written = flatten(compose_workload(arguments.overrides, arguments.config_dir).workload)
    if not written.get("workflow.query"):
        raise InputError("no key was asked for. Add one, as in ++workload.workflow.query=model.parallelism.tensor.")
    key = modern_key(str(written["workflow.query"]))
    if key in known_keys() and not isinstance(known_keys()[key], type):
        settings = read_request(PROGRAM, arguments.overrides, arguments.config_dir).settings
        value: object = reduce(getattr, key.split("."), settings)
    elif key in IGNORED_KEYS or key in SILENT_KEYS or key.startswith("storage.storage_options."):
        value = written.get(key)
    else:
        meant = closest(key, known_keys().keys() - {key})
        raise InputError(f"{key} is not the key of one value. " + (f"Did you mean {meant}?" if meant else "Name one."))
    plain = _plain(_DLIOS_UNSET.get(key) if value is None else value)
    print(reduce(lambda section, name: section[name], key.split("."), redact_settings(nested({key: plain}))))
    return EXIT_OK


def _plain(value: object) -> object:
    """DLIO prints a list in brackets, and a time as the parameters of its distribution."""
    if isinstance(value, Duration):
        if value.distribution == "normal" and not value.parameters[1]:
            return {"mean": value.mean}
        return dict(zip(DISTRIBUTIONS[value.distribution], value.parameters, strict=False))
    return list(value) if isinstance(value, tuple) else value


def main() -> int:
    return exit_status_of(PROGRAM, lambda: _run(sys.argv[1:]), EXIT_BAD_INPUT)
