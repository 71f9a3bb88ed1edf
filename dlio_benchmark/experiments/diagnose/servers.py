"""Does slowness follow the data? Then a server is slow, and the connections that a file used give its address."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from dlio_benchmark.experiments.diagnose.case import Case, usual
from dlio_benchmark.io.buffers import round_up
from dlio_benchmark.units import format_rate
from dlio_benchmark.workloads.load.streams import LEAST_FILE_BYTES
from dlio_benchmark.workloads.load.types import Loaded, Operation, TimedFile

_FILES_A_SURVEY = 10  # for each host
_SLOW_RATIO, _SOUND_RATIO = 0.75, 0.85  # of a server's files to the others. Between them it takes more files
_DOUBTFUL_RATIO = 0.5  # which is not passed over, even if the files are too few to be sure
_LEAST_SCORE = 4  # in standard errors. Files that meet at a server are not independent, so the usual 2 will not do
_LEAST_FILES = 4
_MOST_SURVEYS = 4
_BUSY_RATIO = 0.5  # of a server's rate while data is on its way to it, to its peers'
_BY_CHANCE = 0.002
_SLOW_FILE_RATIO = 0.6
_LISTED_FILES = 3
_REMEDY = "Check that server's link, its drives and its load. Take it out of the pool until it is mended."


class _Contrast(NamedTuple):
    """Of the files that used a server with those that did not, host by host."""

    ratio: float
    score: float
    rate: float
    others_rate: float


def look_at_servers(case: Case, together: Loaded) -> None:
    if together.load.operation == "write" and not any(seen.servers for seen in together.hosts.values()):
        if any(seen.is_remote for seen in together.hosts.values()):
            _follow_files(case, together)
    elif len({server for seen in together.hosts.values() for server in seen.servers}) > 1:
        _compare_servers(case, together)


def _survey(case: Case, operation: Operation, together: Loaded, **changes: object) -> Loaded:
    """With one file at a time on each host, so that the bytes on the host's connections are that file's."""
    if operation == "write":
        file_bytes = usual(together.rates.values()) * case.seconds / _FILES_A_SURVEY
        changes["file_bytes"] = round_up(int(file_bytes), LEAST_FILE_BYTES)
    return case.load("file by file", operation, case.sound_hosts, streams=1, lists_files=True, **changes)


def _compare_servers(case: Case, together: Loaded) -> None:
    operation, surveys = together.load.operation, list[Loaded]()
    while len(surveys) < _MOST_SURVEYS:
        surveys.append(_survey(case, operation, together))
        contrasts = _contrasts(surveys)
        if operation == "write":
            case.file_rates = {server: each.rate for server, each in contrasts.items()}
        slow = {server: each for server, each in contrasts.items() if each.ratio <= _SLOW_RATIO}
        if (sure := [server for server, each in slow.items() if each.score >= _LEAST_SCORE]) and len(surveys) > 1:
            worst = min((slow[server] for server in sure), key=lambda each: each.ratio)
            evidence = (
                f"One at a time, files were {'written' if operation == 'write' else 'read'} there at "
                f"{format_rate(worst.rate)}, and on the other servers at {format_rate(worst.others_rate)}"
            )
            return _blame(case, sorted(sure), evidence, worst.ratio)
        if _is_striped(surveys):
            return _compare_busy_times(case, together)
        if contrasts and all(each.ratio >= _SOUND_RATIO for each in contrasts.values()):
            return None
    known = {place for finding in case.findings for place in finding.cause.where}
    if doubtful := [server for server, each in slow.items() if each.ratio <= _DOUBTFUL_RATIO and server not in known]:
        case.leave_open(f"Files on {', '.join(doubtful)} were slow, but too few to rule out chance. Raise --budget.")
    return None


def _blame(case: Case, servers: list[str], evidence: str, ratio: float) -> None:
    """One that is known to lose packets is slow for that reason."""
    case.is_disturbed = True
    if servers := [server for server in servers if not any(server in each.cause.where for each in case.findings)]:
        # Storage that steers writes past a slow server can seem to fill and empty, so a cache is no longer shown.
        case.findings = [finding for finding in case.findings if finding.cause.code != "cache"]
        case.find("slow_server", servers, f"{evidence}.", _REMEDY, ratio)


def _files_by_host(surveys: Iterable[Loaded]) -> dict[int, list[TimedFile]]:
    by_host = defaultdict[int, list[TimedFile]](list)
    for survey in surveys:
        for host, seen in survey.hosts.items():
            by_host[host] += [file for file in seen.files if file.servers and file.servers <= seen.servers.keys()]
    return {host: files for host, files in by_host.items() if files}


def _is_striped(surveys: Sequence[Loaded]) -> bool:
    """Whether each host's files all use the same servers."""
    by_host = _files_by_host(surveys).values()
    return (
        all(len({file.servers for file in files}) == 1 for files in by_host)
        and sum(map(len, by_host)) >= 4 * _LEAST_FILES
    )


