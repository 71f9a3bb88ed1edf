"""Writing a probe's files only so that they can be read. It goes as fast as a checkpoint, whatever the transfers."""

from dataclasses import replace
from functools import partial

import numpy as np

from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.payload import Fill
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.streaming import Streamer, Tuning, tune
from dlio_benchmark.measure.statscounter import Stopwatch, TimedStep
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.workloads.bandwidth.pattern import BandwidthManifest, Pattern


def preparation_tuning(context: RunContext, storage: Storage, pattern: Pattern) -> Tuning:
    streaming = replace(context.settings.streaming, threads=None, chunk_size=None)
    return tune(streaming, storage.traits.for_writing(), context.cluster.own_cpus(context.rank), pattern.rank_bytes)


def preparation_step(
    context: RunContext, storage: Storage, streamer: Streamer, name: str, manifest: BandwidthManifest
) -> TimedStep:
    pattern, rank = manifest.pattern, context.rank
    key, fill = pattern.key(name, rank), manifest.payload_of(rank).fill

    def write_own_file(watch: Stopwatch) -> None:
        streamer.write(storage, key, pattern.rank_bytes, fill, True, watch)

    def write_own_blocks(watch: Stopwatch) -> None:
        context.activity.file = storage.locate(key)
        writer = storage.update(key, streamer.tuning.chunk_bytes)
        context.group.defer(writer.abort)
        for position in range(0, pattern.rank_bytes, pattern.block_bytes):
            start = int(pattern.offsets(rank, np.array([position]))[0])
            shifted = partial(_fill_shifted, fill, position - start)
            streamer.write_range(writer, range(start, start + pattern.block_bytes), shifted, watch)
        writer.commit(True)
        writer.close()

    return write_own_file if pattern.file_per_process else write_own_blocks


def _fill_shifted(fill: Fill, distance: int, out: Buffer, offset: int) -> None:
    fill(out, offset + distance)
