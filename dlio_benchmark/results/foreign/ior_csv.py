"""The rows of IOR's CSV, as IOR writes it or as a spreadsheet, R or pandas saves it again."""

import csv
import re

from dlio_benchmark.results.jsonfile import Json

HEADER = re.compile(r"(?im)^(?=.{0,400}bw\W{1,2}mi ?b\Ws)(?=.{0,400}num.?tasks).{0,400}[,;\t]")
# By a column's letters alone, as R turns bw(MiB/s) into bw.MiB.s.
_KEYS = {"bwmibs": "bwMiB", "blockkib": "blockKiB", "xferkib": "xferKiB", "totals": "totalTime", "numtasks": "tasks"}
_PHASES = ("write", "read")
_OTHER_ROWS = ("remove", "total", "sum", "mean", "average")
_WHOLE_COLUMNS = 2  # numTasks and iter, which come last
_LONGEST_LINE = 1000
_OTHER_MARK = {".": ",", ",": "."}


def rows_in(run: str) -> list[Json]:
    """Log lines may stand among them. A row that cannot be read is an error, as the rest would give another mean."""
    header, *lines = (line[:_LONGEST_LINE].replace("\0", "") for line in run.splitlines())
    separator = max(",;\t", key=header.count)
    names = [re.sub("[^a-z]", "", name.lower()) for name in _cells(header, separator)]
    if missing := [name for name in ("access", *_KEYS) if name not in names]:
        raise ValueError(f"IOR's CSV lacks the column {missing[0]}")
    table = []
    for line in lines:
        cells = _with_decimals_joined(_cells(line, separator), len(names))
        row = dict(zip(names, cells, strict=False))
        access, has_rate = row.get("access", "").lower(), row.get("bwmibs", "")[:1].isdigit()
        is_whole = row.keys() >= _KEYS.keys() and not any(cells[len(names) :])
        if access in _PHASES and is_whole:
            table.append(row | {"access": access})
        elif has_rate and (access in _PHASES or (is_whole and access not in _OTHER_ROWS)):
            raise ValueError(f"the row {line!r:.60} is no whole row of a write or a read")
    mark = _decimal_mark({cell for row in table for cell in row.values()})
    return [{"access": row["access"]} | {key: _number(row[name], mark) for name, key in _KEYS.items()} for row in table]


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _with_decimals_joined(cells: list[str], columns: int) -> list[str]:
    """Under a German locale, IOR itself puts commas both within its numbers and between them."""
    halves = cells[1:-_WHOLE_COLUMNS]
    if len(halves) != 2 * (columns - 1 - _WHOLE_COLUMNS) or not all(map(str.isdigit, halves)):
        return cells
    return [cells[0], *map(".".join, zip(halves[::2], halves[1::2], strict=True)), *cells[-_WHOLE_COLUMNS:]]


def _decimal_mark(cells: set[str]) -> str:
    """1,024 has two readings, so the table's other numbers must show which mark it uses."""
    readings = {cell: [mark for mark in _OTHER_MARK if _is_number(cell, mark)] for cell in sorted(cells)}
    shown = {marks[0]: cell for cell, marks in readings.items() if len(marks) == 1}
    if len(shown) > 1:
        raise ValueError(f"{shown['.']} and {shown[',']} use different decimal marks; save it with points alone")
    if not shown and (unclear := [cell for cell, marks in readings.items() if marks and re.search("[.,]", cell)]):
        raise ValueError(f"{unclear[0]} may have decimals or thousands; save it with four decimals")
    return next(iter(shown), ".")


def _is_number(cell: str, mark: str) -> bool:
    thousands = rf"[1-9]\d{{0,2}}(?:[{_OTHER_MARK[mark]}\s']\d{{3}})+"
    return bool(re.fullmatch(rf"(?:\d+|{thousands})(?:[{mark}]\d+)?(?:[eE][+-]?\d+)?", cell))


def _number(cell: str, mark: str) -> float:
    if not _is_number(cell, mark):
        raise ValueError(f"the cell {cell!r:.40} is not a plain number")
    return float(re.sub(rf"[{_OTHER_MARK[mark]}\s']", "", cell).replace(mark, "."))
