"""From the tallies of training passes to their figures."""

from dataclasses import dataclass
from statistics import fmean, pstdev

from dlio_benchmark.measure.histogram import Histogram
from dlio_benchmark.measure.spanlog import SpanLog
from dlio_benchmark.measure.statscounter import Tally
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.results import figures
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.schema.training import Epoch, Passes
from dlio_benchmark.units import MIB
from dlio_benchmark.waiting_cost import StallModel
from dlio_benchmark.workloads.training.schedule import Schedule


@dataclass(frozen=True)
class PassTally:
    """One pass, for any set of ranks."""

    reads: Tally  # of the whole pass, checkpoints included: the readers go on during them
    ranks: int
    # Of the counted steps, summed over the ranks:
    step_seconds: Histogram
    utilisation: float
    compute_seconds: float
    stall_seconds: float
    barrier_seconds: float
    counted_samples_read: int  # while those steps ran, whichever step used them
    # The largest of any rank:
    seconds: float  # of the counted steps
    io_seconds: float  # that the readers need for one batch
    busiest_reader_seconds: float
    # The least of any rank:
    checkpoint_seconds: float

    def __add__(self, other: "PassTally") -> "PassTally":
        return PassTally(
            self.reads + other.reads,
            self.ranks + other.ranks,
            self.step_seconds + other.step_seconds,
            self.utilisation + other.utilisation,
            self.compute_seconds + other.compute_seconds,
            self.stall_seconds + other.stall_seconds,
            self.barrier_seconds + other.barrier_seconds,
            self.counted_samples_read + other.counted_samples_read,
            max(self.seconds, other.seconds),
            max(self.io_seconds, other.io_seconds),
            max(self.busiest_reader_seconds, other.busiest_reader_seconds),
            min(self.checkpoint_seconds, other.checkpoint_seconds),
        )


def epoch_figures(number: int, tally: PassTally, schedule: Schedule, overlapped: bool) -> Epoch:
    counted_samples, all_samples = (
        tally.step_seconds.count * schedule.batch,
        schedule.steps * schedule.batch * tally.ranks,
    )
    model = StallModel(tally.compute_seconds / tally.step_seconds.count, max(tally.io_seconds, 1e-12))
    return Epoch(
        epoch=number,
        duration_seconds=tally.reads.seconds - tally.checkpoint_seconds,
        wall_seconds=tally.reads.seconds,
        bytes=tally.reads.size_bytes,
        samples_per_second=counted_samples / tally.seconds,
        wall_samples_per_second=all_samples / tally.reads.seconds,
        au_percent=100 * tally.utilisation / tally.ranks if tally.compute_seconds else None,
        predicted_au_percent=100 * (1 - model.stall_fraction(overlapped)) if tally.compute_seconds else None,
        stall_seconds=tally.stall_seconds / tally.ranks,
        barrier_seconds=max(0.0, tally.barrier_seconds / tally.ranks),
        counted_io_fraction=min(1.0, tally.counted_samples_read / counted_samples),
        compute_seconds_per_step=model.compute_seconds,
        io_seconds_per_step=model.io_seconds,
        step_seconds=figures.latency_of(tally.step_seconds),
        cached_fraction=figures.cached_fraction([tally.reads]),
    )


def passes_figures(log: SpanLog[tuple[Epoch, PassTally]], cluster: Cluster) -> Passes:
    reads, epochs = log.tallies, [epoch for epoch, _ in log.records]
    size_bytes, seconds = sum(tally.size_bytes for tally in reads), sum(tally.seconds for tally in reads)
    passes = Passes(
        epochs=epochs, measured_mib_per_second=size_bytes / MIB / seconds, hosts=figures.host_transfers(reads, cluster)
    )
    passes.count = log.count if log.is_sampled else None
    figures.add_call_figures(passes, reads)
    fractions = [figures.cached_fraction([tally]) for tally in reads]
    passes.cached_fraction = None if None in fractions else max(fraction or 0.0 for fraction in fractions)
    return passes


def dlio_metrics(prefix: str, passes: Passes, record_bytes: float, least_au: float) -> Json:
    """DLIO's keys, whose MB is MiB, and whose bandwidth is samples times their nominal size."""
    rates = [epoch.samples_per_second for epoch in passes.epochs]
    metric: Json = {
        f"{prefix}_throughput_samples_per_second": rates,
        f"{prefix}_throughput_mean_samples_per_second": fmean(rates),
        f"{prefix}_throughput_stdev_samples_per_second": pstdev(rates),
        f"{prefix}_io_mean_MB_per_second": fmean(rates) * record_bytes / MIB,
        f"{prefix}_io_stdev_MB_per_second": pstdev(rates) * record_bytes / MIB,
    }
    if percents := [epoch.au_percent for epoch in passes.epochs if epoch.au_percent]:
        metric |= {
            f"{prefix}_au_percentage": percents,
            f"{prefix}_au_mean_percentage": fmean(percents),
            f"{prefix}_au_stdev_percentage": pstdev(percents),
            f"{prefix}_au_meet_expectation": "success" if fmean(percents) >= 100 * least_au else "fail",
        }
    return metric
