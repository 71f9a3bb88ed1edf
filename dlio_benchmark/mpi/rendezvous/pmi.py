"""The launcher's side of PMI 1.1, by which MPICH asks who it is and learns the other ranks' addresses."""

import json
import zlib

from dlio_benchmark.errors import EXIT_BAD_INPUT, EXIT_FAILED
from dlio_benchmark.mpi.rendezvous import wire

BARRIER_OUT = "cmd=barrier_out"


def failure_status(code: int) -> int:
    """A signal's number, or an error code of MPI's, is none of our exit statuses."""
    return code if code == EXIT_BAD_INPUT else EXIT_FAILED


class Pmi:
    def __init__(self, size: int) -> None:
        # Each rank is a node of its own, as two pods on one machine have no memory in common.
        self._values = {"PMI_process_mapping": f"(vector,(0,{size},1))"}
        self._put: dict[str, str] = {}
        self._fixed = {
            "init": "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0",
            "get_maxes": "cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=1024",
            "finalize": "cmd=finalize_ack",
            "get_appnum": "cmd=appnum appnum=0",
            "get_my_kvsname": "cmd=my_kvsname kvsname=dlio",
            "get_universe_size": f"cmd=universe_size size={size}",
        }

    def answer(self, line: str) -> str | wire.Message:
        """A line for the rank, or a message for the meeting point."""
        words = dict(word.partition("=")[::2] for word in line.split())
        match command := words.get("cmd", ""):
            case "put":
                self._put[words["key"]] = self._values[words["key"]] = words["value"]
                return "cmd=put_result rc=0"
            case "get" if words["key"] in self._values:
                return f"cmd=get_result rc=0 value={self._values[words['key']]}"
            case "get":
                return "cmd=get_result rc=-1 msg=not_found value=unknown"
            case "barrier_in":
                put, self._put = self._put, {}
                return wire.Barrier(put)
            case "abort":
                return wire.Ended("aborted", failure_status(int(words["exitcode"])))
        return self._fixed.get(command, f"cmd={command}_result rc=-1 msg=not_supported")

    def learn(self, passed: wire.Passed) -> None:
        self._values |= json.loads(zlib.decompress(passed.values))
