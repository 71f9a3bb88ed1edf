"""The metadata probe, as mdtest does it."""

from collections import Counter, defaultdict
from dataclasses import replace

from dlio_benchmark.config.schema import MetadataSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.buffers import round_up
from dlio_benchmark.measure.spanlog import SpanLog
from dlio_benchmark.measure.statscounter import Meter, Stopwatch
from dlio_benchmark.ownership.proof import Usage
from dlio_benchmark.results.figures import add_read_evidence
from dlio_benchmark.results.outcome import Outcome
from dlio_benchmark.results.schema.probes import MetadataSection, OperationPhase, OperationSpan
from dlio_benchmark.runtime.cold import is_warmed_by_lookup, make_cold
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.runtime.timing import observer_of, time_span, wait_for
from dlio_benchmark.trust.other_host import OtherHosts, Shift, all_held
from dlio_benchmark.trust.rules import Evidence, judge
from dlio_benchmark.units import counted, marked_as_scaled
from dlio_benchmark.workloads.metadata.figures import (
    metadata_symptoms,
    metadata_table,
    operation_phase,
    operation_span,
)
from dlio_benchmark.workloads.metadata.items import Items
from dlio_benchmark.workloads.metadata.stored_tree import StoredTree
from dlio_benchmark.workloads.metadata.tree import TreeManifest, make_shape, operations_on
from dlio_benchmark.workloads.side_files import METADATA_COLUMNS, RankTable, StatusFile
from dlio_benchmark.workloads.stonewall import Stonewall, WorkRange

# As in mdtest, each operation moves one more stride away from the rank that made the items.
_STRIDES = {"create": 0, "stat": 1, "list": 1, "read": 2, "remove": 3}
_KEPT_TO_OWN = "Ranks kept to their own items"


