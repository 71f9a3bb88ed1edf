"""The dataset `records_0`, with the samples along its first axis, and `labels`."""

import math
import random
import shutil
import tempfile

import h5py
import numpy as np

from dlio_benchmark.workloads.training.dataset.formats import DataFormat, SampleSelection, read_sealed
from dlio_benchmark.workloads.training.dataset.layout import Split
from dlio_benchmark.workloads.training.dataset.streams import Sink, Source, SourceFile, crc32


def _write(sink: Sink, split: Split, index: int) -> None:
    """HDF5 goes back over what it wrote, which an object store cannot; so the file is made locally first."""
    shape, count = split.shape(index), split.settings.num_samples_per_file
    packing = (
        {"compression": "gzip", "chunks": (1, *shape), "fletcher32": True}
        if split.settings.compression == "gzip"
        else {}
    )
    with tempfile.TemporaryFile() as spool:
        with h5py.File(spool, "w") as file:
            records = file.create_dataset("records_0", (count, *shape), split.element, **packing)
            for number in range(count):
                data = sink.noise(math.prod(shape) * split.element.itemsize)
                if len(data) > 4:
                    data[-4:].view("<u4")[0] = crc32(data[:-4].data, 1)
                records[number] = data.view(split.element).reshape(shape)
                sink.alive()
            file.create_dataset("labels", data=np.zeros(count, np.int64))
        spool.seek(0)
        shutil.copyfileobj(spool, sink)


def _read(source: Source, reading: SampleSelection) -> None:
    """h5py holds one lock for all threads, so it only says where the samples are, and they are read without it."""
    order = list(reading.samples)
    if reading.shuffle_seed:
        random.Random(reading.shuffle_seed).shuffle(order)
    source.select(0, 2**16)
    source.take(1)  # brings in the metadata before the lock is taken
    try:
        with h5py.File(SourceFile(source), "r") as file:
            datasets = [file[name] for name in file if name.startswith("records")]
            if not datasets or min(map(len, datasets)) < reading.samples.stop:
                raise source.damaged(f"it does not hold {reading.samples.stop} samples")
            places = [(records.id.get_offset(), records.nbytes // len(records)) for records in datasets]
            if chunked := any(offset is None for offset, _ in places):
                for number in order:
                    for records in datasets:
                        records[number]
    except (OSError, KeyError, ValueError, RuntimeError) as error:
        raise source.damaged(f"h5py cannot read it ({error})") from None
    if chunked:
        reading.deliver(len(order))
        return
    for number in order:
        for offset, size_bytes in places:
            last = number if reading.shuffle_seed or len(places) > 1 else reading.samples[-1]
            source.select(offset + number * size_bytes, offset + (last + 1) * size_bytes)
            read_sealed(source, size_bytes, reading.check and reading.ours, number * size_bytes)
        reading.deliver(1)


HDF5 = DataFormat(_write, _read, holds_payload=True, by_library=True, size_varies=True, compressions=("gzip",))
