"""Generating a dataset, over all ranks and threads. A file appears whole or not at all, so a rerun resumes."""

import math
from dataclasses import replace

from dlio_benchmark.config.schema import Settings
from dlio_benchmark.errors import InputError, StorageError, refusing
from dlio_benchmark.io import buffers
from dlio_benchmark.io.payload import BLOCK_BYTES, Payload, Recipe
from dlio_benchmark.io.streaming import tune
from dlio_benchmark.io.thread_pool import ThreadPool
from dlio_benchmark.measure.statscounter import Stopwatch, TimedStep
from dlio_benchmark.ownership.proof import Usage
from dlio_benchmark.results.outcome import Outcome
from dlio_benchmark.runtime.context import RunContext, require_buffer_memory
from dlio_benchmark.runtime.timing import time_span
from dlio_benchmark.units import counted, format_rate, format_seconds, format_size
from dlio_benchmark.workloads.base import Workload
from dlio_benchmark.workloads.training.dataset.files import DatasetFiles, DatasetManifest, content_of
from dlio_benchmark.workloads.training.dataset.formats import load_format, write_stored_file
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Sink
from dlio_benchmark.workloads.training.stored_files import REMEDY, claim_dataset, find_earlier


def _splits_of(settings: Settings) -> list[Split]:
    return [split for name in ("train", "valid") if (split := Split.of(name, settings.dataset)).files]


def refuse_scale(settings: Settings) -> None:
    if settings.run.scale != 1 and not settings.workflow.checkpoint:
        raise InputError("run.scale does not apply to datasets. Lower dataset.num_files_train instead.")