class MetadataProbe:
    """Its three public methods are as a workload's."""

    def __init__(self, context: RunContext, options: MetadataSettings, share: float) -> None:
        """`share` is its part of a soak's duration."""
        self._context, self._options = context, options
        self._iterations = context.iterations(options.iterations, share)
        self._shape = make_shape(options, context.ranks, context.settings.run.scale)
        self._status, self._rank_table = StatusFile(context, options.status_file), RankTable(context, options.rank_file)
        self._deadline = options.deadline  # until the first creation has set the count of items
        self._logs: dict[str, SpanLog[OperationSpan]] = defaultdict(lambda: SpanLog(self._iterations.most_listed))

    def prepare(self) -> None:
        context, options, shape = self._context, self._options, self._shape
        self._storage = context.open_storage(context.settings.run.folder, direct=False)
        if not self._storage.traits.is_file_system:
            raise InputError("the metadata probe needs a file system. Set storage.storage_type=local_fs.")
        self._tree = tree = StoredTree(context, self._storage, options.name, options.create or options.remove)
        self._rank_table.prepare()
        if options.create:
            self._status.prepare_to_store()
            tree.require_free_names(shape)
            self._manifest = TreeManifest(shape, context.recipe)
        else:
            self._shape = shape = replace(shape, items=self._status.load() or shape.items)
            self._manifest = tree.earlier_like(shape, options.remove)
        replaced = tree.check_earlier() if options.create or options.remove else Usage()
        if options.read and options.files and options.read_size > self._manifest.shape.write_bytes:
            raise InputError(f"the files are too short to read {options.read_size} bytes. Write more (-w).")
        tree.claim.reserve(options.name, self._room(), replaced, "make fewer or smaller files", not options.remove)
        self._other_hosts = OtherHosts(context.group, context.place, self._storage)
        self._confirmed: dict[str, bool | None] = {}  # by the name of each operation that changes something
        self._plan_shift()
        self._observer = observer_of(context, self._storage, writes=True)  # every request is something sent

    def run(self) -> None:
        context, options, tree = self._context, self._options, self._tree
        context.say(f"{self._title()}, in {self._storage.locate(tree.root)}")
        self._rank_table.begin(METADATA_COLUMNS)
        if options.create:
            tree.clear_earlier()
        if options.create or options.remove:
            tree.announce(self._manifest)
        context.recorder.outline(options.name, self._outline())
        for number in self._iterations:
            iteration = number % options.iterations  # a soak goes round the folders that the manifest names
            wait_for(context, options.delay)
            if options.create:
                tree.make_folders(self._shape, iteration)
            for kind in self._shape.kinds:
                for operation in operations_on(options, kind):
                    self._time(kind, operation, iteration, self._iterations.label(number))
            if options.remove:
                tree.remove_folders(self._manifest, iteration)
        if options.remove:
            tree.forget(self._manifest)
        elif options.create:
            tree.commit(self._manifest)
        if options.create:
            self._status.store(self._shape.spread_items)

    def _room(self) -> Usage:
        """The most that this rank holds. With a deadline, that is not known."""
        options, shape = self._options, self._shape
        if not options.create or options.deadline:
            return Usage()
        block_bytes = self._context.group.from_root(lambda: self._storage.free_space().block_bytes)
        items = shape.spread_items * (1 if options.remove else options.iterations)
        kinds = 1 if options.remove else len(shape.kinds)  # the directories are gone before the files are made
        return Usage(items * kinds, items * round_up(shape.write_bytes, block_bytes) if shape.files else 0)

    def _outline(self) -> MetadataSection:
        options, shape = self._options, self._manifest.shape
        return MetadataSection(
            name=options.name,
            ranks=shape.ranks,
            items=shape.spread_items,
            files=shape.files,
            directories=shape.directories,
            directory_per_rank=shape.directory_per_rank,
            depth=shape.depth,
            branching=shape.branching,
            write_bytes=shape.write_bytes,
            read_bytes=options.read_size,
            iterations=options.iterations,
            fsync=options.fsync or options.sync,
            operations={},
        )

    def report(self, outcome: Outcome) -> MetadataSection:
        context, options, section = self._context, self._options, self._outline()
        section.operations = {name: operation_phase(log, context.cluster) for name, log in self._logs.items()}
        section.iterations = max(log.count for log in self._logs.values())
        if context.settings.storage.back_end.is_direct and (section.write_bytes or section.read_bytes):
            context.warn("not_direct", f"The {options.name} files went through the page cache, in spite of direct_fs.")
        if options.read_size and (reads := section.operations.get("file_read")):
            verify, is_shifted = context.settings.streaming.verify, "read" not in self._cached_operations
            add_read_evidence(reads, self._logs["file_read"].tallies, verify, is_shifted)
        for name, phase in section.operations.items():
            outcome.notices += judge(phase, self._logs[name].tallies, context.cluster, self._evidence(name, phase))
        outcome.notices += metadata_symptoms(section)
        outcome.tables.append(f"{self._title()}\n{metadata_table(section)}")
        return section

    def _title(self) -> str:
        shape, scale = self._shape, self._context.settings.run.scale
        return (
            f"{marked_as_scaled(self._options.name, scale)}: "
            f"{counted(shape.ranks, 'rank')} x {counted(shape.spread_items, 'item')} in "
            f"{counted(len(shape.holders), 'folder')} "
            f"{'for each rank' if shape.directory_per_rank else 'shared by all'}"
        )

    def _plan_shift(self) -> None:
        """A collective. Rank 0 decides whose items each rank works on, and tells each what it needs of that."""
        context, options, group = self._context, self._options, self._context.group
        is_shared, shift = self._tree.claim.is_shared, self._other_hosts.unshifted()
        if is_shared and (options.rank_shift or not options.stride):
            shift = self._other_hosts.shift(options.rank_shift)
        elif not is_shared and (options.stride or options.rank_shift):
            context.warn("rank_shift_impossible", f"{_KEPT_TO_OWN}: hosts cannot see each other's files.")
        self._shifted_makers: dict[int, int] = {}  # for a rank, one on another host
        self._stride, is_shifted, self._cached_operations = group.from_root(lambda: self._choose(shift), computes=True)
        if is_shifted:
            makers = group.look_up([context.rank, *(self._other_hosts.to_confirm or ())], self._shifted_makers)
            self._shifted_makers |= makers

    def _choose(self, shift: Shift) -> tuple[int, bool, set[str]]:
        """The stride, whether ranks are shifted instead, and the operations in which some rank meets its own cache."""
        context, options, cluster = self._context, self._options, self._context.cluster
        self._stride = options.stride if self._tree.claim.is_shared else 0
        if options.stride_by_host and len(cluster.hosts) > 1 and cluster.host_index[1] == 0:
            self._stride *= len(cluster.hosts[0].ranks)  # as in mdtest, where ranks fill one host after another
        makers = {reader: maker for maker, reader in enumerate(shift.reader_of)}
        if makers and (len(makers) < context.ranks or len(cluster.hosts) == 1):
            context.warn("rank_shift_impossible", f"{_KEPT_TO_OWN}: over half of them are on one host.")
        elif any(reader != maker for reader, maker in makers.items()):
            self._shifted_makers = makers
        cached = {
            operation
            for operation in _STRIDES
            if any(self._other_hosts.share_a_cache(self._maker(operation, rank), rank) for rank in range(context.ranks))
        }
        return self._stride, bool(self._shifted_makers), cached

    def _maker(self, operation: str, rank: int) -> int:
        """The rank whose items that one works on."""
        if self._shifted_makers and operation != "create":
            return self._shifted_makers[rank]
        return (rank + _STRIDES[operation] * self._stride) % self._context.ranks

    def _is_new_here(self, operation: str) -> bool:
        """Another job may have looked at items that this one did not create."""
        return self._options.create and self._other_hosts.can_prove and operation not in self._cached_operations

    def _is_best_untouched(self) -> bool:
        return is_warmed_by_lookup(self._manifest.shape.write_bytes) and self._is_new_here("read")

    def _evidence(self, name: str, phase: OperationPhase) -> Evidence:
        options, operation = self._options, name.partition("_")[2]
        evidence = Evidence(f"{options.name} probe", "change", other_host=self._confirmed.get(name))
        if operation in ("stat", "list", "read"):
            evidence.kind, evidence.on_makers_host = "look-up", operation in self._cached_operations
            evidence.other_host = self._is_new_here(operation)
        if name == "file_create" and self._manifest.shape.write_bytes and not (options.fsync or options.sync):
            evidence.unsynced = f"The {options.name} files were not synced, so their data may be only in memory."
        if phase.verified is False:
            evidence.unchecked = f"The content of the {options.name} files was not checked."
        return evidence

    def _confirm_on_other_hosts(self, kind: str, operation: str, iteration: int) -> None:
        """Another host must see that each rank's last item has come, with its data's length, or has gone."""
        shape = self._manifest.shape

        def is_seen(rank: int) -> bool:
            maker = self._maker(operation, rank)
            folder = shape.folder(self._tree.root, iteration, maker, shape.holders[-1])
            self._storage.refresh(folder)
            if not (status := self._storage.status(f"{folder}/{kind}.{maker}.{shape.spread_items - 1}")):
                return operation == "remove"
            return operation == "create" and (status.is_folder or status.size_bytes == shape.write_bytes)

        if operation in ("create", "remove") and self._tree.claim.is_shared:
            name = f"{kind}_{operation}"
            self._confirmed[name] = all_held(self._confirmed.get(name), self._other_hosts.confirm(is_seen))

    def _time(self, kind: str, operation: str, iteration: int, label: str) -> None:
        context, options, shape = self._context, self._options, self._manifest.shape
        items = Items(self._storage, self._tree.root, self._manifest, options, context.activity)
        maker = self._maker(operation, context.rank)
        cache_counts: Counter[str] = Counter()
        if (kind, operation) == ("file", "remove"):
            # By the rank that touched them last, so that no host learns of a file that it would not have known.
            last = [each for each in ("create", *operations_on(options, kind)[:-1]) if each != "list"][-1]
            self._tree.check_before_removal(self._manifest, iteration, self._maker(last, context.rank))
        self._tree.refresh(shape, iteration, maker)
        if operation == "read" and options.read_size and not self._is_best_untouched():
            context.activity.enter("eviction before the reads")
            cache_counts = make_cold(context, self._storage, items.file_keys(iteration, maker))

        def create(work: WorkRange, watch: Stopwatch) -> int:
            return items.create(kind, iteration, maker, watch.meters[0], work)

        stonewall = Stonewall(context.group, [create], self._deadline)
        has_deadline = operation == "create" and self._deadline

        def step(watch: Stopwatch) -> None:
            watch.totals += cache_counts
            if has_deadline:
                stonewall.wear_out(watch)
            else:
                self._operate(items, kind, operation, iteration, maker, watch.meters[0])
            if options.sync:
                self._storage.sync_all()

        watch, tally = time_span(
            context,
            f"{options.name} {kind} {operation} {label}",
            shape.items * shape.ranks,
            1,
            *([stonewall.until_deadline, step] if has_deadline else [step]),
            show="{:,.0f} items".format,
            observer=self._observer,
            between=stonewall.agree,
        )
        if has_deadline:
            self._settle_on(stonewall.agreed_count)
        self._confirm_on_other_hosts(kind, operation, iteration)
        if options.rank_file:
            own = watch.tally(context.rank, 0)
            self._rank_table.add([f"{kind}_{operation}", context.rank, own.calls, own.seconds, own.calls / own.seconds])
        if context.is_root:
            name, span = f"{kind}_{operation}", operation_span(tally, context.cluster)
            self._logs[name].add(tally, span)
            context.recorder.note_rate(f"{options.name}.{name}", "ops/s", tally.calls / tally.seconds, tally.seconds)
            context.recorder.keep(options.name, name, span)

    def _settle_on(self, items: int) -> None:
        """As in mdtest, the count that the first creation reached holds for all that follows."""
        self._shape, self._deadline = replace(self._shape, items=items), 0
        self._manifest = replace(self._manifest, shape=self._shape)
        self._tree.announce(self._manifest)
        self._context.recorder.outline(self._options.name, self._outline())

    def _operate(self, items: Items, kind: str, operation: str, iteration: int, maker: int, meter: Meter) -> None:
        shape = self._manifest.shape
        if operation == "create":
            items.create(kind, iteration, maker, meter)
        elif operation == "stat":
            items.stat(kind, iteration, maker, meter)
        elif operation == "read":
            items.read(iteration, maker, meter, check=self._context.settings.streaming.verify != "none")
        elif operation == "remove":
            items.remove(kind, iteration, maker, meter)
        elif shape.directory_per_rank:
            items.list_folders(iteration, maker, range(shape.folders), 1, meter)
        else:
            items.list_folders(iteration, maker, self._tree.share_of(shape.folders), len(self._tree.claim.ranks), meter)
