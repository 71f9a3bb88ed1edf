"""Finds IOR's and mdtest's runs in a file. They write wherever their output is sent, often into a job's log."""

import codecs
import contextlib
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path

from dlio_benchmark.errors import InputError
from dlio_benchmark.results.foreign import ior, mdtest
from dlio_benchmark.results.foreign.peer import parsing, without_tags
from dlio_benchmark.results.jsonfile import MAX_BYTES
from dlio_benchmark.results.run import Run
from dlio_benchmark.results.schema.summary import Summary, to_json

_HEAD_BYTES = 4096
_SIGNS = ("IOR-", '"Began"', "access,bw", "mdtest-")  # far quicker to look for than the patterns


def readers_of(path: Path) -> list[Callable[[], list[Run]]]:
    """One for each run that was started, so that a failed one does not hide the others."""
    text, is_whole = _text_of(path)
    if not any(sign in text for sign in _SIGNS):
        return []
    text = without_tags(text)
    readers: list[Callable[[], list[Run]]] = [
        partial(_read, path, peer.translate, run) for peer in (ior, mdtest) for run in peer.runs_in(text)
    ]
    return readers if is_whole or not readers else [partial(_refuse_length, path)]


def _text_of(path: Path) -> tuple[str, bool]:
    """Empty for a file of data. It also says whether that is the whole file."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        start = head.decode(encoding, errors="replace")
        if start.count("\0") + start.count("\N{REPLACEMENT CHARACTER}") <= len(start) // 10:
            return (head + file.read(MAX_BYTES)).decode(encoding, errors="replace"), not file.read(1)
    return "", True


def _read(path: Path, translate: Callable[[str, datetime], list[Summary]], run: str) -> list[Run]:
    with parsing(path, _unusable):
        documents = list(map(to_json, translate(run, datetime.fromtimestamp(path.stat().st_mtime))))
    return [Run(path, document, path) for document in documents]


def _unusable(path: Path, detail: object) -> InputError:
    return InputError(f"a run in it cannot be used ({detail!s:.200}). Give the output of a whole run.", str(path))


def _refuse_length(path: Path) -> list[Run]:
    raise InputError("is too long to be read whole. Cut the runs out of it.", str(path))
