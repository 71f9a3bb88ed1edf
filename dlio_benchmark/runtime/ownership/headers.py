"""Telling a real checkpoint from DLIO's bare bytes. Noise can start with any magic number, so a header must parse."""

import contextlib
import io
import json
import pickletools
import struct
import warnings

from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.units import KIB, MIB

_HEAD_BYTES = 64 * KIB
_MOST_SAFETENSORS_HEADER_BYTES = 100 * MIB
_ZIP_HEADER = struct.Struct("<4s5H3I2H")
_CONVINCING_OPCODES = 16
_LENGTH_BYTES = {"BINBYTES": 4, "BINUNICODE": 4, "BINSTRING": 4, "BINBYTES8": 8, "BINUNICODE8": 8, "BYTEARRAY8": 8}
_OPCODE_NAMES = {opcode.code.encode("latin-1"): opcode.name for opcode in pickletools.opcodes}


def has_real_header(storage: Storage, key: str, size_bytes: int) -> bool:
    """Whether the file starts as torch.save, in either of its formats, or safetensors would start it."""
    (head,) = storage.read_pieces(key, [range(min(size_bytes, _HEAD_BYTES))])
    return _is_zip(head) or _is_pickle(head, size_bytes) or _is_safetensors(storage, key, head, size_bytes)


def _is_zip(head: bytes) -> bool:
    if len(head) < _ZIP_HEADER.size:
        return False
    magic, version, _, method, *_, name_bytes, _ = _ZIP_HEADER.unpack_from(head)
    name = head[_ZIP_HEADER.size :][:name_bytes]
    is_plausible = version & 0xFF < 100 and method < 100 and 0 < name_bytes == len(name)
    return magic == b"PK\3\4" and is_plausible and min(name) >= ord(" ")


def _is_pickle(head: bytes, size_bytes: int) -> bool:
    stream, names, end = io.BytesIO(head), [], 0
    with warnings.catch_warnings(), contextlib.suppress(ValueError, OverflowError, MemoryError):
        warnings.simplefilter("ignore")  # noise holds invalid escapes
        for opcode, _, _ in pickletools.genops(stream):
            names.append(opcode.name)
            end = stream.tell()
            if len(names) == _CONVINCING_OPCODES:
                return True
    has_protocol = len(head) > 1 and head[0] == 0x80 and 2 <= head[1] <= 5
    if names[-1:] == ["STOP"]:
        return len(names) >= (3 if has_protocol else 4) and _has_sound_stack(head[:end])
    # Or else it stopped at a long value, such as an array's data, that runs past the head.
    length_bytes = _LENGTH_BYTES.get(_OPCODE_NAMES.get(head[end : end + 1], ""), 0)
    length = int.from_bytes(head[end + 1 :][:length_bytes], "little")
    return has_protocol and length_bytes > 0 and len(head) < end + 1 + length_bytes + length < size_bytes


def _has_sound_stack(pickle: bytes) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pickletools.dis(pickle, out=io.StringIO())
    except (ValueError, LookupError):
        return False
    return True


def _is_safetensors(storage: Storage, key: str, head: bytes, size_bytes: int) -> bool:
    header_bytes = int.from_bytes(head[:8], "little")
    if not 2 <= header_bytes <= min(size_bytes - 8, _MOST_SAFETENSORS_HEADER_BYTES):
        return False
    (header,) = storage.read_pieces(key, [range(8, 8 + header_bytes)])
    try:
        return isinstance(json.loads(header), dict)
    except (ValueError, RecursionError):
        return False
