"""mdtest's text output, at any verbosity. A run over several counts of tasks has a table for each."""

import math
import re
from datetime import datetime

from dlio_benchmark.config.peer_flags import MDTEST_VALUE_LETTERS, flags_in, peer_size
from dlio_benchmark.results.foreign import (
    peer_summary,
    printed_number,
    refuse_failed_calls,
    settings_of_api,
    split_at,
    words_of,
)
from dlio_benchmark.results.schema.probes import MetadataSection, OperationPhase
from dlio_benchmark.results.schema.summary import Summary, Tool

MOST_SAMPLES = 10_000  # that stand in for one row

_LAUNCH = r"mdtest-(\S{1,40}) was launched with (\d+) total task\(s\) on (\d+) node"
_RUN_START = re.compile(rf"(?m)^(?:-- started at (.{{1,40}}) --\s{{1,20}})?^{_LAUNCH}")
RUN_STARTS = (_RUN_START,)
# Of an item that was timed. mdtest also warns of its tree's folders, when they are there already or not yet empty.
_COMPLAINT = re.compile(
    r"WARNING: (?:unable to |.{0,20}(?:unlink|rename)\(\) of file)(?:(?!WARNING).){0,4096}(?:file|dir)\.mdtest\."
    r"|verifying the data"
)
_TEST_START = re.compile(r"(?m)^(\d+) tasks, (\d+) ")
_TABLE_START = re.compile(r"(?m)^SUMMARY(?! time).{0,40}\(of (\d+) iterations\)")
_OPERATIONS = {"creation": "create", "stat": "stat", "read": "read", "removal": "remove"}
_ROW = re.compile(rf"(?m)^[ \t]{{0,8}}(File|Directory) ({'|'.join(_OPERATIONS)})[ \t:]([ \t:\d.,]+)$")


def translate(run: str, written: datetime) -> list[Summary]:
    """One for each table. `written` is the file's time, for output that gives none."""
    refuse_failed_calls("mdtest", _COMPLAINT, run)
    launch, line = _RUN_START.match(run), re.search(r"(?m)^Command line used:(.*)", run)
    if not launch or not line:
        raise ValueError("mdtest's command line is missing")
    started, version, _, hosts = launch.groups()
    began = datetime.strptime(started, "%m/%d/%Y %H:%M:%S") if started else written
    words, summaries = words_of(line[1]), []
    flags = dict(flags_in(words, MDTEST_VALUE_LETTERS))
    settings: dict[str, object] = {"metadata.stride": int(flags.get("-N") or 0)}
    settings |= settings_of_api(flags.get("-a") or "")
    for test in split_at(run, _TEST_START):
        ranks, items = map(int, _TEST_START.findall(test)[0])
        summary = peer_summary(Tool("mdtest", version), " ".join(words), began, ranks, min(ranks, int(hosts)), settings)
        summary.metadata = MetadataSection(
            name="metadata",
            items=items // ranks,
            directory_per_rank="-u" in flags,
            depth=int(flags.get("-z") or 0),
            branching=int(flags.get("-b") or 1),
            write_bytes=peer_size(flags.get("-w") or "0"),
            read_bytes=peer_size(flags.get("-e") or "0"),
            fsync=bool({"-y", "-Y"} & flags.keys()),
            operations=_operations(test),
        )
        summaries.append(summary)
    if not summaries:
        raise ValueError("mdtest did not finish")
    return summaries


def _operations(test: str) -> dict[str, OperationPhase]:
    if not (heading := _TABLE_START.search(test)):
        raise ValueError("mdtest printed times and no rates; add -P" if "SUMMARY" in test else "mdtest did not finish")
    operations = {}
    for kind, verb, cells in _ROW.findall(test[heading.end() :].partition("SUMMARY")[0]):
        most, least, mean, deviation = map(
            printed_number, cells.replace(":", " ").split()[-4:]
        )  # after those of each rank
        if least > 0:
            operations[f"{kind.lower()}_{_OPERATIONS[verb]}"] = _samples(int(heading[1]), most, least, mean, deviation)
    return operations


def _samples(count: int, most: float, least: float, mean: float, deviation: float) -> OperationPhase:
    """mdtest prints only these statistics. They fix up to three samples; past that, stand-ins keep them."""
    rates = {1: [mean], 2: [least, most], 3: [least, 3 * mean - least - most, most]}.get(count)
    if rates:
        return OperationPhase(rates_per_second=rates)
    pairs = min(count, MOST_SAMPLES) // 2
    spread = deviation * math.sqrt((count - 1) / (2 * pairs))
    rates = [mean - spread, mean + spread] * pairs + [mean] * (count % 2) if spread < mean else [mean]
    return OperationPhase(rates_per_second=rates, samples_reconstructed=True)
