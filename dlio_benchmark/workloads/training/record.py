"""Rank 0's record of a training run: the figures of each pass, their trust, and their part of the result."""

from collections import defaultdict
from collections.abc import Sequence
from operator import add
from statistics import fmean, pstdev

from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.measure.spanlog import SpanLog
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.notices import Notice
from dlio_benchmark.results import figures
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.outcome import Outcome, local_stamp
from dlio_benchmark.results.partial import TrainingOutline
from dlio_benchmark.results.schema.training import WALL_SAMPLES, Epoch, Passes, TrainingSection
from dlio_benchmark.runtime.cold import report_data_size
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.trust import symptoms
from dlio_benchmark.trust.levels import trust_table
from dlio_benchmark.trust.rules import Evidence, judge
from dlio_benchmark.units import GIB, MIB, counted, format_seconds, format_table
from dlio_benchmark.waiting_cost import StallModel
from dlio_benchmark.workloads.training.dataset.loader import Dataset
from dlio_benchmark.workloads.training.epoch import OwnSteps, PassTally
from dlio_benchmark.workloads.training.schedule import Schedule

_COMPUTE_BOUND_PERCENT = 90
_BARRIER_SHARE = 0.05
_BARRIER_RATIO = 2

_LOADER = "This loader stands in for PyTorch's and TensorFlow's: it reads and checks samples, but decodes none."

_FEW_STEPS = 10
_LEAST_SHARE_READ = 0.8
_HEADINGS = [
    "",
    "passes",
    "AU",
    "predicted",
    "samples/s",
    "by the wall",
    "MiB/s",
    "measured MiB/s",
    "p99 step",
    "dropped",
]
# What a split is called in our result, in DLIO's metrics, and in DLIO's per-rank files.
_LABELS = {"train": "train", "valid": "evaluation"}
_DLIO_PREFIXES = {"train": "train", "valid": "eval"}
_DLIO_BLOCKS = {"train": "block1", "valid": "eval"}


def _epoch_figures(number: int, tally: PassTally, schedule: Schedule, overlapped: bool) -> Epoch:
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


def _passes_figures(log: SpanLog[tuple[Epoch, PassTally]], cluster: Cluster) -> Passes:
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


def _dlio_metrics(prefix: str, passes: Passes, record_bytes: float, least_au: float) -> Json:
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


