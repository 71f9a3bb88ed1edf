"""Which safetensors files of a folder are the model. Many also hold a second copy, an optimizer or an adapter."""

import re
from collections import defaultdict
from pathlib import Path, PurePath

from dlio_benchmark.config import limits
from dlio_benchmark.config.yamlfile import read_text
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.jsonfile import parse_json

_INDEX = ".safetensors.index.json"
_NUMBERED = re.compile(r"(?P<stem>.*?)(?:[-_.]?\d+(?:-of-(?P<total>\d+))?)?", re.DOTALL)
_NOT_THE_MODEL = re.compile(r"optim|scheduler|rng_state|random_state|adapter", re.IGNORECASE)


def weight_files(folder: Path) -> list[Path]:
    """Empty if the folder has no weights."""
    indexes = {path.name.removesuffix(_INDEX): path for path in folder.glob(f"*{_INDEX}")}
    if (stem := _the_model(list(indexes), folder)) is not None:
        listed = _listed_in(indexes[stem])
        if missing := [path for path in listed if not path.is_file()]:
            if len(missing) < len(listed):
                there = len(listed) - len(missing)
                raise ValueError(f"only {there} of its {len(listed)} shards are there: {missing[0].name} is not")
        else:
            return listed
    return _by_their_names(folder)  # an index none of whose files are there was left by a conversion, or fetched alone


def _listed_in(index: Path) -> list[Path]:
    files = parse_json(read_text(index, limits.MODEL_INDEX_BYTES, limits.MODEL_INDEX_VALUES)).get("weight_map")
    if not files or not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ValueError(f"{index.name} has no weight_map from tensors to files")
    names = sorted(set(files.values()))
    for name in names:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise ValueError(f"{index.name} names {name!r:.60}, which is outside its folder")
    return [index.parent / name for name in names]


def _by_their_names(folder: Path) -> list[Path]:
    sets: dict[str, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))  # by stem, then number of shards
    for path in sorted(folder.glob("[!.]*.safetensors")):  # macOS leaves a hidden ._ file beside each
        if path.is_file() and (match := _NUMBERED.fullmatch(path.stem)):
            sets[match["stem"]][int(match["total"] or 0)].append(path)
    if (stem := _the_model(list(sets), folder)) is None:
        return []
    total, paths = max(sets[stem].items())  # the shards, if it is also there whole
    if len(paths) < total:  # there is one more if they count from zero
        raise ValueError(f"only {len(paths)} of its {total} shards are there")
    return paths


def _the_model(stems: list[str], folder: Path) -> str | None:
    """`model` is the name that transformers loads, and `consolidated` is Mistral's second copy."""
    if "model" in stems:
        return "model"
    stems = sorted(stem for stem in stems if not _NOT_THE_MODEL.search(stem))
    stems = [stem for stem in stems if stem != "consolidated"] or stems
    if len(stems) > 1:
        raise InputError(
            f"it holds several sets of weights ({', '.join(stems):.100}). Set run.model_from to the one file that "
            f"is the model, or list its files in model{_INDEX}.",
            str(folder),
        )
    return stems[0] if stems else None
