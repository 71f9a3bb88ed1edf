"""The messenger of a rank that has an agent.

Over libfabric's TCP, MPICH tries a send again and again until it has a connection, which a dead peer never gives. It
is told to give up at once, and the sends wait here. MPI's own barrier would fail then, so that is made of such sends.
"""

import ctypes
import json
import math
import os
import signal
import socket
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dlio_benchmark.errors import BenchmarkError
from dlio_benchmark.mpi.launcher import AGENT_VARIABLE, Launch
from dlio_benchmark.mpi.messenger import Messenger
from dlio_benchmark.mpi.rendezvous.job import BLOCKED, CONNECT_SECONDS
from dlio_benchmark.terminal import tell

_MESSAGE, _BARRIER, _LAST_BARRIER = range(3)  # tags
_SEND_ATTEMPTS = 3
_FINISH_SECONDS = 10
_NEWS_SECONDS = 5  # for the agent to tell of the loss that explains an error of MPI's


class AgentMessenger(Messenger):
    def __init__(self, launch: Launch) -> None:
        """It waits until every rank has come."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # the agent reports that
        self._news = socket.socket(fileno=int(os.environ[AGENT_VARIABLE]))
        self._lines = self._news.makefile("rb", buffering=0)
        deputy, interface = json.loads(self._lines.readline())
        if interface:
            os.environ.setdefault("FI_TCP_IFACE", interface)
        self._unsent: dict[int, deque[tuple[int, object]]] = defaultdict(deque)
        self._tried_since: dict[int, float] = {}
        self._error, self._error_due = "", math.inf
        self._has_news, self._at_work = False, 1
        super().__init__(launch)
        self._news.send(b"ready")
        self.deputy, self._at_work = deputy, self.size
        _set_control_variable(b"MPIR_CVAR_CH4_OFI_MAX_EAGAIN_RETRY", _SEND_ATTEMPTS)

    def send(self, rank: int, message: object, tag: int = _MESSAGE) -> None:
        self._unsent[rank].append((tag, message))
        self._flush(rank)

    def all_sent(self) -> bool:
        for rank in list(self._unsent):
            self._flush(rank)
        with self._deferring_errors():
            return super().all_sent() and not self._unsent
        return False

    def receive(self) -> Any:
        with self._deferring_errors():
            message = self._world.improbe(tag=_MESSAGE) or self._world.improbe(tag=_MESSAGE)
            return message.recv() if message else None

    def lost_ranks(self) -> dict[int, bool]:
        lost = {}
        while self._news_has_come():
            rank, is_cut_off = json.loads(self._lines.readline())
            lost[rank], self._has_news = is_cut_off, True
        if time.monotonic() > self._error_due and not self._has_news:
            self._has_news = True
            raise BenchmarkError(f"a connection to another rank broke ({self._error}). Check the network.")
        return lost

    def start_barrier(self, tag: int = _BARRIER) -> Callable[[], bool]:
        """In each round, a rank hears from one that is twice as far away as in the last."""

        def rounds(size: int) -> Iterator[bool]:
            for distance in (1 << power for power in range((size - 1).bit_length())):
                self.send((self.rank + distance) % size, None, tag)
                while not self._has_heard((self.rank - distance) % size, tag):
                    yield False
            while self._unsent:
                self.all_sent()
                yield False

        steps = rounds(self._at_work)
        return lambda: next(steps, True)

    def allow_narrowing(self) -> None:
        pass

    def narrow(self, ranks: int) -> None:
        self._at_work = ranks

    def finish(self) -> None:
        """MPICH's end waits for nobody, and would close the connections of a rank that has yet to hear from us."""
        self._at_work = self.size
        passed, deadline = self.start_barrier(_LAST_BARRIER), time.monotonic() + _FINISH_SECONDS
        while not passed() and time.monotonic() < deadline:
            time.sleep(0.001)
        super().finish()

    def _has_heard(self, rank: int, tag: int) -> bool:
        self.all_sent()
        with self._deferring_errors():
            if message := self._world.improbe(rank, tag):
                message.recv()
                return True
        return False

    def _flush(self, rank: int) -> None:
        waiting = self._unsent[rank]
        try:
            while waiting:
                self._sending.append(self._world.isend(waiting[0][1], rank, waiting[0][0]))
                waiting.popleft()
            del self._unsent[rank]
            self._tried_since.pop(rank, None)
        except self._mpi.Exception:  # there is no connection yet
            since = self._tried_since.setdefault(rank, time.monotonic())
            if time.monotonic() > since + CONNECT_SECONDS and not self._has_news:
                tell(f"rank {self.rank} cannot reach rank {rank}: {BLOCKED}")  # so a fault might not reach rank 0
                signal.raise_signal(signal.SIGKILL)  # which the agent tells of as a loss

    def _news_has_come(self) -> bool:
        try:
            return bool(self._news.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except (BlockingIOError, ConnectionError):
            return False

    @contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except self._mpi.Exception as error:
            self._error = str(error).splitlines()[-1]
            self._error_due = min(self._error_due, time.monotonic() + _NEWS_SECONDS)


def _set_control_variable(name: bytes, value: int) -> None:
    """Through MPI's tool interface, as one from the environment would hold for MPI's own start too."""
    library, (level, index, count) = ctypes.CDLL(os.environ["MPI4PY_LIBMPI"]), (ctypes.c_int() for _ in range(3))
    handle = ctypes.c_void_p()
    library.MPI_T_init_thread(0, ctypes.byref(level))
    if not library.MPI_T_cvar_get_index(name, ctypes.byref(index)):  # an MPICH without libfabric has none
        library.MPI_T_cvar_handle_alloc(index, None, ctypes.byref(handle), ctypes.byref(count))
        library.MPI_T_cvar_write(handle, ctypes.byref(ctypes.c_int(value)))
