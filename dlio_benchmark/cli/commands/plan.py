"""Size a run, check MLPerf's rules, and say whether a storage is enough for its checkpoints. It needs no MPI."""

import argparse
import math
import re
import textwrap
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dlio_benchmark.analysis.forecast import ROUNDED_UP, Forecast, PlannedCost, demands
from dlio_benchmark.analysis.plan import (
    CheckpointRunSize,
    RunSize,
    is_checkpoint_run,
    size_checkpoint_run,
    size_run,
    usual_ranks,
)
from dlio_benchmark.analysis.rates import Speeds, diagnosed_speeds, given_speeds, measured_speeds
from dlio_benchmark.cli.commands._flags import add_baselines_flag, find_runs, percent
from dlio_benchmark.cli.program import flag_type, output_path, print_json, reading_files
from dlio_benchmark.cli.requests import read_request
from dlio_benchmark.config import fields
from dlio_benchmark.config.schema import ACCELERATOR_MEMORY_GB, MAX_RANKS, Settings
from dlio_benchmark.errors import EXIT_OK, InputError
from dlio_benchmark.extras import require
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.schema.checkpointing import Rule
from dlio_benchmark.results.schema.diagnosis import find_diagnosis
from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.trust.symptoms import CACHE_MARGIN
from dlio_benchmark.units import GIB, MIB, counted, format_rate, format_seconds, format_size, format_table
from dlio_benchmark.workloads.checkpoint.plan import Plan, plan_benchmark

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
    speed.add_argument("--measured", metavar="RUN", help="take the rates from this checkpoint run, or this diagnosis")
    speed.add_argument(
        "--bandwidth", type=flag_type(_rate), metavar="RATE", help="or give the storage's, such as 40GB/s"
    )
    parser.add_argument("--host-bandwidth", type=flag_type(_rate), metavar="RATE", help="with --bandwidth, one host's")
    parser.add_argument(
        "--mtbf", type=flag_type(fields.seconds(1, 10**10)), metavar="TIME", help="the job's mean time between failures"
    )
    parser.add_argument(
        "--lose", type=flag_type(percent), metavar="PERCENT", help="the share of the time that may be lost (2%%)"
    )
    parser.add_argument("-o", "--output", type=output_path, metavar="FILE.html", help="with --mtbf, write a page too")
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
        print("\n".join([*map(str, notices), text]))
    return EXIT_OK


def _plan_checkpoints(request: Request, arguments: argparse.Namespace) -> tuple[Json, str, list[Notice]]:
    settings = request.settings
    if arguments.accelerator:
        settings = replace(settings, run=replace(settings.run, accelerator=arguments.accelerator))
    if not (ranks := arguments.ranks or usual_ranks(settings)):
        raise InputError("this model has no usual rank count. Give --ranks.")
    _require_ranks_for_hosts(ranks, arguments.hosts)
    plan, notices = plan_benchmark(settings, ranks)
    speeds, hosts = _speeds(arguments, plan)
    size = size_checkpoint_run(settings, plan, hosts, arguments.host_memory)
    for flag, value in (("--lose", arguments.lose), ("-o", arguments.output)):
        if value and not arguments.mtbf:
            raise InputError(f"{flag} needs --mtbf. Give it, as in --mtbf 24h.")
    notices = request.notices + notices + (speeds.notices if speeds else [])
    is_other = settings.tiering.is_on or settings.incremental.is_on or settings.run.restore == "serve"
    if speeds and speeds.is_plain and is_other:
        finding = "The times are of a restart, and of full checkpoints at the given rates, whatever the workload says."
        notices.append(Notice("ignored_key", finding, "For increments or tiers, give --measured a run with them."))
    document, rows, answer = to_json(size), _size_rows(size, settings), None
    heading = plan.describe(with_files=not size.per_rank.digest_bytes)
    if speeds or arguments.mtbf:
        write, restart = demands(plan, size.hosts, settings.storage.back_end.is_buffered)
        forecast = Forecast(
            write, restart, ranks, speeds, arguments.mtbf, (arguments.lose or _USUAL_LOSS_PERCENT) / 100
        )
        cost = forecast.cost()
        document, rows, answer = document | to_json(cost), rows + _cost_rows(cost), cost.answer
        if arguments.output:
            require("report", "a page", "matplotlib", "jinja2", "ruptures")
            from dlio_benchmark.analysis.report.page import write_plan

            write_plan(arguments.output, f"{heading} and {counted(size.hosts, 'host')}", forecast, rows, notices)
    lines = [heading, format_table(rows)]
    if not (plan.model.is_beyond_dlio or arguments.mtbf):  # that asks another question
        lines += ["", "MLPerf Storage rules", *map(_rule_text, size.rules)]
    return document, "\n".join([*lines, *(["", answer] if answer else [])]), notices


