"""Reading stored JSON, which may be damaged, huge or another program's."""

import json
import math
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from dlio_benchmark.config import limits
from dlio_benchmark.config.yamlfile import read_text
from dlio_benchmark.errors import InputError

Json = dict[str, Any]
T = TypeVar("T")


def damaged(path: Path, detail: object) -> InputError:
    return InputError(f"is damaged, or is not a result ({detail!s:.200}). Restore it, or run again.", str(path))


def parse_json(text: str) -> Json:
    """The bare NaN that DLIO 2.0 writes is read as null."""
    document = json.loads(text, parse_constant=lambda _: None, parse_float=_finite_or_none)
    if not isinstance(document, dict):
        raise ValueError("expected a JSON object")
    return document


def read_json(
    path: Path, size: limits.Limit = limits.RESULT_BYTES, values: limits.Limit = limits.RESULT_VALUES
) -> Json:
    text = read_text(path, size, values)
    try:
        return parse_json(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from None


def parse_as(kind: type[T], document: object, source: Path) -> T:
    """From JSON values to a type. Fields that the type does not know are passed over."""
    try:
        return msgspec.convert(document, kind)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise damaged(source, str(error).replace("`$.", "`")) from None


def _finite_or_none(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None
