"""MLPerf's figures for every checkpoint benchmark in a tree of results: ours, DLIO's or mlpstorage's."""

import argparse

from dlio_benchmark.analysis.discover import discover
from dlio_benchmark.analysis.score import score, score_csv, score_table
from dlio_benchmark.cli.commands._runs import name_skipped
from dlio_benchmark.cli.program import print_json
from dlio_benchmark.errors import EXIT_FAILED, EXIT_OK, InputError
from dlio_benchmark.results.schema.summary import to_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true")
    formats.add_argument("--csv", action="store_true", help="with mlpstorage's columns")


def run(arguments: argparse.Namespace) -> int:
    found = discover(arguments.folders)
    if not found.runs and not found.skipped:
        raise InputError("no run is there. Give a folder that holds a summary.json, at any depth.")
    rows, unscored = score(found.runs + found.partial)
    name_skipped(found.unread + unscored)
    if arguments.json:
        print_json([to_json(row) for row in rows])
    elif arguments.csv:
        print(score_csv(rows), end="")
    else:
        print(score_table(rows) if rows else "Nothing could be scored.")
    return EXIT_OK if rows else EXIT_FAILED
