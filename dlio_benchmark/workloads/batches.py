"""How many calls to make between two looks at the clock."""

_QUICK_SECONDS = 0.005
_SLOW_SECONDS = 0.02


class BatchSize:
    """Large on fast storage, to share the overhead; small on slow, so deadlines and the watchdog stay sharp."""

    def __init__(self, most: int) -> None:
        self.count, self._most = 1, most

    def took(self, seconds: float) -> None:
        if seconds < _QUICK_SECONDS:
            self.count = min(2 * self.count, self._most)
        elif seconds > _SLOW_SECONDS:
            self.count = max(1, int(self.count * _QUICK_SECONDS / seconds))
