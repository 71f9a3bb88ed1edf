"""Generating a dataset, over all ranks and threads. A file appears whole or not at all, so a rerun resumes."""

import math
from dataclasses import replace

from dlio_benchmark import buffers
from dlio_benchmark.config.schema import Settings
from dlio_benchmark.crew import Crew
from dlio_benchmark.dataset import manifest
from dlio_benchmark.dataset.formats import load_format
from dlio_benchmark.dataset.layout import Split
from dlio_benchmark.dataset.manifest import Generated, content_of
from dlio_benchmark.dataset.streams import Sink
from dlio_benchmark.errors import InputError
from dlio_benchmark.payload import Payload
from dlio_benchmark.results.summary import Outcome
from dlio_benchmark.statscounter import Step, Stopwatch
from dlio_benchmark.storage.base import Storage
from dlio_benchmark.streaming import tune
from dlio_benchmark.units import counted, format_rate, format_seconds, format_size
from dlio_benchmark.workloads.claim import Claim, refusing
from dlio_benchmark.workloads.job import Job

DATA_LOCK = ".dlio-lock-dataset"
_FOREIGN = "this dataset was not generated here, so it is not replaced. Use it as it is, or choose another data_folder."


def splits_of(settings: Settings) -> list[Split]:
    return [split for name in ("train", "valid") if (split := Split.of(name, settings.dataset)).files]


def remove_split(job: Job, storage: Storage, split: Split, ranks: tuple[int, ...]) -> None:
    """A collective: the ranks that see one folder share the work."""

    def remove() -> None:
        for index in range(ranks.index(job.group.rank), split.total, len(ranks)):
            storage.remove(split.key(index))
            job.group.activity.advance()

    job.group.activity.enter("removing the dataset")
    job.group.run(remove)
    job.group.barrier()


class Datagen:
    def __init__(self, job: Job) -> None:
        settings = job.settings
        self._job, self._splits = job, splits_of(settings)
        self._format = job.group.run(lambda: load_format(settings.dataset, writing=True))
        self._storage = storage = job.open_storage(settings.dataset.data_folder)
        threads = settings.reader.write_threads if settings.reader.write_threads > 1 else settings.streaming.threads
        largest_bytes = (
            2 * round(self._splits[0].record_bytes) * settings.dataset.num_samples_per_file if self._splits else 0
        )
        self._tuning = tune(
            replace(settings.streaming, threads=threads),
            storage.traits,
            job.cluster.own_cpus(job.group.rank),
            largest_bytes,
        )
        if self._tuning.chunk_bytes % 4096:
            raise InputError("streaming.chunk_size must be a multiple of 4096 to generate data. Change it.")
        self.claim = Claim(job, storage, DATA_LOCK)
        with refusing():
            self._earlier = job.group.run(lambda: {split.name: self._find_earlier(split) for split in self._splits})
        # What an earlier run left is not counted up: that would mean a look at every file.
        fresh = [
            split for split in self._splits if not self._earlier[split.name] and settings.dataset.format != "synthetic"
        ]
        needed_bytes = math.ceil(sum(split.samples * split.record_bytes for split in fresh) / len(self.claim.ranks))
        self.claim.require_space(needed_bytes, 0, "Free some, or lower dataset.num_files_train.")

    def run(self) -> Outcome:
        outcome = Outcome()
        for split in self._splits:
            outcome += self._generate(split)
        return outcome

    def _find_earlier(self, split: Split) -> Generated | None:
        earlier = manifest.load(self._storage, split)
        foreign = (
            not manifest.describes(earlier, self._storage, split)
            if earlier
            else self._storage.size(split.key(0)) is not None
        )
        if foreign:
            raise InputError(_FOREIGN, self._storage.locate(split.key(0)))
        return earlier

    def _generate(self, split: Split) -> Outcome:
        job, storage, earlier = self._job, self._storage, self._earlier[split.name]
        record = Generated(content_of(split), split.subfolders, job.recipe)
        job.say(f"generating {counted(split.files, f'{split.settings.format} file')} in {storage.locate(split.name)}")
        same = (
            earlier
            and replace(earlier, complete=False, fingerprint="", recipe=replace(earlier.recipe, seed=job.run_id))
            == record
        )
        if job.group.combine(bool(earlier and not same), max):
            self.claim.as_keeper(lambda: manifest.store(storage, split, replace(earlier or record, complete=False)))
            remove_split(
                job,
                storage,
                replace(split, subfolders=(earlier or record).subfolders, total=split.total * bool(earlier)),
                self.claim.ranks,
            )

        def announce() -> None:
            for folder in map(split.folder, range(split.folders)):
                storage.make_folder(folder)
                job.group.activity.advance()
            manifest.store(storage, split, record)

        self.claim.as_keeper(announce)
        step, crew = self._writing(split, record, resuming=bool(earlier))
        _, tally = job.timed(f"generating {split.name}", split.files, 1, step, show="{:,.0f} files".format)
        crew.close()
        self.claim.as_keeper(lambda: manifest.store(storage, split, replace(record, complete=True)))
        files, size_bytes = tally.totals["files"], tally.totals["bytes"]
        kept = f"; {tally.totals['kept']:,} were already there" if tally.totals["kept"] else ""
        rate = (
            f"{format_size(size_bytes)} in {format_seconds(tally.seconds)} ({format_rate(size_bytes / tally.seconds)})"
        )
        return Outcome(tables=[f"{split.name}: generated {counted(files, 'file')}, {rate}{kept}"])

    def _writing(self, split: Split, record: Generated, resuming: bool) -> tuple[Step, Crew]:
        """With node-local folders, each host gets the whole dataset."""
        job, storage, ranks, activity = self._job, self._storage, self.claim.ranks, self._job.group.activity
        crew, chunks = Crew(self._tuning.threads), buffers.allocate(self._tuning.threads, self._tuning.chunk_bytes)
        indices = crew.share(range(ranks.index(job.group.rank), split.files, len(ranks)))
        counts = [{"files": 0, "bytes": 0, "kept": 0} for _ in chunks]

        def write_files(member: int) -> None:
            for index in indices():
                key = split.key(index)
                activity.file = storage.locate(key)
                if storage.size(key) is None:
                    writer = storage.create_whole(key, self._tuning.chunk_bytes)
                    try:
                        sink = Sink(writer, chunks[member], Payload(job.recipe, key), activity)
                        self._format.write(sink, split, index)
                        sink.drain()
                        writer.commit(False)
                        writer.close()
                    except BaseException:
                        writer.abort()
                        raise
                    if index == 0:
                        manifest.store(storage, split, record)  # now with its fingerprint
                    counts[member]["files"] += 1
                    counts[member]["bytes"] += sink.tell()
                elif resuming:
                    counts[member]["kept"] += 1
                else:
                    storage.remove(split.manifest_key)  # or a rerun would take that file for ours
                    raise InputError(_FOREIGN, storage.locate(key))
                activity.advance(1)

        def step(watch: Stopwatch) -> None:
            crew.run(write_files)
            storage.settle()
            for own in counts:
                watch.totals.update(own)

        return step, crew
