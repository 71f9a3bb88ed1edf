"""The parent of one rank. It passes messages between the rank and the meeting point, and ends as the job does."""

import asyncio
import contextlib
import fcntl
import ipaddress
import json
import os
import signal
import socket
from pathlib import Path
from typing import Any

from dlio_benchmark.errors import EXIT_FAILED, BenchmarkError
from dlio_benchmark.mpi.rendezvous import wire
from dlio_benchmark.mpi.rendezvous.job import BLOCKED, CONNECT_SECONDS, Job
from dlio_benchmark.mpi.rendezvous.joining import MOST_MESSAGE_BYTES, Joining
from dlio_benchmark.mpi.rendezvous.pmi import BARRIER_OUT, Pmi, failure_status
from dlio_benchmark.mpi.rendezvous.server import ENDING_SECONDS, MeetingPoint
from dlio_benchmark.terminal import tell

_GRACE_SECONDS = 3  # from the job's end until its ranks are killed
_SIOCGIFADDR = 0x8915
_NOT_LOADED = "a rank did not load MPI in time. If its install is slow to read, raise DLIO_JOIN_TIMEOUT."


def run_agent(job: Job, pid: int, pmi: socket.socket, news: socket.socket) -> int:
    """Returns the job's exit status. The loop is not closed, as that would wait for a look-up of a name."""
    return asyncio.new_event_loop().run_until_complete(_Agent(job, pid, news).run(pmi))


class _Agent:
    def __init__(self, job: Job, pid: int, news: socket.socket) -> None:
        self._job, self._pid, self._news, self._pmi = job, pid, news, Pmi(job.size)
        self._lost_rank: int | None = None
        self._start_limit: asyncio.TimerHandle | None = None

    async def run(self, pmi: socket.socket) -> int:
        job, loop = self._job, asyncio.get_running_loop()
        self._exit_code = loop.run_in_executor(None, self._wait_for_rank)
        point = MeetingPoint(job) if job.rank == 0 else None
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                loop.add_signal_handler(number, self._signal_rank, number)
        try:
            joining = asyncio.create_task(Joining(job, point).join())
            either: list[asyncio.Future[Any]] = [joining, self._exit_code]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not joining.done():
                raise BenchmarkError(f"rank {job.rank} was stopped while it waited for the others. Run the job again.")
            self._connection, start = joining.result()
            status = await self._supervise(pmi, start)
            self._connection.close()
        except BenchmarkError as error:
            tell(f"{job.program}: error: {error}")
            status = error.exit_status
        self._signal_rank(signal.SIGKILL)
        await asyncio.wait([self._exit_code], timeout=_GRACE_SECONDS)  # one that is stuck in the storage cannot die yet
        if point:
            await point.wait_for_members()
        return status

    async def _supervise(self, pmi: socket.socket, start: wire.Start) -> int:
        own = self._connection.own_address
        self._tell_rank(start.deputy, _interface_with(start.address if own.is_loopback else str(own)))
        self._limit_start(self._job.join_seconds, _NOT_LOADED)
        reader, self._to_rank = await asyncio.open_unix_connection(sock=pmi)
        serving = asyncio.create_task(self._serve_rank(reader))
        while not isinstance(message := await self._connection.receive(MOST_MESSAGE_BYTES), wire.End | None):
            if isinstance(message, wire.Passed):
                self._pmi.learn(message)
                self._limit_start(CONNECT_SECONDS, BLOCKED)
                self._to_rank.write(f"{BARRIER_OUT}\n".encode())
            elif isinstance(message, wire.Lost):
                self._note_loss(message)
        if not message:
            self._note_loss(wire.Lost(0, self._connection.fell_silent))
        await asyncio.wait([serving], timeout=_GRACE_SECONDS if message else ENDING_SECONDS)
        status = message.status if message else EXIT_FAILED
        if status and self._job.leads_pod and (self._job.rank or self._lost_rank is not None):
            why = "Rank 0's output says why" if self._lost_rank is None else f"Rank {self._lost_rank} went first"
            tell(f"{self._job.program}: the job ended with exit status {status}. {why}.")
        return status

    async def _serve_rank(self, reader: asyncio.StreamReader) -> None:
        """Until the rank has ended."""
        with contextlib.suppress(OSError):
            while line := await reader.readline():
                if isinstance(answer := self._pmi.answer(line.decode(errors="replace")), str):
                    self._to_rank.write(f"{answer}\n".encode())
                    continue
                self._connection.send(answer)
                if isinstance(answer, wire.Ended):
                    return
        code = await self._exit_code
        if code >= 0 and self._has_rank_started_mpi():
            self._connection.send(wire.Ended("finished", code))
        else:
            self._connection.send(wire.Ended("died", failure_status(code)))

    def _limit_start(self, seconds: float, cause: str) -> None:
        """MPI's start would wait for ever: first for every rank to load it, and then for its connections."""

        def give_up() -> None:
            if not (self._has_rank_started_mpi() or self._exit_code.done()):
                tell(f"{self._job.program}: error: {cause}")
                self._signal_rank(signal.SIGKILL)

        if self._start_limit:
            self._start_limit.cancel()
        self._start_limit = asyncio.get_running_loop().call_later(seconds, give_up)

    def _note_loss(self, lost: wire.Lost) -> None:
        self._lost_rank = lost.rank if self._lost_rank is None else self._lost_rank
        self._tell_rank(lost.rank, lost.is_cut_off)
        if not self._has_rank_started_mpi():  # then it hears no news, and has nothing to report
            self._signal_rank(signal.SIGKILL)

    def _has_rank_started_mpi(self) -> bool:
        try:
            return bool(self._news.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError:
            return False

    def _tell_rank(self, *values: object) -> None:
        with contextlib.suppress(OSError):
            self._news.send(f"{json.dumps(values)}\n".encode(), socket.MSG_DONTWAIT)

    def _signal_rank(self, number: int) -> None:
        os.kill(self._pid, number)

    def _wait_for_rank(self) -> int:
        """Negative for a signal. The rank is not reaped, so its id cannot pass to a process that we then signal."""
        ended = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)
        assert ended
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _interface_with(address: str) -> str:
    """MPI's own choice could be one that the other hosts cannot reach, such as a container bridge."""
    own = ipaddress.ip_address(address)
    if own.version == 6:
        lines = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        return next((words[-1] for words in lines if words[0] == own.packed.hex()), "")
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                if fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24] == own.packed:
                    return name
    return ""
