"""From a model and a rank count to files and sizes, with no I/O. Names and bytes are DLIO's.

This one calculation serves `dlio plan`, the free-space check, the run, and `dlio verify`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from dlio_benchmark.config.schema import DATATYPE_BYTES, MAX_RANKS, Model, RunSettings, Settings, TensorGroup
from dlio_benchmark.errors import InputError
from dlio_benchmark.notices import Notice
from dlio_benchmark.units import counted, format_size, marked_as_scaled
from dlio_benchmark.workloads.checkpoint.engines import ENGINES, Engine

if TYPE_CHECKING:
    from dlio_benchmark.workloads.checkpoint.models.shares import Piece, Shares

MAX_FILES = 2_000_000
ENDLESS = 2**31 - 1  # more epochs or steps than any run takes

_CHECKPOINT_NAME = re.compile(r"global_epoch(\d+)_step(\d+)")


def checkpoint_name(step: int, epoch: int = 1) -> str:
    return f"global_epoch{epoch}_step{step}"


def checkpoint_order(name: str) -> tuple[int, int] | None:
    """The epoch and step, if this is a checkpoint's name."""
    match = _CHECKPOINT_NAME.fullmatch(name)
    return (int(match[1]), int(match[2])) if match else None


@dataclass(frozen=True)
class Names:
    """One checkpoint at each of these steps, in each of these epochs. A soak has too many to list."""

    steps: range
    epochs: range = range(1, 2)

    def __len__(self) -> int:
        return len(self.steps) * len(self.epochs)

    def __getitem__(self, number: int) -> str:
        epoch, step = divmod(number, len(self.steps))
        return checkpoint_name(self.steps[step], self.epochs[epoch])

    def number_of(self, name: str) -> int:
        epoch, step = checkpoint_order(name) or (0, 0)
        return self.epochs.index(epoch) * len(self.steps) + self.steps.index(step)

    def __contains__(self, name: str) -> bool:
        order = checkpoint_order(name)
        return bool(
            order and order[0] in self.epochs and order[1] in self.steps and name == checkpoint_name(order[1], order[0])
        )

    @property
    def is_endless(self) -> bool:
        return ENDLESS in (self.steps.stop, self.epochs.stop)


class File(NamedTuple):
    name: str
    size_bytes: int


class _Totals(NamedTuple):
    size_bytes: int
    files: int
    largest_file_bytes: int
    largest_rank_bytes: int


