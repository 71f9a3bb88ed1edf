"""What waiting for storage costs: from times with units, or from a finished run."""

import argparse

from dlio_benchmark.analysis.cost import interval_cost, step_cost
from dlio_benchmark.cli.commands._flags import add_baselines_flag, find_runs
from dlio_benchmark.cli.program import flag_type, print_json
from dlio_benchmark.config import fields
from dlio_benchmark.errors import EXIT_OK, InputError
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.units import format_seconds, format_table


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
    answer: Json = {}
    if steps := step_cost(runs, arguments.compute, arguments.io, arguments.speedup):
        answer |= to_json(steps)
    if arguments.mtbf is not None:
        answer |= to_json(interval_cost(runs, arguments.write, arguments.mtbf, arguments.interval))
    elif arguments.write is not None or arguments.interval:
        raise InputError("--write and --interval need --mtbf. Give it, as in --mtbf 24h.")
    if not answer:
        raise InputError("give --compute and --io, or a training run; or --mtbf with --write or a checkpoint run.")
    if arguments.json:
        print_json(answer)
    else:
        print(format_table([_line(name, value) for name, value in answer.items()]))
    return EXIT_OK


def _line(name: str, value: float | None) -> list[str]:
    label = name.removesuffix("_seconds").removesuffix("_fraction").replace("_", " ")
    if name == "model_holds":
        return [label, "yes" if value else "no: a write takes too long beside the time between failures"]
    if value is None:
        return [label, "none: with no I/O, faster compute always helps"]
    if name.endswith("_seconds"):
        return [label, format_seconds(value)]
    return [label, f"{value:.1%}" if name.endswith("_fraction") else f"{value:.3g}x"]
