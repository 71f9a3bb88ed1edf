"""The `dlio_benchmark` program. Heavy modules are imported late: Hydra, for one, only by rank 0."""

import argparse
import sys
import textwrap
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlio_benchmark import __version__
from dlio_benchmark.cli.program import Parser, exit_status_of, is_rank_zero
from dlio_benchmark.errors import EXIT_FAILED, EXIT_OK
from dlio_benchmark.terminal import tell

if TYPE_CHECKING:
    from dlio_benchmark.analysis.run import Run
    from dlio_benchmark.runtime.request import Request
    from dlio_benchmark.workloads.runner import Runner

PROGRAM = "dlio_benchmark"

_HELP = """\
usage: [mpirun -n N] dlio_benchmark workload=NAME [workload.KEY=VALUE ...] [options]

Measures storage with the I/O of AI training. Each rank stands for one accelerator.

workloads:
{workloads}

common keys (write workload.KEY=VALUE):
  run.folder                            where any workload puts its data
  checkpoint.checkpoint_folder          where checkpoints go, if not there
  checkpoint.num_checkpoints_write      how many to write; 0 for a read-only run
  checkpoint.num_checkpoints_read       how many to read back
  checkpoint.time_between_checkpoints   the pause, in seconds
  checkpoint.recovery_rank_shift        read each file on a host that did not write it
  dataset.data_folder, .num_files_train where training data is, and how much
  reader.read_threads                   loader threads for each rank
  incremental.method                    full, basic, list or tree
  incremental.change_fraction           the share of chunks that change between checkpoints
  tiering.scratch_folder, .mode         write here first, then drain: sync or async
  run.scale                             shrink every file: 0.01 gives a hundredth
  run.keep_checkpoints                  keep only the newest N on storage
  run.replace_unmarked                  replace checkpoint files that may not be a benchmark's
  run.repeat, run.label                 that many runs, in numbered folders; your own note on them
  run.duration                          go on for that long, such as 2h
  run.metrics_file                      keep live figures there, for Prometheus
  run.model_from                        a Hugging Face config.json, or a model's folder
  run.restore                           who reads what: own, restart or serve
  run.engine                            stream, or a real writer: torch, dcp or safetensors
  storage.storage_type                  local_fs, parallel_fs, direct_fs (O_DIRECT), s3 or discard
  streaming.threads, .chunk_size        I/O calls in flight for each rank, and their size
  streaming.verify                      sampled, full or none

options:
  hydra.run.dir=FOLDER    where the results go
  --config-dir FOLDER     also look in FOLDER/workload/, before the packaged workloads
  --multirun, -m          run once for each value of KEY=A,B,C
  --skip-done             pass over the runs that hydra.run.dir already holds
  --cfg job               print the configuration, and stop
  --version, --help

example:
  mpirun -n 8 dlio_benchmark workload=llama3_8b workload.checkpoint.checkpoint_folder=/mnt/test

To size a run first, or to work with results, see `dlio --help`."""


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser(prog=PROGRAM, add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--skip-done", action="store_true")
    parser.add_argument("--cfg", "-c", choices=("job", "all"))
    parser.add_argument("--resolve", action="store_true")  # --cfg always does
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}\n")
    return parser.parse_intermixed_args(argv)


def _describe(arguments: argparse.Namespace) -> str:
    if arguments.help:
        from dlio_benchmark.cli.compose import workload_files

        names = ", ".join(sorted(workload_files(arguments.config_dir)))
        return _HELP.format(workloads=textwrap.fill(names, 100, initial_indent="  ", subsequent_indent="  "))
    from dlio_benchmark.cli.compose import compose_workload
    from dlio_benchmark.cli.requests import as_yaml
    from dlio_benchmark.config.secrets import redact_settings

    workload = compose_workload(arguments.overrides, arguments.config_dir).workload
    return as_yaml({"workload": redact_settings(workload)}).rstrip()


def _run(argv: list[str]) -> int:
    arguments = _parse(argv)
    if arguments.help or arguments.cfg:
        if is_rank_zero():
            print(_describe(arguments))
        return EXIT_OK

    from dlio_benchmark.workloads.runner import run_job

    return run_job(PROGRAM, partial(_run_all, argv, arguments))


def _run_all(argv: list[str], arguments: argparse.Namespace, runner: "Runner") -> int:
    runs: list[Run] = []  # of a sweep, on rank 0

    def read() -> "list[Request]":
        from dlio_benchmark.cli.requests import read_requests

        requests = read_requests(argv, arguments.overrides, arguments.config_dir, arguments.multirun)
        if arguments.skip_done:
            from dlio_benchmark.cli.multirun import without_done

            requests, runs[:] = without_done(requests, runner.group.size)
        return requests

    def as_run(folder: Path, document: dict[str, Any]) -> "Run":
        from dlio_benchmark.analysis.run import Run

        return Run(folder, document, folder)

    def table() -> str:
        from dlio_benchmark.cli.multirun import closing_table

        return closing_table(runs)

    group = runner.group
    requests = group.from_root(read, computes=True)
    runner.check(requests)
    for request in requests[1:]:  # so that a sweep is not refused halfway
        runner.check_result_folder(request)
    for request in requests:
        if (document := runner.run(request)) and arguments.multirun and "trust" in document:
            runs.append(group.compute(partial(as_run, Path(request.result_folder), document)))
    if runs:
        tell(f"\n{group.compute(table)}", sys.stdout)
    return EXIT_OK


def main() -> int:
    return exit_status_of(PROGRAM, lambda: _run(sys.argv[1:]), EXIT_FAILED)
