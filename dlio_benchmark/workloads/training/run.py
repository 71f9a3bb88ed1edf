"""The training benchmark: epochs of emulated compute fed by the loader, with evaluations and checkpoints."""

import sys
from dataclasses import replace
from functools import partial

from dlio_benchmark.config.schema import MAX_CHECKPOINTS, Settings
from dlio_benchmark.errors import CorruptError, InputError
from dlio_benchmark.io import buffers
from dlio_benchmark.io.streaming import tune
from dlio_benchmark.results.summary import Outcome
from dlio_benchmark.runtime.claim import Claim, refusing
from dlio_benchmark.runtime.job import Job
from dlio_benchmark.runtime.ownership.proof import NotOurs
from dlio_benchmark.workloads.checkpoint.outcome import checkpoint_outcome
from dlio_benchmark.workloads.checkpoint.placement.direct import Saver
from dlio_benchmark.workloads.checkpoint.placement.tier import Tiers
from dlio_benchmark.workloads.checkpoint.plan import checkpoint_name, make_plan
from dlio_benchmark.workloads.training.dataset import manifest
from dlio_benchmark.workloads.training.dataset.formats import load_format
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.loader import Dataset, Share
from dlio_benchmark.workloads.training.epoch import Schedule, run_pass
from dlio_benchmark.workloads.training.generate import Datagen
from dlio_benchmark.workloads.training.record import TrainingRecord
from dlio_benchmark.workloads.training.stored_files import StoredSplit, claim_dataset, refresh_folders

_MOST_AUTOMATIC_THREADS = 8
_SWITCH_SECONDS = 0.0005  # how long a reader may keep the interpreter from a step that has ended


def schedules_of(settings: Settings, ranks: int) -> dict[str, Schedule]:
    names = ("train", "valid") if settings.workflow.evaluation else ("train",)
    return {name: Schedule.of(settings, name, ranks) for name in names}


def _checkpoint_names(settings: Settings, steps: int) -> dict[tuple[int, int], str]:
    """By the epoch and step after which each is taken. DLIO names an epoch's checkpoint for the step to come."""
    options, epochs = settings.checkpoint, settings.train.epochs
    if every := options.steps_between_checkpoints:
        if steps // every * epochs > MAX_CHECKPOINTS:
            raise InputError(
                f"that makes over {MAX_CHECKPOINTS:,} checkpoints. Raise checkpoint.steps_between_checkpoints."
            )
        return {
            (epoch, step): checkpoint_name(step, epoch)
            for epoch in range(1, epochs + 1)
            for step in range(every, steps + 1, every)
        }
    chosen = range(options.checkpoint_after_epoch, epochs + 1, options.epochs_between_checkpoints)
    return {(epoch, steps): checkpoint_name(steps + 1, epoch) for epoch in chosen}


