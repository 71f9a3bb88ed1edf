"""Whether a split's training figures are the storage's."""

from collections.abc import Sequence

from dlio_benchmark.measure.spanlog import SpanLog
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.schema.training import Epoch, Passes
from dlio_benchmark.trust.levels import TrustIssues
from dlio_benchmark.trust.proof import Transfer, conclude, judge_transfer
from dlio_benchmark.workloads.training.figures import PassTally

_WHOLE_SHARE = 0.9  # of the counted steps' samples, read within those steps
_LEAST_SHARE = 0.5
_RATE_MARGIN = 1.1
_COMPUTE_BOUND_PERCENT = 90
_BARRIER_SHARE = 0.05
_BARRIER_RATIO = 2


def judge_passes(
    passes: Passes, log: SpanLog[tuple[Epoch, PassTally]], samples: int, cluster: Cluster, transfer: Transfer
) -> list[Notice]:
    """Set the trust and the limit, and return the warnings that go with them. A pass has that many `samples`."""
    reads, tallies = log.tallies, [tally for _, tally in log.records]
    objections = judge_transfer(passes, reads, cluster, transfer)
    if transfer.keeps_data:
        worst = min(log.records, key=lambda pair: pair[0].counted_io_fraction or 0)
        _judge_counted_steps(objections, *worst, samples, transfer.label)
    if passes.limit == "storage" and min(passes.au_percents, default=0) >= _COMPUTE_BOUND_PERCENT:
        passes.limit = "unknown"
        passes.limit_evidence = f"{passes.limit_evidence} The compute time set the pace."
    notices = _slow_barrier(tallies, transfer.label)
    if notices and passes.limit == "storage":
        passes.limit = "unknown"
    return conclude(passes, reads, cluster, transfer.label, objections) + notices


def _judge_counted_steps(objections: TrustIssues, epoch: Epoch, tally: PassTally, samples: int, label: str) -> None:
    """Samples that were read in the first step, or during a checkpoint, cost the counted steps nothing."""
    share, readable_per_second = epoch.counted_io_fraction or 0, samples / max(tally.busiest_reader_seconds, 1e-9)
    finding = f"Only {share:.0%} of the counted steps' samples in the {label} were read within those steps"
    if share < _WHOLE_SHARE and epoch.samples_per_second > _RATE_MARGIN * readable_per_second:
        rates = f"{epoch.samples_per_second:,.1f} samples/s, but the readers could give only {readable_per_second:,.1f}"
        objections.refutations.append(Notice("io_uncounted", f"{finding}. They ran at {rates}."))
    elif share < _LEAST_SHARE:
        objections.doubts.append(Notice("io_uncounted", f"{finding}, so the utilisation says little of the storage."))


def _slow_barrier(tallies: Sequence[PassTally], label: str) -> list[Notice]:
    """A rank also waits there for any other rank's batch. So only what all stalls together cannot explain counts."""
    barrier_seconds = sum(tally.barrier_seconds / tally.ranks for tally in tallies)
    share = barrier_seconds / sum(tally.seconds for tally in tallies)
    if share < _BARRIER_SHARE or barrier_seconds < _BARRIER_RATIO * sum(tally.stall_seconds for tally in tallies):
        return []
    return [Notice("slow_barrier", f"In the {label}, {share:.0%} of the time went to ranks waiting for each other.")]
