"""A rank's end of the line from its agent."""

import json
import os
import signal
import socket

from dlio_benchmark.mpi.launcher import AGENT_VARIABLE


class News:
    def __init__(self) -> None:
        """It waits until every rank has come."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # the agent reports that
        self._line = socket.socket(fileno=int(os.environ[AGENT_VARIABLE]))
        self._lines = self._line.makefile("rb", buffering=0)
        deputy, interface = json.loads(self._lines.readline())
        self.deputy: int = deputy
        if interface:
            os.environ.setdefault("FI_TCP_IFACE", interface)

    def lost_ranks(self) -> dict[int, bool]:
        """Those that are new, and whether each was cut off."""
        lost = {}
        try:
            while self._line.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                rank, is_cut_off = json.loads(self._lines.readline())
                lost[rank] = is_cut_off
        except BlockingIOError:
            pass
        return lost
