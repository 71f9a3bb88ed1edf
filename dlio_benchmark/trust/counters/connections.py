"""This host's TCP connections, summed for each server. Any user may ask, and the kernel's own sockets show too.

The formats are in the kernel's linux/inet_diag.h and linux/tcp.h.
"""

import contextlib
import socket
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from operator import add, sub
from typing import NamedTuple

from dlio_benchmark.trust.counters.netlink import attributes_in, dump

_SOCK_DIAG, _BY_FAMILY, _INFO = 4, 20, 2
_CONNECTED_STATES = 0xFFF & ~(1 << 6 | 1 << 10)  # all but TIME_WAIT and LISTEN
_REQUEST = struct.Struct("=BBBxI48x")  # family, protocol, extensions, states
_ENTRY = struct.Struct("!6xH16s16s4x8s20x")  # remote port, local and remote address, cookie
# rtt, total_retrans, bytes_acked, bytes_received, data_segs_in, data_segs_out, busy_time, dsack_dups, rcv_ooopack
_TCP_INFO = struct.Struct("=68xI28xI16xQQ16xII8xQ40xI4xI")

_LEAST_INTERVAL_SECONDS = 0.1
_COST_SHARE = 0.02  # of one CPU's time, on a host with very many connections


class Traffic(NamedTuple):
    """In one direction."""

    size_bytes: int = 0
    packets: int = 0
    lost_packets: int = 0  # that were sent again; or of those that arrived, that came after a gap
    busy_seconds: float = 0  # for which sent data was on its way
    round_trip_byte_seconds: float = 0

    @property
    def loss(self) -> float:
        return max(0, self.lost_packets) / max(1, self.packets)

    @property
    def round_trip_seconds(self) -> float:
        """The mean, weighted by the bytes."""
        return self.round_trip_byte_seconds / max(1, self.size_bytes)

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(add, self, other))


class _Connection(NamedTuple):
    server: str
    local_address: str
    round_trip_seconds: float
    totals: Traffic


class ConnectionWatch:
    """What went to or came from each server since it was made. A connection's counts go when it closes."""

    def __init__(self, writes: bool) -> None:
        self._writes, self._lock, self._due = writes, threading.Lock(), 0.0
        self._last = dict(_connections(writes))
        self._by_server: dict[str, Traffic] = defaultdict(Traffic)
        self.local_addresses: dict[str, str] = {}  # by server

    def sample(self) -> None:
        """Call this often. It looks only as often as is cheap."""
        if (began := time.monotonic()) >= self._due:
            self.totals()
            self._due = began + max(_LEAST_INTERVAL_SECONDS, (time.monotonic() - began) / _COST_SHARE)

    def totals(self) -> dict[str, Traffic]:
        """By each server's address and port."""
        with self._lock:
            for cookie, now in _connections(self._writes):
                before = self._last[cookie].totals if cookie in self._last else Traffic()
                self._last[cookie] = now
                if any(change := Traffic(*map(sub, now.totals, before))):
                    change = change._replace(round_trip_byte_seconds=change.size_bytes * now.round_trip_seconds)
                    self._by_server[now.server] = self._by_server[now.server].plus(change)
                    self.local_addresses[now.server] = now.local_address
            return dict(self._by_server)


def _connections(writes: bool) -> Iterator[tuple[bytes, _Connection]]:
    for family in (socket.AF_INET, socket.AF_INET6):
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INFO - 1), _CONNECTED_STATES)
        with contextlib.suppress(OSError, AttributeError):  # a sandbox may hide them
            for entry in dump(_SOCK_DIAG, _BY_FAMILY, request):
                port, local, remote, cookie = _ENTRY.unpack_from(entry)
                info = attributes_in(entry[_ENTRY.size :]).get(_INFO, b"").ljust(_TCP_INFO.size, b"\0")  # older kernels
                rtt_us, resent, sent, received, packets_in, packets_out, busy_us, needless, after_gaps = (
                    _TCP_INFO.unpack_from(info)
                )
                totals = (
                    Traffic(sent, packets_out, resent - needless, busy_us / 1e6)
                    if writes
                    else Traffic(received, packets_in, after_gaps)
                )
                address = _address(family, remote)
                server = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
                yield cookie, _Connection(server, _address(family, local), rtt_us / 1e6, totals)


def _address(family: int, packed: bytes) -> str:
    return socket.inet_ntop(family, packed[:4] if family == socket.AF_INET else packed).removeprefix("::ffff:")