def _judge_passes(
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


class TrainingRecord:
    """`name` is always that of a split."""

    def __init__(
        self,
        context: RunContext,
        schedules: dict[str, Schedule],
        dataset: Dataset,
        tuning: Tuning,
        most_listed: int | None,
    ) -> None:
        self._context, self._schedules, self._dataset, self._tuning = context, schedules, dataset, tuning
        self._overlapped = context.settings.reader.read_threads > 0
        self._logs: dict[str, SpanLog[tuple[Epoch, PassTally]]] = defaultdict(lambda: SpanLog(most_listed))
        context.recorder.outline("training", TrainingOutline(model=context.settings.model.name))
        self._epoch_stats: Json = {}
        self._rank_output: Json = {}
        train = schedules["train"]
        self.title = (
            f"{context.settings.model.name}: {counted(train.split.files, f'{train.split.settings.format} file')} on "
            f"{counted(context.ranks, 'rank')}, {counted(train.steps, 'step')} of {train.batch:,} an epoch"
        )

    def add(self, name: str, number: int, tally: PassTally, own: OwnSteps) -> None:
        context = self._context
        epoch = _epoch_figures(number, tally, self._schedules[name], self._overlapped)
        self._logs[name].add(tally.reads, (epoch, tally))
        if name == "train":
            self._note_rates(epoch, tally)
        context.recorder.keep("training", _LABELS[name], epoch)
        utilisation = f", AU {epoch.au_percent:.1f}%" if epoch.au_percent else ""
        context.say(f"{context.activity.phase}: {epoch.samples_per_second:,.1f} samples/s{utilisation}")
        if number <= context.settings.train.epochs:  # those files list every step, so they end with the set epochs
            self._add_to_dlio_files(_DLIO_BLOCKS[name], epoch, own)

    def _note_rates(self, epoch: Epoch, tally: PassTally) -> None:
        note, reads = self._context.recorder.note_rate, tally.reads
        note("training.samples", "samples/s", epoch.samples_per_second, tally.seconds)
        note(WALL_SAMPLES, "samples/s", epoch.wall_samples_per_second or 0, reads.seconds)
        note("training.au", "%", epoch.au_percent or 0, tally.seconds)
        note("training.read", "GiB/s", reads.size_bytes / GIB / reads.seconds, reads.seconds)

    def report(self, outcome: Outcome) -> None:
        context, dataset, settings, summary = self._context, self._dataset, self._context.settings, outcome.summary
        passes = {name: self._passes(name) for name in self._logs}
        summary.training = TrainingSection(
            model=settings.model.name,
            loader=_LOADER,
            read_threads=self._tuning.threads if self._overlapped else 0,
            verified=self._verification != "none",
            verification=self._verification,
            train=passes["train"],
            evaluation=passes.get("valid"),
        )
        summary.epochs, summary.num_samples_per_file = self._logs["train"].count, settings.dataset.num_samples_per_file
        summary.num_files_train = settings.dataset.num_files_train
        summary.num_files_eval = settings.dataset.num_files_eval
        split = self._schedules["train"].split
        for name, each in passes.items():
            outcome.metric |= _dlio_metrics(_DLIO_PREFIXES[name], each, split.record_bytes, settings.metric.au)
            outcome.notices += self._notices(name, each) + self._judge(name, each)
        total_bytes = split.samples * split.record_bytes
        bytes_by_host = [round(total_bytes * len(host.ranks) / context.ranks) for host in context.cluster.hosts]
        report_data_size(outcome, context.cluster, bytes_by_host, is_stored=bool(dataset.storage))
        outcome.epoch_stats |= self._epoch_stats
        outcome.rank_output |= self._rank_output
        rows = [_HEADINGS, *(self._row(name, each) for name, each in passes.items())]
        outcome.tables.append(f"{self.title}\n{format_table(rows)}\n{_LOADER}")
        outcome.tables.append(trust_table({_LABELS[name]: each for name, each in passes.items()}, fsync=False))

    @property
    def _verification(self) -> str:
        """`content` also shows that each file holds its own bytes, which checksums cannot."""
        dataset, format = self._dataset, self._dataset.format
        if not (dataset.check and format.is_checked and (dataset.ours or format.own_checksums)):
            return "none"
        return "content" if dataset.recipe and format.holds_payload and not dataset.is_compressed else "checksums"

    def _judge(self, name: str, passes: Passes) -> list[Notice]:
        dataset, verification = self._dataset, self._verification
        passes.verified, passes.verification = verification != "none", verification
        unchecked = "" if passes.verified else "The samples' content was not checked."
        label = f"{_LABELS[name]} epochs"
        if passes.cached_fraction:
            label = f"{_LABELS[name]} epoch {max(passes.epochs, key=lambda epoch: epoch.cached_fraction or 0).epoch}"
        evidence = Evidence(label, "read", bool(dataset.storage), dataset.is_reducible, unchecked=unchecked)
        samples = self._samples_taken(self._schedules[name])
        return _judge_passes(passes, self._logs[name], samples, self._context.cluster, evidence)

    def _add_to_dlio_files(self, block: str, epoch: Epoch, own: OwnSteps) -> None:
        span = {
            "start": local_stamp(own.started_epoch_seconds),
            "end": local_stamp(own.started_epoch_seconds + own.seconds),
            "duration": f"{own.seconds:.2f}",
        }
        self._epoch_stats.setdefault(str(epoch.epoch), dict(span))[block] = span
        output = {
            "load": own.load_seconds,
            "compute": own.compute_seconds,
            "proc": list(map(add, own.load_seconds, own.compute_seconds)),
            "au": epoch.au_percent,
            "throughput": epoch.samples_per_second / self._context.ranks,
        }
        for key, value in output.items():
            self._rank_output.setdefault(str(epoch.epoch), {}).setdefault(key, {})[block] = value

    def _passes(self, name: str) -> Passes:
        schedule = self._schedules[name]
        passes = _passes_figures(self._logs[name], self._context.cluster)
        passes.steps, passes.counted_steps = schedule.steps, len(schedule.counted_steps)
        passes.dropped_samples = schedule.split.samples - self._samples_taken(schedule)
        return passes

    def _samples_taken(self, schedule: Schedule) -> int:
        return schedule.steps * schedule.batch * self._context.ranks

    def _row(self, name: str, passes: Passes) -> list[str]:
        epochs = passes.epochs
        rate = fmean(epoch.samples_per_second for epoch in epochs)
        predicted = [epoch.predicted_au_percent or 0 for epoch in epochs]
        return [
            _LABELS[name],
            f"{passes.count or len(epochs):,}",
            f"{fmean(passes.au_percents):.3g}%" if passes.au_percents else "-",
            f"{fmean(predicted):.3g}%" if all(predicted) else "-",
            f"{rate:,.6g}",
            f"{fmean(epoch.wall_samples_per_second or 0 for epoch in epochs):,.6g}",
            f"{rate * self._schedules[name].split.record_bytes / MIB:,.5g}",
            f"{passes.measured_mib_per_second:,.5g}" if self._dataset.storage else "-",
            format_seconds(max(epoch.step_seconds.p99 for epoch in epochs if epoch.step_seconds)),
            f"{passes.dropped_samples:,}",
        ]

    def _notices(self, name: str, passes: Passes) -> list[Notice]:
        schedule, label, notices = self._schedules[name], _LABELS[name], []
        if len(schedule.counted_steps) < _FEW_STEPS:
            finding = f"The {label} figures rest on only {counted(len(schedule.counted_steps), 'step')} a pass"
            if schedule.counted_steps.start < self._context.settings.output.metric.exclude_start_steps:
                finding += ", warm-up included"
            notices.append(Notice("few_steps", f"{finding}."))
        if not schedule.compute:
            notices.append(Notice("no_compute", f"With no compute time in {label}, there is no utilisation to report."))
        nominal_bytes = self._samples_taken(schedule) * schedule.split.record_bytes
        share_read = (passes.epochs[0].bytes or 0) / max(1, nominal_bytes)
        if self._dataset.storage and share_read < _LEAST_SHARE_READ:
            finding = f"Only {share_read:.1%} of the samples' nominal size was read in {label}."
            notices.append(Notice("nominal_bandwidth", finding))
        return notices + symptoms.client_cpu(f"{label} loader", passes)
