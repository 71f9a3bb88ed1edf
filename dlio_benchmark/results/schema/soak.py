"""How a figure went over a run of a set duration. Rates are in the unit of its series."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from dlio_benchmark.results.schema.base import NotNegative, Positive, PositiveCount, Record

_OPENING_SHARE = 0.5  # of the time, which the sustained rate leaves out


class Window(Record, kw_only=True):
    """Some spans in a row."""

    end_seconds: NotNegative  # from the start of the first span, pauses included
    count: PositiveCount
    seconds: Positive  # that were timed
    rate: Positive


class Soak(Record, kw_only=True):
    """It covers every span, also those that the phase does not list."""

    unit: str
    count: PositiveCount
    duration_seconds: NotNegative
    burst: Positive  # in the first tenth of the time, or before a collapse
    sustained: Positive  # in the second half, or after a later collapse
    slowest: Positive  # of any one span
    slowest_seconds: Positive
    variation_percent: NotNegative
    collapse_at_seconds: NotNegative | None = None
    windows: Annotated[list[Window], Meta(min_length=1)]

    @property
    def busy_share(self) -> float:
        """How much of the time behind `sustained` was timed. The rest was pauses and other work."""
        closing = sustained_windows(self.windows, self.collapse_at_seconds)
        earlier = self.windows[: -len(closing)]
        timed_seconds = sum(window.seconds for window in closing)
        return timed_seconds / max(timed_seconds, closing[-1].end_seconds - (earlier[-1].end_seconds if earlier else 0))


def sustained_windows(windows: Sequence[Window], collapse_at_seconds: float | None) -> Sequence[Window]:
    """Those of the second half, or after a later collapse."""
    start_seconds = max(_OPENING_SHARE * windows[-1].end_seconds, collapse_at_seconds or 0)
    return [window for window in windows if window.end_seconds > start_seconds] or windows
