"""A clock on which work takes no time. It moves only by sleeps, so measured times are exact however busy the host is.

When every thread of the process is waiting, it jumps to the end of the first sleep.
"""

import contextlib
import heapq
import itertools
import threading
import time
from pathlib import Path

_TICK_SECONDS = 1e-9  # for each reading, so that no span is empty
_QUIET_LOOKS = 4


class Clock:
    def __init__(self):
        self._now, self._sleepers, self._numbers = 0.0, [], itertools.count()
        self._lock = threading.Lock()
        threading.Thread(target=self._advance, daemon=True).start()

    def now(self):
        with self._lock:
            self._now += _TICK_SECONDS
            return self._now

    def sleep(self, seconds):
        if seconds > 0:
            woken = threading.Event()
            with self._lock:
                heapq.heappush(self._sleepers, (self._now + seconds, next(self._numbers), woken))
            woken.wait()

    def _advance(self):
        quiet_looks, last_seen = 0, None
        while True:
            time.sleep(0.0005)
            seen = _turns_on_a_cpu() if self._sleepers else None
            quiet_looks, last_seen = quiet_looks + 1 if seen and seen == last_seen else 0, seen
            if quiet_looks >= _QUIET_LOOKS:
                with self._lock:
                    end, _, woken = heapq.heappop(self._sleepers)
                    self._now = max(self._now, end)
                woken.set()
                quiet_looks = 0


def _turns_on_a_cpu():
    """How often each other thread has run. None if one of them is not asleep."""
    turns = {}
    for task in Path("/proc/self/task").iterdir():
        if int(task.name) != threading.get_native_id():
            with contextlib.suppress(OSError):  # it has ended
                status = (task / "status").read_text()
                if "State:\tS" not in status:
                    return None
                turns[task.name] = status[status.index("voluntary_ctxt_switches") :]
    return turns
