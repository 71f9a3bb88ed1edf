"""The bandwidth probe, as IOR does it."""

from collections import Counter
from dataclasses import replace
from functools import partial
from operator import or_

from dlio_benchmark.config.schema import BandwidthSettings
from dlio_benchmark.errors import InputError, refusing
from dlio_benchmark.io.storage.base import Reader, Writer
from dlio_benchmark.io.streaming import Streamer
from dlio_benchmark.measure.spanlog import SpanLog
from dlio_benchmark.measure.statscounter import Stopwatch, Tally, TimedStep
from dlio_benchmark.mpi.cluster import RankLayout
from dlio_benchmark.notices import Notice
from dlio_benchmark.results import figures
from dlio_benchmark.results.outcome import Outcome
from dlio_benchmark.results.schema.phases import TransferSpan
from dlio_benchmark.results.schema.probes import BandwidthSection
from dlio_benchmark.runtime.cold import flush_caches, is_warmed_by_lookup, make_cold, small_data
from dlio_benchmark.runtime.context import RunContext, require_buffer_memory, warn_if_reducible
from dlio_benchmark.runtime.timing import observer_of, time_span, wait_for
from dlio_benchmark.trust import symptoms
from dlio_benchmark.trust.levels import trust_table
from dlio_benchmark.trust.other_host import OtherHosts, Shift, Tail, all_held
from dlio_benchmark.trust.rules import Evidence, judge
from dlio_benchmark.units import GIB, counted, format_rate, format_seconds, format_size, marked_as_scaled
from dlio_benchmark.workloads.bandwidth.background import BackgroundWrites
from dlio_benchmark.workloads.bandwidth.figures import bandwidth_phase, bandwidth_table, mean_in_flight
from dlio_benchmark.workloads.bandwidth.files import BandwidthFiles, preparation_step, preparation_tuning
from dlio_benchmark.workloads.bandwidth.pattern import BandwidthManifest, Pattern, check_order_of_writes, make_pattern
from dlio_benchmark.workloads.bandwidth.queued import THREADS, QueuedTransferrer, QueueShape, choose_engine
from dlio_benchmark.workloads.bandwidth.transfers import (
    RankTransfers,
    SyncingWriter,
    ThreadedTransferrer,
    Transferrer,
    thread_tuning,
)
from dlio_benchmark.workloads.side_files import BANDWIDTH_COLUMNS, RankTable, StatusFile
from dlio_benchmark.workloads.stonewall import Stonewall, Task, WorkRange


