"""IOR's output from version 3.0 on: text at any verbosity, JSON or CSV."""

import itertools
import json
import re
from datetime import datetime

from dlio_benchmark.config.peer_flags import IOR_VALUE_LETTERS, directives_in, flags_in
from dlio_benchmark.results.foreign import (
    ior_csv,
    peer_summary,
    positive,
    printed_number,
    refuse_failed_calls,
    settings_of_api,
    words_of,
)
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.schema.phases import TransferSpan
from dlio_benchmark.results.schema.probes import BandwidthPhase, BandwidthSection
from dlio_benchmark.results.schema.summary import ResultWarning, Summary, Tool
from dlio_benchmark.units import GIB, KIB, MIB

_BANNER = re.compile(r"(?m)^IOR-(\S{1,40}): MPI Coordinated")
_JSON_START = re.compile(r'(?m)^\t?\{? ?"Version": ?"[^"]{0,40}",\s{0,20}"Began"')
RUN_STARTS = (_BANNER, _JSON_START, ior_csv.HEADER)
_JSON_DECIMAL_COMMA = re.compile(r'(?<=": )(\d+),(?=\d)')
_TEST_START = re.compile(r"(?m)^(?:Options|Summary):")
_JSON_LINE = re.compile(r'\s*([\[\]{}",]|$)')
_COMPLAINT = re.compile(r"(?i)incorrect data|data check error|errors? found")
_COLUMNS = {"bw(MiB/s)": "bwMiB", "block(KiB)": "blockKiB", "xfer(KiB)": "xferKiB", "total(s)": "totalTime"}
_PAGE_CACHE_APIS = ("POSIX", "MMAP", "AIO")  # which sync only when they are told to
_CACHELESS_APIS = ("DFS", "DAOS", "RADOS", "S3", "DUMMY")  # which go round the page cache
_MOST_COLUMNS = 50
_SHORTEST_SECONDS = 5e-5  # a shorter time is printed as 0
_HOSTS_UNKNOWN = ResultWarning(
    "hosts_unknown", "IOR's CSV gives neither the hosts nor the flags. Keep its text or JSON for a figure per host."
)


def is_json(text: str) -> bool:
    """Whether a whole file is IOR's JSON. An editor may have sorted the keys, so that it starts in another way."""
    return text.lstrip().startswith("{") and all(f'"{key}"' in text for key in ("Began", "Command line", "tests"))


def translate(run: str, written: datetime) -> list[Summary]:
    """One for each test. `written` is the file's time, for output that gives none."""
    refuse_failed_calls("IOR", _COMPLAINT, run)
    if _BANNER.match(run):
        summaries = _from_text(run, written)
    else:
        summaries = _from_json(run) if _JSON_START.match(run) or is_json(run) else _from_csv(run, written)
    if not summaries:
        raise ValueError("IOR did not finish")
    return summaries


def _from_json(run: str) -> list[Summary]:
    """IOR mixes its log lines into its JSON, and older releases nest the rows of each iteration."""
    members = "\n".join(filter(_JSON_LINE.match, run.splitlines())).lstrip().removeprefix("{")
    document, _ = json.JSONDecoder().raw_decode("{" + _JSON_DECIMAL_COMMA.sub(r"\1.", members))
    summaries = []
    for test in document["tests"]:
        rows = [row for entry in test["Results"] for row in (entry if isinstance(entry, list) else [entry])]
        if odd := {row["access"] for row in rows} - {"write", "read", "remove"}:
            raise ValueError(f"{odd.pop()!r:.40} is no kind of access that IOR has")
        began = _moment(document["Began"])
        summaries.append(_summary(document["Version"], document["Command line"], began, test["Options"], rows))
    return summaries


def _from_csv(run: str, written: datetime) -> list[Summary]:
    rows, summaries = ior_csv.rows_in(run), []
    for (ranks, *_), test in itertools.groupby(rows, lambda row: (row["tasks"], row["blockKiB"], row["xferKiB"])):
        summary = peer_summary(Tool("IOR", ""), "", written, int(ranks), 1, {})
        summary.bandwidth = _section(list(test), segments=1, file_per_process=False, random=False)
        summary.warnings.append(_HOSTS_UNKNOWN)
        summaries.append(summary)
    return summaries


def _from_text(run: str, written: datetime) -> list[Summary]:
    header, *tests = _TEST_START.split(run)
    facts, version = _fields(header), header.partition(":")[0].removeprefix("IOR-")
    command = facts.get("Command line") or facts.get("Command line used", "")
    began, summaries = _moment(facts["Began"]) if "Began" in facts else written, []
    for test in tests:
        table = test.partition("Summary of all tests")[0]
        options, rows = _fields(table), _rows(table)
        has_closed = table != test or re.search(r"(?m)^(Finished|Max (Write|Read)) *:", run)
        if not rows or not (has_closed or _is_whole(rows, options, command)):
            raise ValueError("IOR did not finish")
        summaries.append(_summary(version, command, began, options, rows))
    return summaries


