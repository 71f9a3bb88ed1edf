"""The job that this process belongs to, by the variables that torchrun sets."""

import hashlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from dlio_benchmark import __version__
from dlio_benchmark.config import fields
from dlio_benchmark.config.schema import MAX_RANKS
from dlio_benchmark.errors import InputError

T = TypeVar("T")

# torchrun's store holds MASTER_PORT, and people give their next job the next port, so ours keep clear of both.
_PORT_DISTANCE, _PORT_COUNT, _LAST_PORT = 100, 4, 65535
_JOIN_SECONDS = 600

CONNECT_SECONDS = 60  # for one of MPI's own connections
BLOCKED = (
    "the ranks have met, but MPI's own connections between them fail. Allow all TCP ports between the job's pods, "
    "or name the interface in FI_TCP_IFACE."
)


@dataclass(frozen=True)
class Job:
    program: str
    rank: int
    size: int
    address: str  # rank 0's
    ports: range  # rank 0 listens on the first that is free
    is_local: bool  # whether all ranks are in one pod, or on one host
    leads_pod: bool
    attempt: int
    join_seconds: float
    key: bytes = field(repr=False)  # the same for the processes of one job, and never sent

    @classmethod
    def from_environment(cls, program: str) -> "Job":
        if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
            raise InputError(
                f"WORLD_SIZE asks for one job of several processes, which needs {' and '.join(missing)} too. "
                "Set each in every process, or unset WORLD_SIZE to run alone."
            )
        size = _variable("WORLD_SIZE", fields.whole(1, MAX_RANKS))
        port = _variable("MASTER_PORT", fields.whole(1, _LAST_PORT))
        first = port + (_PORT_DISTANCE if port + _PORT_DISTANCE + _PORT_COUNT <= _LAST_PORT else -_PORT_DISTANCE)
        is_local = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
        marks = [os.environ.get(name, "") for name in ("TORCHELASTIC_RUN_ID", "DLIO_JOB_SECRET")]
        return cls(
            program,
            _variable("RANK", fields.whole(0, size - 1)),
            size,
            "127.0.0.1" if is_local else os.environ["MASTER_ADDR"].strip().strip("[]"),
            range(first, first + _PORT_COUNT),
            is_local,
            os.environ.get("LOCAL_RANK", "0") == "0",
            _variable("TORCHELASTIC_RESTART_COUNT", fields.whole(0, 10**9), "0"),
            _variable("DLIO_JOIN_TIMEOUT", fields.seconds(1, 10**6), str(_JOIN_SECONDS)),
            hashlib.sha256(json.dumps([__version__, program, sys.argv[1:], size, port, marks]).encode()).digest(),
        )


def _variable(name: str, parse: Callable[[str], T], default: str = "") -> T:
    text = os.environ.get(name) or default
    try:
        return parse(text)
    except ValueError as error:
        raise InputError(f"{name} is {text[:40]!r}: {error}. Correct that variable.") from None
