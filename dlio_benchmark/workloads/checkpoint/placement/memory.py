"""The threads and buffers of a tier, and whether the hosts have the memory for a run's checkpoints."""

from dataclasses import replace

from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.streaming import Tuning, tune
from dlio_benchmark.runtime.checks import require_buffer_memory
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.checkpoint.encoding.base import Encoding
from dlio_benchmark.workloads.checkpoint.plan import Plan


def tuning_for(
    context: RunContext, plan: Plan, encoding: Encoding, storage: Storage, memory_share: float, writes: bool
) -> Tuning:
    streaming, traits = context.settings.streaming, storage.traits
    if writes and not traits.random_writes:
        if (streaming.threads or 1) > 1:
            finding = "This mount takes only sequential writes, so each rank wrote with one thread."
            context.warn("sequential_writes", finding)
        streaming = replace(streaming, threads=1)
    tuning = tune(
        streaming,
        traits.for_writing() if writes else traits.for_reading(),
        context.cluster.own_cpus(context.rank),
        encoding.footprint.largest_file_bytes(plan),
        memory_share,
        encoding.needs_spare_buffers,
    )
    if tuning.threads < (streaming.threads or 0):
        context.warn("threads_reduced", f"The memory limit holds buffers for only {tuning.threads} threads.")
    require_buffer_memory(context, tuning)
    return tuning


def require_encoding_memory(context: RunContext, plan: Plan, encoding: Encoding, count: int) -> None:
    """A collective, for a job that writes that many checkpoints. A restart needs as much as one."""
    if context.is_root:
        for host in context.cluster.hosts:
            states = [plan.bytes_by_rank[rank] for rank in host.ranks]
            encoding.footprint.require_memory(count, states, host.memory_limit_bytes)
    context.group.barrier()
