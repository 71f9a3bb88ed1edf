"""A run's result folder: the files that mlpstorage requires, how ours are recognised, and nothing stale among them.

A file is moved, replaced or added to only if its content shows that a benchmark wrote it.
"""

import contextlib
import errno
import itertools
import json
import os
import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from dlio_benchmark.config.redact import redact, redact_text
from dlio_benchmark.io.output_files import append, move, write_atomically

SUMMARY = "summary.json"
FAILURE = "failure.json"
UNFINISHED = "unfinished.json"  # there while a run lasts, and afterwards only if nothing was left alive to report
EPOCH_STATS = "0_per_epoch_stats.json"
RANK_OUTPUT = "0_output.json"

_YAML_MARK = "# Written by dlio_benchmark\n"
_LOG_MARK = "Written by dlio_benchmark"

_HEAD_BYTES = 64 * 1024

_STAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{6})?"
_LOG_LINES = r"Results: [^\n]+ \(on |warning \[\w+\]: |error: rank \d+ on host |memory: [^\n]+ a rank\n"
_SECTIONS = "model|framework|workflow|dataset|checkpoint|run|bandwidth|metadata"


def _signature(*alternatives: str) -> re.Pattern[bytes]:
    return re.compile("|".join(alternatives).encode(), re.DOTALL)


# How each file begins when this benchmark or DLIO wrote it, since a name alone proves nothing.
# Where there are several, the first is today's. The others are DLIO's, and those of releases that left no mark.
_SUMMARY_START = _signature(
    r'\{\s*("trust":\s*\{[^{}]*\},\s*)?'
    rf'"start":\s*"{_STAMP}"(?=.*"metric":).*"(num_accelerators|train_au_percentage)":'
)
_NOTES_START = _signature(r'\{\s*"schema_version":\s*\d+,\s*"tool":\s*\{\s*"name":\s*"dlio_benchmark"')
_EPOCH_STATS_START = _signature(rf'\{{\s*"\d+":\s*\{{\s*"start":\s*"{_STAMP}"', r"\{\}\n\Z")
_RANK_OUTPUT_START = _signature(
    r'\{\s*"num_accelerators":\s*\d+,\s*"num_hosts":',
    r'\{\s*"host_memory_GB":',
    r'\{\s*"\d+":\s*\{\s*"load":\s*\{',
)
_LOG_START = _signature(
    rf"{_STAMP} {_LOG_MARK}\n",
    rf"(?={_STAMP} )(.*\n)?{_STAMP} ({_LOG_LINES})",
    rf"(?=\[[A-Z]+\] )(.*\n)?\[[A-Z]+\] {_STAMP} Running DLIO ",
)
_CONFIG_START = _signature(
    _YAML_MARK,
    rf"workload:(?=.*\n  ({_SECTIONS}):)\n( [^\n]*\n)+\Z",  # config.yaml
    r"(- [^\n]*\n)*- \+*workload[=.]",  # overrides.yaml
    r"hydra:\n  run:\n    dir: [^\n]*\n( {6}[^\n]*\n)*  output_subdir: [^\n]*\n\Z",  # hydra.yaml
    r"hydra:\n.*(name: dlio_benchmark|path: dlio_benchmark\.configs)\n",
)


_SIGNATURES = {
    SUMMARY: _SUMMARY_START,
    FAILURE: _NOTES_START,
    UNFINISHED: _NOTES_START,
    EPOCH_STATS: _EPOCH_STATS_START,
    RANK_OUTPUT: _RANK_OUTPUT_START,
}
_RANK_FILE = re.compile(r"\d+(_per_epoch_stats|_output)\.json")  # DLIO leaves these for every rank


