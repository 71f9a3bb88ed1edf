"""Size a run and check MLPerf's rules, without MPI or I/O."""

import argparse
import re
import textwrap
from dataclasses import replace
from functools import cache
from typing import Any

from dlio_benchmark.analysis.cost import Speeds, cost_of, measured_speeds
from dlio_benchmark.cli.commands._runs import add_baselines_flag, find_runs
from dlio_benchmark.cli.commands._verdicts import percent
from dlio_benchmark.cli.program import flag_type, print_json
from dlio_benchmark.cli.requests import read_request
from dlio_benchmark.config import fields
from dlio_benchmark.config.schema import ACCELERATOR_MEMORY_GB, MAX_RANKS, Settings
from dlio_benchmark.errors import EXIT_OK, InputError
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.trust.symptoms import CACHE_MARGIN
from dlio_benchmark.units import GIB, MIB, counted, format_seconds, format_size, format_table
from dlio_benchmark.workloads.checkpoint.footprint import Versions
from dlio_benchmark.workloads.checkpoint.plan import Plan, make_plan, plan_benchmark
from dlio_benchmark.workloads.checkpoint.rules import HostLoad, check_rules, flush_required, official_model
from dlio_benchmark.workloads.sizing import DataNeed, parts_of, space_needed_bytes
from dlio_benchmark.workloads.training.schedule import schedules_of
from dlio_benchmark.workloads.training.workload import checkpoint_names

_USUAL_LOSS_PERCENT = 2
_PROCESS_BYTES = 80 * MIB  # Python, numpy and MPI, with a margin; see docs/performance.md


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
    if (arguments.hosts or 1) > (arguments.ranks or MAX_RANKS):
        raise InputError(f"{arguments.hosts} hosts are more than {arguments.ranks} ranks can use. Lower --hosts.")
    if request.probes or request.workflow.train or request.workflow.generate_data:
        return _plan_other(request, arguments)
    if not request.workflow.checkpoint:
        raise InputError("nothing to do. Turn on workflow.generate_data, workflow.train or workflow.checkpoint.")
    settings, notices = request.settings, request.notices
    settings = replace(
        settings, run=replace(settings.run, accelerator=arguments.accelerator or settings.run.accelerator)
    )
    official = official_model(settings.model)
    ranks = (
        arguments.ranks
        or (official and official.ranks)
        or (settings.model.parallelism.expert > 1 and _least_ranks(settings))
    )
    if not ranks:
        raise InputError("this model has no usual rank count. Give --ranks.")
    if (arguments.hosts or 1) > ranks:
        raise InputError(f"{arguments.hosts} hosts are more than {ranks} ranks can use. Lower --hosts.")
    plan, plan_notices = plan_benchmark(settings, ranks)
    answer = _answer(settings, plan, arguments.hosts, arguments.host_memory)
    speeds = _speeds(arguments, plan)
    if arguments.lose and not arguments.mtbf:
        raise InputError("--lose needs --mtbf. Give it, as in --mtbf 24h.")
    if speeds or arguments.mtbf:
        answer["lose_fraction"] = (arguments.lose or _USUAL_LOSS_PERCENT) / 100
        answer |= cost_of(plan.size_bytes, plan.ranks, speeds, arguments.mtbf, answer["lose_fraction"])
    answer["warnings"] = [notice.as_json() for notice in notices + plan_notices + (speeds.notices if speeds else [])]
    if arguments.json:
        print_json(answer)
    else:
        print(_as_text(plan, answer))
    return EXIT_OK


def _least_ranks(settings: Settings) -> int:
    ways = settings.model.parallelism
    return ways.tensor * ways.pipeline * ways.expert


def _rate(text: str) -> float:
    size = re.sub(r"\s*(/\s*s(ec)?|ps)$", "", text.strip())
    if not size.endswith("B"):
        raise ValueError("expected bytes a second with their unit, such as 40GB/s (10^9 bytes) or 40GiB/s (2^30)")
    return fields.size(1)(size)


def _speeds(arguments: argparse.Namespace, plan: Plan) -> Speeds | None:
    if arguments.measured:
        runs = find_runs([arguments.measured], arguments.baselines).runs
        return measured_speeds(runs, plan.size_bytes, arguments.hosts, plan.ranks)
    return Speeds(arguments.bandwidth, arguments.bandwidth, arguments.bandwidth) if arguments.bandwidth else None