class BandwidthProbe:
    """Its three public methods are as a workload's."""

    def __init__(self, context: RunContext, options: BandwidthSettings, share: float) -> None:
        """`share` is its part of a soak's duration."""
        options = replace(options, fsync=options.fsync or options.fsync_each_write)
        self._context, self._options = context, options
        self._iterations = replace(context.iterations(options.iterations, share), limit_seconds=options.time_limit)
        self._status, self._rank_table = StatusFile(context, options.status_file), RankTable(context, options.rank_file)
        self._pattern = make_pattern(options, context.ranks, context.settings.run.scale)
        self._name, self._most_transfers = options.file_name or options.name, self._pattern.transfers
        self._logs = {phase: SpanLog[TransferSpan](self._iterations.most_listed) for phase in ("write", "read")}
        self._writers: list[Writer] = []  # the one that is open, if any
        self._transferrer: Transferrer | None = None
        self._background: BackgroundWrites | None = None
        self._background_rate: float | None = None
        self._shifted = False
        self._small_files_read: set[str] = set()
        self._has_new_names = False  # every host will find the files, and none knows an earlier one by their names
        self._other_host: dict[str, bool | None] = {"write": None, "read": None}
        self._is_reducible = context.recipe.is_reducible
        self._preparation_seconds: float | None = None

    def prepare(self) -> None:
        context, options, pattern = self._context, self._options, self._pattern
        self._storage = storage = context.open_storage(context.settings.run.folder, options.direct or None)
        self._io_mode = str(context.run(storage.describe)["io_mode"]) if context.is_root else ""
        writes = options.write or options.prepare
        changes_files = writes or not options.keep_files
        self._files = BandwidthFiles(context, storage, self._name, pattern, changes_files, options.overwrite)
        if not writes:
            with refusing():
                context.run(lambda: storage.try_reading(pattern.key(self._name, context.rank)))
        self._plan_transfers()
        require_buffer_memory(context, self._tuning)
        self._verify = context.settings.streaming.verify if storage.traits.keeps_data else "none"
        if options.background_writes:
            self._background = BackgroundWrites(context, storage, self._name, pattern.rank_bytes)
        self._rank_table.prepare()
        if not writes:
            self._prepare_to_read_only()
            return
        self._status.prepare_to_store()
        check_order_of_writes(options, pattern, storage, max(options.queue_depth, self._tuning.threads))
        if not options.write:
            self._preparation_tuning = preparation_tuning(context, storage, pattern)
        needed_bytes = 0 if options.deadline and options.write else pattern.rank_bytes
        self._files.check_for_writing(self._name, needed_bytes, options.keep_files)

    def run(self) -> None:
        context, options = self._context, self._options
        size = format_size(self._pattern.rank_bytes)
        context.say(
            f"{self._title(f'up to {size}' if options.deadline else size)}, in {self._storage.locate(self._name)}"
        )
        self._observers = {writes: observer_of(context, self._storage, writes) for writes in (True, False)}
        self._other_hosts = OtherHosts(context.group, context.place, self._storage)
        if options.prepare and not options.write:
            self._write_for_reading(0)
        self._transferrer = transferrer = context.run(self._make_transferrer)
        context.recorder.outline(options.name, self._outline())
        context.group.defer(self._let_go)
        self._rank_table.begin(BANDWIDTH_COLUMNS)
        if self._background:
            self._background.start()
        for iteration in (number + 1 for number in self._iterations):
            if options.write:
                wait_for(context, options.delay)
                self._record("write", *self._write(transferrer, self._label("write", iteration), iteration))
            elif self._needs_fresh_files():
                self._write_afresh(iteration)
            if options.check_write and self._storage.traits.keeps_data:
                self._read(transferrer, self._label("check", iteration), "full", 0, is_figure=False)
            if options.read:
                wait_for(context, options.delay)
                flush_caches(context)
                label = self._label("read", iteration)
                self._record("read", *self._read(transferrer, label, self._verify, options.deadline))
        context.run(self._let_go)
        if self._background:
            self._background.stop()
            self._background_rate = self._background.bytes_per_second / GIB
        if not options.keep_files and self._files.written:
            self._files.remove()
            context.run(self._forget_small_files)
        elif not options.keep_files:
            context.warn("foreign_files", "The files were left in place, as the benchmark did not write them.")

    def _plan_transfers(self) -> None:
        """A collective. As in IOR, a rank has one transfer in flight unless it is told otherwise."""
        options, streaming, traits = self._options, self._context.settings.streaming, self._storage.traits
        if options.transfer_size % traits.least_alignment:
            raise InputError(
                f"this mount takes direct transfers only in multiples of {traits.least_alignment} bytes, which "
                f"{options.transfer_size} is not. Change the transfer size, or leave out O_DIRECT."
            )
        if options.transfer_size % traits.alignment:
            self._context.run(self._storage.use_least_alignment)
        if options.fsync_each_write and traits.least_part_bytes:
            raise InputError("a part of an object cannot be synced. Turn bandwidth.fsync_each_write off.")
        self._queue = QueueShape(options.transfer_size, options.queue_depth, options.queue_batch)
        self._engine, threads = None, streaming.threads or 1
        if options.queue_depth > 1:
            self._engine, threads = choose_engine(self._context, self._queue, traits, options.name), options.queue_depth
        if self._engine in (None, THREADS):
            self._tuning = thread_tuning(threads, options.transfer_size, streaming.memory_limit, traits)
        else:
            self._queue.require_room(streaming.memory_limit)
            self._tuning = self._queue.tuning(streaming.memory_limit)

    def _make_transferrer(self) -> Transferrer:
        if self._engine and self._engine != THREADS:
            return QueuedTransferrer(self._engine, self._queue, self._context.activity)
        return ThreadedTransferrer(self._tuning, self._options.transfer_size, self._context.activity)

    def _let_go(self) -> None:
        """Of the buffers, and after a failure of the file that is being written."""
        while self._writers:
            self._writers.pop().abort()
        if self._transferrer:
            self._transferrer.close()
            self._transferrer = None

    def _forget_small_files(self) -> None:
        """Other hosts have removed them. The next job reads its own with no look-up, and must not meet these."""
        for key in self._small_files_read:
            self._storage.status(key)

    def _outline(self) -> BandwidthSection:
        options, pattern = self._options, self._pattern
        return BandwidthSection(
            name=options.name,
            ranks=pattern.ranks,
            block_bytes=pattern.block_bytes,
            transfer_bytes=pattern.transfer_bytes,
            segments=pattern.segments,
            file_per_process=pattern.file_per_process,
            random=pattern.random,
            fsync=options.fsync,
            io_mode=self._io_mode,
            queue_depth=options.queue_depth,
            queue_engine=self._engine,
            deadline_seconds=options.deadline or None,
            preparation_seconds=self._preparation_seconds,
            background_write_gib_per_second=self._background_rate,
        )

    def report(self, outcome: Outcome) -> BandwidthSection:
        options, pattern, cluster, section = self._options, self._pattern, self._context.cluster, self._outline()
        section.write, section.read = (bandwidth_phase(log, cluster, self._tuning) for log in self._logs.values())
        if section.read:
            figures.add_read_evidence(section.read, self._logs["read"].tallies, self._verify, self._shifted)
        for name, phase in section.phases.items():
            if self._engine:
                phase.mean_in_flight = mean_in_flight(self._logs[name].tallies, pattern.ranks)
            evidence = self._evidence(name)
            outcome.notices += judge(phase, self._logs[name].tallies, cluster, evidence)
            outcome.notices += symptoms.transfer_symptoms(evidence.label, phase)
        bytes_by_host = self._most_bytes_by_host()
        if self._storage.traits.keeps_data:
            outcome.notices += small_data(cluster, bytes_by_host)
        title = self._title(format_size(sum(bytes_by_host) / pattern.ranks))
        if self._background_rate:
            title += f", beside writes of {format_rate(self._background_rate * GIB)}"
        outcome.tables += [f"{title}\n{bandwidth_table(section)}", trust_table(section.phases, options.fsync)]
        return section

    def _evidence(self, phase: str) -> Evidence:
        options, traits, writes = self._options, self._storage.traits, phase == "write"
        evidence = Evidence(
            f"{options.name} {phase}", "write" if writes else "read", traits.keeps_data, self._is_reducible
        )
        evidence.other_host = self._other_host[phase]
        evidence.is_random_and_buffered = not writes and options.random and self._io_mode == "buffered"
        if writes and not self._is_synced:
            evidence.unsynced = f"The {options.name} writes were not synced, so they may be only in memory."
        elif not writes and self._verify == "none":
            evidence.unchecked = f"The content of the {options.name} reads was not checked."
        return evidence

    @property
    def _is_synced(self) -> bool:
        return self._options.fsync or not self._storage.traits.client_cache

    def _most_bytes_by_host(self) -> list[int]:
        """In any one span. A deadline can make that far less than was asked for."""
        hosts, tallies = self._context.cluster.hosts, self._logs["write"].listed + self._logs["read"].listed
        if not tallies:
            return [self._pattern.rank_bytes * len(host.ranks) for host in hosts]
        return [max(tally.hosts[index].size_bytes for tally in tallies) for index in range(len(hosts))]

    def _prepare_to_read_only(self) -> None:
        self._most_transfers = min(self._most_transfers, self._status.load() or self._most_transfers)
        self._files.check_for_reading(self._most_transfers)
        if self._files.written:
            warn_if_reducible(self._context, self._files.written.recipe)
            self._is_reducible = self._files.written.recipe.is_reducible
        elif self._verify == "full" or self._options.check_write:
            message = "it has no manifest, so there is nothing to check it against. Leave out -R and -W."
            raise InputError(message, self._storage.locate(self._name))
        else:
            self._verify = "none"

    def _title(self, rank_size: str) -> str:
        pattern, scale = self._pattern, self._context.settings.run.scale
        queue = f"{self._options.queue_depth} in flight through {self._engine}, " if self._engine else ""
        return (
            f"{marked_as_scaled(self._options.name, scale)}: "
            f"{counted(pattern.ranks, 'rank')} x {rank_size} in "
            f"{'random' if pattern.random else 'sequential'} transfers of {format_size(pattern.transfer_bytes)}, "
            f"{queue}{'a file per rank' if pattern.file_per_process else 'one shared file'}"
        )

    def _label(self, phase: str, iteration: int) -> str:
        return f"{self._options.name} {phase} {self._iterations.label(iteration - 1)}"

    def _needs_fresh_files(self) -> bool:
        """So that each read is a host's first. A soak may not pause for that, and -E would write the same bytes."""
        options, written = self._options, self._files.written
        may_write = options.prepare and not options.overwrite and not self._iterations.is_open_ended
        return may_write and written is not None and self._other_hosts.have_all_read(written.recipe)

    def _write_afresh(self, iteration: int) -> None:
        if self._background:  # its rate is to be that beside the reads
            self._background.stop()
        self._write_for_reading(iteration)
        if self._background:
            self._background.start()

    def _write_for_reading(self, iteration: int) -> None:
        context, pattern, tuning = self._context, replace(self._pattern, random=False), self._preparation_tuning
        manifest = self._announce(pattern, iteration, durable=True)
        streamer = Streamer(tuning, context.activity)
        step = preparation_step(context, self._storage, streamer, self._name, manifest)
        label = f"{self._options.name} preparation"
        _, tally = time_span(context, label, pattern.rank_bytes * pattern.ranks, tuning.threads, step)
        streamer.close()
        self._files.refresh_length()
        self._files.commit(pattern.transfers, durable=True)
        self._preparation_seconds = tally.seconds
        context.say(f"{label}: {format_rate(tally.size_bytes / tally.seconds)} in {format_seconds(tally.seconds)}")

    def _announce(self, pattern: Pattern, iteration: int, durable: bool) -> BandwidthManifest:
        context = self._context
        if old := self._files.written:
            self._other_hosts.forget(old.recipe)
        self._has_new_names = not old and pattern.file_per_process and self._files.is_shared
        recipe = replace(context.recipe, seed=f"{context.run_id}/{self._options.name}/{iteration}")
        return self._files.announce(pattern, recipe, durable)

    def _timed(
        self, label: str, opening: TimedStep, tasks: list[Task], deadline: float, ending: list[TimedStep], writes: bool
    ) -> tuple[Stopwatch, Tally]:
        """The `ending` is a step that follows the transfers at once, if there is one, and then the closing."""
        options, total = self._options, self._pattern.rank_bytes * self._pattern.ranks
        stonewall = Stonewall(self._context.group, tasks, deadline)
        wears_out = options.wear_out and deadline
        stages = [[opening]]  # the ranks meet between each two
        if options.barriers:
            stages.append([])
        stages[-1].append(stonewall.until_deadline)
        if wears_out:
            stages.append([stonewall.wear_out])
        stages[-1] += ending[:-1]
        if options.barriers:
            stages.append([])
        stages[-1].append(ending[-1])
        return time_span(
            self._context,
            label,
            total,
            self._tuning.threads,
            *(partial(_in_turn, steps) for steps in stages),
            observer=self._observers[writes],
            between=stonewall.agree if wears_out else None,
        )

    def _write(self, transferrer: Transferrer, label: str, iteration: int) -> tuple[Stopwatch, Tally]:
        context, storage, pattern = self._context, self._storage, self._pattern
        durable, opened = self._options.fsync, self._writers
        written = self._announce(pattern, iteration, durable)
        key, rank = pattern.key(self._name, context.rank), context.rank

        def open_file(watch: Stopwatch) -> None:
            context.activity.file = storage.locate(key)
            with watch.part("open_seconds"):
                opened.append(storage.update(key, pattern.transfer_bytes))

        def transfer(work: WorkRange, watch: Stopwatch) -> int:
            path = context.activity.file = storage.locate(key)
            with watch.part("transfer_seconds"):
                writer = SyncingWriter(opened[0]) if self._options.fsync_each_write else opened[0]
                return transferrer.write(writer, path, own, work, watch)

        def sync(watch: Stopwatch) -> None:
            with watch.part("sync_seconds"):
                opened[0].commit(durable)

        def close(watch: Stopwatch) -> None:
            with watch.part("close_seconds"):
                opened[0].close()
            opened.clear()

        own = RankTransfers(pattern, rank, pattern.transfers, written.payload_of(rank))
        watch, tally = self._timed(label, open_file, [transfer], self._options.deadline, [sync, close], writes=True)
        count = watch.settled_bytes() // pattern.transfer_bytes
        self._files.refresh_length()
        self._confirm_on_other_hosts(count)
        self._files.commit(count, durable)
        self._status.store(count)
        return watch, tally

    def _confirm_on_other_hosts(self, count: int) -> None:
        """`count` is the number of this rank's transfers."""
        context, pattern = self._context, self._pattern
        if not self._files.is_shared or not self._is_synced:
            return
        counts = {}
        if self._options.deadline and (writers := self._other_hosts.to_confirm) is not None:
            counts = context.group.look_up(writers, context.group.reduce({context.rank: count}, or_))

        def last_transfer(rank: int) -> list[Tail]:
            made = counts.get(rank, count)
            start = int(pattern.offsets(rank, pattern.positions(rank, made - 1, made))[0])
            return [Tail(pattern.key(self._name, rank), range(start, start + pattern.transfer_bytes))]

        held = self._other_hosts.confirm_writes(last_transfer, pattern.rank_bytes)
        self._other_host["write"] = all_held(self._other_host["write"], held)

    def _read(
        self, transferrer: Transferrer, label: str, mode: str, deadline: float, is_figure: bool = True
    ) -> tuple[Stopwatch, Tally]:
        context, storage, pattern, written = self._context, self._storage, self._pattern, self._files.written
        options, shift, assignments = self._options, self._shift(), []
        is_new = self._other_hosts.note_pass(written and written.recipe, shift)
        # Another job may have read what this one did not write, and -E writes the same bytes again.
        is_new &= (options.write or options.prepare) and not options.overwrite
        is_small = is_warmed_by_lookup(pattern.file_bytes)
        is_new &= self._has_new_names or not is_small  # a name that led to another file must be looked up
        if is_figure:
            self._other_host["read"] = all_held(self._other_host["read"], is_new)
        counts = self._files.transfers_of(shift.writers) if written else {}
        for rank in shift.writers:
            if written:
                count = counts[rank] * written.pattern.transfer_bytes // pattern.transfer_bytes
                count = min(count, self._most_transfers)
                payload = written.payload_of(rank) if mode != "none" else None
                assignments.append(RankTransfers(pattern, rank, count, payload, written.pattern, mode == "full"))
            else:
                assignments.append(RankTransfers(pattern, rank, self._most_transfers))
        keys = [pattern.key(self._name, transfers.rank) for transfers in assignments]
        self._small_files_read.update(keys if is_small and pattern.file_per_process else ())
        cache_counts, opened = self._make_cold(label, [] if is_small and is_new else keys), list[Reader]()
        context.run(transferrer.clear)

        def open_files(watch: Stopwatch) -> None:
            watch.totals += cache_counts
            with watch.part("open_seconds"):
                opened.extend(map(storage.open, keys))

        def transfer(place: int, work: WorkRange, watch: Stopwatch) -> int:
            path = context.activity.file = storage.locate(keys[place])
            with watch.part("transfer_seconds"):
                return transferrer.read(opened[place], path, assignments[place], work, watch)

        def close(watch: Stopwatch) -> None:
            with watch.part("close_seconds"):
                for reader in opened:
                    reader.close()

        tasks: list[Task] = [partial(transfer, place) for place in range(len(assignments))]
        return self._timed(label, open_files, tasks, deadline, [close], writes=False)

    def _make_cold(self, label: str, keys: list[str]) -> Counter[str]:
        context, storage = self._context, self._storage
        context.activity.enter(f"eviction before {label}")
        if not self._pattern.file_per_process:  # one rank on each host evicts the shared file
            keys = [self._name] if context.leads_host else []
        if context.leads_host:
            context.run(storage.refresh)
        context.group.barrier()
        return make_cold(context, storage, keys, are_ours=bool(self._files.written))

    def _shift(self) -> Shift:
        """A collective."""
        context, options, written = self._context, self._options, self._files.written
        places = RankLayout(written.hosts, written.host_of_rank) if written else None
        seed = context.run_id if options.shuffle_readers else None
        shift = self._other_hosts.shift(
            options.rank_shift, written and written.recipe, places, options.hosts_away, seed
        )
        if shift.is_shifted and self._storage.traits.keeps_data and not self._has_new_names:
            keys = [self._pattern.key(self._name, writer) for writer in shift.writers]
            if context.group.combine(context.run(lambda: None in map(self._storage.size, keys)), or_):
                finding = "The reads were not shifted: hosts cannot see each other's files."
                shift = self._other_hosts.unshifted(
                    [Notice("rank_shift_impossible", finding)] if options.rank_shift else []
                )
        context.warn_of(list(shift.notices))
        self._shifted = shift.is_shifted
        return shift

    def _record(self, phase: str, watch: Stopwatch, tally: Tally) -> None:
        context = self._context
        if self._options.rank_file:
            own = watch.tally(context.rank, 0)
            times = own.seconds, own.peaks.get("transfer_seconds", 0.0)
            rates = [own.size_bytes / seconds if seconds else 0 for seconds in times]
            self._rank_table.add([phase, context.rank, *times, *rates, own.size_bytes])
        if context.is_root:
            span, name = figures.transfer_span(TransferSpan, tally, context.cluster), self._options.name
            self._logs[phase].add(tally, span)
            context.recorder.note_rate(f"{name}.{phase}", "GiB/s", span.gib_per_second, span.duration_seconds)
            context.recorder.keep(name, phase, span)
            rate = format_rate(tally.size_bytes / tally.seconds)
            context.say(f"{context.activity.phase}: {rate} in {format_seconds(tally.seconds)}")


def _in_turn(steps: list[TimedStep], watch: Stopwatch) -> None:
    for step in steps:
        step(watch)
