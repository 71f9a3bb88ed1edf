"""Size a run and check MLPerf's rules, without MPI or I/O."""

import argparse
import re
import textwrap
from dataclasses import replace

from dlio_benchmark.analysis.cost import PlannedCost, Speeds, measured_speeds, planned_cost
from dlio_benchmark.analysis.plan import (
    CheckpointRunSize,
    RunSize,
    is_checkpoint_run,
    size_checkpoint_run,
    size_run,
    usual_ranks,
)
from dlio_benchmark.cli.commands._flags import add_baselines_flag, find_runs, percent
from dlio_benchmark.cli.program import flag_type, print_json
from dlio_benchmark.cli.requests import read_request
from dlio_benchmark.config import fields
from dlio_benchmark.config.schema import ACCELERATOR_MEMORY_GB, MAX_RANKS, Settings
from dlio_benchmark.errors import EXIT_OK, InputError
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.schema.checkpointing import Rule
from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.trust.symptoms import CACHE_MARGIN
from dlio_benchmark.units import GIB, MIB, counted, format_seconds, format_size, format_table
from dlio_benchmark.workloads.checkpoint.plan import plan_benchmark

_USUAL_LOSS_PERCENT = 2
_FLUSH_WORDS = {True: "required", False: "not required", None: "give --hosts and --host-memory to tell"}
_RULE_WORDS = {True: "ok", False: "no", None: "?"}


