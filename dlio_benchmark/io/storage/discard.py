"""Storage that keeps nothing and reads as zeros. What it measures is the client's own ceiling."""

from collections.abc import Iterator

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.io.buffers import Buffer
from dlio_benchmark.io.storage import OpenOptions
from dlio_benchmark.io.storage.base import FileStatus, Reader, Storage, Traits, Writer
from dlio_benchmark.units import MIB


def open_folder(settings: StorageSettings, folder: str, activity: Activity, options: OpenOptions) -> Storage:
    return DiscardStorage()


class _Void(Writer, Reader):
    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes

    def write_at(self, offset: int, data: Buffer) -> None:
        pass

    def read_into(self, offset: int, out: Buffer) -> None:
        out.fill(0)  # any real read has at least to put the bytes there

    def commit(self, durable: bool) -> None:
        pass

    def close(self) -> None:
        pass

    def abort(self) -> None:
        pass


class DiscardStorage(Storage):
    # The chunks of a network file system, which is what can be fast enough to meet this ceiling.
    traits = Traits(chunk_bytes=4 * MIB, least_threads=1, most_threads=4, keeps_data=False)

    def locate(self, key: str = "") -> str:
        return f"discard:{key}"

    def create(self, key: str, size_bytes: int, chunk_bytes: int) -> Writer:
        return _Void(size_bytes)

    def create_whole(self, key: str, chunk_bytes: int) -> Writer:
        return _Void(0)

    def open(self, key: str, size_bytes: int | None = None, cold: bool = False) -> Reader:
        return _Void(size_bytes or 0)

    def status(self, key: str) -> FileStatus | None:
        return None

    def list(self, folder: str = "", prefix: str = "") -> Iterator[str]:
        return iter(())

    def remove(self, key: str) -> None:
        pass

    def put(self, key: str, content: bytes, durable: bool) -> None:
        pass

    def get(self, key: str, limit_bytes: int) -> bytes | None:
        return None

    def describe(self) -> dict[str, str | bool | None]:
        return {"location": self.locate(), "io_mode": "discard"}
