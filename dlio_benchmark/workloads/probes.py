"""One or more bandwidth and metadata probes, run into one result."""

from dlio_benchmark.config.schema import BandwidthSettings, MetadataSettings, Settings
from dlio_benchmark.results.summary import Outcome
from dlio_benchmark.runtime.job import Job, Workload
from dlio_benchmark.workloads.bandwidth.run import Bandwidth, make_pattern
from dlio_benchmark.workloads.metadata.run import Metadata, make_shape


def check_probes(settings: Settings, probes: list[BandwidthSettings | MetadataSettings], ranks: int) -> None:
    for probe in probes:
        if isinstance(probe, BandwidthSettings):
            make_pattern(probe, ranks, settings.run.scale)
        else:
            make_shape(probe, ranks, settings.run.scale)


class Probes:
    def __init__(self, job: Job, probes: list[BandwidthSettings | MetadataSettings]) -> None:
        self._probes: list[Workload] = [
            Bandwidth(job, probe) if isinstance(probe, BandwidthSettings) else Metadata(job, probe) for probe in probes
        ]
        run, ranks = job.settings.run, job.group.size
        if run.scale != 1:
            job.warn("scaled", f"Block sizes and item counts were scaled to {run.scale:.6g}.")
        if run.training_ranks and 4 * ranks < run.training_ranks:
            job.warn("few_ranks", f"{ranks} ranks may not load the storage as a job of {run.training_ranks} will.")

    def run(self) -> Outcome:
        outcome = sum((probe.run() for probe in self._probes), Outcome())
        by_name = outcome.sections
        outcome.sections = (
            {"acceptance": by_name} if len(by_name) > 1 else {found["kind"]: found for found in by_name.values()}
        )
        outcome.notices = list(
            {notice.code if notice.code == "small_data" else notice: notice for notice in outcome.notices}.values()
        )
        return outcome
