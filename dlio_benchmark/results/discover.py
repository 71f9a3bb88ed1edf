"""Finds the runs in any tree. One that cannot be used is named, and never stops the rest."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dlio_benchmark.config.yamlfile import read_text
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.folder import FAILURE, SUMMARY, UNFINISHED
from dlio_benchmark.results.foreign import dlio, ior, mdtest
from dlio_benchmark.results.foreign.peer import parsing
from dlio_benchmark.results.jsonfile import MAX_BYTES, parse_as, read_json
from dlio_benchmark.results.partial import partial_summary
from dlio_benchmark.results.run import Run
from dlio_benchmark.results.schema.base import Record
from dlio_benchmark.results.schema.summary import Summary, to_json

_PEER_SUFFIXES = ("", ".txt", ".out", ".log", ".json", ".stdout")
_OWN_NAME = re.compile(r"(^summary|\d_output|_per_epoch_stats|\.baseline)\.json$")
_HEAD_BYTES = 16384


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


def discover(paths: Iterable[str | Path]) -> Found:
    found, seen = Found(), set()
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise InputError("there is no such file or folder. Give a result folder.", str(path))
        if not path.is_dir():
            found.runs += _read_file(path)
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
                if file.suffix.lower() in _PEER_SUFFIXES and file.is_file() and _peer_translator(file):
                    found.attempt(_read_file, file)
        found.skipped += [f"{error.filename}: {error.strerror}" for error in trouble]
    found.runs.sort(key=lambda run: run.started)
    return found


def _read_file(path: Path) -> list[Run]:
    if translate := _peer_translator(path):
        text = "\n".join(read_text(path, MAX_BYTES).splitlines())
        with parsing(path):
            documents = [to_json(summary) for summary in translate(text)]
        return [Run(path, document, path) for document in documents]
    document = read_json(path)
    if "schema_version" not in document:
        with parsing(path):
            document = to_json(dlio.translate(path.parent, document))
    return [Run(path.parent, document, path)]


def _peer_translator(path: Path) -> Callable[[str], list[Summary]] | None:
    """IOR and mdtest write wherever their output is sent, so their files are known by their first lines."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        head = file.read(_HEAD_BYTES).replace(b"\0", b"").replace(b"\r", b"\n").decode(errors="ignore")
        return next((peer.translate for peer in (ior, mdtest) if peer.MARK.search(head)), None)
    return None


def _read_folder(folder: Path, names: set[str]) -> list[Run]:
    if FAILURE in names:
        failure = parse_as(_Failure, read_json(folder / FAILURE), folder / FAILURE)
        reason = failure.error.message.partition("\n")[0]
        raise InputError(f"the run failed: {reason}", str(folder))
    if SUMMARY in names:
        return _read_file(folder / SUMMARY)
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
