"""The meeting point, in rank 0's agent. It listens only until every rank has come."""

import asyncio
import contextlib
import json
import resource
import socket
import zlib

from dlio_benchmark.errors import EXIT_FAILED, BenchmarkError
from dlio_benchmark.mpi.rendezvous import wire
from dlio_benchmark.mpi.rendezvous.job import Job

MISSED_BEATS = 6
ENDING_SECONDS = 35  # after a failure or rank 0's end, for the other ranks to report and to leave

_MOST_MESSAGE_BYTES = 64 * 1024
_MOST_STRANGERS = 256  # connections, on top of one for each rank. The oldest makes way
_SPARE_FILES = 64
_NAMED_RANKS = 8
# torchrun ends an old attempt's workers within 30 s. One that outlives that is of a new pod, which counts from 0.
_OTHER_ATTEMPT_SECONDS = 45


class MeetingPoint:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._strangers: dict[wire.Connection, None] = {}
        self._members: dict[int, wire.Connection] = {}
        self._hosts: dict[int, str] = {}
        self._has_started = self._has_ended = False
        self._arrived: list[dict[str, str]] = []  # at the barrier in hand
        self._statuses: dict[int, int] = {}
        self._has_left = asyncio.Event()
        self.has_refused = False

    async def listen(self) -> int:
        """Returns the port."""
        job, (_, most_files) = self._job, resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= most_files < job.size + _MOST_STRANGERS + _SPARE_FILES:
            raise BenchmarkError(f"rank 0 may open {most_files:,} files, too few for this job. Raise ulimit -Hn.")
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        has_both = not job.is_local and socket.has_dualstack_ipv6()
        family, host = socket.AF_INET6 if has_both else socket.AF_INET, job.address if job.is_local else ""
        for port in job.ports:
            with contextlib.suppress(OSError):
                listener = socket.create_server((host, port), family=family, dualstack_ipv6=has_both)
                self._server = await asyncio.start_server(self._serve, sock=listener, backlog=socket.SOMAXCONN)
                asyncio.get_running_loop().call_later(job.join_seconds, self._give_up)
                return port
        raise BenchmarkError(f"the ports {job.ports[0]} to {job.ports[-1]} are taken. Choose another MASTER_PORT.")

    @property
    def absent(self) -> wire.Absent:
        ranks = [rank for rank in range(self._job.size) if rank not in self._members]
        return wire.Absent(len(ranks), ranks[:_NAMED_RANKS], self._job.join_seconds)

    async def wait_for_members(self) -> None:
        """Leaving first could cut off the last message on its way to them."""
        if self._has_ended:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._has_left.wait(), wire.BEAT_SECONDS)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            connection = wire.Connection(reader, writer)
            if not (hello := await self._hello_from(connection)):
                return
            connection.beat(MISSED_BEATS)
            if hello.attempt != self._job.attempt:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(connection.receive(_MOST_MESSAGE_BYTES), _OTHER_ATTEMPT_SECONDS)
                    return
            if hello.rank not in self._members and not (self._has_started or self._has_ended):
                await self._serve_member(hello, connection)

    async def _hello_from(self, connection: wire.Connection) -> wire.Hello | None:
        async def introduce() -> wire.Message | None:
            await connection.prove(self._job.key, is_server=True)
            return await connection.receive(_MOST_MESSAGE_BYTES)

        self._strangers[connection] = None
        if len(self._strangers) + len(self._members) > self._job.size + _MOST_STRANGERS:
            del self._strangers[oldest := next(iter(self._strangers))]
            oldest.close()
        try:
            hello = await asyncio.wait_for(introduce(), wire.HANDSHAKE_SECONDS)
            return hello if isinstance(hello, wire.Hello) and 0 <= hello.rank < self._job.size else None
        except (wire.Refused, OSError, EOFError, asyncio.TimeoutError) as error:
            self.has_refused |= isinstance(error, wire.Refused)
            return None
        finally:
            self._strangers.pop(connection, None)

    async def _serve_member(self, hello: wire.Hello, connection: wire.Connection) -> None:
        rank = hello.rank
        self._members[rank], self._hosts[rank] = connection, hello.host
        if len(self._members) == self._job.size:
            self._start()
        while message := await connection.receive(_MOST_MESSAGE_BYTES):
            if isinstance(message, wire.Barrier):
                self._arrive(message.values)
            elif isinstance(message, wire.Ended) and self._has_started:
                self._note_end(rank, message)
        del self._members[rank]  # before the start, its successor may take the place
        if self._has_started and rank not in self._statuses:
            self._note_end(rank, wire.Ended("died", EXIT_FAILED), connection.fell_silent)
        if not self._members:
            self._has_left.set()

    def _start(self) -> None:
        self._has_started = True
        self._server.close()
        deputy = next((rank for rank in range(self._job.size) if self._hosts[rank] != self._hosts[0]), 1)
        addresses = (connection.own_address for connection in self._members.values())
        self._tell_all(wire.Start(deputy, str(min(addresses, key=lambda address: address.is_loopback))))

    def _give_up(self) -> None:
        if not self._has_started:
            self._tell_all(self.absent)
            self._has_ended = True

    def _arrive(self, values: dict[str, str]) -> None:
        self._arrived.append(values)
        if len(self._arrived) == self._job.size:
            every = {key: value for each in self._arrived for key, value in each.items()}
            self._arrived = []
            self._tell_all(wire.Passed(zlib.compress(json.dumps(every).encode())))

    def _note_end(self, rank: int, ended: wire.Ended, is_cut_off: bool = False) -> None:
        self._statuses[rank] = ended.status
        if ended.manner == "aborted" or len(self._statuses) == self._job.size:
            self._end()
        elif ended.manner == "died" and not self._has_ended:
            self._tell_all(wire.Lost(rank, is_cut_off))
        if ended.status or rank == 0:
            asyncio.get_running_loop().call_later(ENDING_SECONDS, self._end)

    def _end(self) -> None:
        self._tell_all(wire.End(next((status for _, status in sorted(self._statuses.items()) if status), 0)))
        self._has_ended = True

    def _tell_all(self, message: wire.Message) -> None:
        for connection in () if self._has_ended else self._members.values():
            connection.send(message)
