"""`dlio plan` for probes and for training."""

from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.trust.symptoms import CACHE_MARGIN
from dlio_benchmark.units import counted, format_size, format_table
from dlio_benchmark.workloads.checkpoint.plan import make_plan
from dlio_benchmark.workloads.checkpoint.versions import Versions
from dlio_benchmark.workloads.sizing import Part, parts_of, space_needed_bytes
from dlio_benchmark.workloads.training.schedule import schedules_of
from dlio_benchmark.workloads.training.workload import checkpoint_names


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


def _checkpoints(request: Request, ranks: int) -> list[Part]:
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
    return [Part("checkpoints", space_bytes, versions.keep * plan.file_count, note, True)]