def _cost_rows(answer: dict[str, Any]) -> list[list[str]]:
    times = {"write time": "write_seconds", "restore time": "read_seconds", "best interval": "best_interval_seconds"}
    rows = [[label, format_seconds(answer[key])] for label, key in times.items() if answer.get(key)]
    if answer.get("durable_seconds") != answer.get("write_seconds"):
        rows[0][1] += f" blocked, and {format_seconds(answer['durable_seconds'])} until durable"
    if lost := answer.get("lost_fraction"):
        rows.append(
            ["time lost", f"{lost:.1%}, or {answer['lost_accelerator_hours_per_day']:,.1f} accelerator-hours a day"]
        )
    if lost == 1:
        rows[-1][1] += "; at this rate, training would never get ahead of its failures"
    if needed := answer.get("needed_gib_per_second"):
        rates = f"{needed:,.4g} GiB/s ({needed * GIB / 1e9:,.4g} GB/s)"
        rows.append(["bandwidth needed", f"{rates}, to lose at most {100 * answer['lose_fraction']:g}%"])
    return rows


def _plan_other(request: Request, arguments: argparse.Namespace) -> int:

    if arguments.measured or arguments.bandwidth or arguments.mtbf or arguments.lose:
        raise InputError("--measured, --bandwidth, --mtbf and --lose are for a checkpoint workload. Leave them out.")
    if not arguments.ranks:
        raise InputError("this workload has no usual rank count. Give --ranks.")
    answer = plan_of(request, arguments.ranks, arguments.hosts or 1, arguments.host_memory)
    answer["warnings"] = [notice.as_json() for notice in request.notices]
    if arguments.json:
        print_json(answer)
    else:
        print("\n".join([*_warning_lines(answer), as_text(answer)]))
    return EXIT_OK


def _warning_lines(answer: dict[str, Any]) -> list[str]:
    return [f"warning [{warning['code']}]: {warning['message']}" for warning in answer["warnings"]]


def _answer(settings: Settings, plan: Plan, hosts: int | None, memory_bytes: int | None) -> dict[str, Any]:
    count = hosts or 1
    shares = [plan.bytes_by_rank[host::count] for host in range(count)]
    loads = [HostLoad(len(share), sum(share), memory_bytes) for share in shares] if hosts or memory_bytes else []
    writes = settings.checkpoint.num_checkpoints_write
    versions = Versions(settings, writes)
    if memory_bytes:
        for share in shares:
            versions.footprint.require_memory(writes, share, memory_bytes)
    digests = versions.footprint.memory_bytes(writes, max(plan.bytes_by_rank))
    rank_memory_bytes = _PROCESS_BYTES + settings.streaming.memory_limit + digests
    files_by_rank = versions.footprint.files_by_rank(plan)
    space, scratch = cache(versions.space_bytes), cache(versions.scratch_bytes)  # ranks come in few sizes
    return {
        "model": plan.model.name,
        "mode": plan.mode,
        "parameters": plan.parameters,
        "ranks": plan.ranks,
        "hosts": count,
        "size_bytes": plan.size_bytes,
        "files": sum(files_by_rank),
        "per_rank": {
            "least_bytes": min(plan.bytes_by_rank),
            "most_bytes": max(plan.bytes_by_rank),
            "most_files": max(files_by_rank),
            "memory_bytes": rank_memory_bytes,
            "digest_bytes": digests if plan.engine == "stream" else 0,
        },
        "per_host": {
            "ranks": len(shares[0]),
            "most_bytes": max(map(sum, shares)),
            "most_files": max(sum(files_by_rank[host::count]) for host in range(count)),
            "memory_bytes": rank_memory_bytes * len(shares[0]),
            "scratch_bytes": max(sum(map(scratch, share)) for share in shares),
            "ranks_that_fit": memory_bytes and memory_bytes // rank_memory_bytes,
        },
        "space_needed_bytes": sum(map(space, plan.bytes_by_rank)),
        "cache_flush_required": flush_required(loads),
        "rules": [to_json(rule) for rule in check_rules(settings, plan, loads, None)],
    }


