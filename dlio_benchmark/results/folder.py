"""A run's result folder: the files that mlpstorage requires, and nothing stale among them."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any

SUMMARY = "summary.json"
FAILURE = "failure.json"
UNFINISHED = "unfinished.json"  # there while a run lasts, and afterwards only if nothing was left alive to report
EPOCH_STATS = "0_per_epoch_stats.json"
RANK_OUTPUT = "0_output.json"


def write_json(path: Path, document: Any, indent: int | None = 2) -> None:
    """Strict JSON, whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        draft.write_text(json.dumps(document, indent=indent, allow_nan=False) + "\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def make_numbered(folder: Path) -> Path:
    """Make NAME, or if that is taken NAME-2, and so on."""
    path = folder
    for number in itertools.count(2):
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
        path = folder.with_name(f"{folder.name}-{number}")
    return path


class ResultFolder:
    """Rank 0 writes every file. Methods raise OSError."""

    def __init__(self, path: str, log_name: str, config_files: dict[str, str], numbered: bool = False) -> None:
        self.path = Path(path)
        self.is_open = False
        self._log_name, self._config_files, self._numbered = log_name or "dlio.log", config_files, numbered
        self._lock_fd: int | None = None

    def open(self) -> None:
        """Move an earlier run's files aside, so that none can pass for this run's, and none is lost."""
        self._make_and_lock()
        names = {SUMMARY, FAILURE, UNFINISHED, self._log_name, *self._config_files}
        for pattern in ("[0-9]*_per_epoch_stats.json", "[0-9]*_output.json"):  # DLIO leaves these for every rank
            names |= {path.name for path in self.path.glob(pattern)}
        present = [name for name in names if os.path.lexists(self.path / name)]
        for number in itertools.count(1):
            # Config files go to a folder of their own, as mlpstorage allows no others beside them.
            moves = {
                self.path / name: self.path / re.sub("/|$", f".earlier-{number}\\g<0>", name, count=1)
                for name in present
            }
            if not any(map(os.path.lexists, moves.values())):
                break
        if odd := [path for path in moves if not path.is_file()]:
            raise OSError(errno.EEXIST, f"{odd[0]} is not a plain file")
        for earlier, aside in moves.items():
            aside.parent.mkdir(exist_ok=True)
            earlier.rename(aside)
        for name, content in self._config_files.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.path / name).write_text(content, encoding="utf-8")
        (self.path / self._log_name).touch()
        self.is_open = True

    def close(self) -> None:
        if self._lock_fd is not None:
            os.close(self._lock_fd)
            self._lock_fd = None

    def _make_and_lock(self) -> None:
        if self._numbered:
            self.path = make_numbered(self.path)
        else:
            self.path.mkdir(parents=True, exist_ok=True)
        self._lock_fd = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(errno.EEXIST, "another job is writing its results here") from None
        except OSError:
            pass  # a file system that cannot lock a folder

    def log(self, text: str) -> None:
        with (self.path / self._log_name).open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(f"{datetime.now().isoformat()} {line}\n" for line in text.splitlines() if line)

    def note_progress(self, document: dict[str, Any]) -> None:
        write_json(self.path / UNFINISHED, document, indent=None)

    def succeed(self, summary: dict[str, Any] | None, epoch_stats: dict[str, Any], output: dict[str, Any]) -> None:
        if summary:
            write_json(self.path / EPOCH_STATS, epoch_stats)
            write_json(self.path / RANK_OUTPUT, output, indent=None)
            write_json(self.path / SUMMARY, summary)
        (self.path / UNFINISHED).unlink(missing_ok=True)

    def fail(self, failure: dict[str, Any]) -> bool:
        """Any rank may call this: what was timed so far comes from rank 0's notes on disk.

        The first report that names a rank stands, since later ones see only its consequences. Then this returns False.
        """
        # Another host made and filled the folder, and on NFS this one may have cached "not there" for it or its files.
        # mkdir asks the server even if the folder exists, and the reply makes this host look those names up again.
        self.path.mkdir(parents=True, exist_ok=True)
        failure, earlier = self._read(UNFINISHED) | failure, self._read(FAILURE)
        if earlier.get("started_utc") != failure.get("started_utc"):
            earlier = {}  # another run's, in a folder that rank 0's host does not share
        if earlier.get("error", {}).get("rank") is not None:
            return False
        with contextlib.suppress(FileNotFoundError):  # the fault came just as it was being written
            (self.path / SUMMARY).rename(self.path / f"{SUMMARY}.withdrawn")
        write_json(self.path / FAILURE, earlier | failure)
        (self.path / UNFINISHED).unlink(missing_ok=True)
        return True

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_text()))
        except (OSError, ValueError):
            return {}