def configure(parser: argparse.ArgumentParser) -> None:
    count = flag_type(fields.whole(1, MAX_RANKS))
    parser.add_argument("overrides", nargs="+", metavar="workload=NAME [workload.KEY=VALUE]")
    parser.add_argument("--ranks", type=count, help="default: the number that MLPerf uses for the model")
    parser.add_argument("--hosts", type=count, help="ranks are dealt to hosts in turn, as mlpstorage does")
    parser.add_argument("--host-memory", type=flag_type(fields.size(MIB)), metavar="SIZE", help="such as 512GiB")
    parser.add_argument("--accelerator", type=str.lower, choices=ACCELERATOR_MEMORY_GB)
    speed = parser.add_mutually_exclusive_group()
    speed.add_argument("--measured", metavar="RUN", help="take the storage's rates from this checkpoint run")
    speed.add_argument("--bandwidth", type=flag_type(_rate), metavar="RATE", help="or assume this one, such as 40GB/s")
    parser.add_argument(
        "--mtbf", type=flag_type(fields.seconds(1, 10**10)), metavar="TIME", help="the job's mean time between failures"
    )
    parser.add_argument(
        "--lose", type=flag_type(percent), metavar="PERCENT", help="the share of the time that may be lost (2%%)"
    )
    add_baselines_flag(parser)
    parser.add_argument("--config-dir", metavar="FOLDER", help="also look in FOLDER/workload/")
    parser.add_argument("--json", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    request = read_request("", arguments.overrides, arguments.config_dir)
    _require_ranks_for_hosts(arguments.ranks or MAX_RANKS, arguments.hosts)
    plan = _plan_checkpoints if is_checkpoint_run(request) else _plan_other
    document, text, notices = plan(request, arguments)
    if arguments.json:
        print_json(document | {"warnings": [notice.as_json() for notice in notices]})
    else:
        print("\n".join([*(f"warning [{notice.code}]: {notice.message}" for notice in notices), text]))
    return EXIT_OK


def _plan_checkpoints(request: Request, arguments: argparse.Namespace) -> tuple[Json, str, list[Notice]]:
    settings = request.settings
    if arguments.accelerator:
        settings = replace(settings, run=replace(settings.run, accelerator=arguments.accelerator))
    if not (ranks := arguments.ranks or usual_ranks(settings)):
        raise InputError("this model has no usual rank count. Give --ranks.")
    _require_ranks_for_hosts(ranks, arguments.hosts)
    plan, notices = plan_benchmark(settings, ranks)
    size = size_checkpoint_run(settings, plan, arguments.hosts, arguments.host_memory)
    speeds = _speeds(arguments, size)
    if arguments.lose and not arguments.mtbf:
        raise InputError("--lose needs --mtbf. Give it, as in --mtbf 24h.")

    document, rows = to_json(size), _size_rows(size, settings)
    if speeds or arguments.mtbf:
        lose_fraction = (arguments.lose or _USUAL_LOSS_PERCENT) / 100
        cost = planned_cost(size.size_bytes, ranks, speeds, arguments.mtbf, lose_fraction)
        document, rows = document | to_json(cost), rows + _cost_rows(cost)
    lines = [plan.describe(with_files=not size.per_rank.digest_bytes), format_table(rows)]
    if not plan.model.is_beyond_dlio:
        lines += ["", "MLPerf Storage rules", *map(_rule_text, size.rules)]
    return document, "\n".join(lines), request.notices + notices + (speeds.notices if speeds else [])


def _plan_other(request: Request, arguments: argparse.Namespace) -> tuple[Json, str, list[Notice]]:
    if arguments.measured or arguments.bandwidth or arguments.mtbf or arguments.lose:
        raise InputError("--measured, --bandwidth, --mtbf and --lose are for a checkpoint workload. Leave them out.")
    if not arguments.ranks:
        raise InputError("this workload has no usual rank count. Give --ranks.")
    size = size_run(request, arguments.ranks, arguments.hosts or 1, arguments.host_memory)
    return to_json(size), _parts_text(size), request.notices


def _require_ranks_for_hosts(ranks: int, hosts: int | None) -> None:
    if hosts and hosts > ranks:
        raise InputError(f"{hosts} hosts are more than {ranks} ranks can use. Lower --hosts.")


def _rate(text: str) -> float:
    size = re.sub(r"\s*(/\s*s(ec)?|ps)$", "", text.strip())
    if not size.endswith("B"):
        raise ValueError("expected bytes a second with their unit, such as 40GB/s (10^9 bytes) or 40GiB/s (2^30)")
    return fields.size(1)(size)


def _speeds(arguments: argparse.Namespace, size: CheckpointRunSize) -> Speeds | None:
    if arguments.measured:
        runs = find_runs([arguments.measured], arguments.baselines).runs
        return measured_speeds(runs, size.size_bytes, arguments.hosts, size.ranks)
    return Speeds(arguments.bandwidth, arguments.bandwidth, arguments.bandwidth) if arguments.bandwidth else None


def _size_rows(size: CheckpointRunSize, settings: Settings) -> list[list[str]]:
    rank, host = size.per_rank, size.per_host
    rank_sizes = f"{format_size(rank.least_bytes)} to {format_size(rank.most_bytes)}"
    host_files = f"up to {counted(host.most_files, 'file')}"
    rows = [["parameters", f"{size.parameters:,}"]] if size.parameters else []
    rows += [
        ["checkpoint", f"{size.size_bytes:,} bytes ({size.size_bytes / GIB:,.2f} GiB)"],
        ["per rank", f"{rank_sizes}, {counted(rank.most_files, 'file')}"],
        ["per host", f"{counted(host.ranks, 'rank')}, {format_size(host.most_bytes)}, {host_files}"],
        ["space needed", format_size(size.space_needed_bytes)],
    ]
    if host.scratch_bytes:
        rows.append(["scratch per host", format_size(host.scratch_bytes)])
    if settings.run.by_library:
        why = f"as {settings.run.engine} holds each rank's state"
    else:
        why = f"with {format_size(rank.digest_bytes)} of digests a rank" if rank.digest_bytes else "whatever the model"
    fit = "" if host.ranks_that_fit is None else f"; {host.ranks_that_fit:,} ranks would fit in one"
    rows.append(["RAM per host", f"{format_size(host.memory_bytes)} at most, {why}{fit}"])
    rows.append(["cache flush", _FLUSH_WORDS[size.cache_flush_required]])
    return rows


def _cost_rows(cost: PlannedCost) -> list[list[str]]:
    times = {
        "write time": cost.write_seconds,
        "restore time": cost.read_seconds,
        "best interval": cost.best_interval_seconds,
    }
    rows = [[label, format_seconds(seconds)] for label, seconds in times.items() if seconds]
    if cost.durable_seconds and cost.durable_seconds != cost.write_seconds:
        rows[0][1] += f" blocked, and {format_seconds(cost.durable_seconds)} until durable"
    if lost := cost.lost_fraction:
        rows.append(["time lost", f"{lost:.1%}, or {cost.lost_accelerator_hours_per_day:,.1f} accelerator-hours a day"])
    if lost == 1:
        rows[-1][1] += "; at this rate, training would never get ahead of its failures"
    if needed := cost.needed_gib_per_second:
        rates = f"{needed:,.4g} GiB/s ({needed * GIB / 1e9:,.4g} GB/s)"
        rows.append(["bandwidth needed", f"{rates}, to lose at most {100 * cost.lose_fraction:g}%"])
    return rows


def _rule_text(rule: Rule) -> str:
    lead = f"{rule.id}  {_RULE_WORDS[rule.ok]:2}  "
    return textwrap.fill(rule.message, 110, initial_indent=lead, subsequent_indent=" " * len(lead))


def _parts_text(size: RunSize) -> str:
    rows = [[part.name, format_size(part.size_bytes), f"{part.files:,}", part.note] for part in size.parts]
    lines = [
        f"{size.model} on {counted(size.ranks, 'rank')}",
        format_table([["", "size", "files", ""], *rows]),
        f"space needed: {format_size(size.space_needed_bytes)}",
    ]
    if size.cache_flush_required:
        lines.append(
            f"A host's data is under {CACHE_MARGIN} times its RAM, so caches may hold it. Use more, or flush them."
        )
    return "\n".join(lines)
