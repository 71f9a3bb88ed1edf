"""Finds IOR's and mdtest's runs in a file. They write wherever their output is sent, often into a job's log."""

import codecs
import contextlib
import itertools
import re
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path

from dlio_benchmark.analysis.run import Run
from dlio_benchmark.config import limits
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.foreign import ior, mdtest
from dlio_benchmark.results.foreign.peer import parsing, split_at, without_tags
from dlio_benchmark.results.schema.summary import to_json

_HEAD_BYTES = 4096
_SIGNS = ("IOR-", '"Began"', "access,bw", "mdtest-")  # far quicker to look for than the patterns
_LINE_ENDS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"  # those of str.splitlines
_TEST_MARKS = (": MPI Coordinated", "Options:", "Summary:", '"Options"', "access,bw", " was launched with ", " tasks, ")
_IOR_ROWS = (re.compile(r"write[ ,]+\d"), re.compile(r"read[ ,]+\d"))  # apart, as a plain start is quick to find
_MDTEST_TABLE = re.compile(r"\(of (\d{1,18}) iterations\)")


def readers_of(path: Path) -> list[Callable[[], list[Run]]]:
    """One for each run that was started, so that a failed one does not hide the others."""
    text, size_bytes = _text_of(path)
    if not any(sign in text for sign in _SIGNS):
        return []
    try:
        _check_limits(text, size_bytes, path)
    except InputError as refusal:
        return [partial(_refuse, refusal)]
    runs = split_at(without_tags(text), *ior.RUN_STARTS, *mdtest.RUN_STARTS)
    return [partial(_read, path, run) for run in runs]


def _check_limits(text: str, size_bytes: int, path: Path) -> None:
    """By counting marks, which builds nothing. One table of mdtest's can stand for thousands of samples."""
    limits.LOG_BYTES.check(size_bytes, path)
    limits.LOG_LINES.check(sum(map(text.count, _LINE_ENDS)) - text.count("\r\n"), path)
    limits.LOG_TESTS.check(max(map(text.count, _TEST_MARKS)), path)
    most = limits.LOG_ITERATIONS.most + 1
    for row in _IOR_ROWS:
        limits.LOG_ITERATIONS.check(len(list(itertools.islice(row.finditer(text), most))), path)
    tables = itertools.islice(_MDTEST_TABLE.finditer(text), most)
    limits.LOG_ITERATIONS.check(sum(min(int(table[1]), mdtest.MOST_SAMPLES) for table in tables), path)


def _text_of(path: Path) -> tuple[str, int]:
    """Empty for a file of data. It also gives the bytes read, which stop just past the limit."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        start = head.decode(encoding, errors="replace")
        if start.count("\0") + start.count("\N{REPLACEMENT CHARACTER}") <= len(start) // 10:
            content = head + file.read(limits.LOG_BYTES.most + 1 - len(head))
            return content.decode(encoding, errors="replace"), len(content)
    return "", 0


def _read(path: Path, run: str) -> list[Run]:
    translate = ior.translate if any(start.match(run) for start in ior.RUN_STARTS) else mdtest.translate
    with parsing(path, _unusable):
        documents = list(map(to_json, translate(run, datetime.fromtimestamp(path.stat().st_mtime))))
    return [Run(path, document, path) for document in documents]


def _unusable(path: Path, detail: object) -> InputError:
    return InputError(f"a run in it cannot be used ({detail!s:.200}). Give the output of a whole run.", str(path))


def _refuse(refusal: InputError) -> list[Run]:
    raise refusal
