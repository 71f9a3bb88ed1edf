"""What waiting for storage costs: from times with units, or from a finished run."""

import argparse
from statistics import fmean
from typing import Any

from dlio_benchmark.analysis.run import Run
from dlio_benchmark.cli.commands._runs import add_baselines_flag, find_runs
from dlio_benchmark.cli.program import flag_type, print_json
from dlio_benchmark.config import fields
from dlio_benchmark.errors import EXIT_OK, InputError
from dlio_benchmark.units import format_seconds, format_table
from dlio_benchmark.waiting_cost import IntervalModel, StallModel


def configure(parser: argparse.ArgumentParser) -> None:
    time = flag_type(fields.seconds(0, 10**10))
    parser.add_argument("run", nargs="?", metavar="RUN", help="a training or checkpoint run, to take the times from")
    parser.add_argument("--compute", type=time, metavar="TIME", help="of one step, such as 200ms")
    parser.add_argument("--io", type=time, metavar="TIME", help="to load one step's batch")
    parser.add_argument(
        "--speedup",
        type=flag_type(lambda text: fields.real(1e-6, 1e6)(text.rstrip("xX"))),
        default=2.0,
        metavar="X",
        help="of compute (2)",
    )
    parser.add_argument("--write", type=time, metavar="TIME", help="of one checkpoint")
    parser.add_argument("--mtbf", type=time, metavar="TIME", help="mean time between failures, such as 24h")
    parser.add_argument(
        "--interval", type=flag_type(fields.seconds(1e-6)), metavar="TIME", help="between checkpoints (the best)"
    )
    parser.add_argument("--json", action="store_true")
    add_baselines_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    runs = find_runs([arguments.run], arguments.baselines).runs if arguments.run else []
    answer = _steps(arguments, runs) | _checkpoints(arguments, runs)
    if not answer:
        raise InputError("give --compute and --io, or a training run; or --mtbf with --write or a checkpoint run.")
    if arguments.json:
        print_json(answer)
    else:
        print(format_table([_line(name, value) for name, value in answer.items()]))
    return EXIT_OK


def _steps(arguments: argparse.Namespace, runs: list[Run]) -> dict[str, Any]:
    compute, io, answer = arguments.compute, arguments.io, {}
    if trained := [(run, run.summary.training) for run in runs if run.summary.training]:
        newest, section = trained[-1]
        if measured := section.train.stall_model:
            compute = measured.compute_seconds if compute is None else compute
            io = measured.io_seconds if io is None else io
        elif compute is None or io is None:
            raise InputError("this run did not record its I/O time. Give --compute and --io.", str(newest.path))
        if au := newest.series.get("training.au"):
            answer["measured_stall_fraction"] = 1 - au.mean / 100
    if compute is None and io is None:
        return {}
    if compute is None or io is None:
        raise InputError("--compute and --io go together. Give both.")
    model = StallModel(compute, io)
    return {
        "compute_seconds": compute,
        "io_seconds": io,
        "sequential_step_seconds": model.step_seconds(False),
        "sequential_stall_fraction": model.stall_fraction(False),
        "overlapped_step_seconds": model.step_seconds(True),
        "overlapped_stall_fraction": model.stall_fraction(True),
        **answer,
        "speedup": arguments.speedup,
        "relative_throughput": model.relative_throughput(arguments.speedup),
        "plateau": model.plateau,
    }


def _checkpoints(arguments: argparse.Namespace, runs: list[Run]) -> dict[str, Any]:
    write = arguments.write
    if arguments.mtbf is None:
        if write is not None or arguments.interval:
            raise InputError("--write and --interval need --mtbf. Give it, as in --mtbf 24h.")
        return {}
    if write is None:
        write = _measured_write_seconds(runs)
    model = IntervalModel(write, arguments.mtbf)
    interval = arguments.interval or model.best_interval_seconds
    return {
        "write_seconds": write,
        "mtbf_seconds": arguments.mtbf,
        "best_interval_seconds": model.best_interval_seconds,
        "interval_seconds": interval,
        "lost_fraction": model.lost_fraction(interval),
        "model_holds": model.holds,
    }


def _measured_write_seconds(runs: list[Run]) -> float:
    for run in reversed(runs):
        if (section := run.summary.checkpointing) and section.save:
            if section.mode != "full" or not run.stores_data or section.save.timing == "rank0":
                message = "a scaled, subset, discarded or rank-0-timed run has no true write time. Give --write."
                raise InputError(message)
            blocked = [save.blocked_seconds for save in section.saves if save.blocked_seconds]
            return fmean(blocked) if blocked else section.save.mean_seconds  # a drain in the background costs nothing
    raise InputError("--mtbf needs a checkpoint's write time. Give --write, or a run that wrote checkpoints.")


def _line(name: str, value: Any) -> list[str]:
    label = name.removesuffix("_seconds").removesuffix("_fraction").replace("_", " ")
    if name == "model_holds":
        return [label, "yes" if value else "no: a write takes too long beside the time between failures"]
    if value is None:
        return [label, "none: with no I/O, faster compute always helps"]
    if name.endswith("_seconds"):
        return [label, format_seconds(value)]
    return [label, f"{value:.1%}" if name.endswith("_fraction") else f"{value:.3g}x"]
