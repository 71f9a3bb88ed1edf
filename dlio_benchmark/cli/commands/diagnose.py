"""Why is it slow? It runs experiments on a folder until it knows what limits the rate. Start it with mpirun.

It exits 0 if the limit is a healthy one, 1 if it found a fault, and 3 if that is not settled.
"""

import argparse
import contextlib
import itertools
import json
import os
from dataclasses import replace
from pathlib import Path

from dlio_benchmark.analysis.diagnosis_text import as_text
from dlio_benchmark.cli.commands._experiment_flags import add_experiment_flags, command_line, folder_for
from dlio_benchmark.cli.program import print_json
from dlio_benchmark.config.redact import redact
from dlio_benchmark.errors import EXIT_FAILED, EXIT_INCONCLUSIVE, EXIT_OK, InputError, refusing
from dlio_benchmark.experiments.diagnose.job import RealRig
from dlio_benchmark.experiments.experiment import Budget, run_experiment
from dlio_benchmark.io.output_files import write_new
from dlio_benchmark.io.storage.oserrors import explained
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.runtime.request import Request

_EXIT_STATUS = {"healthy": EXIT_OK, "fault": EXIT_FAILED, "not settled": EXIT_INCONCLUSIVE}
_KEYS_OF_THE_STORAGE = ("storage.", "run.stall_timeout", "hydra.")
_FOLDER_KEYS = ("run.folder", "checkpoint.checkpoint_folder", "dataset.data_folder")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="a folder on the storage, or s3://BUCKET/PREFIX")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="workload=NAME KEY=VALUE",
        help="as for dlio_benchmark. With a workload, its own engine and transfer sizes are tried too",
    )
    add_experiment_flags(parser, default_minutes=5)
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")


def run(arguments: argparse.Namespace) -> int:
    if not arguments.folder.strip() or arguments.folder.lstrip("+").startswith(("workload=", "workload.")):
        raise InputError("the folder comes first, as in: dlio diagnose /mnt/storage/test workload=llama3_8b")
    return run_experiment(lambda rig: _lead(rig, arguments), RealRig)


def _lead(rig: RealRig, arguments: argparse.Namespace) -> int:
    budget, has_workload = (
        Budget(arguments.budget),
        any(word.lstrip("+").startswith("workload=") for word in arguments.overrides),
    )
    request, results = _request(arguments, has_workload), folder_for("diagnose", arguments)
    with refusing(), explained("making the result folder", str(results)):
        results.mkdir(parents=True, exist_ok=True)
    if not os.access(results, os.W_OK):
        raise InputError("cannot be written. Choose another folder with --results.", str(results))
    diagnosis = rig.diagnose(request, has_workload, budget, results)
    document = to_json(diagnosis)
    try:
        rig.say(f"Results: {_store(document, results)}")
    finally:  # the answer does not depend on that
        if arguments.json:
            print_json(document)
        else:
            print(f"\n{as_text(diagnosis)}", flush=True)
    return _EXIT_STATUS[diagnosis.verdict]


def _request(arguments: argparse.Namespace, has_workload: bool) -> Request:
    from dlio_benchmark.cli.requests import read_request

    for word in arguments.overrides:
        if (key := word.partition("=")[0].lstrip("+").removeprefix("workload.")) in _FOLDER_KEYS:
            raise InputError(f"{key} has no place here, as every experiment goes to {arguments.folder}. Leave it out.")
        if not has_workload and "=" in word and not key.startswith(_KEYS_OF_THE_STORAGE):
            raise InputError(
                f"{key} would have no effect, as no workload is tried. Add workload=NAME, or leave it out."
            )
    first = [] if has_workload else ["workload=default"]
    if arguments.folder.startswith("s3://"):
        first.append("workload.storage.storage_type=s3")
    request = read_request(command_line(), [*first, *arguments.overrides], arguments.config_dir)
    if request.settings.storage.back_end.is_object_store and not arguments.folder.startswith("s3://"):
        raise InputError(
            "this is a path, but the settings are for an object store. Write s3://BUCKET/PREFIX.", arguments.folder
        )
    return replace(
        request, settings=replace(request.settings, run=replace(request.settings.run, folder=arguments.folder))
    )


def _store(document: Json, folder: Path) -> Path:
    """An earlier diagnosis keeps its name, and so does a user's file."""
    content = json.dumps(redact(document), indent=1, allow_nan=False).encode()
    paths = (folder / f"diagnosis{f'-{number}' if number > 1 else ''}.json" for number in itertools.count(1))
    with explained("writing the results", str(folder)):
        while True:
            with contextlib.suppress(FileExistsError):
                write_new(path := next(paths), content)
                return path
