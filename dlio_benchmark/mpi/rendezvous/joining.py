"""Finding the meeting point, and waiting there until the job starts."""

import asyncio
import socket
import time
from typing import NamedTuple

from dlio_benchmark.errors import BenchmarkError
from dlio_benchmark.mpi.rendezvous import wire
from dlio_benchmark.mpi.rendezvous.job import Job
from dlio_benchmark.mpi.rendezvous.server import MISSED_BEATS, MeetingPoint
from dlio_benchmark.terminal import tell
from dlio_benchmark.units import format_seconds

MOST_MESSAGE_BYTES = 64 << 20

_MISSED_BEATS = MISSED_BEATS + 3  # so that in a partition, rank 0 reports first
_NOTE_SECONDS = 10
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2  # thousands of pods must not flood the name server
_ALIKE = "the same command line, version, WORLD_SIZE and DLIO_JOB_SECRET"
_LONGER = "If pods take longer to start, raise DLIO_JOIN_TIMEOUT."


class Joined(NamedTuple):
    connection: wire.Connection
    start: wire.Start


class Joining:
    """Rank 0's has the meeting point, and joins it like any other."""

    def __init__(self, job: Job, point: MeetingPoint | None) -> None:
        self._job, self._point = job, point
        self._address, self._ports = "127.0.0.1" if point else job.address, job.ports
        self._obstacle, self._is_admitted = "nothing answers", False

    async def join(self) -> Joined:
        job, began = self._job, time.monotonic()
        if self._point:
            self._ports = range(port := await self._point.listen(), port + 1)
        note = asyncio.get_running_loop().call_later(_NOTE_SECONDS, self._note_wait)
        try:
            while time.monotonic() < began + job.join_seconds:
                if (connection := await self._find()) and (start := await self._wait(connection)):
                    return Joined(connection, start)
                pause_seconds = max((time.monotonic() - began) / 20, _SHORTEST_PAUSE_SECONDS)
                await asyncio.sleep(min(pause_seconds, _LONGEST_PAUSE_SECONDS))
        finally:
            note.cancel()
        raise BenchmarkError(
            f"rank {job.rank} did not meet rank 0 within {format_seconds(job.join_seconds)}: {self._where}. "
            f"Check rank 0's pod, MASTER_ADDR and the network's policies. {_LONGER}"
        )

    @property
    def _where(self) -> str:
        return f"at {self._address}, ports {self._ports[0]} to {self._ports[-1]}, {self._obstacle}"

    def _note_wait(self) -> None:
        job = self._job
        if self._point or (job.leads_pod and not self._is_admitted):
            what = _named(self._point.absent) if self._point else f"rank 0 ({self._where})"
            tell(f"{job.program}: waiting up to {format_seconds(job.join_seconds)} for {what}")

    async def _find(self) -> wire.Connection | None:
        """It tries all ports at once, as another service on one of them may never answer."""
        try:
            found = await asyncio.get_running_loop().getaddrinfo(self._address, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            self._obstacle = "the name does not resolve"
            return None
        self._obstacle, winner = "nothing answers", None
        trials = [asyncio.create_task(self._connect(str(each[4][0]), port)) for each in found for port in self._ports]
        for trial in asyncio.as_completed(trials, timeout=wire.HANDSHAKE_SECONDS):
            try:
                winner = await trial
                break
            except wire.Refused:
                self._obstacle = f"another job answers, or one that lacks {_ALIKE}"
            except (OSError, EOFError, asyncio.TimeoutError):
                pass
        for task in trials:
            task.cancel()
        for outcome in await asyncio.gather(*trials, return_exceptions=True):
            if isinstance(outcome, wire.Connection) and outcome is not winner:
                outcome.close()
        return winner

    async def _connect(self, address: str, port: int) -> wire.Connection:
        connection = wire.Connection(*await asyncio.open_connection(address, port))
        try:
            await connection.prove(self._job.key, is_server=False)
        except BaseException:
            connection.close()
            raise
        return connection

    async def _wait(self, connection: wire.Connection) -> wire.Start | None:
        """None if rank 0 went away, or has this rank already. Either may be the old attempt's doing."""
        job = self._job
        connection.send(wire.Hello(job.rank, job.attempt, socket.gethostname()))
        connection.beat(_MISSED_BEATS)
        self._is_admitted = True
        if isinstance(answer := await connection.receive(MOST_MESSAGE_BYTES), wire.Start):
            return answer
        connection.close()
        if isinstance(answer, wire.Absent):
            refusal = f" Others were refused: each needs {_ALIKE}." if self._point and self._point.has_refused else ""
            raise BenchmarkError(
                f"{_named(answer)} of {job.size:,} did not come within {format_seconds(answer.seconds)}. "
                f"Check those pods.{refusal} {_LONGER}"
            )
        self._obstacle, self._is_admitted = f"it went away, or another process is rank {job.rank}", False
        return None


def _named(absent: wire.Absent) -> str:
    more = f" and {absent.count - len(absent.first):,} more" if absent.count > len(absent.first) else ""
    return f"rank{'s' if absent.count > 1 else ''} {', '.join(map(str, absent.first))}{more}"