@dataclass(frozen=True)
class Plan:
    model: Model
    ranks: int  # that run; in subset mode, fewer than the parallelism implies
    data_parallel: int
    scale: float = 1.0
    subset: bool = False
    engine: str = RunSettings.engine

    def describe(self, with_files: bool) -> str:
        name = f"{self.model.name} (subset)" if self.mode == "subset" else marked_as_scaled(self.model.name, self.scale)
        name += f", by {self.engine}" if self.library else ""
        form = f"in {counted(self.file_count, 'file')}" if with_files else "of state"
        return f"{name}: {format_size(self.size_bytes)} {form} a checkpoint, on {counted(self.ranks, 'rank')}"

    @property
    def library(self) -> Engine | None:
        """None for the streaming writer."""
        return ENGINES.get(self.engine)

    @property
    def model_parallel(self) -> int:
        return self.model.parallelism.tensor * self.model.parallelism.pipeline

    @property
    def mode(self) -> str:
        return "scaled" if self.scale != 1 else "subset" if self.subset else "full"

    @cached_property
    def bytes_by_rank(self) -> list[int]:
        return [rank.size_bytes for rank in self._by_rank]

    @cached_property
    def files_by_rank(self) -> list[int]:
        return [rank.files for rank in self._by_rank]

    @property
    def size_bytes(self) -> int:
        return self._totals.size_bytes

    @property
    def file_count(self) -> int:
        return self._totals.files

    @property
    def largest_file_bytes(self) -> int:
        return self._totals.largest_file_bytes

    @property
    def largest_rank_bytes(self) -> int:
        return self._totals.largest_rank_bytes

    def bytes_of(self, rank: int) -> int:
        return sum(file.size_bytes for file in self.files_of(rank))

    @property
    def is_by_tensor(self) -> bool:
        """Whether its sizes come from a list of tensors, and not from DLIO's formulas."""
        return self.model.is_beyond_dlio or self.library is not None

    @property
    def parameters(self) -> int | None:
        """None for a model that is given only by its sizes."""
        model = self.model
        if not model.tensors and (not model.num_layers or model.layer_parameters):
            return None
        return sum(group.parameters for group in _tensors_of(model))

    def pieces_of(self, rank: int) -> dict[str, list[Piece]]:
        """By the name of the file. Only an engine needs them."""
        return {
            name: [piece for part in parts for piece in self._shares.pieces(rank, part)]
            for name, parts in self._parts_by_file(rank).items()
        }

    def files_of(self, rank: int) -> list[File]:
        """Weights first, then the optimizer's state."""
        if self.is_by_tensor:
            return [File(name, sum(sizes.values())) for name, sizes in self._parts_by_file(rank).items()]
        replica, shard = divmod(rank, self.model_parallel)
        stage = self.model.parallelism.zero_stage
        if stage == 0 and replica > 0:
            return []
        own = f"zero_pp_rank_{replica}_mp_rank_{shard}"
        layers = self._layers_of(shard // self.model.parallelism.tensor)
        files = []
        if self.model.type != "transformer":
            files.append((f"model_states-{rank}.pt", self.model.model_size_bytes))
        if stage in (0, 3):
            files.append((f"{own}_model_states.pt", sum(map(self.layer_bytes, layers))))
        elif replica == 0 and self.model.parallelism.pipeline == 1:
            files.append((f"model_{shard}_model_states.pt", sum(map(self.layer_bytes, layers))))
        elif replica == 0:
            files += [(f"layer_{layer}-model_{shard}_model_states.pt", self.layer_bytes(layer)) for layer in layers]
        files.append((f"{own}_optim_states.pt", self._optimizer_bytes))
        return [File(name, max(1, int(size * self._exact_scale))) for name, size in files if size]

    def file_names(self, ranks: Iterable[int]) -> set[str]:
        return {file.name for rank in ranks for file in self.files_of(rank)}

    def has_same_files(self, other: Plan) -> bool:
        return self == other or (
            self.ranks == other.ranks and all(self.files_of(rank) == other.files_of(rank) for rank in range(self.ranks))
        )

    def has_same_state(self, other: Plan) -> bool:
        """Whether they differ only in how it is spread over ranks."""
        return (replace(self.model, parallelism=other.model.parallelism), self.scale) == (other.model, other.scale)

    @property
    def has_replicas(self) -> bool:
        """Whether a restart reads any file on several ranks."""
        copies_norms = self.is_by_tensor and self.model.parallelism.tensor > 1
        return copies_norms or (self.data_parallel > 1 and self.model.parallelism.zero_stage < 3)

    @cached_property
    def _shares(self) -> Shares:
        """An engine's tensors are scaled one by one. The streaming writer's files are scaled whole."""
        from dlio_benchmark.workloads.checkpoint.models.shares import Shares

        return Shares.of(self.model, self.data_parallel, self.scale if self.library else 1)

    def _parts_by_file(self, rank: int) -> dict[str, dict[str, int]]:
        """The size of each part."""
        sizes = {part: self._shares.size_bytes(rank, part) for part in self._shares.PARTS}
        if not self.library:
            sizes = {part: size and max(1, int(size * self._exact_scale)) for part, size in sizes.items()}
        elif self.library.is_distributed:
            return {f"__{rank}_0.{self.library.ending}": sizes}
        own = "zero_pp_rank_{}_mp_rank_{}".format(*divmod(rank, self.model_parallel))
        ending = self.library.ending if self.library else "pt"
        return {f"{own}_{part}_states.{ending}": {part: size} for part, size in sizes.items() if size}

    @cached_property
    def _exact_scale(self) -> Fraction:
        return Fraction(self.scale).limit_denominator(10**12)

    @cached_property
    def _by_rank(self) -> list[_Totals]:
        """DLIO's sizes depend only on the pipeline stage, and on whether a rank is in the first replica."""
        tensor, width, is_by_tensor = self.model.parallelism.tensor, self.model_parallel, self.is_by_tensor
        known, totals = {}, []
        for rank in range(self.ranks):
            kind = rank if is_by_tensor else (rank % width // tensor, rank < width)
            if kind not in known:
                sizes = [file.size_bytes for file in self.files_of(rank)]
                known[kind] = _Totals(sum(sizes), len(sizes), max(sizes, default=0), sum(sizes))
            totals.append(known[kind])
        return totals

    @cached_property
    def _totals(self) -> _Totals:
        size_bytes, files, largest_files, _ = zip(*self._by_rank, strict=True)
        return _Totals(sum(size_bytes), sum(files), max(largest_files), max(size_bytes))

    def __getstate__(self) -> dict[str, object]:
        """Other ranks are sent the totals, and work out only their own files."""
        return {field.name: getattr(self, field.name) for field in fields(self)} | {"_totals": self._totals}

    def _layers_of(self, stage: int) -> range:
        """Layer 0 is the embedding, 1 to L the transformer's, L + 1 the head and L + 2 the last norm."""
        count, stages = self.model.num_layers, self.model.parallelism.pipeline
        each, extra = divmod(count, stages)
        first, end = (1 + index * each + min(index, extra) for index in (stage, stage + 1))
        if self.model.layer_parameters or not count:
            return range(first, end)
        return range(0 if stage == 0 else first, count + 3 if stage == stages - 1 else end)

    @cached_property
    def _matrices(self) -> list[int]:
        """Elements in one layer's attention and feed-forward matrices."""
        shape = self.model.transformer
        hidden, ffn = shape.hidden_size, shape.ffn_hidden_size
        key_value = hidden // shape.num_attention_heads * shape.num_kv_heads
        return [hidden * (hidden + 2 * key_value), hidden * hidden, 2 * hidden * ffn, hidden * ffn]

    def layer_bytes(self, layer: int) -> int:
        model, tensor = self.model, self.model.parallelism.tensor
        if model.layer_parameters:  # hand-given sizes are in bytes, whatever the data type
            return sum(size // tensor for size in model.layer_parameters)
        shards = self.data_parallel if model.parallelism.zero_stage == 3 else 1
        hidden = model.transformer.hidden_size
        if layer in (0, model.num_layers + 1):
            elements = model.transformer.vocab_size * hidden // tensor // shards
        elif layer == model.num_layers + 2:
            elements = hidden // shards
        else:
            elements = 2 * (hidden // shards) + sum(matrix // tensor // shards for matrix in self._matrices)
        return elements * DATATYPE_BYTES[model.model_datatype]

    @cached_property
    def _optimizer_bytes(self) -> int:
        model, hidden = self.model, self.model.transformer.hidden_size
        if model.optimization_groups:
            return 3 * sum(model.optimization_groups)
        if not model.num_layers:
            return 0
        per_layer = 2 * hidden + sum(self._matrices)
        parameters = 2 * model.transformer.vocab_size * hidden + hidden + model.num_layers * per_layer
        share = parameters // (self.model_parallel * (self.data_parallel if model.parallelism.zero_stage else 1))
        return 3 * (share + 5 * hidden) * DATATYPE_BYTES[model.optimizer_datatype] if share else 0


def check_limits(plan: Plan) -> Plan:
    ways = plan.model.parallelism
    per_layer_files = ways.tensor * (plan.model.num_layers + 3) if ways.pipeline > 1 else 0
    if plan.ranks > MAX_RANKS or (per_layer_files > MAX_FILES and not plan.subset) or plan.file_count > MAX_FILES:
        raise InputError(f"the limits are {MAX_RANKS:,} ranks and {MAX_FILES:,} files a checkpoint. Use fewer.")
    if not plan.size_bytes:
        raise InputError("the checkpoint is empty. Give model.num_layers or model.model_size_bytes.")
    return plan


def plan_benchmark(settings: Settings, ranks: int) -> tuple[Plan, list[Notice]]:
    """The plan of a run that only checkpoints."""
    writes, reads = settings.checkpoint.num_checkpoints_write, settings.checkpoint.num_checkpoints_read
    if not writes and not reads:
        raise InputError(
            "nothing to do. Set checkpoint.num_checkpoints_write, checkpoint.num_checkpoints_read or both."
        )
    if 0 < writes < reads and not settings.run.keep_checkpoints:
        raise InputError(
            f"{counted(reads, 'read')} asked for, but only {counted(writes, 'checkpoint')} would be written. "
            "Lower checkpoint.num_checkpoints_read, or go round them with run.keep_checkpoints."
        )
    if not writes and not settings.storage.back_end.keeps_data:
        raise InputError("storage.storage_type=discard keeps nothing for a read-only run. Write in the same run.")
    if reads and not settings.checkpoints_are_plain and not settings.storage.back_end.keeps_data:
        raise InputError(
            "storage.storage_type=discard keeps nothing to restart from. Set checkpoint.num_checkpoints_read=0."
        )
    if (settings.streaming.chunk_size or 0) > settings.streaming.memory_limit:
        raise InputError("streaming.memory_limit cannot hold one chunk. Raise it, or lower streaming.chunk_size.")
    if reads:
        _check_restore(settings)
    return make_plan(settings, ranks)


def _check_restore(settings: Settings) -> None:
    run = settings.run
    key = f"run.restore={run.restore}" if run.restores_replicas else f"run.restore_access={run.restore_access}"
    if (run.restores_replicas or run.maps_files) and (run.by_library or not settings.checkpoints_are_plain):
        raise InputError(f"{key} reads the streaming writer's whole files. Leave out engines, increments and tiers.")
    if run.maps_files and not settings.storage.back_end.is_buffered:
        raise InputError("run.restore_access=mmap needs the page cache. Leave out storage.storage_type.")


def make_plan(settings: Settings, ranks: int) -> tuple[Plan, list[Notice]]:
    model, ways = settings.model, settings.model.parallelism
    subset, notices = settings.checkpoint.mode == "subset", []
    width = ways.tensor * ways.pipeline
    if ways.zero_stage == 3 and ways.pipeline > 1:
        raise InputError("ZeRO stage 3 cannot be pipelined. Set model.parallelism.pipeline=1, or a lower zero_stage.")
    if 0 < model.num_layers < ways.pipeline:
        raise InputError(f"model.parallelism.pipeline ({ways.pipeline}) exceeds model.num_layers. Lower it.")
    if subset and ways.data is None:
        raise InputError("checkpoint.mode=subset needs model.parallelism.data, the full job's data parallelism.")

    if subset and ways.data and ranks <= width * ways.data:
        data_parallel = ways.data
        finding = f"Only the first {counted(ranks, 'rank')} of {width * ways.data:,} ran."
        notices += [Notice("subset", finding)] if ranks < width * ways.data else []
    else:
        data_parallel = _whole_replicas(ranks, width)
        if subset:  # mlpstorage asks for this when 8B runs on 2 to 7 ranks
            finding = f"A data parallelism of {ways.data} leaves ranks idle, so the model was spread over all {ranks}."
            subset, notices = False, [Notice("data_parallelism_raised", finding)]
        elif ways.data not in (None, data_parallel):
            raise InputError(
                f"model.parallelism.data={ways.data} needs {width * (ways.data or 1):,} ranks, not {ranks:,}. "
                "Leave it out, or set checkpoint.mode=subset to run part of that job."
            )
    if "://" in settings.tiering.scratch_folder.removeprefix("file://"):
        raise InputError("tiering.scratch_folder is a URL. Give a path on each host; only the drain goes to a store.")
    if settings.run.scale != 1:
        notices.append(Notice("scaled", f"Every file was scaled to {settings.run.scale:.6g} of its size."))
    _check_experts(model, data_parallel)
    _check_engine(settings)
    return check_limits(Plan(model, ranks, data_parallel, settings.run.scale, subset, settings.run.engine)), notices


def _check_experts(model: Model, data_parallel: int) -> None:
    if model.transformer.num_experts and not model.num_layers:
        raise InputError("a model with experts needs model.num_layers. Give it.")
    ways, experts = (
        model.parallelism.expert,
        max(group.experts for group in _tensors_of(model)) if model.is_beyond_dlio else 0,
    )
    if ways > max(1, experts):
        raise InputError(
            f"model.parallelism.expert ({ways}) exceeds the model's {counted(experts, 'expert')}. Lower it."
        )
    if data_parallel % ways:
        width = ways * model.parallelism.tensor * model.parallelism.pipeline
        raise InputError(f"model.parallelism.expert={ways} needs a multiple of {width} ranks. Change one of the two.")


def _check_engine(settings: Settings) -> None:
    engine, model, library = settings.run.engine, settings.model, ENGINES.get(settings.run.engine)
    if settings.run.engine_async and not (library and library.is_distributed):
        raise InputError("run.engine_async goes only with run.engine=dcp. For the streaming writer, see tiering.mode.")
    if not library:
        return
    if not settings.checkpoints_are_plain or not settings.storage.back_end.is_buffered:
        raise InputError(
            f"run.engine={engine} writes whole, buffered files. Leave out increments, tiers and storage.storage_type."
        )
    if not model.tensors and (not model.num_layers or model.layer_parameters):
        raise InputError(f"run.engine={engine} needs a model's tensors. Give run.model_from, or a transformer's shape.")


def as_subset(settings: Settings, ranks: int) -> Settings:
    """Settings under which fewer ranks write what the first ones of a job of that many do."""
    ways = replace(settings.model.parallelism, data=make_plan(settings, ranks)[0].data_parallel)
    return replace(
        settings,
        model=replace(settings.model, parallelism=ways),
        checkpoint=replace(settings.checkpoint, mode="subset"),
    )


def _whole_replicas(ranks: int, width: int) -> int:
    if ranks % width:
        below = ranks // width * width
        nearest = f"{below} or {below + width}" if below else str(width)
        raise InputError(
            f"{counted(ranks, 'rank')} cannot hold this model: tensor x pipeline parallelism needs a multiple of "
            f"{width}. Run on {nearest} ranks, or set checkpoint.mode=subset and model.parallelism.data."
        )
    return ranks // width


def _tensors_of(model: Model) -> tuple[TensorGroup, ...]:
    from dlio_benchmark.workloads.checkpoint.models.families import tensors_of

    return tensors_of(model)
