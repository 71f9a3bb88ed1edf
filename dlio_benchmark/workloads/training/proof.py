"""Whether a split's training figures are the storage's."""

from collections.abc import Sequence

from dlio_benchmark.measure.spanlog import SpanLog
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.schema.training import Epoch, Passes
from dlio_benchmark.trust.rules import Evidence, judge
from dlio_benchmark.workloads.training.figures import PassTally

_COMPUTE_BOUND_PERCENT = 90
_BARRIER_SHARE = 0.05
_BARRIER_RATIO = 2


def judge_passes(
    passes: Passes, log: SpanLog[tuple[Epoch, PassTally]], samples: int, cluster: Cluster, evidence: Evidence
) -> list[Notice]:
    """Set the trust and the limit, and return the warnings that go with them. A pass has that many `samples`."""
    reads, tallies = log.tallies, [tally for _, tally in log.records]
    # Samples that were read in the first step, or during a checkpoint, cost the counted steps nothing.
    epoch, tally = min(log.records, key=lambda pair: pair[0].counted_io_fraction or 0)
    evidence.counted_share = epoch.counted_io_fraction or 0
    evidence.reader_ratio = epoch.samples_per_second * tally.busiest_reader_seconds / samples
    found = judge(passes, reads, cluster, evidence)
    if passes.limit == "storage" and min(passes.au_percents, default=0) >= _COMPUTE_BOUND_PERCENT:
        passes.limit = "unknown"
        passes.limit_evidence = f"{passes.limit_evidence} The compute time set the pace."
    notices = _slow_barrier(tallies, evidence.label)
    if notices and passes.limit == "storage":
        passes.limit = "unknown"
    return found + notices


def _slow_barrier(tallies: Sequence[PassTally], label: str) -> list[Notice]:
    """A rank also waits there for any other rank's batch. So only what all stalls together cannot explain counts."""
    barrier_seconds = sum(tally.barrier_seconds / tally.ranks for tally in tallies)
    share = barrier_seconds / sum(tally.seconds for tally in tallies)
    if share < _BARRIER_SHARE or barrier_seconds < _BARRIER_RATIO * sum(tally.stall_seconds for tally in tallies):
        return []
    return [Notice("slow_barrier", f"In the {label}, {share:.0%} of the time went to ranks waiting for each other.")]
