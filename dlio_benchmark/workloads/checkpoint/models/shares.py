"""Which part of which tensor each rank saves. Every value is saved once, and tensors are split by rows."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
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


class _Share(NamedTuple):
    """A rank's part of a group of tensors."""

    piece: Piece  # with the group's name
    layers: Sequence[int]
    experts: range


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
        return copies * sum(
            len(share.layers) * len(share.experts) * len(share.piece.rows) * share.piece.row_bytes
            for share in self._shares(rank, part)
        )

    def pieces(self, rank: int, part: str) -> Iterator[Piece]:
        for piece, layers, experts in self._shares(rank, part):
            for layer in layers:
                for expert in experts:
                    name = piece.name.replace("{layer}", str(layer)).replace("{expert}", str(expert))
                    names = (
                        [f"optimizer.{state}.{name}" for state in _OPTIMIZER_STATES] if part == OPTIMIZER else [name]
                    )
                    yield from (piece._replace(name=each) for each in names)

    def _shares(self, rank: int, part: str) -> Iterator[_Share]:
        """Experts are dealt to groups of replicas, so each has fewer replicas to be sharded over."""
        ways = self.model.parallelism
        replica, shard = divmod(rank, ways.tensor * ways.pipeline)
        stage, tensor_rank = divmod(shard, ways.tensor)
        is_sharded = ways.zero_stage >= (3 if part == WEIGHTS else 1)
        datatype = self.model.model_datatype if part == WEIGHTS else self.model.optimizer_datatype
        for group, layers in self._layers_by_stage[stage]:
            experts, own_replica, replicas = range(1), replica, self.data_parallel
            if group.experts:
                experts = _even_part(group.experts, replica % ways.expert, ways.expert)
                own_replica, replicas = replica // ways.expert, self.data_parallel // ways.expert
            # Each tensor-parallel rank holds a whole copy of a norm or a bias, and the first saves it.
            rows = _chunk(range(group.shape[0]), tensor_rank, ways.tensor if len(group.shape) > 1 else 1)
            rows = _chunk(rows, own_replica, replicas if is_sharded else 1)
            if rows and experts:
                yield _Share(Piece(group.name, group.shape, rows, datatype), layers, experts)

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


def _scaled(shape: tuple[int, ...], scale: float) -> tuple[int, ...]:
    """The last length makes up for the rounding of the others."""
    leading = tuple(max(1, round(length * scale ** (1 / len(shape)))) for length in shape[:-1])
    return shape if scale == 1 else (*leading, max(1, round(math.prod(shape) * scale / math.prod(leading))))
