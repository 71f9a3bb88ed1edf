"""Named reference runs, each kept as one JSON file that holds its runs' whole summaries."""

import json
import os
import re
from datetime import datetime, timezone
from pathlib import Path

import msgspec

from dlio_benchmark.analysis.discover import Found, discover
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.config import limits
from dlio_benchmark.errors import InputError
from dlio_benchmark.machine import nearest_existing
from dlio_benchmark.results.folder import write_json
from dlio_benchmark.results.jsonfile import Json, damaged, parse_as, read_json
from dlio_benchmark.results.schema.phases import Record

_FORMAT = "dlio_benchmark baseline"
_VERSION = 1
_SUFFIX = ".baseline.json"

_NAME = re.compile(r"\w[\w.+-]{0,99}")


def resolve(side: str, folder: Path) -> Found:
    """A run, a folder of runs, a baseline's file, or else a baseline's name."""
    path = Path(side).expanduser()
    if path.is_file() and side.endswith(_SUFFIX):
        return Found(load(path))
    is_baseline = bool(_NAME.fullmatch(side)) and path_of(folder, side).is_file()
    if is_baseline and path.exists():
        raise InputError(f"{side} is both a baseline and a path. Write ./{side} or {path_of(folder, side)}.")
    if is_baseline:
        return Found(load(path_of(folder, side)))
    if not path.exists():
        known = ", ".join(names_in(folder)) or "none"
        raise InputError(f"{side} is neither a path nor a baseline. The baselines in {folder} are: {known}.")
    return discover([path])


def save(folder: Path, name: str, runs: list[Run], replace: bool) -> Path:
    path = path_of(folder, name)
    if path.exists():
        if not replace:
            raise InputError("this baseline exists. Choose another name, or add --force to replace it.", str(path))
        if _read(path).get("format") != _FORMAT:
            raise InputError("is not a baseline, so it is not replaced. Choose another name.", str(path))
    content = _Baseline(
        _FORMAT,
        _VERSION,
        saved_utc=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        runs=[_StoredRun(str(run.path), run.document) for run in runs],
    )
    document = msgspec.to_builtins(content)
    stored = f"{json.dumps(document, indent=1)}\n".encode()  # one that could not be read is not written
    limits.BASELINE_BYTES.check(len(stored), path)
    limits.BASELINE_VALUES.check(limits.count_json_values(stored), path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(path, document, indent=1)
    except OSError as error:
        raise InputError(
            f"cannot be written: {error.strerror}. Choose another folder with --baselines.", str(path)
        ) from None
    return path


def stored_runs(folder: Path, name: str) -> list[Run]:
    """Empty if there is no such baseline yet."""
    return load(path) if (path := path_of(folder, name)).exists() else []


def add(folder: Path, name: str, run: Run) -> list[Run]:
    """It is read anew, as another job may have added to it. Returns all its runs."""
    runs = sorted([*stored_runs(folder, name), run], key=lambda each: each.started)
    save(folder, name, runs, replace=True)
    return runs


def require_writable(folder: Path, name: str) -> None:
    """Before the runs that it is to hold."""
    if not (place := Path(nearest_existing(str(folder)))).is_dir() or not os.access(place, os.W_OK):
        raise InputError("cannot be written. Choose another folder with --baselines.", str(path_of(folder, name)))


def load(path: Path) -> list[Run]:
    document = _read(path)
    heading = parse_as(_Heading, document, path)
    if heading.format == _FORMAT and heading.version > _VERSION:
        raise InputError("a newer release wrote this baseline. Upgrade dlio_benchmark.", str(path))
    if heading.format != _FORMAT or not (stored := parse_as(_Baseline, document, path).runs):
        raise damaged(path, "it is no baseline")
    return [Run(Path(run.path), run.summary, path) for run in stored]


def path_of(folder: Path, name: str) -> Path:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a baseline. Use up to 100 letters, digits, dots, dashes and underscores."
        )
    return folder / f"{name}{_SUFFIX}"


def names_in(folder: Path) -> list[str]:
    return sorted(path.name.removesuffix(_SUFFIX) for path in folder.glob(f"*{_SUFFIX}"))


class _StoredRun(Record):
    path: str
    summary: Json


class _Heading(Record):
    format: str
    version: int


class _Baseline(_Heading, kw_only=True):
    saved_utc: str | None = None
    runs: list[_StoredRun]


def _read(path: Path) -> Json:
    return read_json(path, limits.BASELINE_BYTES, limits.BASELINE_VALUES)
