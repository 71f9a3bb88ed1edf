"""Finds the runs in any tree. One that cannot be used is named, and never stops the rest."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dlio_benchmark.analysis import peer_logs
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.config import limits
from dlio_benchmark.config.yamlfile import read_bytes
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.folder import FAILURE, SUMMARY, UNFINISHED
from dlio_benchmark.results.foreign import dlio
from dlio_benchmark.results.foreign.peer import parsing
from dlio_benchmark.results.jsonfile import parse_as, read_json
from dlio_benchmark.results.partial import partial_summary
from dlio_benchmark.results.schema.base import Record
from dlio_benchmark.results.schema.summary import to_json

_LOG_SUFFIX = re.compile(r"(?i)|\.(txt|out|log|json|csv|stdout|o\d+)")
_OWN_NAME = re.compile(r"(^summary|\d_output|_per_epoch_stats|\.baseline)\.json$|^\._")  # or a Mac's twin of a file


class _Error(Record):
    message: str
    kind: str = ""


class _Failure(Record):
    """What is needed of a failure.json."""

    error: _Error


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
                for read in peer_logs.readers_of(file) if _LOG_SUFFIX.fullmatch(file.suffix) and file.is_file() else ():
                    found.attempt(read)
        found.skipped += [f"{error.filename}: {error.strerror}" for error in trouble]
    found.runs.sort(key=lambda run: run.started)
    return found


def _read_named_file(path: Path, found: Found) -> None:
    if not (readers := peer_logs.readers_of(path)):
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


def _read_summary(path: Path) -> list[Run]:
    document = read_json(path)
    if "schema_version" not in document:
        with parsing(path):
            document = to_json(dlio.translate(path.parent, document))
    return [Run(path.parent, document, path)]


def _read_folder(folder: Path, names: set[str]) -> list[Run]:
    if FAILURE in names:
        failure = parse_as(_Failure, read_json(folder / FAILURE), folder / FAILURE)
        reason = failure.error.message.partition("\n")[0]
        raise InputError(f"the run failed: {reason}", str(folder))
    if SUMMARY in names:
        return _read_summary(folder / SUMMARY)
    if UNFINISHED in names or (("dlio.log" in names) and not _only_generated_data(folder)):
        raise InputError("the run was cut off, or is still going: it has no summary.json.", str(folder))
    return []


def _read_partial(folder: Path, names: set[str]) -> list[Run]:
    """Notes that cannot be read give nothing, as the folder is named among the skipped anyway."""
    if FAILURE not in names and (SUMMARY in names or UNFINISHED not in names):
        return []
    source = folder / (FAILURE if FAILURE in names else UNFINISHED)
    with contextlib.suppress(InputError, OSError):
        notes, state = read_json(source), "the run is still going, or was killed."
        if source.name == FAILURE:
            error = parse_as(_Failure, notes, source).error
            state = "the run was stopped." if error.kind == "signal" else f"the run failed: {error.message:.300}"
        if document := partial_summary(notes, state, source):
            return [Run(folder, document, source)]
    return []


def _only_generated_data(folder: Path) -> bool:
    settings, _ = dlio.recorded_settings(folder) or ({}, "")
    return bool(settings.get("workflow.generate_data")) and not settings.get("workflow.train", True)