class Training:
    def __init__(self, job: Job, generator: Datagen | None) -> None:
        settings, reader = job.settings, job.settings.reader
        self._job, self._schedules = job, schedules_of(settings, job.group.size)
        self._format = job.group.run(lambda: load_format(settings.dataset, writing=False))
        self._storage = storage = job.open_storage(settings.dataset.data_folder, reader.odirect)
        self._synthetic = "synthetic" in (settings.dataset.format, reader.data_loader) or not storage.traits.keeps_data
        # As in DLIO, one thread means that the number is chosen here.
        automatic = min(
            max(int(job.cluster.own_cpus(job.group.rank)), storage.traits.least_threads), _MOST_AUTOMATIC_THREADS
        )
        threads = automatic if reader.read_threads == 1 else max(1, reader.read_threads)
        streaming = replace(
            settings.streaming, threads=threads, chunk_size=reader.transfer_size or settings.streaming.chunk_size
        )
        if generator:
            storage.adapt(generator.claim.abilities)
        self._found = None if generator else self._find_data()
        self._tuning = tune(streaming, storage.traits, 1)
        job.require_buffer_memory(self._tuning)
        if self._tuning.threads < threads:
            job.warn(
                "threads_reduced", f"The memory limit holds buffers for only {self._tuning.threads} reader threads."
            )
        self._names = (
            _checkpoint_names(settings, self._schedules["train"].steps) if settings.workflow.checkpoint else {}
        )
        self._saver = self._prepare_checkpoints() if self._names else None
        if settings.workflow.checkpoint and not self._names:
            job.warn("ignored_key", "workflow.checkpoint has no effect: the run ends before the first one is due.")
        removes = not settings.dataset.keep_files and not self._synthetic
        self._claim: Claim | None = None
        if removes:
            splits = [schedule.split for schedule in self._schedules.values()]
            self._claim = generator.claim if generator else claim_dataset(job, storage, splits)

    def run(self) -> Outcome:
        job, settings, train = self._job, self._job.settings, self._schedules["train"]
        found = self._found or self._find_data()
        chunks = buffers.allocate(self._tuning.threads, self._tuning.chunk_bytes)
        record = TrainingRecord(job, self._schedules, found["train"][1], self._tuning)
        sys.setswitchinterval(_SWITCH_SECONDS)
        job.say(f"{record.title}, from {self._storage.locate()}\nmemory: {self._tuning} a rank")
        if self._saver:
            self._saver.clear_earlier()
        evaluated = range(
            settings.evaluation.eval_after_epoch, settings.train.epochs + 1, settings.evaluation.epochs_between_evals
        )
        for epoch in range(1, settings.train.epochs + 1):
            job.flush_caches()
            for name, schedule in self._schedules.items():
                if schedule is train or epoch in evaluated:
                    split, dataset = found[name]
                    label = f"{'epoch' if schedule is train else 'evaluation in epoch'} {epoch}"
                    after_step = partial(self._checkpoint, epoch if schedule is train else 0)
                    share = self._share(split, schedule, epoch)
                    record.add(name, epoch, *run_pass(job, label, schedule, dataset, share, chunks, after_step))
        if self._saver:
            self._saver.finish()
        if self._claim:
            self._remove_data(self._claim, found)
        return self._outcome(record) if job.group.is_root else Outcome()

    def _find_data(self) -> dict[str, tuple[Split, Dataset]]:
        """Rank 0 looks at one file of each split, whatever their number."""
        job, check = self._job, self._job.settings.streaming.verify != "none"
        if self._synthetic:
            return {
                name: (schedule.split, Dataset(None, self._format, False, False))
                for name, schedule in self._schedules.items()
            }
        job.group.activity.enter("the checks before the run")
        with refusing():
            stored = job.group.from_root(
                lambda: {name: self._look_at(schedule.split) for name, schedule in self._schedules.items()}
            )
            for split, generated in stored.values():
                job.note_payload(generated.recipe if generated else job.recipe)
                if job.cluster.leads_host(job.group.rank):
                    job.group.run(partial(refresh_folders, self._storage, split, job.group.activity))
                job.group.run(partial(self._storage.try_reading, split.key(0)))
        job.group.barrier()
        return {
            name: (split, Dataset(self._storage, self._format, check, bool(generated)))
            for name, (split, generated) in stored.items()
        }

    def _look_at(self, wanted: Split) -> tuple[Split, manifest.DatasetManifest | None]:
        storage = self._storage
        if not (split := wanted.as_stored(storage)):
            message = "there is no such dataset. Generate it first, or correct the dataset's folder, format and counts."
            raise InputError(message, storage.locate(wanted.key(0)))
        generated = manifest.load(storage, split)
        if generated and max(1, generated.subfolders) != split.folders:  # it speaks of other files
            return split, None
        if generated:
            if not generated.complete:
                raise CorruptError(
                    "its generation did not finish. Run that again; it resumes.", storage.locate(split.name)
                )
            if not manifest.describes(generated, storage, split):
                remedy = f"If another dataset was put here, remove {storage.locate(split.manifest_key)}."
                raise CorruptError(
                    f"the file is damaged, or is not the one that was generated. {remedy}", storage.locate(split.key(0))
                )
            own, made = manifest.content_of(split), generated.content
            # A row group's size is read from the files, and DLIO's workloads give it only for generation.
            if changes := [
                key for key in own if own[key] != made.get(key) and key not in ("row_group_size", "compression")
            ]:
                details = "; ".join(f"{key} was {made.get(key)!s:.60}" for key in changes)
                raise InputError(
                    f"it was generated otherwise ({details}). Give the same settings.", storage.locate(split.name)
                )
        return split, generated

    def _share(self, split: Split, schedule: Schedule, epoch: int) -> Share:
        job, train, reader = self._job, self._job.settings.train, self._job.settings.reader
        seeds = {
            "off": None,
            "seed": f"{train.seed}/{epoch if train.seed_change_epoch else 1}",
            "random": f"{job.run_id}/{epoch}",
        }
        # Where each file holds one sample, shuffling the samples is shuffling the files.
        file_seed = seeds[reader.file_shuffle] or (
            seeds[reader.sample_shuffle] if split.settings.num_samples_per_file == 1 else None
        )
        count = schedule.steps * schedule.batch
        return Share(
            split, range(job.group.rank * count, (job.group.rank + 1) * count), file_seed, seeds[reader.sample_shuffle]
        )

    def _prepare_checkpoints(self) -> Saver:
        job = self._job
        plan, notices = make_plan(job.settings, job.group.size)
        job.notices += notices
        return Tiers(job, plan, writes=True).new_saver(list(self._names.values()))

    def _checkpoint(self, epoch: int, step: int) -> bool:
        if self._saver and (epoch, step) in self._names:
            self._saver.save()
            return True
        return False

    def _remove_data(self, claim: Claim, found: dict[str, tuple[Split, Dataset]]) -> None:
        """The files are examined only now: a look at each before the run would have warmed the caches."""
        job = self._job

        def objection(stored: StoredSplit) -> str:
            try:
                stored.examine()
            except NotOurs as error:
                return f"cannot show that it wrote {error.file}"
            return ""

        for split, dataset in found.values():
            stored = StoredSplit(job, self._storage, claim, split)
            job.group.activity.enter("the checks before removing the dataset")
            own = job.group.run(partial(objection, stored)) if dataset.ours else "did not generate it"
            if reason := job.group.combine(own, max):
                job.warn("foreign_files", f"The dataset was left in place, as the benchmark {reason}.")
            else:
                stored.remove_drafts()
                stored.remove()

    def _outcome(self, record: TrainingRecord) -> Outcome:
        outcome = record.outcome()
        if saver := self._saver:
            outcome += checkpoint_outcome(
                self._job, saver.plan, {"save": saver.record.figures()}, saver.folder.stamp(0)
            )
            for (epoch, _), (key, stats) in zip(self._names, saver.record.epoch_stats.items(), strict=True):
                outcome.epoch_stats[str(epoch)][key] = stats
        return outcome