def write_json(path: Path, document: Any, indent: int | None = 2) -> None:
    """Strict JSON, whole or not at all."""
    write_atomically(path, (json.dumps(redact(document), indent=indent, allow_nan=False) + "\n").encode())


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
        self._signatures = _SIGNATURES | {self._log_name: _LOG_START} | dict.fromkeys(config_files, _CONFIG_START)

    def obstacle(self) -> Path | None:
        """A file of someone else's that has a name which the run needs. It changes nothing."""
        if self._numbered:
            return None
        for name, signature in self._signatures.items():
            path = self.path / name
            nearest = next(folder for folder in path.parents if os.path.lexists(folder))
            if not os.path.isdir(nearest):
                return nearest
            if is_foreign(path, signature):
                return path
        return None

    def open(self, claim: Callable[[Path], object]) -> None:
        """`claim` keeps other jobs out of the folder, before anything in it is changed."""
        if obstacle := self.obstacle():
            raise _in_the_way(obstacle)
        if self._numbered:
            self.path = make_numbered(self.path)
        else:
            self.path.mkdir(parents=True, exist_ok=True)
        claim(self.path)
        self._move_earlier_run_aside()
        for name, content in self._config_files.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            write_atomically(self.path / name, (_YAML_MARK + content).encode())
        self.log("")
        self.is_open = True

    def _move_earlier_run_aside(self) -> None:
        """So that none of its files can pass for this run's, and none is lost."""
        of_ranks = {
            name: _SIGNATURES[f"0{match[1]}.json"]
            for name in os.listdir(self.path)
            if (match := _RANK_FILE.fullmatch(name))
        }
        names = [name for name, known in (of_ranks | self._signatures).items() if is_signed(self.path / name, known)]
        # Config files go to a folder of their own, as mlpstorage allows no others beside them.
        tops = {name.partition("/")[0] for name in names}
        suffix = next(
            suffix
            for suffix in (f".earlier-{number}" for number in itertools.count(1))
            if not any(os.path.lexists(self.path / f"{top}{suffix}") for top in tops)
        )
        for name in names:
            top, _, inside = name.partition("/")
            aside = self.path / f"{top}{suffix}" / inside
            aside.parent.mkdir(exist_ok=True)
            move(self.path / name, aside)

    def log(self, text: str) -> None:
        path, now = self._own(self._log_name), datetime.now().isoformat()
        is_new, text = not path.exists(), redact_text(text)
        lines = [_LOG_MARK, *text.splitlines()] if is_new else text.splitlines()
        content = "".join(f"{now} {line}\n" for line in lines if line).encode(errors="backslashreplace")
        (write_atomically if is_new else append)(path, content)  # a log never lacks its mark

    def note_progress(self, document: dict[str, Any]) -> None:
        write_json(self._own(UNFINISHED), document, indent=None)

    def succeed(self, summary: dict[str, Any] | None, epoch_stats: dict[str, Any], output: dict[str, Any]) -> None:
        if summary:
            # A probe has no epochs, and an empty file could not be told from a user's.
            write_json(self._own(EPOCH_STATS), epoch_stats or {"1": {key: summary[key] for key in ("start", "end")}})
            write_json(self._own(RANK_OUTPUT), output, indent=None)
            write_json(self._own(SUMMARY), summary)
        self._remove_notes()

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
        if is_signed(self.path / SUMMARY, _SUMMARY_START):  # the fault came just as it was being written
            names = (f"{SUMMARY}.withdrawn{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
            move(self.path / SUMMARY, next(self.path / name for name in names if not os.path.lexists(self.path / name)))
        write_json(self._own(FAILURE), earlier | failure)
        self._remove_notes()
        return True

    def _own(self, name: str) -> Path:
        """Asked before each write: a file may come during the run, and another host may have another folder here."""
        if is_foreign(path := self.path / name, self._signatures[name]):
            raise _in_the_way(path)
        return path

    def _remove_notes(self) -> None:
        if is_signed(self.path / UNFINISHED, _NOTES_START):
            (self.path / UNFINISHED).unlink(missing_ok=True)

    def _read(self, name: str) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            if is_signed(self.path / name, self._signatures[name]):
                return dict(json.loads((self.path / name).read_text()))
        return {}


def _in_the_way(path: Path) -> OSError:
    return OSError(errno.EEXIST, f"{path} is in the way, and the benchmark did not write it")


def is_signed(path: Path, signature: re.Pattern[bytes]) -> bool:
    """A link, or a file that this user cannot read, is not ours."""
    if os.path.islink(path) or not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            return bool(signature.match(file.read(_HEAD_BYTES)))
    except (PermissionError, FileNotFoundError):
        return False


def is_foreign(path: Path, signature: re.Pattern[bytes]) -> bool:
    """Whether something has that name, and is not ours."""
    return not is_signed(path, signature) and os.path.lexists(path)
