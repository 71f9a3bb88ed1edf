"""Sizes, counts and times: parsed as people write them, printed with true units."""

import re
from decimal import Decimal

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_PREFIXES = "kmgtp"
_SIZE_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _prefix in enumerate(_PREFIXES, start=1):
    # A bare letter is binary, as in IOR, fio and dd.
    _SIZE_UNITS |= dict.fromkeys((_prefix, f"{_prefix}i", f"{_prefix}ib"), 1024**_power)
    _SIZE_UNITS[f"{_prefix}b"] = 1000**_power

_TIME_UNITS = {
    name: Decimal(seconds)
    for seconds, names in {
        "1e-9": "ns",
        "1e-6": "us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s",
        "1e-3": "ms msec",
        "1": "s sec secs second seconds",
        "60": "m min mins minute minutes",
        "3600": "h hr hour hours",
        "86400": "d day days",
    }.items()
    for name in names.split()
}

_QUANTITY = re.compile(r"([+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?)\s*([^\d\s.,].*)?")


def split_quantity(text: str) -> tuple[Decimal, str]:
    """Split '1.5 GiB' into its number and its unit. A comma is refused: 1,500 has two readings."""
    match = _QUANTITY.fullmatch(text.strip())
    if not match:
        hint = ", written with a decimal point and no commas" if "," in text else ""
        raise ValueError(f"expected a number{hint}")
    return Decimal(match[1]), match[2] or ""


def size_unit(unit: str) -> int:
    if unit.lower() not in _SIZE_UNITS:
        raise ValueError("expected a size such as 4096, 4MiB (2^20 bytes each) or 4MB (10^6)")
    return _SIZE_UNITS[unit.lower()]


def parse_size(text: str) -> int:
    number, unit = split_quantity(text)
    size_bytes = number * size_unit(unit)
    if not unit and size_bytes != int(size_bytes):
        raise ValueError("expected a whole number of bytes, or a size with a unit such as 1.5MiB")
    return int(size_bytes)


def parse_seconds(text: str) -> float:
    number, unit = split_quantity(text)
    if unit and unit.lower() not in _TIME_UNITS:
        raise ValueError("expected a time such as 5, 5s, 20ms or 2h")
    return float(number * _TIME_UNITS[unit.lower() or "s"])


def format_size(size_bytes: float) -> str:
    for power in range(len(_PREFIXES), 0, -1):
        if size_bytes >= 1024**power:
            return f"{size_bytes / 1024**power:.4g} {_PREFIXES[power - 1].upper()}iB"
    return f"{size_bytes:.0f} B"


def format_rate(bytes_per_second: float) -> str:
    return f"{format_size(bytes_per_second)}/s"


def format_seconds(seconds: float) -> str:
    for unit_seconds, unit, least in ((3600, "h", 7200), (60, "min", 120), (1, "s", 0.9995), (1e-3, "ms", 1e-3)):
        if seconds >= least:
            return f"{seconds / unit_seconds:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us" if seconds else "0 s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_table(rows: list[list[str]]) -> str:
    """Plain columns, as wide as their content."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def marked_as_scaled(name: str, scale: float) -> str:
    return name if scale == 1 else f"{name} (scaled to {scale:.6g})"