def _plan_other(request: Request, arguments: argparse.Namespace) -> tuple[Json, str, list[Notice]]:
    if any(getattr(arguments, flag) for flag in ("measured", "bandwidth", "host_bandwidth", "mtbf", "lose", "output")):
        raise InputError("the rates, --mtbf, --lose and -o are for a checkpoint workload. Leave them out.")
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


def _speeds(arguments: argparse.Namespace, plan: Plan) -> tuple[Speeds | None, int | None]:
    """And the hosts. Where they are not given, they are filled as the measured ones were."""
    hosts = arguments.hosts
    if arguments.host_bandwidth and not (arguments.bandwidth and hosts):
        raise InputError("--host-bandwidth goes with --bandwidth and --hosts. Give all three.")
    if not arguments.measured:
        return given_speeds(arguments.bandwidth, arguments.host_bandwidth) if arguments.bandwidth else None, hosts
    with reading_files():
        diagnosis = find_diagnosis(Path(arguments.measured).expanduser())
    if diagnosis:
        return diagnosed_speeds(diagnosis), hosts or max(1, min(len(diagnosis.hosts), plan.ranks))
    runs = find_runs([arguments.measured], arguments.baselines).runs
    hosts = hosts or min(plan.ranks, math.ceil(plan.ranks * runs[-1].hosts / runs[-1].ranks))
    return measured_speeds(runs, plan.size_bytes, math.ceil(plan.ranks / hosts)), hosts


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
    def shown(value: float, ends: tuple[float, float] | None, show: Callable[[float], str]) -> str:
        if cost.is_lower_bound:
            return f"at least {show(ends[0] if ends else value)}"
        return " to ".join(map(show, ends or [value]))

    def bound(by: str | None, ends: object) -> str:
        if cost.is_lower_bound:
            return ""
        return f", bound by the {'busiest host' if by == 'host' else 'storage'}{' at the slow end' if ends else ''}"

    rows = []
    if seconds := cost.write_seconds:
        text = shown(seconds, cost.write_seconds_range, format_seconds)
        if cost.durable_seconds and cost.durable_seconds != seconds:
            text += f" blocked, and up to {format_seconds(cost.durable_seconds)} until durable"
        rows.append(["write time", text + bound(cost.bound_by.write, cost.write_seconds_range)])
    if seconds := cost.read_seconds:
        text = f"{shown(seconds, cost.read_seconds_range, format_seconds)} for {format_size(cost.restart_bytes)}"
        rows.append(["restart time", text + bound(cost.bound_by.read, cost.read_seconds_range)])
    if cost.best_interval_seconds and (lost := cost.lost_fraction):
        ends, hours = cost.lost_fraction_range, cost.lost_accelerator_hours_per_day or 0
        hours_range = ends and (hours * ends[0] / lost, hours)
        text = f"{shown(lost, ends, '{:.1%}'.format)}, or {shown(hours, hours_range, '{:,.1f}'.format)}"
        interval = shown(cost.best_interval_seconds, None, format_seconds)
        rows.append(["best interval", interval + (" at the slow end" if ends else "")])
        rows.append(["time lost", f"{text} accelerator-hours a day"])
        if (ends[0] if ends else lost) == 1:
            rows[-1][1] += "; at this rate, training would never get ahead of its failures"
    if needed := cost.needed_gib_per_second:
        rate = ROUNDED_UP * needed * GIB
        rates = f"{format_rate(rate)} ({rate / 1e9:,.{'0f' if rate >= 1e12 else '4g'}} GB/s)"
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
