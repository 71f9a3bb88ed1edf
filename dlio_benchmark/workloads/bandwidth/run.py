"""The bandwidth probe, as IOR does it."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dlio_benchmark.config.schema import BandwidthSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.payload import Fill
from dlio_benchmark.io.storage.base import Reader, Writer
from dlio_benchmark.io.streaming import Streamer, Tuning, least_chunk_bytes, tune
from dlio_benchmark.measure.statscounter import Stopwatch, Tally, TimedStep
from dlio_benchmark.results import figures
from dlio_benchmark.results.summary import Outcome
from dlio_benchmark.runtime.claim import refusing
from dlio_benchmark.runtime.eviction import make_cold, small_data
from dlio_benchmark.runtime.job import Job
from dlio_benchmark.runtime.rank_shift import readers_for
from dlio_benchmark.units import counted, format_rate, format_seconds, format_size, marked_as_scaled
from dlio_benchmark.workloads.bandwidth import figures as probes
from dlio_benchmark.workloads.bandwidth.files import BandwidthFiles
from dlio_benchmark.workloads.bandwidth.pattern import BandwidthManifest, Pattern
from dlio_benchmark.workloads.bandwidth.transfers import RankTransfers, Transferrer, batch_bytes


def make_pattern(options: BandwidthSettings, ranks: int, scale: float) -> Pattern:
    block, transfer = options.block_size, options.transfer_size
    if block % transfer:
        raise InputError(f"the block size ({block}) must be a multiple of the transfer size ({transfer}). Change one.")
    if block * options.segments * ranks > 2**62:
        raise InputError("the blocks add up to more than any file can hold. Lower the block size or the segments.")
    if not (options.write or options.read or options.check_write):
        raise InputError("nothing to do. Turn on bandwidth.write or bandwidth.read.")
    block = transfer * max(1, round(block * scale / transfer))
    return Pattern(ranks, block, transfer, options.segments, options.file_per_process, options.random)


def _fill_shifted(fill: Fill, distance: int, out: Buffer, offset: int) -> None:
    fill(out, offset + distance)


class Bandwidth:
    def __init__(self, job: Job, options: BandwidthSettings) -> None:
        self._job, self._options = job, options
        self._pattern = make_pattern(options, job.group.size, job.settings.run.scale)
        self._name = options.file_name or options.name
        self._storage = storage = job.open_storage(job.settings.run.folder, options.direct)
        self._writes = options.write or options.prepare
        self._files = BandwidthFiles(job, storage, self._name, self._pattern, self._writes or not options.keep_files)
        if not self._writes:
            with refusing():
                job.group.run(lambda: storage.try_reading(self._pattern.key(self._name, job.group.rank)))
        if options.transfer_size % storage.traits.alignment:
            raise InputError(
                f"O_DIRECT needs a transfer size that is a multiple of {storage.traits.alignment}. Change it."
            )
        threads, limit = job.settings.streaming.threads or 1, job.settings.streaming.memory_limit
        chunk_bytes = batch_bytes(options.transfer_size)
        if (threads > 1 or storage.traits.least_part_bytes) and threads * chunk_bytes > limit:
            raise InputError(f"streaming.memory_limit cannot hold {counted(threads, 'transfer')}. Raise it.")
        self._tuning = Tuning(chunk_bytes, threads, max(limit, chunk_bytes))
        job.require_buffer_memory(self._tuning)
        if self._writes:
            self._check_order_of_writes()
        if options.prepare and not options.write:
            streaming = replace(
                job.settings.streaming, threads=None if storage.traits.random_writes else 1, chunk_size=None
            )
            cpus = job.cluster.own_cpus(job.group.rank)
            self._preparation = tune(streaming, storage.traits.for_writing(), cpus, self._pattern.rank_bytes)
        self._mode = job.settings.streaming.verify if storage.traits.keeps_data else "none"
        if self._writes:
            self._files.check_for_writing(0 if options.deadline and options.write else self._pattern.rank_bytes)
        else:
            self._files.check_for_reading()
            if self._files.written:
                job.note_payload(self._files.written.recipe)
            elif self._mode == "full" or options.check_write:
                raise InputError(
                    "it has no manifest, so there is nothing to check it against. Leave out -R and -W.",
                    storage.locate(self._name),
                )
            else:
                self._mode = "none"
        self._tallies: dict[str, list[Tally]] = {"write": [], "read": []}
        self._shifted = False
        self._preparation_seconds: float | None = None

    def run(self) -> Outcome:
        job, options = self._job, self._options
        job.say(f"{self._title()}, in {self._storage.locate(self._name)}")
        if options.prepare and not options.write:
            self._lay_out()
        transferrer = Transferrer(self._tuning, options.transfer_size, job.group.activity)
        for iteration in range(1, options.iterations + 1):
            if options.write:
                self._record("write", self._write(transferrer, self._label("write", iteration), iteration))
            if options.check_write and self._storage.traits.keeps_data:
                self._read(transferrer, self._label("check", iteration), "full", 0)
            if options.read:
                job.flush_caches()
                self._record(
                    "read", self._read(transferrer, self._label("read", iteration), self._mode, options.deadline)
                )
        transferrer.close()
        if not options.keep_files and self._files.written:
            self._files.remove()
        elif not options.keep_files:
            job.warn("foreign_files", "The files were left in place, as the benchmark did not write them.")
        return self._outcome() if job.group.is_root else Outcome()

    def _title(self) -> str:
        pattern, scale = self._pattern, self._job.settings.run.scale
        return (
            f"{marked_as_scaled(self._options.name, scale)}: "
            f"{counted(pattern.ranks, 'rank')} x {format_size(pattern.rank_bytes)} in "
            f"{'random' if pattern.random else 'sequential'} transfers of {format_size(pattern.transfer_bytes)}, "
            f"{'a file per rank' if pattern.file_per_process else 'one shared file'}"
        )

    def _label(self, phase: str, iteration: int) -> str:
        return f"{self._options.name} {phase} {iteration} of {self._options.iterations}"

    def _check_order_of_writes(self) -> None:
        """An object is written once, by one rank, in parts. Some mounts pass that limit on."""
        options, traits, size_bytes = self._options, self._storage.traits, self._pattern.rank_bytes
        least_bytes = least_chunk_bytes(traits, size_bytes)
        is_in_order = self._pattern.file_per_process and not (options.write and options.random)
        if least_bytes and not is_in_order:
            raise InputError(
                "an object cannot be shared, or written at random offsets. Use a file per process, written in order."
            )
        if not traits.random_writes and not (is_in_order and (self._tuning.threads == 1 or not options.write)):
            raise InputError(
                "this mount takes only sequential writes. Use a file per process, written in order by one thread.",
                self._storage.locate(),
            )
        if options.write and options.transfer_size < min(least_bytes, size_bytes):
            raise InputError(
                f"each write is one part, which must be {format_size(least_bytes)} or more. Raise the transfer size."
            )

    def _lay_out(self) -> None:
        """Write the files once, only so that they can be read: as a checkpoint is, whatever the transfer size."""
        job, storage, pattern = self._job, self._storage, replace(self._pattern, random=False)
        written, rank = self._manifest(pattern, 0), job.group.rank
        key, fill = pattern.key(self._name, rank), written.payload_of(rank).fill
        streamer = Streamer(self._preparation, job.group.activity)

        def write_own_file(watch: Stopwatch) -> None:
            streamer.write(storage, key, pattern.rank_bytes, fill, True, watch)

        def write_own_blocks(watch: Stopwatch) -> None:
            job.group.activity.file = storage.locate(key)
            writer = storage.update(key, self._preparation.chunk_bytes)
            job.group.defer(writer.abort)
            for position in range(0, pattern.rank_bytes, pattern.block_bytes):
                start = int(pattern.offsets(rank, np.array([position]))[0])
                shifted = partial(_fill_shifted, fill, position - start)
                streamer.write_range(writer, range(start, start + pattern.block_bytes), shifted, watch)
            writer.commit(True)
            writer.close()

        self._files.announce(written, True)
        step = write_own_file if pattern.file_per_process else write_own_blocks
        label, total_bytes = f"{self._options.name} preparation", pattern.rank_bytes * pattern.ranks
        _, tally = job.timed(label, total_bytes, self._preparation.threads, step)
        streamer.close()
        self._files.commit(pattern.transfers, True)
        self._preparation_seconds = tally.seconds
        job.say(f"{label}: {format_rate(tally.size_bytes / tally.seconds)} in {format_seconds(tally.seconds)}")

    def _manifest(self, pattern: Pattern, iteration: int) -> BandwidthManifest:
        job = self._job
        recipe = replace(job.recipe, seed=f"{job.run_id}/{self._options.name}/{iteration}")
        return BandwidthManifest(
            pattern, recipe, tuple(host.name for host in job.cluster.hosts), tuple(job.cluster.host_index)
        )

    def _timed(self, label: str, steps: list[TimedStep]) -> tuple[Stopwatch, Tally]:
        def unbroken(watch: Stopwatch) -> None:
            for step in steps:
                step(watch)

        total = self._pattern.rank_bytes * self._pattern.ranks
        return self._job.timed(label, total, self._tuning.threads, *(steps if self._options.barriers else [unbroken]))

    def _write(self, transferrer: Transferrer, label: str, iteration: int) -> Tally:
        job, storage, pattern = self._job, self._storage, self._pattern
        written = self._manifest(pattern, iteration)
        key, rank = pattern.key(self._name, job.group.rank), job.group.rank
        transfers = RankTransfers(pattern, rank, pattern.transfers, written.payload_of(rank))
        deadline, durable = self._options.deadline, self._options.fsync
        opened: list[Writer] = []

        def open_file(watch: Stopwatch) -> None:
            job.group.activity.file = storage.locate(key)
            with watch.part("open_seconds"):
                opened.append(storage.update(key, pattern.transfer_bytes))

        def transfer(watch: Stopwatch) -> None:
            with watch.part("transfer_seconds"):
                transferrer.write(opened[0], transfers, watch.started + (deadline or math.inf), watch)
            with watch.part("sync_seconds"):
                opened[0].commit(durable)

        def close(watch: Stopwatch) -> None:
            with watch.part("close_seconds"):
                opened[0].close()
            opened.clear()

        self._files.announce(written, durable)
        job.group.defer(lambda: opened[0].abort() if opened else None)
        watch, tally = self._timed(label, [open_file, transfer, close])
        self._files.commit(watch.settled_bytes() // pattern.transfer_bytes, durable)
        return tally

    def _read(self, transferrer: Transferrer, label: str, mode: str, deadline: float) -> Tally:
        job, storage, pattern, written = self._job, self._storage, self._pattern, self._files.written
        assignments = []
        for rank in self._writers_to_read():
            if written:
                count = written.transfers[rank] * written.pattern.transfer_bytes // pattern.transfer_bytes
                payload = written.payload_of(rank) if mode != "none" else None
                assignments.append(RankTransfers(pattern, rank, count, payload, written.pattern, mode == "full"))
            else:
                assignments.append(RankTransfers(pattern, rank, pattern.transfers))
        keys = [pattern.key(self._name, transfers.rank) for transfers in assignments]
        cache_counts, opened = self._make_cold(label, keys), list[Reader]()

        def open_files(watch: Stopwatch) -> None:
            watch.totals += cache_counts
            with watch.part("open_seconds"):
                opened.extend(map(storage.open, keys))

        def transfer(watch: Stopwatch) -> None:
            with watch.part("transfer_seconds"):
                for reader, key, transfers in zip(opened, keys, assignments, strict=True):
                    path = job.group.activity.file = storage.locate(key)
                    transferrer.read(reader, path, transfers, watch.started + (deadline or math.inf), watch)

        def close(watch: Stopwatch) -> None:
            with watch.part("close_seconds"):
                for reader in opened:
                    reader.close()

        return self._timed(label, [open_files, transfer, close])[1]

    def _make_cold(self, label: str, keys: list[str]) -> Counter[str]:
        job, storage = self._job, self._storage
        job.group.activity.enter(f"eviction before {label}")
        if not self._pattern.file_per_process:
            keys = [self._name] * job.cluster.leads_host(job.group.rank)
        job.group.run(storage.refresh)
        return make_cold(job, storage, keys)

    def _writers_to_read(self) -> list[int]:
        job, written = self._job, self._files.written
        if not self._options.rank_shift:
            return [job.group.rank]
        reader_of, notices = readers_for(job.cluster, (written.hosts, written.host_of_rank) if written else None)
        writers = [writer for writer, reader in enumerate(reader_of) if reader == job.group.rank]
        keys = [self._pattern.key(self._name, writer) for writer in writers]
        unseen = self._storage.traits.keeps_data and job.group.run(lambda: None in map(self._storage.size, keys))
        if job.group.combine(unseen, max):
            job.warn("rank_shift_impossible", "The reads were not shifted: hosts cannot see each other's files.")
            return [job.group.rank]
        job.notices += notices
        self._shifted = len(job.cluster.hosts) > 1 or not notices
        return writers

    def _record(self, phase: str, tally: Tally) -> None:
        job = self._job
        if job.group.is_root:
            self._tallies[phase].append(tally)
            job.keep(self._options.name, phase, figures.span_figures(tally, job.cluster))
            rate = format_rate(tally.size_bytes / tally.seconds)
            job.say(f"{job.group.activity.phase}: {rate} in {format_seconds(tally.seconds)}")

    def _outcome(self) -> Outcome:
        job, options, pattern = self._job, self._options, self._pattern
        section: dict[str, Any] = {"kind": "bandwidth", "name": options.name, **vars(pattern), "fsync": options.fsync}
        section |= {
            "io_mode": job.group.run(self._storage.describe)["io_mode"],
            "deadline_seconds": options.deadline or None,
        }
        if self._preparation_seconds is not None:
            section["preparation_seconds"] = self._preparation_seconds
        for phase in filter(self._tallies.get, self._tallies):
            section[phase] = probes.bandwidth_figures(self._tallies[phase], job.cluster, self._tuning)
        if options.read:
            section["read"] |= figures.read_figures(self._tallies["read"], self._mode, self._shifted)
        outcome = probes.bandwidth_outcome(self._title(), section)
        if options.write and not options.fsync and section["io_mode"] == "buffered":
            job.warn("fsync_off", f"The {options.name} writes were not synced, so they may be only in memory.")
        if self._storage.traits.keeps_data:
            outcome.notices += small_data(
                job.cluster, [pattern.rank_bytes * len(host.ranks) for host in job.cluster.hosts]
            )
            if options.read and self._mode == "none":
                job.warn("unverified", f"The content of the {options.name} reads was not checked.")
        return outcome
