"""The key `model.tensors`: a model's parameters, in groups that differ only in their layer and their expert."""

import math
from dataclasses import dataclass
from typing import Any

from dlio_benchmark.config.fields import list_of, text, whole

MAX_LAYERS = 10_000
MAX_EXPERTS = 100_000


@dataclass(frozen=True)
class TensorGroup:
    name: str  # in which {layer} and {expert} stand for numbers
    shape: tuple[int, ...]
    layers: tuple[int, ...] = ()
    experts: int = 0  # in each of those layers

    @property
    def tensor_count(self) -> int:
        return max(1, len(self.layers)) * max(1, self.experts)

    @property
    def parameters(self) -> int:
        return math.prod(self.shape) * self.tensor_count


def tensor_group(value: Any) -> TensorGroup:
    if not isinstance(value, dict) or not {"name", "shape"} <= value.keys() <= {"name", "shape", "layers", "experts"}:
        raise ValueError("each entry has a name and a shape, and may have layers and experts")
    shape, layers = list_of(whole(1, 2**40))(value["shape"]), list_of(whole(0, MAX_LAYERS))(value.get("layers", []))
    group = TensorGroup(text(value["name"]), shape or (1,), layers, whole(0, MAX_EXPERTS)(value.get("experts", 0)))
    if ("{layer}" in group.name, "{expert}" in group.name) != (bool(layers), bool(group.experts)):
        raise ValueError("a name has {layer} if and only if its entry has layers, and likewise {expert}")
    if group.parameters > 2**56:
        raise ValueError("an entry is absurdly large")
    return group
