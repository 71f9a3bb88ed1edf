"""Reading stored JSON, which may be damaged, huge or another program's."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dlio_benchmark.config.yamlfile import read_text
from dlio_benchmark.errors import InputError
from dlio_benchmark.units import MIB

Json = dict[str, Any]

MAX_BYTES = 64 * MIB


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Whatever goes wrong while a file's content is picked apart is that file's fault."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        raise InputError(f"is damaged, or is not a result ({detail}). Restore it, or run again.", str(path)) from None


def parse_json(text: str) -> Json:
    """The bare NaN that DLIO 2.0 writes is read as null."""
    document = json.loads(text, parse_constant=lambda _: None, parse_float=_finite_or_none)
    if not isinstance(document, dict):
        raise ValueError("expected a JSON object")
    return document


def read_json(path: Path) -> Json:
    with blaming(path):
        return parse_json(read_text(path, MAX_BYTES))


def positive(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-30 < value < 1e30:
        raise ValueError(f"expected a positive number, found {value!r:.40}")
    return value


def _finite_or_none(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None
