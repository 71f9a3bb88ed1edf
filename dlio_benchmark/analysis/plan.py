"""The size of a run that has not been made, and MLPerf's rules for it. It does no I/O."""

from functools import cache

from dlio_benchmark.config.schema import Settings
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.schema.checkpointing import Rule
from dlio_benchmark.results.schema.phases import Record
from dlio_benchmark.runtime.request import Request
from dlio_benchmark.trust.symptoms import CACHE_MARGIN
from dlio_benchmark.units import MIB, format_size
from dlio_benchmark.workloads.checkpoint.footprint import Versions
from dlio_benchmark.workloads.checkpoint.plan import Plan, make_plan
from dlio_benchmark.workloads.checkpoint.rules import HostLoad, check_rules, flush_required, official_model

_PROCESS_BYTES = 80 * MIB  # Python, numpy and MPI, with a margin; see docs/performance.md


class RankSize(Record, kw_only=True):
    least_bytes: int
    most_bytes: int
    most_files: int
    memory_bytes: int
    digest_bytes: int  # the part of that memory which increments take


class HostSize(Record, kw_only=True):
    """Of the host that has the most."""

    ranks: int
    most_bytes: int
    most_files: int
    memory_bytes: int
    scratch_bytes: int
    ranks_that_fit: int | None  # null if its memory was not given


class CheckpointRunSize(Record, kw_only=True):
    model: str
    mode: str
    parameters: int | None
    ranks: int
    hosts: int
    size_bytes: int  # of one checkpoint
    files: int
    per_rank: RankSize
    per_host: HostSize
    space_needed_bytes: int
    cache_flush_required: bool | None
    rules: list[Rule]


class PartSize(Record):
    """Of a probe, a split of the dataset, or a training run's checkpoints."""

    name: str
    size_bytes: int
    files: int
    note: str


class RunSize(Record, kw_only=True):
    """Of probes or training."""

    model: str
    ranks: int
    hosts: int
    size_bytes: int
    files: int
    space_needed_bytes: int
    cache_flush_required: bool | None
    parts: list[PartSize]
    rules: list[Rule]


def is_checkpoint_run(request: Request) -> bool:
    if request.probes or request.workflow.train or request.workflow.generate_data:
        return False
    if not request.workflow.checkpoint:
        raise InputError("nothing to do. Turn on workflow.generate_data, workflow.train or workflow.checkpoint.")
    return True


def usual_ranks(settings: Settings) -> int | None:
    """MLPerf's count for the model, or the fewest that a mixture of experts can have."""
    ways = settings.model.parallelism
    if official := official_model(settings.model):
        return official.ranks
    return ways.tensor * ways.pipeline * ways.expert if ways.expert > 1 else None


def size_checkpoint_run(
    settings: Settings, plan: Plan, hosts: int | None, memory_bytes: int | None
) -> CheckpointRunSize:
    """Ranks are dealt to the hosts in turn, as mlpstorage does. `memory_bytes` is each host's."""
    count = hosts or 1
    shares = [plan.bytes_by_rank[host::count] for host in range(count)]
    loads = [HostLoad(len(share), sum(share), memory_bytes) for share in shares] if hosts or memory_bytes else []
    writes = settings.checkpoint.num_checkpoints_write
    versions = Versions(settings, writes)
    if memory_bytes:
        for share in shares:
            versions.footprint.require_memory(writes, share, memory_bytes)
    encoding_bytes = versions.footprint.memory_bytes(writes, max(plan.bytes_by_rank))
    rank_memory_bytes = _PROCESS_BYTES + settings.streaming.memory_limit + encoding_bytes
    files_by_rank = versions.footprint.files_by_rank(plan)
    space, scratch = cache(versions.space_bytes), cache(versions.scratch_bytes)  # ranks come in few sizes
    return CheckpointRunSize(
        model=plan.model.name,
        mode=plan.mode,
        parameters=plan.parameters,
        ranks=plan.ranks,
        hosts=count,
        size_bytes=plan.size_bytes,
        files=sum(files_by_rank),
        per_rank=RankSize(
            least_bytes=min(plan.bytes_by_rank),
            most_bytes=max(plan.bytes_by_rank),
            most_files=max(files_by_rank),
            memory_bytes=rank_memory_bytes,
            digest_bytes=0 if settings.run.by_library else encoding_bytes,
        ),
        per_host=HostSize(
            ranks=len(shares[0]),
            most_bytes=max(map(sum, shares)),
            most_files=max(sum(files_by_rank[host::count]) for host in range(count)),
            memory_bytes=rank_memory_bytes * len(shares[0]),
            scratch_bytes=max(sum(map(scratch, share)) for share in shares),
            ranks_that_fit=memory_bytes // rank_memory_bytes if memory_bytes else None,
        ),
        space_needed_bytes=sum(map(space, plan.bytes_by_rank)),
        cache_flush_required=flush_required(loads),
        rules=check_rules(settings, plan, loads, None),
    )


def size_run(request: Request, ranks: int, hosts: int, memory_bytes: int | None) -> RunSize:
    # These bring in numpy, which the plan of a checkpoint run does without.
    from dlio_benchmark.workloads.sizing import DataNeed, parts_of, space_needed_bytes
    from dlio_benchmark.workloads.training.checkpoints import checkpoint_names
    from dlio_benchmark.workloads.training.schedule import schedules_of

    settings, parts = request.settings, parts_of(request, ranks)
    steps = schedules_of(settings, ranks)["train"].steps if request.workflow.train else 0
    if steps and (names := checkpoint_names(settings, steps, is_open_ended=bool(settings.run.duration))):
        (plan, _), versions = make_plan(settings, ranks), Versions(settings, len(names))
        space_bytes = sum(map(versions.space_bytes, plan.bytes_by_rank))
        note = f"{versions.keep:,} kept, of {format_size(plan.size_bytes)} each"
        parts.append(DataNeed("checkpoints", space_bytes, versions.keep * plan.file_count, note, True))
    largest_bytes = max(part.size_bytes for part in parts)
    return RunSize(
        model=settings.model.name,
        ranks=ranks,
        hosts=hosts,
        size_bytes=sum(part.size_bytes for part in parts),
        files=sum(part.files for part in parts),
        space_needed_bytes=space_needed_bytes(parts),
        cache_flush_required=largest_bytes / hosts < CACHE_MARGIN * memory_bytes if memory_bytes else None,
        parts=[PartSize(part.name, part.size_bytes, part.files, part.note) for part in parts],
        rules=[],
    )
