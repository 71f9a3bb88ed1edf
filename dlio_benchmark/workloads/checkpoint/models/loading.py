"""`run.model_from`: a model's shape from its config.json or its safetensors headers. None of its code is run."""

import re
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path

from dlio_benchmark.config import limits
from dlio_benchmark.config.schema import Settings, TensorGroup, tensor_group
from dlio_benchmark.config.yamlfile import read_text
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.jsonfile import parse_json
from dlio_benchmark.workloads.checkpoint.models.families import FAMILIES, Config, tensors_from

_SHIPPED_NAME = re.compile(r"default|llama_(7b|8b|70b|405b|1t)(_zero3)?|mixtral_8x7b")
_LAYER_NUMBER = re.compile(r"(?:(?<=layers\.)|(?<=layer\.)|(?<=blocks\.)|(?<=block\.)|(?<=\bh\.))(0|[1-9]\d*)(?=\.)")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)(0|[1-9]\d*)(?=\.)")


def with_model_loaded(settings: Settings) -> Settings:
    """The parallelism and the data types stay the workload's, as a config.json does not say how it is trained."""
    if not settings.run.model_from:
        return settings
    path = Path(settings.run.model_from).expanduser()
    try:
        tensors = tuple(tensor_group(asdict(group)) for group in _tensors_at(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"run.model_from cannot be used: {error!s:.200}. Check the files.", str(path)) from None
    except OSError as error:
        raise InputError(f"run.model_from cannot be read: {error.strerror}. Check the path.", str(path)) from None
    limits.MODEL_TENSORS.check(sum(group.tensor_count for group in tensors), path)
    name = settings.model.name
    if _SHIPPED_NAME.fullmatch(name):
        name = path.absolute().parent.name if path.name == "config.json" else path.absolute().name.removesuffix(".json")
    layers = 1 + max((layer for group in tensors for layer in group.layers), default=0)
    shape = {"tensors": tensors, "num_layers": layers, "layer_parameters": (), "optimization_groups": ()}
    return replace(settings, model=replace(settings.model, name=name or "model", type="transformer", **shape))  # type: ignore[arg-type]


def _tensors_at(path: Path) -> tuple[TensorGroup, ...]:
    if path.suffix == ".safetensors":
        return _from_headers([path])
    file, shards = (path / "config.json", sorted(path.glob("*.safetensors"))) if path.is_dir() else (path, [])
    if shards and not file.exists():
        return _from_headers(shards)
    config = Config(parse_json(read_text(file, limits.MODEL_CONFIG_BYTES, limits.MODEL_CONFIG_VALUES)))
    if config.family in FAMILIES:
        return tensors_from(config)
    if shards:
        return _from_headers(shards)
    raise InputError(
        f"the model_type {config.family!r:.50} is none of {', '.join(FAMILIES)}. Set run.model_from to the model's "
        "folder, with its safetensors files in it: only their headers are read.",
        str(file),
    )


def _from_headers(paths: list[Path]) -> tuple[TensorGroup, ...]:
    from dlio_benchmark.io.tensorfiles.plain import safetensors_in  # it brings in numpy
    from dlio_benchmark.io.tensorfiles.tensor import parsing

    shards = [path for path in paths if "-of-" in path.name]
    if shards and len(shards) != (count := int(re.findall(r"\d+", shards[0].stem)[-1])):
        raise ValueError(f"only {len(shards)} of its {count} shards are there")
    shapes: dict[str, tuple[int, ...]] = {}
    for path in shards or paths:  # some folders hold the model twice, whole and in shards
        with parsing(path), path.open("rb") as file:
            shapes |= {tensor.name: tensor.shape for tensor in safetensors_in(file, path) if all(tensor.shape)}
    if not shapes:
        raise ValueError("it holds no tensor")
    return _grouped(shapes)


def _grouped(shapes: dict[str, tuple[int, ...]]) -> tuple[TensorGroup, ...]:
    """First the experts of each layer are put together, and then the layers that are alike."""
    by_expert: dict[tuple[str, tuple[int, ...]], list[int]] = defaultdict(list)
    for name, shape in shapes.items():
        number = _EXPERT_NUMBER.search(name)
        by_expert[_EXPERT_NUMBER.sub("{expert}", name, count=1), shape] += [int(number[0])] if number else []
    by_layer: dict[tuple[str, tuple[int, ...], int], list[int]] = defaultdict(list)
    for (name, shape), experts in by_expert.items():
        number = _LAYER_NUMBER.search(name)
        by_layer[_LAYER_NUMBER.sub("{layer}", name, count=1), shape, len(experts)] += [int(number[0])] if number else []
    return tuple(
        TensorGroup(name, shape, tuple(sorted(layers)), experts) for (name, shape, experts), layers in by_layer.items()
    )