def _contrasts(surveys: Sequence[Loaded]) -> dict[str, _Contrast]:
    """A file's rate is taken over its host's usual one, so that a slow host makes no server look slow."""
    rates, levels, used = list[float](), [], defaultdict(list)
    for files in _files_by_host(surveys).values():
        host_rate = usual(file.rate for file in files)
        for file in files:
            for server in file.servers:
                used[server].append(len(rates))
            rates.append(file.rate)
            levels.append(math.log(file.rate / host_rate))
    contrasts, all_rates, all_levels = {}, np.array(rates), np.array(levels)
    for server, places in used.items():
        if _LEAST_FILES <= len(places) <= len(rates) - _LEAST_FILES:
            there, elsewhere = all_levels[places], np.delete(all_levels, places)
            gap = float(np.median(elsewhere) - np.median(there))
            error = math.sqrt(there.var(ddof=1) / len(there) + elsewhere.var(ddof=1) / len(elsewhere))
            contrasts[server] = _Contrast(
                math.exp(-gap),
                float(elsewhere.mean() - there.mean()) / max(error, 1e-9),
                float(np.median(all_rates[places])),
                float(np.median(np.delete(all_rates, places))),
            )
    return contrasts


def _compare_busy_times(case: Case, together: Loaded) -> None:
    """Where each file uses every server, all wait for the slow one: only its connections are busy all the time."""
    slow: set[str] | None = None
    striped = {server for files in _files_by_host(case.loads[-1:]).values() for server in files[0].servers}
    for loaded in (together, case.loads[-1]):
        by_server = defaultdict(list)
        for seen in loaded.hosts.values():
            for server, traffic in seen.servers.items() if len(seen.servers) > 1 else ():
                if server in striped and traffic.busy_seconds:
                    by_server[server].append(traffic.size_bytes / traffic.busy_seconds)
        rates = {server: usual(each) for server, each in by_server.items()}
        found = {server for server, rate in rates.items() if rate < _BUSY_RATIO * usual(rates.values())}
        slow = found if slow is None else slow & found
    if slow:
        rate, others_rate = min(rates[server] for server in slow), usual(rates.values())
        evidence = (
            f"While data was on its way, a host's connections carried {format_rate(rate)} to it, and "
            f"{format_rate(others_rate)} to the other servers"
        )
        _blame(case, sorted(slow), evidence, rate / others_rate)


def _follow_files(case: Case, together: Loaded) -> None:
    """With the connections hidden. Files are slow by chance too, but then not the same ones each time."""
    rates: dict[str, list[tuple[float, bool]]] = {}
    for _ in range(_MOST_SURVEYS):
        rates |= _read_twice(case, together)
        first, second = ({path for path, passes in rates.items() if passes[each][1]} for each in (0, 1))
        slow, count = sorted(first & second), len(rates)
        ways = sum(
            math.comb(len(first), both) * math.comb(count - len(first), len(second) - both)
            for both in range(len(slow), min(len(first), len(second)) + 1)
        )
        if len(slow) > len(first ^ second) and ways < _BY_CHANCE * math.comb(count, len(second)):
            return _blame_files(case, {path: passes[0][0] for path, passes in rates.items()}, slow)
        if not slow and (not count or count >= 2 * _LEAST_FILES):
            break
    if len(slow) > len(first ^ second):
        case.leave_open("Some files were slow each time, but too few to rule out chance. Raise --budget.")
    case.notes.append("The hosts' connections are hidden, so no server could be named, and no packet loss seen.")
    return None


def _read_twice(case: Case, together: Loaded) -> dict[str, list[tuple[float, bool]]]:
    """New files, by two other hosts and in two orders: each one's rate, and whether that was slow for the host."""
    written, hosts = _survey(case, "write", together), case.sound_hosts
    passes = defaultdict(list)
    for away in (1, 2) if case.rig.is_shared else (0, 0):
        writers = {host: [hosts[(place + away) % len(hosts)]] for place, host in enumerate(hosts)}
        survey = _survey(case, "read", together, batch=written.batch, writers=writers, seconds=2 * case.seconds)
        for seen in survey.hosts.values():
            host_rate = (
                max((file.rate for file in seen.files), default=0)
                if len(seen.files) < 2 * _LEAST_FILES
                else usual(file.rate for file in seen.files)
            )
            for file in seen.files if seen.has_crossed else ():
                passes[file.path].append((file.rate, file.rate < _SLOW_FILE_RATIO * host_rate))
    return {path: both for path, both in passes.items() if len(both) == 2}


def _blame_files(case: Case, rates: dict[str, float], slow: list[str]) -> None:
    rate, others_rate = (median(rates[path] for path in paths) for paths in (slow, rates.keys() - set(slow)))
    case.is_disturbed = True
    case.find(
        "slow_server",
        [],
        f"{len(slow) / len(rates):.0%} of the files were slow from every host that read them: {format_rate(rate)}, "
        f"against {format_rate(others_rate)} for the rest. Among them were {', '.join(slow[:_LISTED_FILES])}.",
        "The hosts' connections are hidden, so ask the storage system which server or target is slow.",
        rate / others_rate,
    )
