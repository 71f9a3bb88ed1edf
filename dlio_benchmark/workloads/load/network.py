"""From one host to another, with no storage in between. It uses the addresses by which they reach the storage.

A receiver listens on a free port for the length of the test. It only counts, and only what follows a random token.
"""

import contextlib
import hmac
import secrets
import socket
import threading
import time
from typing import NamedTuple

from dlio_benchmark.activity import Activity
from dlio_benchmark.units import MIB

_STREAMS = 4
_TOKEN_BYTES = 16
_WARM_UP_SHARE = 0.25
_NAP_SECONDS = 0.05


class Target(NamedTuple):
    address: str
    port: int
    token: bytes


class Receiver:
    """Making one raises OSError where a job may not listen."""

    def __init__(self, address: str) -> None:
        self._listener = socket.create_server(
            (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        )
        self.target = Target(address, self._listener.getsockname()[1], secrets.token_bytes(_TOKEN_BYTES))
        self._counts = [0] * _STREAMS

    def rate(self, seconds: float, activity: Activity) -> float | None:
        """It is measured here, as a sender's bytes may still be in its buffers. None if nothing came."""
        end = time.monotonic() + seconds
        with self._listener:
            self._listener.settimeout(seconds)
            threads = [threading.Thread(target=self._count, args=(each, end), daemon=True) for each in range(_STREAMS)]
            for thread in threads:
                thread.start()
            _wait_until(end - (1 - _WARM_UP_SHARE) * seconds, activity)
            began, before = time.monotonic(), sum(self._counts)
            _wait_until(end, activity)
            return (sum(self._counts) - before) / max(time.monotonic() - began, _NAP_SECONDS) or None

    def _count(self, stream: int, end: float) -> None:
        buffer = bytearray(MIB)
        with contextlib.suppress(OSError):
            while time.monotonic() < end:
                with self._listener.accept()[0] as connection:
                    connection.settimeout(max(end - time.monotonic(), _NAP_SECONDS))
                    if hmac.compare_digest(connection.recv(_TOKEN_BYTES, socket.MSG_WAITALL), self.target.token):
                        while time.monotonic() < end and (count := connection.recv_into(buffer)):
                            self._counts[stream] += count


def send(target: Target, seconds: float, activity: Activity) -> None:
    """A firewall in the way leaves the receiver with nothing, which is how that is reported."""
    end, data = time.monotonic() + seconds, secrets.token_bytes(MIB)

    def stream() -> None:
        with contextlib.suppress(OSError), socket.create_connection(target[:2], seconds) as connection:
            connection.sendall(target.token)
            while time.monotonic() < end:
                connection.sendall(data)

    for _ in range(_STREAMS):
        threading.Thread(target=stream, daemon=True).start()
    _wait_until(end, activity)


def _wait_until(moment: float, activity: Activity) -> None:
    while (left_seconds := moment - time.monotonic()) > 0:
        time.sleep(min(left_seconds, _NAP_SECONDS))
        activity.advance()
