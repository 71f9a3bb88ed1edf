"""The `training` section."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Annotated

from msgspec import UNSET, Meta, UnsetType

from dlio_benchmark.results.schema.phases import (
    Count,
    HostTransfers,
    Latency,
    NotNegative,
    Phase,
    Positive,
    Record,
    Section,
    Series,
    TransferSpan,
    Trust,
)
from dlio_benchmark.waiting_cost import StallModel

WALL_SAMPLES = "training.wall_samples"

WORKLOAD_KEYS = ("dataset.format", "dataset.num_files_train", "dataset.num_samples_per_file", "reader.batch_size")


class Epoch(Record, kw_only=True):
    """One pass over the training or the evaluation data."""

    epoch: Count | None = None
    duration_seconds: Positive | None = None
    wall_seconds: Positive | None = None  # with the checkpoints
    bytes: Count | None = None
    samples_per_second: Positive
    wall_samples_per_second: Positive | None = None
    au_percent: NotNegative | None  # null with no compute time
    predicted_au_percent: NotNegative | UnsetType | None = UNSET
    stall_seconds: NotNegative | None = None
    barrier_seconds: NotNegative | None = None
    counted_io_fraction: NotNegative | None = None
    compute_seconds_per_step: NotNegative | None = None
    io_seconds_per_step: Positive | None = None
    step_seconds: Latency | None = None
    cached_fraction: NotNegative | UnsetType | None = UNSET


class Passes(Phase, kw_only=True):
    """All the passes over one split of the data."""

    hosts: Sequence[HostTransfers] | None = None
    steps: Count | None = None
    counted_steps: Count | None = None
    dropped_samples: Count | None = None
    measured_mib_per_second: NotNegative | None = None
    epochs: Annotated[list[Epoch], Meta(min_length=1)]

    @property
    def spans(self) -> Sequence[TransferSpan]:
        """Of the passes that read something."""
        return [
            TransferSpan(bytes=epoch.bytes, duration_seconds=epoch.wall_seconds or epoch.duration_seconds)
            for epoch in self.epochs
            if epoch.bytes and epoch.duration_seconds
        ]

    @property
    def au_percents(self) -> list[float]:
        """Empty unless every pass has one."""
        percents = [epoch.au_percent for epoch in self.epochs if epoch.au_percent]
        return percents if len(percents) == len(self.epochs) else []

    @property
    def stall_model(self) -> StallModel | None:
        """From the mean compute and I/O time of a step, where the tool recorded them."""
        if not all(epoch.io_seconds_per_step for epoch in self.epochs):
            return None
        return StallModel(
            fmean(epoch.compute_seconds_per_step or 0 for epoch in self.epochs),
            fmean(epoch.io_seconds_per_step or 0 for epoch in self.epochs),
        )


class TrainingSection(Section, kw_only=True):
    """The training workload."""

    model: str
    loader: str | None = None
    read_threads: Count | None = None
    verified: bool | None = None
    verification: str | None = None
    train: Passes
    evaluation: Passes | None = None

    def series(self, settings: Mapping[str, object]) -> Iterator[Series]:
        workload: dict[str, object] = {"model": self.model, **{key: settings.get(key) for key in WORKLOAD_KEYS}}
        workload["record_bytes"] = settings.get("dataset.record_length_bytes") or settings.get("dataset.record_length")
        # We record a mean and a spread, where DLIO's files may hold just a number.
        fixed_time = [settings.get("train.computation_time"), 0]
        workload["computation_time"] = settings.get("train.computation_time.parameters") or fixed_time

        # Figures of the whole epoch count every read, so reads outside the counted steps cannot make them false.
        trust = whole_trust = self.train.trust
        if trust and list(trust.reasons) == ["io_uncounted"]:
            whole_trust = Trust("unproved", trust.reasons)

        def of_epochs(name: str, unit: str, samples: list[float]) -> Series:
            own_trust = whole_trust if name == WALL_SAMPLES else trust
            return Series(name, unit, samples, self, workload, sample_name="epoch", given_trust=own_trust)

        yield of_epochs("training.samples", "samples/s", [epoch.samples_per_second for epoch in self.train.epochs])
        if rates := self._wall_rates(settings):
            yield of_epochs(WALL_SAMPLES, "samples/s", rates)
        if percents := self.train.au_percents:
            yield of_epochs("training.au", "%", percents)
        if len(spans := self.train.spans) == len(self.train.epochs):
            rates, durations = [span.gib_per_second for span in spans], [span.duration_seconds for span in spans]
            yield Series(
                "training.read", "GiB/s", rates, self, workload, durations, self.train, "epoch", given_trust=whole_trust
            )

    def trusts(self, settings: Mapping[str, object]) -> list[Trust]:
        return [passes.trust for passes in (self.train, self.evaluation) if passes and passes.trust]

    def _wall_rates(self, settings: Mapping[str, object]) -> list[float]:
        """The first release did not record them, but they follow from its figures if it took no checkpoints."""
        passes, batch = self.train, settings.get("reader.batch_size")
        rates = [epoch.wall_samples_per_second for epoch in passes.epochs if epoch.wall_samples_per_second]
        if not rates and not settings.get("workflow.checkpoint") and isinstance(batch, int) and 0 < batch < 2**63:
            samples = (passes.steps or 0) * batch * sum(host.ranks for host in passes.hosts or ())
            rates = [samples / epoch.duration_seconds for epoch in passes.epochs if samples and epoch.duration_seconds]
        return rates if len(rates) == len(passes.epochs) else []
