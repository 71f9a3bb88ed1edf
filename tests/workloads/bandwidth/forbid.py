"""Runs a program under a seccomp filter, as a container does: python forbid.py CALL,CALL PROGRAM ARGUMENTS...

With FORBID_RANK set, only that rank gets the filter.
"""

import ctypes
import errno
import os
import struct
import sys

from dlio_benchmark.io.transfer_queue import _call_numbers

LOAD_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM
SET_NO_NEW_PRIVS, SET_SECCOMP, MODE_FILTER = 38, 22, 2


def forbid(names):
    steps = [(LOAD_NUMBER, 0, 0, 0)]
    for name in names:
        steps += [(JUMP_IF_EQUAL, 0, 1, getattr(_call_numbers(), name)), (RETURN, 0, 0, REFUSE)]
    steps.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, long = ctypes.CDLL(None).prctl, ctypes.c_long
    assert not prctl(SET_NO_NEW_PRIVS, long(1), long(0), long(0), long(0))
    assert not prctl(SET_SECCOMP, long(MODE_FILTER), struct.pack("HP", len(steps), ctypes.addressof(code)))


if __name__ == "__main__":
    if os.environ.get("FORBID_RANK") in (None, os.environ.get("OMPI_COMM_WORLD_RANK")):
        forbid(sys.argv[1].split(","))
    os.execvp(sys.argv[2], sys.argv[2:])
