"""Size a run and check MLPerf's rules, without MPI or I/O."""

import argparse
import textwrap
from dataclasses import replace
from functools import cache
from typing import Any

from dlio_benchmark.cli.program import flag_type, print_json
from dlio_benchmark.cli.requests import read_request
from dlio_benchmark.config import fields
from dlio_benchmark.config.schema import ACCELERATOR_MEMORY_GB, MAX_RANKS, Settings
from dlio_benchmark.errors import EXIT_OK, InputError
from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.units import GIB, MIB, counted, format_size, format_table
from dlio_benchmark.workloads.checkpoint.plan import Plan, plan_benchmark
from dlio_benchmark.workloads.checkpoint.rules import HostLoad, check_rules, flush_required, official_model
from dlio_benchmark.workloads.checkpoint.versions import Versions

_PROCESS_BYTES = 80 * MIB  # Python, numpy and MPI, with a margin; see docs/performance.md


def configure(parser: argparse.ArgumentParser) -> None:
    count = flag_type(fields.whole(1, MAX_RANKS))
    parser.add_argument("overrides", nargs="+", metavar="workload=NAME [workload.KEY=VALUE]")
    parser.add_argument("--ranks", type=count, help="default: the number that MLPerf uses for the model")
    parser.add_argument("--hosts", type=count, help="ranks are dealt to hosts in turn, as mlpstorage does")
    parser.add_argument("--host-memory", type=flag_type(fields.size(MIB)), metavar="SIZE", help="such as 512GiB")
    parser.add_argument("--accelerator", type=str.lower, choices=ACCELERATOR_MEMORY_GB)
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
    ranks = arguments.ranks or (official and official.ranks)
    if not ranks:
        raise InputError("this model has no usual rank count. Give --ranks.")
    if (arguments.hosts or 1) > ranks:
        raise InputError(f"{arguments.hosts} hosts are more than {ranks} ranks can use. Lower --hosts.")
    plan, plan_notices = plan_benchmark(settings, ranks)
    answer = _answer(settings, plan, arguments.hosts, arguments.host_memory)
    answer["warnings"] = [notice.as_json() for notice in notices + plan_notices]
    if arguments.json:
        print_json(answer)
    else:
        print(_as_text(plan, answer))
    return EXIT_OK


def _plan_other(request: Request, arguments: argparse.Namespace) -> int:
    from dlio_benchmark.cli.commands._plan_others import as_text, plan_of  # it brings in numpy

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
        "ranks": plan.ranks,
        "hosts": count,
        "size_bytes": plan.size_bytes,
        "files": sum(files_by_rank),
        "per_rank": {
            "least_bytes": min(plan.bytes_by_rank),
            "most_bytes": max(plan.bytes_by_rank),
            "most_files": max(files_by_rank),
            "memory_bytes": rank_memory_bytes,
            "digest_bytes": digests,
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
    )
    flush = {True: "required", False: "not required", None: "give --hosts and --host-memory to tell"}
    rank_sizes = f"{format_size(rank['least_bytes'])} to {format_size(rank['most_bytes'])}"
    host_files = f"up to {counted(host['most_files'], 'file')}"
    facts = [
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
    ]
    lines = [plan.describe(with_files=not rank["digest_bytes"]), format_table(facts), "", "MLPerf Storage rules"]
    for rule in answer["rules"]:
        lead = f"{rule['id']}  { {True: 'ok', False: 'no', None: '?'}[rule['ok']]:2}  "
        lines.append(textwrap.fill(rule["message"], 110, initial_indent=lead, subsequent_indent=" " * len(lead)))
    return "\n".join(_warning_lines(answer) + lines)
