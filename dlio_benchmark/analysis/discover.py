"""Finds the runs in any tree: our result folders and DLIO's, and the logs of IOR and mdtest.

A run that cannot be used is named, and never stops the rest.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path

from dlio_benchmark.analysis.run import Run
from dlio_benchmark.config import limits
from dlio_benchmark.config.yamlfile import decode, read_bytes
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.folder import FAILURE, SUMMARY, UNFINISHED
from dlio_benchmark.results.foreign import dlio, ior, mdtest, parsing, split_at
from dlio_benchmark.results.foreign.log import printed_texts
from dlio_benchmark.results.jsonfile import read_json
from dlio_benchmark.results.partial import read_failure_message, read_partial_summary
from dlio_benchmark.results.schema.summary import to_json

_HEAD_BYTES = 4096
_SIGNS = ("IOR-", '"Began"', "mdtest-")  # far quicker to look for than the patterns
_CSV_SIGN = re.compile(r"(?i)bw\W{1,2}mi ?b")
_LINE_ENDS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"  # those of str.splitlines
_TEST_MARKS = (": MPI Coordinated", "Options:", "Summary:", '"Options"', "access,bw", " was launched with ", " tasks, ")
_IOR_ROWS = [re.compile(rf'{phase}[ ,;\t"]+\d') for phase in ("write", "read")]  # a plain start is quick to find
_MDTEST_TABLE = re.compile(r"\(of (\d{1,18}) iterations\)")

_LOG_SUFFIX = re.compile(r"(?i)|\.(txt|out|log|json|csv|stdout|o\d+)")
_OWN_NAME = re.compile(r"(^summary|\d_output|_per_epoch_stats|\.baseline)\.json$|^\._")  # or a Mac's twin of a file


@dataclass
class Found:
    runs: list[Run] = field(default_factory=list)  # oldest first
    skipped: list[str] = field(default_factory=list)
    partial: list[Run] = field(default_factory=list)  # what some of those had timed

    def attempt(self, read: Callable[..., list[Run]], *arguments: object) -> None:
        try:
            self.runs += read(*arguments)
        except InputError as error:
            self.skipped.append(str(error))

    @property
    def unread(self) -> list[str]:
        """The reasons for what was skipped, less those for the runs that left a partial result."""
        partial_folders = tuple(f"{run.path}:" for run in self.partial)
        return [reason for reason in self.skipped if not reason.startswith(partial_folders)]


def discover(paths: Iterable[str | Path]) -> Found:
    found, seen = Found(), set()
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise InputError("there is no such file or folder. Give a result folder.", str(path))
        if not path.is_dir():
            _read_named_file(path, found)
            continue
        trouble: list[OSError] = []
        for folder, subfolders, names in os.walk(path, onerror=trouble.append, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:
                subfolders.clear()
                continue
            seen.add(real)
            subfolders[:] = sorted(name for name in subfolders if name != ".git")
            found.attempt(_read_folder, Path(folder), set(names))
            found.partial += _read_partial(Path(folder), set(names))
            for file in (Path(folder, name) for name in sorted(names) if not _OWN_NAME.search(name)):
                for read in _log_readers(file) if _LOG_SUFFIX.fullmatch(file.suffix) and file.is_file() else ():
                    found.attempt(read)
        found.skipped += [f"{error.filename}: {error.strerror}" for error in trouble]
    found.runs.sort(key=lambda run: run.started)
    return found


def _read_named_file(path: Path, found: Found) -> None:
    if not (readers := _log_readers(path)):
        if path.suffix.lower() != ".json" and not read_bytes(path, limits.RESULT_BYTES).lstrip().startswith(b"{"):
            raise InputError("is neither a summary.json nor IOR's or mdtest's output. Check the path.", str(path))
        found.runs += _read_summary(path)
        return
    own = Found()
    for read in readers:
        own.attempt(read)
    if not own.runs:
        raise InputError(own.skipped[0])
    found.runs += own.runs
    found.skipped += own.skipped


def _read_folder(folder: Path, names: set[str]) -> list[Run]:
    if FAILURE in names:
        reason = read_failure_message(folder / FAILURE).partition("\n")[0]
        raise InputError(f"the run failed: {reason}", str(folder))
    if SUMMARY in names:
        return _read_summary(folder / SUMMARY)
    if UNFINISHED in names or (("dlio.log" in names) and not _only_generated_data(folder)):
        raise InputError("the run was cut off, or is still going: it has no summary.json.", str(folder))
    return []


def _read_summary(path: Path) -> list[Run]:
    document = read_json(path)
    if "schema_version" not in document:
        with parsing(path):
            document = to_json(dlio.translate(path.parent, document))
    return [Run(path.parent, document, path)]


def _read_partial(folder: Path, names: set[str]) -> list[Run]:
    """Notes that cannot be read give nothing, as the folder is named among the skipped anyway."""
    if FAILURE not in names and (SUMMARY in names or UNFINISHED not in names):
        return []
    source = folder / (FAILURE if FAILURE in names else UNFINISHED)
    with contextlib.suppress(InputError, OSError):
        if summary := read_partial_summary(source, has_failed=FAILURE in names):
            return [Run(folder, to_json(summary), source)]
    return []


def _only_generated_data(folder: Path) -> bool:
    settings, _ = dlio.recorded_settings(folder) or ({}, "")
    return bool(settings.get("workflow.generate_data")) and not settings.get("workflow.train", True)


def _log_readers(path: Path) -> list[Callable[[], list[Run]]]:
    """One for each run of IOR or mdtest that the file shows, so that a failed one does not hide the others."""
    text, size_bytes = _log_text(path)
    if not any(sign in text for sign in _SIGNS) and not _CSV_SIGN.search(text):
        return []
    try:
        _check_log_limits(text, size_bytes, path)
        runs = [run for each in printed_texts(text) for run in split_at(each, *ior.RUN_STARTS, *mdtest.RUN_STARTS)]
        limits.LOG_TESTS.check(len(runs), path)
    except InputError as refusal:
        return [partial(_refuse, refusal)]
    if not runs and ior.is_json(text):
        runs = [text.lstrip()]
    return [partial(_read_logged_run, path, run) for run in runs]


def _check_log_limits(text: str, size_bytes: int, path: Path) -> None:
    """By counting marks, which builds nothing. One table of mdtest's can stand for thousands of samples."""
    limits.LOG_BYTES.check(size_bytes, path)
    limits.LOG_LINES.check(sum(map(text.count, _LINE_ENDS)) - text.count("\r\n"), path)
    limits.LOG_TESTS.check(max(map(text.count, _TEST_MARKS)), path)
    most = limits.LOG_ITERATIONS.most + 1
    for row in _IOR_ROWS:
        limits.LOG_ITERATIONS.check(len(list(itertools.islice(row.finditer(text), most))), path)
    tables = itertools.islice(_MDTEST_TABLE.finditer(text), most)
    limits.LOG_ITERATIONS.check(sum(min(int(table[1]), mdtest.MOST_SAMPLES) for table in tables), path)


def _log_text(path: Path) -> tuple[str, int]:
    """Empty for a file of data. It also gives the bytes read, which stop just past the limit."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        start = decode(head, errors="replace")
        if start.count("\0") + start.count("\N{REPLACEMENT CHARACTER}") <= len(start) // 10:
            content = head + file.read(limits.LOG_BYTES.most + 1 - len(head))
            return decode(content, errors="replace"), len(content)
    return "", 0


def _read_logged_run(path: Path, run: str) -> list[Run]:
    translate = mdtest.translate if any(start.match(run) for start in mdtest.RUN_STARTS) else ior.translate
    with parsing(path, _unusable):
        documents = list(map(to_json, translate(run, datetime.fromtimestamp(path.stat().st_mtime))))
    return [Run(path, document, path) for document in documents]


def _unusable(path: Path, detail: object) -> InputError:
    return InputError(f"a run in it cannot be used ({detail!s:.200}). Give the output of a whole run.", str(path))


def _refuse(refusal: InputError) -> list[Run]:
    raise refusal
