"""Small files that a probe writes where the user says: a stonewall's status, and a table of the ranks.

Rank 0 alone touches them. Each is replaced only if it has a form that the benchmark alone gives it.
"""

import csv
import io
import os
import re
from collections.abc import Callable, Sequence
from operator import add
from pathlib import Path

from dlio_benchmark.errors import InputError, refusing
from dlio_benchmark.io.output_files import append, write_atomically
from dlio_benchmark.io.storage.oserrors import explained
from dlio_benchmark.ownership.proof import NotOurs
from dlio_benchmark.runtime.context import RunContext

_HEAD_BYTES = 256
_OWN_STATUS = re.compile(rb"\d+\t\n\Z")  # IOR's has the bare number. Whatever reads that passes over our tab
BANDWIDTH_COLUMNS = (
    *("access", "rank", "runtime-with-openclose", "runtime", "throughput-withopenclose", "throughput"),  # as IOR's
    "bytes",
)
METADATA_COLUMNS = ("operation", "rank", "items", "runtime", "rate")
_OWN_TABLE = re.compile("|".join(f"{','.join(names)}\n" for names in (BANDWIDTH_COLUMNS, METADATA_COLUMNS)).encode())


class _SideFile:
    """Every public method is a collective, and does nothing if no path was given."""

    def __init__(self, context: RunContext, path: str) -> None:
        self._context, self._path = context, Path(path).expanduser().absolute() if path else None

    def _require_ours(self, form: re.Pattern[bytes]) -> None:
        def check(path: Path) -> None:
            if not path.parent.is_dir():
                raise InputError("its folder does not exist. Make that, or name another file.", str(path))
            if os.path.lexists(path) and (path.is_symlink() or not path.is_file() or not form.match(_head_of(path))):
                raise NotOurs(str(path), "Remove it, or name another file.")

        if path := self._path:
            with refusing():
                self._context.group.from_root(lambda: check(path))

    def _write(self, text: str, how: Callable[[Path, bytes], None] = write_atomically) -> None:
        def write(path: Path) -> None:
            with explained("write", str(path)):
                how(path, text.encode())

        if path := self._path:
            self._context.group.from_root(lambda: write(path))


class StatusFile(_SideFile):
    """How many transfers or items each rank had made when a deadline ended the work, for a later job."""

    def prepare_to_store(self) -> None:
        self._require_ours(_OWN_STATUS)

    def store(self, count: int) -> None:
        self._require_ours(_OWN_STATUS)
        self._write(f"{count}\t\n")

    def load(self) -> int | None:
        if not (path := self._path):
            return None
        with refusing():
            content = self._context.group.from_root(lambda: _head_of(path) if path.exists() else None)
        if content is None:
            self._context.warn("ignored_key", f"The status file {path} has no effect: it does not exist.")
            return None
        if not re.fullmatch(rb"\s*[1-9]\d{0,15}\s*", content):
            raise InputError("a status file holds one count, and this does not. Name the right file.", str(path))
        return int(content)


class RankTable(_SideFile):
    """A CSV file with a row for each rank in each timed span."""

    def prepare(self) -> None:
        self._require_ours(_OWN_TABLE)

    def begin(self, columns: Sequence[str]) -> None:
        self.prepare()
        self._write(_as_csv([columns]))

    def add(self, own_row: Sequence[object]) -> None:
        if self._path:
            rows = self._context.group.reduce([(self._context.rank, own_row)], add)
            self._write(_as_csv([row for _, row in sorted(rows)]), append)


def _head_of(path: Path) -> bytes:
    with explained("read", str(path)), path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _as_csv(rows: Sequence[Sequence[object]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue()
