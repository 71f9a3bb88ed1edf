"""How a figure went over a run of a set duration. Rates are in the unit of its series."""

from typing import Annotated

from msgspec import Meta

from dlio_benchmark.results.schema.base import NotNegative, Positive, PositiveCount, Record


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
