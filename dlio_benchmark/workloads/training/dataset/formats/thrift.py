"""Just enough of Thrift's compact protocol to step over a Parquet page's header."""

_INTEGERS = (4, 5, 6)
_FIXED_BYTES = {1: 0, 2: 0, 3: 1, 7: 8}
_BINARY, _STRUCT = 8, 12


def read_struct(data: bytes) -> tuple[dict[int, int], int]:
    """The integer fields at the top of the struct that starts `data`, by number; and the struct's length.

    Raises IndexError if the data ends first, and ValueError if it is no such struct.
    """
    found: dict[int, int] = {}
    at = number = depth = 0
    while depth >= 0:
        delta, kind = divmod(data[at], 16)
        at += 1
        number += delta if depth == 0 else 0
        if kind in _INTEGERS or kind == _BINARY:
            value = shift = 0
            while data[at] & 0x80:
                value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
            value, at = value | data[at] << shift, at + 1
            if kind == _BINARY:
                at += value
            elif depth == 0:
                found[number] = (value >> 1) ^ -(value & 1)
        elif kind in _FIXED_BYTES:
            at += _FIXED_BYTES[kind]
        elif kind in (0, _STRUCT):
            depth += 1 if kind else -1
        else:
            raise ValueError(f"a page's header has no field of type {kind}")
    return found, at
