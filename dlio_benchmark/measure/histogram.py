"""Fixed-size summaries that merge by adding, so that what rank 0 gathers does not grow with the job."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_BUCKETS_PER_DOUBLING = 32  # a bucket is 2.2% wide, so a percentile is within 1.1%
_SHORTEST_SECONDS = 1e-9
_TIMELINE_BINS = 64


@dataclass
class Histogram:
    """Durations in logarithmic buckets. The extremes are exact."""

    buckets: Counter[int] = field(default_factory=Counter)
    least: float = math.inf
    most: float = 0.0

    @property
    def count(self) -> int:
        return self.buckets.total()

    def add(self, seconds: Floats) -> None:
        if not len(seconds):
            return
        indices = np.floor(np.log2(np.maximum(seconds, _SHORTEST_SECONDS)) * _BUCKETS_PER_DOUBLING).astype(int)
        lowest = int(indices.min())
        counts = np.bincount(indices - lowest)
        used = np.flatnonzero(counts)
        self.buckets.update(dict(zip((used + lowest).tolist(), counts[used].tolist(), strict=True)))
        self.least = min(self.least, float(seconds.min()))
        self.most = max(self.most, float(seconds.max()))

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(self.buckets + other.buckets, min(self.least, other.least), max(self.most, other.most))

    def percentile(self, percent: float) -> float:
        remaining = math.ceil(self.count * percent / 100)
        for index in sorted(self.buckets):
            remaining -= self.buckets[index]
            if remaining <= 0:
                return min(max(math.pow(2, (index + 0.5) / _BUCKETS_PER_DOUBLING), self.least), self.most)
        return 0.0


@dataclass
class ByteSlices:
    """Bytes completed in each slice of a timed span. Slices double in width as the span grows."""

    bin_seconds: float = 2.0**-10
    bins: Floats = field(default_factory=lambda: np.zeros(_TIMELINE_BINS))

    def add(self, at_seconds: Floats, size_bytes: Floats) -> None:
        if not len(at_seconds):
            return
        while at_seconds.max() >= self.bin_seconds * _TIMELINE_BINS:
            self._widen()
        indices = (np.maximum(at_seconds, 0) / self.bin_seconds).astype(int)
        self.bins = self.bins + np.bincount(indices, size_bytes, _TIMELINE_BINS)

    @classmethod
    def of_totals(cls, samples: list[tuple[float, int]]) -> "ByteSlices":
        """From a running total of bytes, looked at now and then. Between two looks it is taken to rise evenly."""
        timeline, (seconds, totals) = cls(), np.transpose(samples)
        while seconds[-1] >= timeline.bin_seconds * _TIMELINE_BINS:
            timeline.bin_seconds *= 2
        edges = np.arange(_TIMELINE_BINS + 1) * timeline.bin_seconds
        timeline.bins = np.maximum(0, np.diff(np.interp(edges, seconds, totals)))
        return timeline

    def __add__(self, other: "ByteSlices") -> "ByteSlices":
        fine, coarse = sorted((self, other), key=lambda timeline: timeline.bin_seconds)
        total = ByteSlices(fine.bin_seconds, fine.bins)
        while total.bin_seconds < coarse.bin_seconds:
            total._widen()
        return ByteSlices(total.bin_seconds, total.bins + coarse.bins)

    def bytes_by_slice(self) -> list[int]:
        """Up to the last slice in which something was completed."""
        return [int(size_bytes) for size_bytes in np.trim_zeros(self.bins, "b")]

    def _widen(self) -> None:
        self.bins = np.concatenate([self.bins[::2] + self.bins[1::2], np.zeros(_TIMELINE_BINS // 2)])
        self.bin_seconds *= 2
