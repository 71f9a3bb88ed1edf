"""IOR's output, as text or as JSON. A file may hold several runs, one after another."""

import re
from datetime import datetime

from dlio_benchmark.results.foreign.peer import peer_summary, positive
from dlio_benchmark.results.jsonfile import Json, parse_json
from dlio_benchmark.results.schema.phases import TransferSpan
from dlio_benchmark.results.schema.probes import BandwidthPhase, BandwidthSection
from dlio_benchmark.results.schema.summary import Summary, Tool
from dlio_benchmark.units import GIB, KIB, MIB

MARK = re.compile(r'^\W?IOR-\S+: MPI Coordinated|"Version":\s*"[^"]*",\s*"Began"', re.MULTILINE)

_COLUMNS = {"bw(MiB/s)": "bwMiB", "block(KiB)": "blockKiB", "xfer(KiB)": "xferKiB", "total(s)": "totalTime"}
_SHORTEST_SECONDS = 5e-5  # a shorter time is printed as 0
_SYNC_FLAG = re.compile(r"-[BcCEFgHIkKmnpqrRSuvVwWxzZ]*[eY]")  # -e or -Y, alone or after other switches
_JSON_LINE = re.compile(r'\s*([\[\]{}",]|$)')


def translate(text: str) -> list[Summary]:
    if complaint := re.search(r"(?im)^.*(incorrect data|data check error|errors? found).*$", text):
        raise ValueError(f"IOR reported: {complaint[0].strip()}")
    if re.search(r'"Began"\s*:', text):
        # IOR mixes its log lines into its JSON.
        document = parse_json("\n".join(filter(_JSON_LINE.match, text.splitlines())))
        header = document["Version"], document["Command line"], document["Began"]
        return [_summary(*header, test["Options"], _flat(test["Results"])) for test in document["tests"]]
    runs = re.split(r"(?m)^(?=IOR-\S+: MPI Coordinated)", text)[1:]
    summaries = [summary for run in runs for summary in _from_text(run)]
    if not summaries:
        raise ValueError("it holds no result of IOR's")
    return summaries


def _flat(results: list[Json | list[Json]]) -> list[Json]:
    """Older releases nest the rows of each iteration."""
    return [row for entry in results for row in (entry if isinstance(entry, list) else [entry])]


def _fields(text: str) -> dict[str, str]:
    return {name.strip(): value.strip() for name, value in re.findall(r"(?m)^([A-Za-z][^:\n]*):(.*)$", text)}


def _from_text(run: str) -> list[Summary]:
    header, *tests = re.split(r"(?m)^Options:", run)
    if not re.search(r"(?m)^Finished\s*:", run):
        raise ValueError("IOR did not finish")
    facts, summaries = _fields(header), []
    for test in tests:
        options, _, results = test.partition("Results:")
        names, *lines = (line.split() for line in results.split("Summary of all tests")[0].splitlines() if line.strip())
        rows = [
            {"access": line[0], **{key: float(line[names.index(column)]) for column, key in _COLUMNS.items()}}
            for line in lines
            if line[0] in ("write", "read") and len(line) == len(names)
        ]
        version = header.split(":")[0].removeprefix("IOR-")
        summaries.append(_summary(version, facts["Command line"], facts["Began"], _fields(options), rows))
    return summaries


def _summary(version: str, command: str, began: str, options: Json, rows: list[Json]) -> Summary:
    flags = {word for word in re.findall(r"[^\s'\"]+", command) if word.startswith("-")}
    ranks = int(options["tasks"])
    hosts = int(options.get("nodes") or ranks // int(options["clients per node"]))
    settings: dict[str, object] = {
        "bandwidth.fsync": _is_synced(command, flags, str(options.get("api", "POSIX"))),
        "bandwidth.direct": bool(flags & {"-B", "--posix.odirect"}) or "useo_direct=1" in command.lower(),
        "bandwidth.rank_shift": any(
            "offset" in str(value) and "no " not in str(value)
            for name, value in options.items()
            if "inter file" in name
        ),
    }
    moment, transfer_bytes = datetime.strptime(began, "%a %b %d %H:%M:%S %Y"), round(rows[0]["xferKiB"] * KIB)
    summary = peer_summary(Tool("IOR", version), command, moment, ranks, hosts, settings)
    summary.bandwidth = BandwidthSection(
        name="bandwidth",
        block_bytes=round(rows[0]["blockKiB"] * KIB),
        transfer_bytes=transfer_bytes,
        segments=int(options["segments"]),
        file_per_process=options["access"] == "file-per-process",
        random=options["ordering in a file"] != "sequential",
        write=_phase([row for row in rows if row["access"] == "write"], transfer_bytes),
        read=_phase([row for row in rows if row["access"] == "read"], transfer_bytes),
    )
    return summary


def _is_synced(command: str, flags: set[str], api: str) -> bool | None:
    """None where the command line cannot tell: with a script, or with an API that has ways of its own."""
    if "fsync=1" in command or any(_SYNC_FLAG.match(flag) for flag in flags):
        return True
    return None if "-f" in flags or api.split()[:1] != ["POSIX"] else False


def _phase(rows: list[Json], transfer_bytes: int) -> BandwidthPhase | None:
    if not rows:
        return None
    # The time is printed with few digits, so the bytes are made to agree with the printed rate.
    durations = [row["totalTime"] or _SHORTEST_SECONDS for row in rows]
    spans = [
        TransferSpan(bytes=positive(row["bwMiB"]) * MIB * seconds, duration_seconds=seconds)
        for row, seconds in zip(rows, durations, strict=True)
    ]
    rate = sum(span.bytes for span in spans) / sum(durations)
    return BandwidthPhase(
        durations_seconds=durations, iterations=spans, aggregate_gib_per_second=rate / GIB, iops=rate / transfer_bytes
    )
