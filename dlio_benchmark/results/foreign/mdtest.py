"""mdtest's text output. A file may hold several runs, one after another."""

import math
import re
from datetime import datetime

from dlio_benchmark.results.foreign.peer import peer_summary
from dlio_benchmark.results.schema.probes import MetadataSection, OperationPhase
from dlio_benchmark.results.schema.summary import Summary, Tool
from dlio_benchmark.units import parse_size

MARK = re.compile(r"^mdtest-(\S+) was launched with (\d+) total task\(s\) on (\d+) node", re.MULTILINE)

_OPERATIONS = {"creation": "create", "stat": "stat", "read": "read", "removal": "remove"}
_ROW = re.compile(rf"(?m)^\s*(File|Directory) ({'|'.join(_OPERATIONS)})\s*:?((?:[ \t]+[\d.]+){{4}})")


def translate(text: str) -> list[Summary]:
    runs = re.split(r"(?m)^(?=-- started at)", text)[1:]
    if not runs:
        raise ValueError("mdtest's first line is missing")
    return list(map(_summary, runs))


def _find(pattern: str | re.Pattern[str], text: str, what: str) -> re.Match[str]:
    if not (match := re.search(pattern, text)):
        raise ValueError(f"{what} is missing")
    return match


def _summary(run: str) -> Summary:
    version, ranks, hosts = _find(MARK, run, "mdtest's launch line").groups()
    words = re.findall(r"[^\s'\"]+", _find(r"Command line used:(.*)", run, "the command line")[1])
    command = " ".join(words)
    table = _find(
        r"(?s)SUMMARY(?! time)[^\n]*?\(of (\d+) iterations\)(.*?)(SUMMARY|-- finished)", run, "the table of rates"
    )

    def flag(letter: str, default: int) -> int:
        match = re.search(rf" -{letter}[ =]?(\d\w*)", command)
        return parse_size(match[1]) if match else default

    operations = {}
    for kind, verb, cells in _ROW.findall(table[2]):
        most, least, mean, deviation = map(float, cells.split())
        if least > 0:
            operations[f"{kind.lower()}_{_OPERATIONS[verb]}"] = _samples(int(table[1]), most, least, mean, deviation)
    began = datetime.strptime(_find(r"-- started at (.*) --", run, "the start")[1], "%m/%d/%Y %H:%M:%S")
    settings: dict[str, object] = {"metadata.stride": flag("N", 0)}
    summary = peer_summary(Tool("mdtest", version), command, began, int(ranks), int(hosts), settings)
    summary.metadata = MetadataSection(
        name="metadata",
        items=int(_find(r"\d+ tasks, (\d+) ", run, "the count of items")[1]) // int(ranks),
        directory_per_rank="-u" in words,
        depth=flag("z", 0),
        branching=flag("b", 1),
        write_bytes=flag("w", 0),
        read_bytes=flag("e", 0),
        operations=operations,
    )
    return summary


def _samples(count: int, most: float, least: float, mean: float, deviation: float) -> OperationPhase:
    """mdtest prints only these statistics. They fix up to three samples; past that, stand-ins keep them."""
    rates = {1: [mean], 2: [least, most], 3: [least, 3 * mean - least - most, most]}.get(count)
    if rates:
        return OperationPhase(rates_per_second=rates)
    pairs = min(count, 10_000) // 2
    spread = deviation * math.sqrt((count - 1) / (2 * pairs))
    rates = [mean - spread, mean + spread] * pairs + [mean] * (count % 2) if spread < mean else [mean]
    return OperationPhase(rates_per_second=rates, samples_reconstructed=True)
