"""Writes that go on, untimed, while a probe reads: as when a checkpoint lands during training."""

import threading
from concurrent.futures import Future
from dataclasses import replace
from operator import add
from statistics import fmean

from dlio_benchmark.activity import Activity
from dlio_benchmark.io.storage.base import Storage
from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.ownership.claim import changed_meanwhile
from dlio_benchmark.ownership.proof import OwnershipChecker
from dlio_benchmark.runtime.context import RunContext
from dlio_benchmark.units import MIB
from dlio_benchmark.workloads.bandwidth.files import BandwidthFiles, WrittenFiles
from dlio_benchmark.workloads.bandwidth.pattern import BandwidthManifest, Pattern
from dlio_benchmark.workloads.bandwidth.transfers import RankTransfers, ThreadedTransferrer
from dlio_benchmark.workloads.stonewall import WorkRange

_TRANSFER_BYTES = 8 * MIB
_MOST_FILE_BYTES = 256 * MIB


def background_pattern(ranks: int, read_bytes: int) -> Pattern:
    transfers = max(1, min(read_bytes, _MOST_FILE_BYTES) // _TRANSFER_BYTES)
    return Pattern(ranks, transfers * _TRANSFER_BYTES, _TRANSFER_BYTES, 1, True, False)


class BackgroundWrites:
    """Each rank writes and syncs a file of its own, over and over. To start or stop is a collective."""

    def __init__(self, context: RunContext, storage: Storage, name: str, read_bytes: int) -> None:
        self._pattern = background_pattern(context.ranks, read_bytes)
        self._context, self._storage, self._name = context, storage, f"{name}_writes"
        self._files = BandwidthFiles(context, storage, self._name, self._pattern, changes=True)
        self._files.check_for_writing(name, self._pattern.rank_bytes, is_kept=False)
        self._must_stop = threading.Event()
        self._rates: list[float] = []  # of all ranks, from each start to its stop

    @property
    def bytes_per_second(self) -> float:
        return fmean(self._rates)

    def start(self) -> None:
        context = self._context
        self._must_stop.clear()
        self._rate: Future[float] = Future()
        recipe = replace(context.recipe, seed=f"{context.run_id}/{self._name}/{len(self._rates)}")
        manifest = self._files.announce(self._pattern, recipe, durable=True)
        context.group.defer(self._must_stop.set)
        threading.Thread(target=self._work, args=[manifest], daemon=True).start()

    def stop(self) -> None:
        """It removes the files."""
        self._context.activity.enter("the last background write")
        self._must_stop.set()
        self._rates.append(self._context.group.combine(self._context.run(self._rate.result), add))
        self._files.commit(self._pattern.transfers, durable=True)
        self._files.remove()

    def _work(self, manifest: BandwidthManifest) -> None:
        try:
            self._rate.set_result(self._keep_writing(manifest))
        except Exception as error:
            self._context.activity.error = error  # the reads must not go on as if they had company
            self._rate.set_exception(error)

    def _fail_on(self, key: str) -> None:
        raise changed_meanwhile(self._storage.locate(key))

    def _keep_writing(self, manifest: BandwidthManifest) -> float:
        pattern, rank, watch = self._pattern, self._context.rank, Stopwatch(1)
        transfers = RankTransfers(pattern, rank, pattern.transfers, manifest.payload_of(rank))
        transferrer = ThreadedTransferrer(Tuning(_TRANSFER_BYTES, 1, _TRANSFER_BYTES), _TRANSFER_BYTES, Activity())
        key, written = pattern.key(self._name, rank), WrittenFiles(self._name, manifest)
        checker = OwnershipChecker(self._storage, written, Activity())
        while not (self._must_stop.is_set() and watch.settled_bytes()):
            if watch.settled_bytes():
                checker.remove(written.files(slice(rank, rank + 1)), self._fail_on)
            writer = self._storage.update(key, _TRANSFER_BYTES)
            try:
                transferrer.write(writer, self._storage.locate(key), transfers, WorkRange(), watch)
                writer.commit(True)
            except BaseException:
                writer.abort()
                raise
            writer.close()
        watch.stop()
        transferrer.close()
        return watch.settled_bytes() / watch.seconds
