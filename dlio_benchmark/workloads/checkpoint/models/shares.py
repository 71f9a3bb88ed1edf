"""Which part of which tensor each rank saves. Every value is saved once, and tensors are split by rows."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

from dlio_benchmark.config import limits
from dlio_benchmark.config.schema import DATATYPE_BYTES, Model, TensorGroup
from dlio_benchmark.workloads.checkpoint.models.families import tensors_of

WEIGHTS, OPTIMIZER = "model", "optim"  # as in the names of their files

_OPTIMIZER_STATES = ("master", "exp_avg", "exp_avg_sq")  # Adam's, with a copy of the weights in full precision


class Piece(NamedTuple):
    """Some rows of one tensor."""

    name: str
    whole_shape: tuple[int, ...]
    rows: range
    datatype: str

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.whole_shape[1:]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.whole_shape[1:]) * DATATYPE_BYTES[self.datatype]


class Share(NamedTuple):
    """A rank's part of a group of tensors."""

    group: TensorGroup
    piece: Piece  # with the group's name
    layers: Sequence[int]
    experts: range

    @property
    def size_bytes(self) -> int:
        """Of one copy. The optimizer has several states."""
        return len(self.layers) * len(self.experts) * len(self.piece.rows) * self.piece.row_bytes


@dataclass(frozen=True)
class Shares:
    model: Model
    data_parallel: int
    groups: tuple[TensorGroup, ...]
    PARTS = WEIGHTS, OPTIMIZER

    @classmethod
    def of(cls, model: Model, data_parallel: int, scale: float = 1.0) -> "Shares":
        tensors = tensors_of(model)
        limits.MODEL_TENSORS.check(sum(each.tensor_count for each in tensors), f"the model {model.name}")
        groups = (TensorGroup(each.name, _scaled(each.shape, scale), each.layers, each.experts) for each in tensors)
        return cls(model, data_parallel, tuple(groups))

    def size_bytes(self, rank: int, part: str) -> int:
        copies = len(_OPTIMIZER_STATES) if part == OPTIMIZER else 1
        return copies * sum(share.size_bytes for share in self.saved(rank, part))

    def pieces(self, rank: int, part: str) -> Iterator[Piece]:
        for _, piece, layers, experts in self.saved(rank, part):
            for layer in layers:
                for expert in experts:
                    name = piece.name.replace("{layer}", str(layer)).replace("{expert}", str(expert))
                    names = (
                        [f"optimizer.{state}.{name}" for state in _OPTIMIZER_STATES] if part == OPTIMIZER else [name]
                    )
                    yield from (piece._replace(name=each) for each in names)

    def saved(self, rank: int, part: str) -> Iterator[Share]:
        """Of the ranks that hold the same rows, the first saves them."""
        return self._shares(rank, part, as_first=False)

    def held(self, rank: int, part: str) -> Iterator[Share]:
        """All that the rank needs in memory, whoever saves it."""
        return self._shares(rank, part, as_first=True)

    def savers_of(self, needed: Share, part: str) -> Iterator[int]:
        """The ranks that save some of that share, which may be one of another job's."""
        ways, group = self.model.parallelism, needed.group
        expert_ways, layers = ways.expert if group.experts else 1, set(needed.layers)
        replicas = self.data_parallel // expert_ways if self._is_sharded(part) else 1
        stages = [stage for stage in range(ways.pipeline) if not layers.isdisjoint(self._layers_in(group, stage))]
        sets = [
            each
            for each in range(expert_ways)
            if overlap(_even_part(group.experts or 1, each, expert_ways), needed.experts)
        ]
        whole, tensor_ways = range(group.shape[0]), ways.tensor if len(group.shape) > 1 else 1
        for tensor_rank in _chunks_in(whole, tensor_ways, needed.piece.rows):
            for replica in _chunks_in(_chunk(whole, tensor_rank, tensor_ways), replicas, needed.piece.rows):
                for expert_set, stage in product(sets, stages):
                    yield ((replica * expert_ways + expert_set) * ways.pipeline + stage) * ways.tensor + tensor_rank

    def _is_sharded(self, part: str) -> bool:
        return self.model.parallelism.zero_stage >= (3 if part == WEIGHTS else 1)

    def _shares(self, rank: int, part: str, as_first: bool) -> Iterator[Share]:
        """Experts are dealt to groups of replicas, so each has fewer replicas to be sharded over."""
        ways = self.model.parallelism
        replica, shard = divmod(rank, ways.tensor * ways.pipeline)
        stage, tensor_rank = divmod(shard, ways.tensor)
        is_sharded = self._is_sharded(part)
        datatype = self.model.model_datatype if part == WEIGHTS else self.model.optimizer_datatype
        for group, layers in self._layers_by_stage[stage]:
            experts, own_replica, replicas = range(1), replica, self.data_parallel
            if group.experts:
                experts = _even_part(group.experts, replica % ways.expert, ways.expert)
                own_replica, replicas = replica // ways.expert, self.data_parallel // ways.expert
            rows = range(group.shape[0])
            if len(group.shape) > 1:
                rows = _chunk(rows, tensor_rank, ways.tensor)
            elif tensor_rank and not as_first:  # each tensor-parallel rank holds a whole copy of a norm or a bias
                continue
            if is_sharded:
                rows = _chunk(rows, own_replica, replicas)
            elif own_replica and not as_first:
                continue
            if rows and experts:
                yield Share(group, Piece(group.name, group.shape, rows, datatype), layers, experts)

    @cached_property
    def _layers_by_stage(self) -> list[list[tuple[TensorGroup, Sequence[int]]]]:
        return [
            [(group, layers) for group in self.groups if (layers := self._layers_in(group, stage))]
            for stage in range(self.model.parallelism.pipeline)
        ]

    def _layers_in(self, group: TensorGroup, stage: int) -> Sequence[int]:
        """What lies in no layer belongs to the first pipeline stage if it is an embedding, and else to the last."""
        stages = self.model.parallelism.pipeline
        if not group.layers:
            is_first = any(word in group.name for word in ("embed", "wte", "wpe"))
            return [0] if stage == (0 if is_first else stages - 1) else []
        own, layers = _even_part(self.model.num_layers, stage, stages), sorted(group.layers)
        return layers[bisect_left(layers, own.start) : None if stage == stages - 1 else bisect_left(layers, own.stop)]


def _even_part(count: int, index: int, parts: int) -> range:
    each, extra = divmod(count, parts)
    return range(index * each + min(index, extra), (index + 1) * each + min(index + 1, extra))


def _chunk(rows: range, index: int, parts: int) -> range:
    """As torch.chunk splits: the last ones may get less, or nothing."""
    size = -(-len(rows) // parts)
    return rows[index * size : (index + 1) * size]


def _chunks_in(rows: range, parts: int, wanted: range) -> range:
    """The indices of those that have some of the wanted rows."""
    size, shared = -(-len(rows) // parts), overlap(rows, wanted)
    return range((shared.start - rows.start) // size, (shared[-1] - rows.start) // size + 1) if shared else range(0)


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _scaled(shape: tuple[int, ...], scale: float) -> tuple[int, ...]:
    """The last length makes up for the rounding of the others."""
    leading = tuple(max(1, round(length * scale ** (1 / len(shape)))) for length in shape[:-1])
    return shape if scale == 1 else (*leading, max(1, round(math.prod(shape) * scale / math.prod(leading))))
