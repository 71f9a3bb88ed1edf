"""PyTorch's distributed checkpoints: a folder of shards, with a pickled index."""

import itertools
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from dlio_benchmark.config import limits
from dlio_benchmark.config.yamlfile import read_bytes
from dlio_benchmark.io.tensorfiles.archives import archive_tensors
from dlio_benchmark.io.tensorfiles.pickles import read_pickle
from dlio_benchmark.io.tensorfiles.tensor import Extent, Tensor, element_count, parsing

INDEX = ".metadata"

Shard = tuple[tuple[int, ...], Tensor]  # with its offsets in the whole tensor


def is_distributed(folder: Path) -> bool:
    return (folder / INDEX).is_file() and any(folder.glob("*.distcp"))


def distributed_tensors(folder: Path) -> list[Tensor]:
    """A tensor that was split by rows is joined again, so the number of ranks that saved it does not matter."""
    shards: dict[str, list[Shard]] = defaultdict(list)
    tensors = []
    steps = limits.index_steps(sum(path.stat().st_size for path in folder.glob("*.distcp")))
    with parsing(folder / INDEX):
        index = _fields(read_pickle(read_bytes(folder / INDEX, limits.PICKLE_BYTES), folder / INDEX, steps))[
            "storage_data"
        ]
        places = sorted(_place(folder, _fields(key), _fields(place)) for key, place in index.items())
        for (one, *_), (other, *_) in itertools.pairwise(places):  # or one small shard could count any number of times
            if one.path == other.path and one.offset + one.size_bytes > other.offset:
                raise ValueError("two of its shards overlap")
    for path, own in itertools.groupby(places, key=lambda place: place[0].path):
        with parsing(path), path.open("rb") as file:
            for extent, name, offsets in own:
                for tensor in archive_tensors(file, extent) or ():
                    named = replace(tensor, name=f"{name}.{tensor.name}" if tensor.name else name)
                    if tensor.extents and not tensor.name:
                        shards[name].append((offsets, named))
                    else:
                        tensors.append(named)
                limits.SAVED_VALUES.check(len(tensors), path)
    tensors += [tensor for own in shards.values() for tensor in _joined(sorted(own, key=lambda shard: shard[0]))]
    return sorted(tensors, key=lambda tensor: tensor.name)


def _fields(made: Any) -> dict[str, Any]:
    fields: dict[str, Any] = made.state
    return fields


def _place(folder: Path, key: dict[str, Any], place: dict[str, Any]) -> tuple[Extent, str, tuple[int, ...]]:
    if Path(place["relative_path"]).name != place["relative_path"]:
        raise ValueError("it names a file in another folder")
    offsets = key["offset"].arguments[0] if key.get("offset") else ()
    element_count(offsets)
    if not isinstance(key["fqn"], str):
        raise ValueError("a tensor's name is not text")
    extent = Extent(folder / place["relative_path"], max(0, int(place["offset"])), int(place["length"]))
    return extent, key["fqn"], tuple(offsets)


def _joined(shards: list[Shard]) -> list[Tensor]:
    first, rows = shards[0][1], 0
    if len(shards) == 1:
        return [first]
    for offsets, shard in shards:
        is_next_rows = (
            shard.shape and offsets == (rows, *[0] * len(shard.shape[1:])) and shard.shape[1:] == first.shape[1:]
        )
        if not is_next_rows or "strides" in shard.layout:
            return [replace(shard, name=f"{shard.name} at {list(offsets)}") for offsets, shard in shards]
        rows += shard.shape[0]
    shape, extents = (rows, *first.shape[1:]), tuple(extent for _, shard in shards for extent in shard.extents)
    return [replace(first, layout=f"{first.layout.split()[0]} {list(shape)}", extents=extents, shape=shape)]
