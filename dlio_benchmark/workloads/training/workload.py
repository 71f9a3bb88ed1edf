"""The training benchmark: epochs of emulated compute fed by the loader, with evaluations and checkpoints.

The code for checkpoints is imported only by a run that takes them, and that of the record only by rank 0.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from dlio_benchmark.config.schema import Settings
from dlio_benchmark.io import buffers
from dlio_benchmark.io.streaming import Tuning, tune
from dlio_benchmark.ownership.claim import Claim
from dlio_benchmark.results.outcome import Outcome
from dlio_benchmark.runtime.cold import flush_caches
from dlio_benchmark.runtime.context import RunContext, require_buffer_memory
from dlio_benchmark.runtime.timing import observer_of
from dlio_benchmark.workloads.base import Workload
from dlio_benchmark.workloads.training.dataset.formats import load_format
from dlio_benchmark.workloads.training.dataset.loader import Dataset
from dlio_benchmark.workloads.training.epoch import Pass
from dlio_benchmark.workloads.training.generate import Generation, refuse_scale
from dlio_benchmark.workloads.training.schedule import schedules_of, share_of
from dlio_benchmark.workloads.training.stored_files import SCOPE, FoundSplit, claim_dataset, find_data, remove_if_ours

if TYPE_CHECKING:
    from dlio_benchmark.workloads.training.checkpoints import TrainingCheckpoints

_MOST_AUTOMATIC_THREADS = 8
_SWITCH_SECONDS = 0.0005  # how long a reader may keep the interpreter from a step that has ended


class Training(Workload):
    def check(self, ranks: int) -> None:
        schedules_of(self.settings, ranks)
        refuse_scale(self.settings)
        if self.settings.workflow.checkpoint:
            from dlio_benchmark.workloads.checkpoint.engines import require_engine

            require_engine(self.settings.run.engine)

    def rate_names(self) -> list[str]:
        names = [f"training.{name}" for name in ("samples", "wall_samples", "au", "read")]
        if self.settings.workflow.checkpoint:
            names += ["checkpoint.write", "checkpoint.effective"]
        return names

    def for_fewer_ranks(self, ranks: int) -> Settings:
        settings = self.settings
        if settings.workflow.checkpoint:
            from dlio_benchmark.workloads.checkpoint.plan import as_subset

            settings = as_subset(settings, ranks)
        steps = schedules_of(settings, ranks)["train"].steps
        return replace(settings, train=replace(settings.train, total_training_steps=steps))

    def prepare(self, context: RunContext) -> None:
        settings = self.settings
        self._context, self._schedules = context, schedules_of(settings, context.ranks)
        self._generation = Generation(self.request) if settings.workflow.generate_data else None
        if self._generation:
            self._generation.prepare(context)
        self._format = context.run(lambda: load_format(settings.dataset, writing=False))
        self._storage = context.open_storage(settings.dataset.data_folder, settings.reader.odirect or None)
        is_synthetic = not settings.dataset.format_entry.holds_samples or settings.reader.data_loader == "synthetic"
        self._reads_files = self._storage.traits.keeps_data and not is_synthetic
        if self._generation:
            self._storage.adapt(self._generation.claim.abilities)
        self._removal_claim = self._claim_dataset()
        self._found = None if self._generation else self._find_data()
        self._tuning = self._tune()
        self._epochs = context.iterations(settings.train.epochs)
        self._checkpoints = self._prepare_checkpoints() if settings.workflow.checkpoint else None

    def run(self) -> None:
        context, settings = self._context, self.settings
        if self._generation:
            self._generation.run()
            if not self._removal_claim:
                self._generation.claim.keep_for_reading()
        found = self._found or self._find_data()
        self._buffers = buffers.allocate(self._tuning.threads, self._tuning.chunk_bytes)
        if context.is_root:
            self._start_record(found["train"].dataset)
        self._observer = observer_of(context, self._storage, writes=False)
        sys.setswitchinterval(_SWITCH_SECONDS)
        if self._checkpoints:
            self._checkpoints.start()
        for epoch in (number + 1 for number in self._epochs):
            flush_caches(context)
            self._run_pass("train", epoch, found["train"])
            if "valid" in found and settings.evaluation.is_due(epoch):
                self._run_pass("valid", epoch, found["valid"])
        if self._checkpoints:
            self._checkpoints.finish()
        if self._removal_claim:
            for split, dataset in found.values():
                remove_if_ours(context, self._storage, self._removal_claim, split, has_manifest=dataset.ours)

    def report(self, outcome: Outcome) -> None:
        if self._generation:
            self._generation.report(outcome)
        self._record.report(outcome)
        if self._checkpoints:
            self._checkpoints.report(outcome)

    def _start_record(self, dataset: Dataset) -> None:
        from dlio_benchmark.workloads.training.record import TrainingRecord

        self._record = TrainingRecord(self._context, self._schedules, dataset, self._tuning, self._epochs.most_listed)
        self._context.say(f"{self._record.title}, from {self._storage.locate()}\nmemory: {self._tuning} a rank")

    def _find_data(self) -> dict[str, FoundSplit]:
        splits = {name: schedule.split for name, schedule in self._schedules.items()}
        if self._reads_files:
            return find_data(self._context, self._storage, self._format, splits)
        return {name: FoundSplit(split, Dataset(None, self._format, False, False)) for name, split in splits.items()}

    def _tune(self) -> Tuning:
        context, reader, traits = self._context, self.settings.reader, self._storage.traits
        if reader.read_threads == 1:  # as in DLIO, that leaves the choice to the benchmark
            cpus = int(context.place.cpus)
            threads = min(max(cpus, traits.least_threads), _MOST_AUTOMATIC_THREADS)
        else:
            threads = max(1, reader.read_threads)
        chunk_bytes = reader.transfer_size or self.settings.streaming.chunk_size
        tuning = tune(replace(self.settings.streaming, threads=threads, chunk_size=chunk_bytes), traits, 1)
        require_buffer_memory(context, tuning)
        if tuning.threads < threads:
            context.warn("threads_reduced", f"The memory limit holds buffers for only {tuning.threads} reader threads.")
        return tuning

    def _prepare_checkpoints(self) -> TrainingCheckpoints | None:
        from dlio_benchmark.workloads.training import checkpoints

        steps, is_open_ended = self._schedules["train"].steps, self._epochs.is_open_ended
        if names := checkpoints.checkpoint_names(self.settings, steps, is_open_ended):
            return checkpoints.TrainingCheckpoints(self._context, names)
        self._context.warn(
            "ignored_key", "workflow.checkpoint has no effect: the run ends before the first one is due."
        )
        return None

    def _claim_dataset(self) -> Claim | None:
        """Returns the claim under which the dataset is removed at the end, if it is."""
        context, removes = self._context, self._reads_files and not self.settings.dataset.keep_files
        if self._generation:
            return self._generation.claim if removes else None
        if removes:
            return claim_dataset(context, self._storage, [schedule.split for schedule in self._schedules.values()])
        if self._reads_files:
            context.claim_for_reading(self._storage, SCOPE)
        return None

    def _run_pass(self, name: str, epoch: int, found: FoundSplit) -> None:
        context, schedule = self._context, self._schedules[name]
        label = f"epoch {epoch}" if name == "train" else f"evaluation in epoch {epoch}"
        share = share_of(context, found.split, schedule, epoch)
        one_pass = Pass(context, label, schedule, found.dataset, share, self._buffers, self._observer)
        checkpoints = self._checkpoints if name == "train" else None
        tally = one_pass.run(partial(checkpoints.save_if_due, epoch) if checkpoints else None)
        if context.is_root:
            self._record.add(name, epoch, tally, one_pass.own_steps)
