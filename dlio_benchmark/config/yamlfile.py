"""Reads a YAML file that a person wrote: any usual encoding, within fixed limits, and with plain errors."""

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from dlio_benchmark.config import limits
from dlio_benchmark.errors import InputError

_BaseLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_BaseLoader):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def _decimal_or_text(loader: _Loader, node: yaml.ScalarNode) -> int | float | str:
    """YAML 1.1 would read 010 as eight and 1:30 as ninety. Such values stay text, for the key to judge."""
    if re.fullmatch(r"-?(0|[1-9]\d{0,30})", node.value):
        return int(node.value)
    return float(node.value) if re.fullmatch(r"-?\d{1,30}\.\d+", node.value) else str(node.value)


def _null_or_home(loader: _Loader, node: yaml.ScalarNode) -> str | None:
    """To YAML a lone ~ is null, but people write it for their home folder."""
    return "~" if node.value == "~" else None


_Loader.add_constructor("tag:yaml.org,2002:null", _null_or_home)
for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _decimal_or_text)


def read_bytes(path: Path, limit: limits.Limit) -> bytes:
    try:
        with path.open("rb") as file:
            limit.check(size_bytes := os.fstat(file.fileno()).st_size, path)
            content = file.read(size_bytes or limit.most + 1)  # a read allocates all it asks for; a pipe has no size
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}. Check the path.", str(path)) from None
    limit.check(len(content), path)
    return content


def decode(content: bytes, errors: str = "strict") -> str:
    """Any form of Unicode. An older code page is not guessed at, as a wrong guess would name another folder."""
    return content.decode(json.detect_encoding(content), errors)


def read_text(path: Path, limit: limits.Limit, json_values: limits.Limit | None = None) -> str:
    content = read_bytes(path, limit)
    if json_values:
        json_values.check(limits.count_json_values(content), path)
    try:
        return decode(content)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8 text. Save the file as UTF-8.", str(path)) from None


def read_yaml(path: Path) -> Any:
    source = read_text(path, limits.YAML_BYTES).rstrip("\x1a")
    try:
        _check_limits(source, path)
        documents = [document for document in yaml.load_all(source, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        near = "".join(source.splitlines()[max(0, line - 1) : line + 1])
        odd_space = re.search("[\t\xa0]", near)
        remedy = "Use plain spaces, not tabs or no-break spaces." if odd_space else "Correct the YAML there."
        if "```" in near:
            remedy = "Remove the code fence (```) that was copied with it."
        problem = re.sub(r" '[^' ]{4,}'", "", str(error.problem))  # what it quotes may be a secret
        raise InputError(f"line {line + 1}: {problem}. {remedy}", str(path)) from None
    except (yaml.YAMLError, ValueError, KeyError):
        raise InputError("is not YAML text. Save it as plain UTF-8.", str(path)) from None
    if len(documents) != 1:
        raise InputError(f"holds {len(documents)} YAML documents. It must hold exactly one.", str(path))
    limits.check_settings_size(documents[0], path)
    return documents[0]


def _check_limits(source: str, path: Path) -> None:
    """Walk the parser's events, which builds nothing, so an alias bomb costs only its own length."""
    total = 0
    anchored: dict[str | None, tuple[int, int]] = {}  # values and depth under each anchor
    nest: list[tuple[str | None, int]] = []
    deepest = [0]  # the greatest depth reached within each open collection
    for event in yaml.parse(source, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            nest.append((event.anchor, total))
            deepest.append(len(nest))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), reached = nest.pop(), deepest.pop()
            anchored[anchor] = total - before, reached - len(nest)
            deepest[-1] = max(deepest[-1], reached)
        elif isinstance(event, yaml.AliasEvent):
            circular = any(anchor == event.anchor for anchor, _ in nest)
            values, depth = (limits.YAML_VALUES.most, 0) if circular else anchored.get(event.anchor, (1, 0))
            total += values
            deepest[-1] = max(deepest[-1], len(nest) + depth)
        elif isinstance(event, yaml.ScalarEvent):
            total += 1
        limits.YAML_LEVELS.check(deepest[-1], path)
        limits.YAML_VALUES.check(total, path)
