"""What the agents say to each other. It is numbers, names and MPI's addresses, and none of it is ever run."""

import asyncio
import hmac
import ipaddress
import secrets
from typing import Literal

import msgspec

BEAT_SECONDS = 5
HANDSHAKE_SECONDS = 10

_GREETING = b"dlio/1\n"
_NONCE_BYTES, _PROOF_BYTES, _LENGTH_BYTES = 16, 32, 4


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Beat(_Message):
    pass


class Hello(_Message):
    rank: int
    attempt: int
    host: str


class Start(_Message):
    deputy: int  # the first rank that is not in rank 0's pod
    address: str  # at which the other pods reached rank 0


class Absent(_Message):
    """Some ranks did not come in time."""

    count: int
    first: list[int]
    seconds: float


class Barrier(_Message):
    values: dict[str, str]  # that the rank has put since its last barrier


class Passed(_Message):
    values: bytes  # every rank's, as compressed JSON


class Ended(_Message):
    manner: Literal["finished", "aborted", "died"]
    status: int


class Lost(_Message):
    rank: int
    is_cut_off: bool  # or else it died


class End(_Message):
    status: int


Message = Beat | Hello | Start | Absent | Barrier | Passed | Ended | Lost | End
_DECODER = msgspec.msgpack.Decoder(Message)


class Refused(Exception):
    """The other side is not of this job."""


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer, self._missed_beats = reader, writer, 0
        self.fell_silent = False
        address = ipaddress.ip_address(writer.get_extra_info("sockname")[0].partition("%")[0])
        self.own_address = getattr(address, "ipv4_mapped", None) or address

    async def prove(self, key: bytes, is_server: bool) -> None:
        """Each side shows that it has the key. The server speaks first, so nothing is sent to another service."""
        read, write, own = self._reader.readexactly, self._writer.write, secrets.token_bytes(_NONCE_BYTES)

        def proof(side: bytes, nonces: bytes) -> bytes:
            return hmac.digest(key, side + nonces, "sha256")

        if is_server:
            write(_GREETING + own)
            nonces = own + await read(_NONCE_BYTES)
            is_known = hmac.compare_digest(await read(_PROOF_BYTES), proof(b"agent", nonces))
            write(proof(b"server", nonces) if is_known else bytes(_PROOF_BYTES))
        elif await read(len(_GREETING)) == _GREETING:
            nonces = await read(_NONCE_BYTES) + own
            write(own + proof(b"agent", nonces))
            is_known = hmac.compare_digest(await read(_PROOF_BYTES), proof(b"server", nonces))
        else:
            raise ConnectionError("another service answers there")
        if not is_known:
            raise Refused

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            content = msgspec.msgpack.encode(message)
            self._writer.write(len(content).to_bytes(_LENGTH_BYTES, "big") + content)

    async def receive(self, most_bytes: int) -> Message | None:
        """None once the connection has ended, or has carried anything else."""
        try:
            while (size_bytes := int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES), "big")) <= most_bytes:
                message: Message = _DECODER.decode(await self._reader.readexactly(size_bytes))
                self._missed_beats = 0
                if not isinstance(message, Beat):
                    return message
        except (OSError, EOFError, msgspec.DecodeError) as error:
            self.fell_silent |= isinstance(error, OSError) and not isinstance(error, ConnectionError)
        return None

    def beat(self, most_missed: int) -> None:
        """From now on, until it is closed. It counts beats and not time, as the whole job may be suspended."""
        if self._missed_beats >= most_missed:
            self.fell_silent = True
            self._writer.transport.abort()
        elif not self._writer.is_closing():
            self._missed_beats += 1
            self.send(Beat())
            asyncio.get_running_loop().call_later(BEAT_SECONDS, self.beat, most_missed)

    def close(self) -> None:
        self._writer.close()
