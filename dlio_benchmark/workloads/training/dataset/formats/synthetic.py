"""Files that hold only their own number. The loader never opens them, so a run shows its own ceiling."""

from dlio_benchmark.workloads.training.dataset.formats.base import FormatTraits, SampleSelection
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Sink, Source

TRAITS = FormatTraits(size_varies=True)


def write(sink: Sink, split: Split, index: int) -> None:
    sink.write(str(index).encode())


def read(source: Source, reading: SampleSelection) -> None:
    reading.deliver(len(reading.samples))
