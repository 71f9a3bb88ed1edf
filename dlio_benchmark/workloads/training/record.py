"""Rank 0's record of a training run's passes, and its part of the result."""

from operator import add
from statistics import fmean
from typing import Any

from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.notices import Notice
from dlio_benchmark.results import symptoms
from dlio_benchmark.results.summary import Outcome, local_stamp
from dlio_benchmark.runtime.eviction import at_risk, small_data
from dlio_benchmark.runtime.job import Job
from dlio_benchmark.units import GIB, MIB, counted, format_seconds, format_table
from dlio_benchmark.workloads.training import figures as training
from dlio_benchmark.workloads.training.dataset.loader import Dataset
from dlio_benchmark.workloads.training.epoch import OwnSteps, Schedule
from dlio_benchmark.workloads.training.figures import PassTally

LOADER = "This loader stands in for PyTorch's and TensorFlow's: it reads and checks samples, but decodes none."

_FEW_STEPS = 10
_LEAST_SHARE_READ = 0.8
_PREFIXES = {"train": "train", "valid": "eval"}
_SECTIONS = {"train": "train", "valid": "evaluation"}


class TrainingRecord:
    def __init__(self, job: Job, schedules: dict[str, Schedule], dataset: Dataset, tuning: Tuning) -> None:
        self._job, self._schedules, self._dataset, self._tuning = job, schedules, dataset, tuning
        self._overlapped = job.settings.reader.read_threads > 0
        self._tallies: dict[str, list[PassTally]] = {name: [] for name in schedules}
        self._passes: dict[str, list[dict[str, Any]]] = {name: [] for name in schedules}
        self._outcome = Outcome()
        train = schedules["train"]
        self.title = (
            f"{job.settings.model.name}: {counted(train.split.files, f'{train.split.settings.format} file')} on "
            f"{counted(job.group.size, 'rank')}, {counted(train.steps, 'step')} of {train.batch:,} an epoch"
        )

    def add(self, name: str, epoch: int, tally: PassTally, own: OwnSteps) -> None:
        job, schedule = self._job, self._schedules[name]
        if not job.group.is_root:
            return
        found = {"epoch": epoch, **training.pass_figures(tally, schedule.batch, self._overlapped)}
        self._tallies[name].append(tally)
        self._passes[name].append(found)
        job.keep("training", _SECTIONS[name], found)
        utilisation = f", AU {found['au_percent']:.1f}%" if found["au_percent"] else ""
        job.say(f"{job.group.activity.phase}: {found['samples_per_second']:,.1f} samples/s{utilisation}")

        block = "block1" if name == "train" else "eval"
        ends = {"end": local_stamp(own.started_epoch_seconds + own.seconds), "duration": f"{own.seconds:.2f}"}
        span = {"start": local_stamp(own.started_epoch_seconds), **ends}
        self._outcome.epoch_stats.setdefault(str(epoch), dict(span))[block] = span
        steps = {"load": own.load, "compute": own.compute, "proc": list(map(add, own.load, own.compute))}
        rates = {"au": found["au_percent"], "throughput": found["samples_per_second"] / job.group.size}
        for key, value in (steps | rates).items():
            self._outcome.rank_output.setdefault(str(epoch), {}).setdefault(key, {})[block] = value

    def outcome(self) -> Outcome:
        job, outcome, dataset, settings = self._job, self._outcome, self._dataset, self._job.settings
        split = self._schedules["train"].split
        verified = (
            dataset.check and settings.dataset.format != "csv" and (dataset.ours or dataset.format.TRAITS.own_checksums)
        )
        section: dict[str, Any] = {
            "model": settings.model.name,
            "loader": LOADER,
            "read_threads": self._tuning.threads if self._overlapped else 0,
            "verified": verified,
        }
        rows = [["", "passes", "AU", "predicted", "samples/s", "MiB/s", "measured MiB/s", "p99 step", "dropped"]]
        for name, passes in self._passes.items():
            if passes:
                outcome.metric |= training.dlio_metrics(_PREFIXES[name], passes, split.record_bytes, settings.metric.au)
                section[_SECTIONS[name]] = self._section(name)
                rows.append(self._row(name, section[_SECTIONS[name]]))
                outcome.notices += self._notices(name, section[_SECTIONS[name]])
        stored = [
            round(split.samples * split.record_bytes * len(host.ranks) / job.group.size) for host in job.cluster.hosts
        ]
        if dataset.storage is None:
            outcome.notices.append(Notice("discard", "No file was read: these figures are the client's own ceiling."))
        else:
            outcome.notices += small_data(job.cluster, stored)
            outcome.notices += [] if verified else [Notice("unverified", "The samples' content was not checked.")]
        outcome.sections = {
            "training": section,
            "epochs": settings.train.epochs,
            "num_files_train": settings.dataset.num_files_train,
            "num_files_eval": settings.dataset.num_files_eval,
            "num_samples_per_file": settings.dataset.num_samples_per_file,
            "data_size_per_host_GB": fmean(stored) / GIB,
            "potential_caching": list(map(int, at_risk(job.cluster, stored))),
        }
        outcome.tables.append(f"{self.title}\n{format_table(rows)}\n{LOADER}")
        return outcome

    def _section(self, name: str) -> dict[str, Any]:
        schedule = self._schedules[name]
        return {
            "steps": schedule.steps,
            "counted_steps": len(schedule.counted_steps),
            "dropped_samples": schedule.split.samples - schedule.steps * schedule.batch * self._job.group.size,
            "epochs": self._passes[name],
            **training.read_figures(self._tallies[name], self._job.cluster),
        }

    def _row(self, name: str, found: dict[str, Any]) -> list[str]:
        passes = found["epochs"]
        rate = fmean(each["samples_per_second"] for each in passes)
        percents = (
            f"{fmean(each[key] for each in passes):.3g}%" if all(each[key] for each in passes) else "-"
            for key in ("au_percent", "predicted_au_percent")
        )
        return [
            _SECTIONS[name],
            str(len(passes)),
            *percents,
            f"{rate:,.6g}",
            f"{rate * self._schedules[name].split.record_bytes / MIB:,.5g}",
            f"{found['measured_mib_per_second']:,.5g}" if self._dataset.storage else "-",
            format_seconds(max(each["step_seconds"]["p99"] for each in passes)),
            f"{found['dropped_samples']:,}",
        ]

    def _notices(self, name: str, found: dict[str, Any]) -> list[Notice]:
        schedule, label, notices = self._schedules[name], _SECTIONS[name], []
        if found["counted_steps"] < _FEW_STEPS:
            warm_up = (
                ", warm-up included"
                if schedule.counted_steps.start < self._job.settings.output.metric.exclude_start_steps
                else ""
            )
            notices.append(
                Notice(
                    "few_steps",
                    f"The {label} figures rest on only {counted(found['counted_steps'], 'step')} a pass{warm_up}.",
                )
            )
        if not schedule.compute:
            notices.append(Notice("no_compute", f"With no compute time in {label}, there is no utilisation to report."))
        nominal_bytes = schedule.steps * schedule.batch * self._job.group.size * schedule.split.record_bytes
        if self._dataset.storage and (share := found["epochs"][0]["bytes"] / max(1, nominal_bytes)) < _LEAST_SHARE_READ:
            notices.append(
                Notice("nominal_bandwidth", f"Only {share:.1%} of the samples' nominal size was read in {label}.")
            )
        by_finding: dict[str, list[Notice]] = {}
        for each in found["epochs"]:
            for notice in symptoms.cached(f"{label} epoch {each['epoch']}", each["cached_fraction"]):
                by_finding.setdefault(notice.code, []).append(notice)
        notices += [notice for same in by_finding.values() for notice in same[:3]]
        return notices + symptoms.client_cpu(f"{label} loader", found["hosts"])
