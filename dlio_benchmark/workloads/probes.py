"""One or more bandwidth and metadata probes, run into one result."""

from dlio_benchmark.config.schema import BandwidthSettings, MetadataSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.outcome import Outcome
from dlio_benchmark.results.schema.probes import BandwidthSection
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.bandwidth.pattern import NeedsRandomWrites, make_pattern
from dlio_benchmark.workloads.bandwidth.run import BandwidthProbe
from dlio_benchmark.workloads.base import Workload
from dlio_benchmark.workloads.metadata.run import MetadataProbe
from dlio_benchmark.workloads.metadata.tree import make_shape, operations_on


class Probes(Workload):
    def check(self, ranks: int) -> None:
        for options in self.request.probes:
            if isinstance(options, BandwidthSettings):
                make_pattern(options, ranks, self.settings.run.scale)
            else:
                make_shape(options, ranks, self.settings.run.scale)
                if self.settings.run.duration and options.create != options.remove:
                    raise InputError(
                        "a soak must remove what it creates. Turn on both metadata.create and metadata.remove."
                    )

    def rate_names(self) -> list[str]:
        return [f"{options.name}.{name}" for options in self.request.probes for name in _operations(options)]

    def prepare(self, context: RunContext) -> None:
        self._probes: list[BandwidthProbe | MetadataProbe] = []
        for options in self.request.probes:
            self._add_probe(context, options)
        scale, training_ranks = self.settings.run.scale, self.settings.run.training_ranks
        if scale != 1:
            context.warn("scaled", f"Block sizes and item counts were scaled to {scale:.6g}.")
        if training_ranks and 4 * context.ranks < training_ranks:
            finding = f"{context.ranks} ranks may not load the storage as a job of {training_ranks} will."
            context.warn("few_ranks", finding)

    def _add_probe(self, context: RunContext, options: BandwidthSettings | MetadataSettings) -> None:
        share = 1 / len(self.request.probes)
        probe = (
            BandwidthProbe(context, options, share)
            if isinstance(options, BandwidthSettings)
            else MetadataProbe(context, options, share)
        )
        try:
            probe.prepare()
        except NeedsRandomWrites:
            if options.name != "random_writes" or share == 1:
                raise
            context.warn("probe_left_out", "random_writes was left out of the suite, as this storage cannot take it.")
        else:
            self._probes.append(probe)

    def run(self) -> None:
        for probe in self._probes:
            probe.run()

    def report(self, outcome: Outcome) -> None:
        if (storage := outcome.summary.environment.storage) and "write_behind" in storage:
            storage["write_behind"] = False  # a probe's timed writes leave write-back to the kernel, as IOR's do
        sections = [probe.report(outcome) for probe in self._probes]
        if len(sections) > 1:
            outcome.summary.acceptance = {section.name: section for section in sections}
        elif isinstance(sections[0], BandwidthSection):
            outcome.summary.bandwidth = sections[0]
        else:
            outcome.summary.metadata = sections[0]
        small_data = [notice for notice in outcome.notices if notice.code == "small_data"]
        for repeat in small_data[:-1]:  # once is enough for the whole suite
            outcome.notices.remove(repeat)


def _operations(options: BandwidthSettings | MetadataSettings) -> list[str]:
    if isinstance(options, BandwidthSettings):
        return [name for name, is_on in (("write", options.write), ("read", options.read)) if is_on]
    kinds = [kind for kind, is_on in (("directory", options.directories), ("file", options.files)) if is_on]
    return [f"{kind}_{operation}" for kind in kinds for operation in operations_on(options, kind)]
