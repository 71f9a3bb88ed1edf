"""Sharing a file among threads so that each reads on in order, which is what read-ahead rewards."""

import threading
from collections.abc import Iterator


class Regions:
    """Each thread starts with an equal stretch. One that runs out takes the far half of the longest that is left."""

    def __init__(self, offsets: range, threads: int) -> None:
        self.count = max(1, min(threads, len(offsets)))  # of the threads that have something to do
        bounds = [len(offsets) * number // self.count for number in range(self.count)] + [len(offsets)]
        self._left = [offsets[bounds[number] : bounds[number + 1]] for number in range(self.count)]
        self._lock = threading.Lock()

    def offsets(self, thread: int) -> Iterator[int]:
        return iter(self._left[0]) if self.count == 1 else iter(lambda: self._next(thread), -1)

    def _next(self, thread: int) -> int:
        left = self._left
        with self._lock:
            if not left[thread]:
                longest = max(range(self.count), key=lambda other: len(left[other]))
                half = len(left[longest]) // 2
                left[thread], left[longest] = left[longest][half:], left[longest][:half]
                if not left[thread]:
                    return -1
            offset, left[thread] = left[thread][0], left[thread][1:]
            return offset
