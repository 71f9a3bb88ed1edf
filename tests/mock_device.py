"""A device whose best setting and whose ceiling are known, in the way of each write of a checkpoint or a diagnosis.

A call takes a fixed time, and then its bytes' time on one stream. Each call of the rank that is in flight past the
fourth makes all of them slower. All ranks together cannot pass the ceiling.
"""

import fcntl
import os
import re
import struct
import threading

from dlio_benchmark.measure import clock

MIB = 2**20
CALL_SECONDS = 0.01
STREAM_BYTES_PER_SECOND = 20 * MIB
BEST_THREADS = 4


def install(queue_file, ceiling_bytes_per_second):
    real, in_flight, lock = os.pwrite, [], threading.Lock()
    queue = os.open(queue_file, os.O_RDWR | os.O_CREAT)

    def turn_ends(size_bytes):
        with lock:
            fcntl.flock(queue, fcntl.LOCK_EX)
            (free_at,) = struct.unpack("d", os.pread(queue, 8, 0) or bytes(8))
            free_at = max(free_at, clock.clock()) + size_bytes / ceiling_bytes_per_second
            real(queue, struct.pack("d", free_at), 0)
            fcntl.flock(queue, fcntl.LOCK_UN)
        return free_at

    def pwrite(fd, content, offset):
        if not re.search("states|/dlio-diagnose-", os.readlink(f"/proc/self/fd/{fd}")):
            return real(fd, content, offset)
        in_flight.append(None)
        began, queued_until, written = clock.clock(), turn_ends(len(content)), real(fd, content, offset)
        clock.sleep(max(0, began + CALL_SECONDS - clock.clock()))
        crowding = max(1, len(in_flight) / BEST_THREADS) ** 2
        own_end = began + crowding * (CALL_SECONDS + len(content) / STREAM_BYTES_PER_SECOND)
        clock.sleep(max(0, max(own_end, queued_until) - clock.clock()))
        in_flight.pop()
        return written

    os.pwrite = pwrite
