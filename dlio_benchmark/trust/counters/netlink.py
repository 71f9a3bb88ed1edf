"""Asking the kernel for a list over netlink, as `tc` and `ss` do. The formats are in its linux/netlink.h."""

import socket
import struct
from collections.abc import Iterator

_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence number, port
_ATTRIBUTE = struct.Struct("=HH")  # length, type
_DUMP_REQUEST = 0x301
_LAST_CONTROL_TYPE = 15  # such a message ends the list, or is an error
_TYPE_MASK = 0x3FFF


def dump(protocol: int, request_type: int, request: bytes) -> Iterator[bytes]:
    """Each entry, without its header. It raises OSError."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as kernel:
        kernel.settimeout(1)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), request_type, _DUMP_REQUEST, 1, 0) + request)
        while answer := kernel.recv(1 << 16):
            while answer:
                length, kind, *_ = _HEADER.unpack_from(answer)
                if kind <= _LAST_CONTROL_TYPE:
                    return
                yield answer[_HEADER.size : length]
                answer = answer[_aligned(length) :]


def attributes_in(content: bytes) -> dict[int, bytes]:
    attributes = {}
    while len(content) >= _ATTRIBUTE.size:
        length, kind = _ATTRIBUTE.unpack_from(content)
        attributes[kind & _TYPE_MASK] = content[_ATTRIBUTE.size : length]
        content = content[max(_aligned(length), _ATTRIBUTE.size) :]
    return attributes


def _aligned(length: int) -> int:
    return length + -length % 4
