"""`run.model_from`: a model's shape from its config.json or its safetensors headers. None of its code is run."""

import re
from dataclasses import asdict, replace
from pathlib import Path

from dlio_benchmark.config import limits
from dlio_benchmark.config.schema import Settings, TensorGroup, tensor_group
from dlio_benchmark.config.yamlfile import read_text
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.jsonfile import parse_json
from dlio_benchmark.workloads.checkpoint.models.families import Config, tensors_from
from dlio_benchmark.workloads.checkpoint.models.grouping import grouped, layer_count

_SHIPPED_NAME = re.compile(r"default|llama_(7b|8b|70b|405b|1t)(_zero3)?|mixtral_8x7b")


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
    layers = layer_count(tensors)
    shape = {"tensors": tensors, "num_layers": layers, "layer_parameters": (), "optimization_groups": ()}
    return replace(settings, model=replace(settings.model, name=name or "model", type="transformer", **shape))  # type: ignore[arg-type]


def _tensors_at(path: Path) -> tuple[TensorGroup, ...]:
    """From the quickest source that is exact: a written family, the weights' headers, and then transformers."""
    is_weights = path.suffix == ".safetensors"
    file = path.with_name("config.json") if is_weights else path / "config.json" if path.is_dir() else path
    has_config = file == path or file.exists()
    text = read_text(file, limits.MODEL_CONFIG_BYTES, limits.MODEL_CONFIG_VALUES) if has_config else "{}"
    config = Config(keys := parse_json(text))
    if config.is_written_out and not is_weights:
        return tensors_from(config)

    # Every rank imports this module, and few runs get here.
    from dlio_benchmark.workloads.checkpoint.models.building import CannotBuild, built_shapes
    from dlio_benchmark.workloads.checkpoint.models.stored import Packed, stored_shapes
    from dlio_benchmark.workloads.checkpoint.models.weight_files import weight_files

    packing = ""
    if weights := [path] if is_weights else weight_files(path) if path.is_dir() and not config.is_variant else []:
        try:
            return grouped(stored_shapes(weights, keys))
        except Packed as error:
            if is_weights or not has_config:
                raise InputError(f"{error}. Set run.model_from to the model's config.json.", str(path)) from None
            packing = str(error)
    if not has_config:
        raise ValueError("it holds neither a config.json nor a model's safetensors files")
    try:
        return grouped(built_shapes(text, file))
    except CannotBuild as error:
        if config.is_variant:
            return tensors_from(config)
        cause = f"the model {config.label} cannot be built from its config: {error}"
        if packing:
            raise InputError(f"{packing}, and {cause}. Give the folder of the unquantized model.", str(path)) from None
        remedy = "You can instead set run.model_from to the model's folder: only the safetensors headers are read."
        raise InputError(f"{cause}. {remedy}", str(file)) from None
