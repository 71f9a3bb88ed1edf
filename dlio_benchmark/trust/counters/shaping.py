"""The rate to which `tc` holds an interface, asked of the kernel as `tc qdisc show` does.

The layouts are those of the kernel's linux/rtnetlink.h and linux/pkt_sched.h.
"""

import contextlib
import socket
import struct
from collections.abc import Iterator

_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence number, port
_QDISC = struct.Struct("=B3xiIII")  # family, interface, handle, parent, info
_ATTRIBUTE = struct.Struct("=HH")  # length, type
_NEW_QDISC, _GET_QDISC, _DUMP_REQUEST, _ROOT = 36, 38, 0x301, 0xFFFFFFFF
_KIND, _OPTIONS, _TBF_PARAMETERS, _TBF_RATE64 = 1, 2, 1, 4
_TYPE_MASK = 0x3FFF


def shaped_rates() -> dict[int, float]:
    """Bytes a second, by the index of each interface whose root is a token bucket."""
    rates: dict[int, float] = {}
    with contextlib.suppress(OSError, AttributeError, struct.error):
        for message in _qdisc_messages():
            _, interface, _, parent, _ = _QDISC.unpack_from(message)
            attributes = _attributes(message[_QDISC.size :])
            if parent == _ROOT and attributes.get(_KIND) == b"tbf\0":
                options = _attributes(attributes[_OPTIONS])
                if _TBF_RATE64 in options:
                    (rates[interface],) = struct.unpack("=Q", options[_TBF_RATE64])
                else:
                    (rates[interface],) = struct.unpack_from("=8xI", options[_TBF_PARAMETERS])
    return rates


def _qdisc_messages() -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.settimeout(1)
        request = _QDISC.pack(0, 0, 0, 0, 0)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _GET_QDISC, _DUMP_REQUEST, 1, 0) + request)
        while answer := kernel.recv(1 << 16):
            while answer:
                length, kind, *_ = _HEADER.unpack_from(answer)
                if kind != _NEW_QDISC:  # the end of the list, or an error
                    return
                yield answer[_HEADER.size : length]
                answer = answer[_aligned(length) :]


def _attributes(content: bytes) -> dict[int, bytes]:
    attributes = {}
    while len(content) >= _ATTRIBUTE.size:
        length, kind = _ATTRIBUTE.unpack_from(content)
        attributes[kind & _TYPE_MASK] = content[_ATTRIBUTE.size : length]
        content = content[max(_aligned(length), _ATTRIBUTE.size) :]
    return attributes


def _aligned(length: int) -> int:
    return length + -length % 4