def _is_whole(rows: list[Json], options: Json, command: str) -> bool:
    """IO500 runs IOR without its closing lines, so their absence alone does not show a crash."""
    flags = dict(flags_in(words_of(command), IOR_VALUE_LETTERS))
    phases = max(1, ("-w" in flags) + bool({"-r", "-R"} & flags.keys())) if {"-w", "-r", "-R"} & flags.keys() else 2
    return len(rows) >= phases * int(options.get("repetitions", 1))


def _fields(text: str) -> dict[str, str]:
    """The first value of each name. Up to 3.1, the options have an equals sign in place of the colon."""
    fields: dict[str, str] = {}
    for line in text.splitlines():
        if match := re.match(r"\s{0,8}([A-Za-z][A-Za-z \t]{0,30})[:=](.*)", line):
            fields.setdefault(match[1].strip(), match[2].strip())
    return fields


def _rows(table: str) -> list[Json]:
    """Log lines may stand anywhere among them."""
    names, rows = list[str](), []
    for cells in (line.split(None, _MOST_COLUMNS) for line in table.splitlines()):
        if cells[:2] == ["access", "bw(MiB/s)"]:
            names = cells
        elif cells[:1] in (["write"], ["read"]) and len(cells) == len(names):
            figures = {key: printed_number(cells[names.index(name)]) for name, key in _COLUMNS.items()}
            rows.append({"access": cells[0], **figures})
    return rows


def _moment(text: str) -> datetime:
    return datetime.strptime(text, "%a %b %d %H:%M:%S %Y")


def _summary(version: str, command: str, began: datetime, options: Json, rows: list[Json]) -> Summary:
    given = flags_in(words_of(command), IOR_VALUE_LETTERS)
    flags = dict(given)
    directives = {
        name.lower(): value for flag, text in given if flag == "-O" for name, value in directives_in(text or "")
    }
    is_on = {name for name, value in directives.items() if value != "0"} | flags.keys()
    is_synced: bool | None = bool(is_on & {"-e", "-Y", "fsync", "fsyncperwrite"})
    api = str(options.get("api", "POSIX")).strip().partition(" ")[0]
    if not is_synced and ("-f" in flags or api not in _PAGE_CACHE_APIS):
        is_synced = None  # a script, or an API with ways of its own
    is_direct: bool | None = api.startswith(_CACHELESS_APIS) or any(
        name in ("-B", "useo_direct") or name.endswith(".odirect") for name in is_on
    )
    if not is_direct and "-f" in flags:
        is_direct = None
    ranks, hosts = _ranks_and_hosts(options)
    shift = str(options.get("ordering inter file", ""))
    comes_full_circle = "constant" in shift and hosts > 1 and int(options.get("task offset", 1)) % hosts == 0
    settings: dict[str, object] = {
        "bandwidth.fsync": is_synced,
        "bandwidth.direct": is_direct,
        "bandwidth.rank_shift": "offset" in shift and "no " not in shift and not comes_full_circle,
        **settings_of_api("DUMMY" if "--dryRun" in flags else api),
    }
    if deadline := int(options.get("stonewallingTime", 0)):
        settings["bandwidth.deadline"] = deadline
    summary = peer_summary(Tool("IOR", version), command, began, ranks, hosts, settings)
    summary.bandwidth = _section(
        rows,
        segments=int(options.get("segments") or directives.get("segmentcount") or flags.get("-s") or 1),
        file_per_process=str(options["access"]).startswith("file-per-process"),
        random=not str(options.get("ordering in a file", "sequential")).startswith("sequential"),
    )
    return summary


def _ranks_and_hosts(options: Json) -> tuple[int, int]:
    if old_form := re.match(r"(\d+) \((\d+) per node", str(options.get("clients"))):
        options = {"tasks": old_form[1], "clients per node": old_form[2]}
    ranks = int(options["tasks"])
    return ranks, int(options.get("nodes") or -(-ranks // int(options["clients per node"])))


def _section(rows: list[Json], segments: int, file_per_process: bool, random: bool) -> BandwidthSection:
    transfer_bytes = round(positive(rows[0]["xferKiB"]) * KIB)
    return BandwidthSection(
        name="bandwidth",
        block_bytes=round(rows[0]["blockKiB"] * KIB),
        transfer_bytes=transfer_bytes,
        segments=segments,
        file_per_process=file_per_process,
        random=random,
        write=_phase([row for row in rows if row["access"] == "write"], transfer_bytes),
        read=_phase([row for row in rows if row["access"] == "read"], transfer_bytes),
    )


def _phase(rows: list[Json], transfer_bytes: int) -> BandwidthPhase | None:
    if not rows:
        return None
    # The time is printed with few digits, so the bytes are made to agree with the printed rate.
    durations = [positive(row["totalTime"] or _SHORTEST_SECONDS) for row in rows]
    spans = [
        TransferSpan(bytes=positive(row["bwMiB"]) * MIB * seconds, duration_seconds=seconds)
        for row, seconds in zip(rows, durations, strict=True)
    ]
    rate = sum(span.bytes for span in spans) / sum(durations)
    return BandwidthPhase(
        durations_seconds=durations, iterations=spans, aggregate_gib_per_second=rate / GIB, iops=rate / transfer_bytes
    )
