"""From named shapes to groups, which know the layers and the experts that are dealt to the ranks."""

import re
from collections import Counter, defaultdict

from dlio_benchmark.config.schema import TensorGroup
from dlio_benchmark.workloads.checkpoint.models.families import Shapes

_LAYER_NUMBER = re.compile(r"(?:(?<=layers\.)|(?<=layer\.)|(?<=blocks\.)|(?<=block\.)|(?<=\bh\.))(0|[1-9]\d*)(?=\.)")
_EXPERT_NUMBER = re.compile(r"(?:(?<=experts\.)|(?<=experts\.expert_))(0|[1-9]\d*)(?=\.)")
_MIXTURE = re.compile(r"(.*\.|)experts\.|(.*[._]|)moe\.")


def grouped(shapes: Shapes) -> tuple[TensorGroup, ...]:
    """First the experts of each layer are put together, and then the layers that are alike."""
    shapes = {name: shape for name, shape in shapes.items() if all(shape)}
    if not shapes:
        raise ValueError("it holds no tensor")
    fused = _fused_experts(shapes)
    by_expert: Counter[tuple[str, tuple[int, ...]]] = Counter()
    for name, shape in shapes.items():
        if start := fused.get(name):
            by_expert[f"{start}{{expert}}.{name.removeprefix(start)}", shape[1:]] += shape[0]
        else:
            pattern, is_an_experts = _EXPERT_NUMBER.subn("{expert}", name, count=1)
            by_expert[pattern, shape] += is_an_experts
    by_layer: dict[tuple[str, tuple[int, ...], int], list[int]] = defaultdict(list)
    for (name, shape), experts in by_expert.items():
        number = _LAYER_NUMBER.search(name)
        by_layer[_LAYER_NUMBER.sub("{layer}", name, count=1), shape, experts] += [int(number[0])] if number else []
    return tuple(
        TensorGroup(name, shape, tuple(sorted(layers)), experts) for (name, shape, experts), layers in by_layer.items()
    )


def layer_count(groups: tuple[TensorGroup, ...]) -> int:
    """Of the heaviest stack, so that a deep but small vision encoder does not leave pipeline stages empty."""
    stacks: dict[str, list[TensorGroup]] = defaultdict(list)
    for group in groups:
        if group.layers:
            stacks[group.name.partition("{layer}")[0]].append(group)
    heaviest = max(stacks.values(), key=lambda stack: sum(group.parameters for group in stack), default=[])
    return 1 + max((max(group.layers) for group in heaviest), default=0)


def _fused_experts(shapes: Shapes) -> dict[str, str]:
    """The tensors that hold all of a layer's experts, as [experts, a, b] or a bias of it, each with its module."""
    modules = {name: found[0] for name in shapes if not _EXPERT_NUMBER.search(name) and (found := _MIXTURE.match(name))}
    experts = {module: shapes[name][0] for name, module in modules.items() if len(shapes[name]) == 3}
    return {
        name: module
        for name, module in modules.items()
        if len(shapes[name]) == 3
        or (module.endswith("experts.") and len(shapes[name]) == 2 and shapes[name][0] == experts.get(module))
    }
