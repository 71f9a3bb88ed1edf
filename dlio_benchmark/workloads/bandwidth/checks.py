"""Whether a bandwidth probe's settings make sense, and whether the storage can take them."""

from dlio_benchmark.config.schema import BandwidthSettings, StreamingSettings
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.storage.base import Storage, Traits
from dlio_benchmark.io.streaming import Tuning, least_chunk_bytes
from dlio_benchmark.units import counted, format_size
from dlio_benchmark.workloads.bandwidth.pattern import Pattern
from dlio_benchmark.workloads.bandwidth.transfers import batch_bytes


class NeedsRandomWrites(InputError):
    """Every rank raises it alike, as it follows from what all the hosts' mounts can do."""


def make_pattern(options: BandwidthSettings, ranks: int, scale: float) -> Pattern:
    block, transfer = options.block_size, options.transfer_size
    if block % transfer:
        raise InputError(f"the block size ({block}) must be a multiple of the transfer size ({transfer}). Change one.")
    if block * options.segments * ranks > 2**62:
        raise InputError("the blocks add up to more than any file can hold. Lower the block size or the segments.")
    if not (options.write or options.read or options.check_write):
        raise InputError("nothing to do. Turn on bandwidth.write or bandwidth.read.")
    if options.status_file and options.write and options.deadline and not options.wear_out:
        raise InputError("a status file holds one count for all ranks. Turn on wear-out (-O stoneWallingWearOut=1).")
    if options.background_writes and (options.write or not options.read):
        raise InputError(
            "bandwidth.background_writes goes with reads alone. Set bandwidth.write=false and prepare=true."
        )
    block = transfer * max(1, round(block * scale / transfer))
    return Pattern(ranks, block, transfer, options.segments, options.file_per_process, options.random)


def make_tuning(options: BandwidthSettings, streaming: StreamingSettings, traits: Traits) -> Tuning:
    """As in IOR, a rank has one thread unless it is told otherwise."""
    if options.transfer_size % traits.alignment:
        raise InputError(f"O_DIRECT needs a transfer size that is a multiple of {traits.alignment}. Change it.")
    threads, chunk_bytes = streaming.threads or 1, batch_bytes(options.transfer_size)
    if (threads > 1 or traits.least_part_bytes) and threads * chunk_bytes > streaming.memory_limit:
        raise InputError(f"streaming.memory_limit cannot hold {counted(threads, 'transfer')}. Raise it.")
    return Tuning(chunk_bytes, threads, max(streaming.memory_limit, chunk_bytes))


def check_order_of_writes(options: BandwidthSettings, pattern: Pattern, storage: Storage, threads: int) -> None:
    """An object is written once, by one rank, in parts. Some mounts pass that limit on."""
    least_bytes = least_chunk_bytes(storage.traits, pattern.rank_bytes)
    is_in_order = pattern.file_per_process and not (options.write and options.random)
    if least_bytes and not is_in_order:
        raise NeedsRandomWrites(
            "an object cannot be shared, or written at random offsets. Use a file per process, written in order."
        )
    if not storage.traits.random_writes and not (is_in_order and (threads == 1 or not options.write)):
        raise NeedsRandomWrites(
            "this mount takes only sequential writes. Use a file per process, written in order by one thread.",
            storage.locate(),
        )
    if options.write and options.transfer_size < min(least_bytes, pattern.rank_bytes):
        raise InputError(
            f"each write is one part, which must be {format_size(least_bytes)} or more. Raise the transfer size."
        )
