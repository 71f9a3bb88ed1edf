"""Parsers for single values. Each takes a value as YAML or Hydra typed it, or raises ValueError."""

import math
import re
import shlex
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any, TypeVar

from dlio_benchmark import units

T = TypeVar("T")
Parser = Callable[[Any], T]

_FLAGS = dict.fromkeys(("true", "yes", "on", "y", "1"), True) | dict.fromkeys(("false", "no", "off", "n", "0"), False)


def _scalar(value: Any, expected: str) -> str:
    if isinstance(value, dict | list):
        raise ValueError(f"expected {expected}")
    return str(value).strip()


def _number(value: Any) -> Decimal:
    number, unit = units.split_quantity(_scalar(value, "a number"))
    if unit:
        raise ValueError("expected a plain number")
    return number


def _check_range(number: float, least: float, most: float, show: Callable[[Any], str] = "{:,}".format) -> None:
    if number < least:
        raise ValueError(f"expected at least {show(least)}")
    if number > most:
        raise ValueError(f"expected at most {show(most)}")


def flag(value: Any) -> bool:
    found = _scalar(value, "true or false").lower()
    if found not in _FLAGS:
        raise ValueError("expected true or false")
    return _FLAGS[found]


def text(value: Any) -> str:
    found = _scalar(value, "text")
    if "\0" in found or "\n" in found:
        raise ValueError("expected one line of text")
    return found


def word(value: Any) -> str:
    if not re.fullmatch(r"\w{1,60}", name := text(value)):
        raise ValueError("expected letters, digits and underscores")
    return name


def file_name(value: Any) -> str:
    if "/" in (name := text(value)) or name in (".", ".."):
        raise ValueError("expected a file's name, without a folder")
    return name


def output_path(value: Any) -> str:
    """A URL would be taken for a relative path, and the output lost in a folder named `s3:`."""
    if re.match(r"[A-Za-z][\w+.-]*://", path := text(value)):
        raise ValueError("expected a path, not a URL. Write to a local or mounted folder, and copy it afterwards")
    return path


def command(value: Any) -> str:
    shlex.split(line := text(value))  # raises on an open quote
    return line


def whole(least: int, most: int = 2**53) -> Parser[int]:
    def parse(value: Any) -> int:
        number = _number(value)
        if number != int(number):
            raise ValueError("expected a whole number")
        _check_range(int(number), least, most)
        return int(number)

    return parse


def real(least: float, most: float = math.inf) -> Parser[float]:
    def parse(value: Any) -> float:
        number = float(_number(value))
        _check_range(number, least, most)
        return number

    return parse


def size(least: int, most: int = 2**60) -> Parser[int]:
    def parse(value: Any) -> int:
        size_bytes = units.parse_size(_scalar(value, "a size"))
        _check_range(size_bytes, least, most, units.format_size)
        return size_bytes

    return parse


def seconds(least: float = 0, most: float = 10**7) -> Parser[float]:
    def parse(value: Any) -> float:
        duration = units.parse_seconds(_scalar(value, "a time"))
        _check_range(duration, least, most, "{:,} s".format)
        return duration

    return parse


def choice(*options: str, **aliases: str) -> Parser[str]:
    def parse(value: Any) -> str:
        found = _scalar(value, "one word").lower()
        found = aliases.get(found, found)
        if found not in options:
            raise ValueError(f"expected one of {', '.join(options)}")
        return found

    return parse


def list_of(item: Parser[T]) -> Parser[tuple[T, ...]]:
    def parse(value: Any) -> tuple[T, ...]:
        if not isinstance(value, list | tuple):
            raise ValueError("expected a list such as [1, 2]")
        return tuple(map(item, value))

    return parse


def unless(marker: int, meaning: T, parser: Parser[T]) -> Parser[T]:
    """DLIO writes -1 for a key that is not set."""
    return lambda value: meaning if str(value).strip() in (str(marker), f"{marker}.0") else parser(value)


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("expected keys and values")
    return value


Flag = Annotated[bool, flag]
Text = Annotated[str, text]
OutputPath = Annotated[str, output_path]
FileName = Annotated[str, file_name]
Positive = Annotated[int, whole(1, 2**31)]