class Generation(Workload):
    def check(self, ranks: int) -> None:
        refuse_scale(self.settings)

    def prepare(self, context: RunContext) -> None:
        settings = self.settings
        self._context, self._splits = context, _splits_of(settings)
        self._format = context.run(lambda: load_format(settings.dataset, writing=True))
        self._storage = storage = context.open_storage(settings.dataset.data_folder, is_measured=False)
        self.claim = claim_dataset(context, storage, self._splits)
        threads = settings.reader.write_threads if settings.reader.write_threads > 1 else settings.streaming.threads
        largest_bytes = (
            2 * round(self._splits[0].record_bytes) * settings.dataset.num_samples_per_file if self._splits else 0
        )
        self._tuning = tune(
            replace(settings.streaming, threads=threads),
            storage.traits,
            context.place.cpus,
            largest_bytes,
        )
        require_buffer_memory(context, self._tuning)
        if self._tuning.chunk_bytes % BLOCK_BYTES:
            raise InputError(f"streaming.chunk_size must be a multiple of {BLOCK_BYTES} to generate data. Change it.")
        self._earlier = self.claim.read_once(
            lambda: [find_earlier(storage, split, context.activity) for split in self._splits]
        )
        # Node-local copies must all come from one seed, so a host resumes only what rank 0 does.
        self._recipes = {split.name: context.recipe for split in self._splits}
        for split, old in zip(self._splits, self._earlier, strict=True):
            if old and self._is_alike(split, old.generated):
                self._recipes[split.name] = old.generated.recipe
        self._recipes = context.group.broadcast(self._recipes)
        block_bytes = self.claim.read_once(lambda: storage.free_space().block_bytes)
        for split, old in zip(self._splits, self._earlier, strict=True):
            with refusing():
                self._reserve(split, old, self.claim.check([old] if old else [], REMEDY), block_bytes)

    def run(self) -> None:
        """Every old split goes before a new one is written, as the check of the free space assumed."""
        pairs = list(zip(self._splits, self._earlier, strict=True))
        resumed = [old if self._can_resume(split, old) else None for split, old in pairs]
        self._context.activity.enter("removing the dataset")
        self.claim.remove([old for old in self._earlier if old and old not in resumed], durable=True)
        self.claim.remove_drafts([old for old in resumed if old])
        self.claim.as_folder_owner(lambda: self._storage.make_folder("valid"))  # DLIO lists it, even if it is empty
        self._lines = [self._generate(split, old) for split, old in zip(self._splits, resumed, strict=True)]

    def report(self, outcome: Outcome) -> None:
        outcome.tables += self._lines

    def _reserve(self, split: Split, old: DatasetFiles | None, found: Usage, block_bytes: int) -> None:
        """`found` is this rank's share of the old files. Each is either kept or removed, so it counts either way."""
        own_files = len(range(split.files)[self.claim.share])
        file_bytes = math.ceil(split.record_bytes * split.settings.num_samples_per_file)
        file_bytes = buffers.round_up(file_bytes if split.settings.format_entry.holds_samples else 1, block_bytes)
        if self._can_resume(split, old):
            old_bytes = min(own_files, found.files // len(split.suffixes)) * file_bytes
        else:
            old_bytes = found.files * buffers.round_up(found.size_bytes // max(1, found.files), block_bytes)
        needed = Usage(own_files * len(split.suffixes), own_files * file_bytes)
        self.claim.reserve("dataset", needed, Usage(found.files, old_bytes), "lower dataset.num_files_train")

    def _can_resume(self, split: Split, earlier: DatasetFiles | None) -> bool:
        old = earlier and earlier.generated
        return bool(old and old.recipe == self._recipes[split.name] and self._is_alike(split, old))

    def _is_alike(self, split: Split, old: DatasetManifest) -> bool:
        same_payload = replace(old.recipe, seed=self._context.run_id) == self._context.recipe
        same_files = old.content == content_of(split) and max(1, old.subfolders) == split.folders
        return same_payload and same_files and (old.complete or old.whole_files)

    def _generate(self, split: Split, earlier: DatasetFiles | None) -> str:
        """Returns a line for the user. A set that is resumed keeps the seed in its `earlier` manifest."""
        context, storage = self._context, self._storage
        recipe = self._recipes[split.name]
        record = earlier.generated if earlier else DatasetManifest(content_of(split), split.subfolders, recipe)
        new = DatasetFiles(split, replace(record, whole_files=storage.traits.whole_files))
        context.say(
            f"generating {counted(split.files, f'{split.settings.format} file')} in {storage.locate(split.name)}"
        )
        self.claim.announce(new, True, map(split.folder, range(split.folders)))
        self.claim.refresh(map(split.folder, range(split.folders)))
        step, pool = self._writing(split, record.recipe, resuming=bool(earlier))
        _, tally = time_span(
            context, f"generating {split.name}", split.stored_files, 1, step, show="{:,.0f} files".format
        )
        pool.close()
        self.claim.commit(new, durable=True)
        files, size_bytes = tally.totals["files"], tally.totals["bytes"]
        kept = f"; {tally.totals['kept']:,} were already there" if tally.totals["kept"] else ""
        rate = (
            f"{format_size(size_bytes)} in {format_seconds(tally.seconds)} ({format_rate(size_bytes / tally.seconds)})"
        )
        return f"{split.name}: generated {counted(files, 'file')}, {rate}{kept}"

    def _writing(self, split: Split, recipe: Recipe, resuming: bool) -> tuple[TimedStep, ThreadPool]:
        """With node-local folders, each host gets the whole dataset."""
        storage, activity = self._storage, self._context.activity
        pool = ThreadPool(self._tuning.threads)
        chunks = buffers.allocate(self._tuning.threads, self._tuning.chunk_bytes)
        indices = pool.share(split.stored_numbers(self.claim.share))
        counts = [{"files": 0, "bytes": 0, "kept": 0} for _ in chunks]

        def write_files(thread: int) -> None:
            for index in indices():
                key = split.stored_key(index)
                activity.file = storage.locate(key)
                if storage.status(key) is None:
                    writer = storage.create_whole(key, self._tuning.chunk_bytes)
                    try:
                        sink = Sink(writer, chunks[thread], Payload(recipe, key), activity)
                        write_stored_file(self._format, sink, split, index)
                        sink.drain()
                        writer.commit(False)
                        writer.close()
                    except BaseException:
                        writer.abort()
                        raise
                    counts[thread]["files"] += 1
                    counts[thread]["bytes"] += sink.tell()
                elif resuming:
                    counts[thread]["kept"] += 1
                else:
                    message = "something else made this file during the run. Give each job a folder of its own."
                    raise StorageError(message, storage.locate(key))
                activity.advance(1)

        def step(watch: Stopwatch) -> None:
            pool.run(write_files)
            storage.sync_all()
            for own in counts:
                watch.totals.update(own)

        return step, pool