def _as_text(plan: Plan, answer: dict[str, Any]) -> str:
    rank, host = answer["per_rank"], answer["per_host"]
    fit = "" if host["ranks_that_fit"] is None else f"; {host['ranks_that_fit']:,} ranks would fit in one"
    digests = (
        f", with {format_size(rank['digest_bytes'])} of digests a rank"
        if rank["digest_bytes"]
        else ", whatever the model"
        if plan.engine == "stream"
        else f", as {plan.engine} holds each rank's state"
    )
    flush = {True: "required", False: "not required", None: "give --hosts and --host-memory to tell"}
    rank_sizes = f"{format_size(rank['least_bytes'])} to {format_size(rank['most_bytes'])}"
    host_files = f"up to {counted(host['most_files'], 'file')}"
    facts = [
        *([["parameters", f"{plan.parameters:,}"]] if plan.parameters else []),
        ["checkpoint", f"{plan.size_bytes:,} bytes ({plan.size_bytes / GIB:,.2f} GiB)"],
        ["per rank", f"{rank_sizes}, {counted(rank['most_files'], 'file')}"],
        ["per host", f"{counted(host['ranks'], 'rank')}, {format_size(host['most_bytes'])}, {host_files}"],
        ["space needed", format_size(answer["space_needed_bytes"])],
    ]
    if host["scratch_bytes"]:
        facts.append(["scratch per host", format_size(host["scratch_bytes"])])
    facts += [
        ["RAM per host", f"{format_size(host['memory_bytes'])} at most{digests}{fit}"],
        ["cache flush", flush[answer["cache_flush_required"]]],
        *_cost_rows(answer),
    ]
    lines = [plan.describe(with_files=not rank["digest_bytes"]), format_table(facts)]
    is_for_mlperf = not plan.model.is_beyond_dlio
    lines += ["", "MLPerf Storage rules"] * is_for_mlperf
    for rule in answer["rules"] * is_for_mlperf:
        lead = f"{rule['id']}  { {True: 'ok', False: 'no', None: '?'}[rule['ok']]:2}  "
        lines.append(textwrap.fill(rule["message"], 110, initial_indent=lead, subsequent_indent=" " * len(lead)))
    return "\n".join(_warning_lines(answer) + lines)


def plan_of(request: Request, ranks: int, hosts: int, memory_bytes: int | None) -> Json:
    parts = parts_of(request, ranks) + _checkpoints(request, ranks)
    largest_bytes = max(part.size_bytes for part in parts)
    return {
        "model": request.settings.model.name,
        "ranks": ranks,
        "hosts": hosts,
        "size_bytes": sum(part.size_bytes for part in parts),
        "files": sum(part.files for part in parts),
        "space_needed_bytes": space_needed_bytes(parts),
        "cache_flush_required": memory_bytes and largest_bytes / hosts < CACHE_MARGIN * memory_bytes,
        "parts": [
            {"name": each.name, "size_bytes": each.size_bytes, "files": each.files, "note": each.note} for each in parts
        ],
        "rules": [],
    }


def as_text(answer: Json) -> str:
    rows = [
        [part["name"], format_size(part["size_bytes"]), f"{part['files']:,}", part["note"]] for part in answer["parts"]
    ]
    lines = [
        f"{answer['model']} on {counted(answer['ranks'], 'rank')}",
        format_table([["", "size", "files", ""], *rows]),
        f"space needed: {format_size(answer['space_needed_bytes'])}",
    ]
    if answer["cache_flush_required"]:
        lines.append(
            f"A host's data is under {CACHE_MARGIN} times its RAM, so caches may hold it. Use more, or flush them."
        )
    return "\n".join(lines)


def _checkpoints(request: Request, ranks: int) -> list[DataNeed]:
    settings = request.settings
    if not request.workflow.train or not (
        count := len(checkpoint_names(settings, schedules_of(settings, ranks)["train"].steps))
    ):
        return []
    (plan, _), versions = make_plan(settings, ranks), Versions(settings, count)
    space_bytes, note = (
        sum(map(versions.space_bytes, plan.bytes_by_rank)),
        f"{versions.keep:,} kept, of {format_size(plan.size_bytes)} each",
    )
    return [DataNeed("checkpoints", space_bytes, versions.keep * plan.file_count, note, True)]
