"""Readers of other tools' results, and what they share."""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from dlio_benchmark.config.secrets import redact_peer_command
from dlio_benchmark.errors import InputError
from dlio_benchmark.results.jsonfile import damaged
from dlio_benchmark.results.schema.summary import SCHEMA_VERSION, Environment, ResultWarning, Summary, Tool

_FAILED_CALL = re.compile(
    r"WARNING: (?:(?:fsync|msync|write|read)\([^()]{0,80}\) (?:failed|returned EOF)|too many retries)"
)


def printed_number(text: str) -> float:
    """A back end may set a locale with decimal commas. Neither program ever marks thousands."""
    return float(text.replace(",", "."))


def settings_of_api(api: str) -> dict[str, object]:
    """The DUMMY back end of IOR and mdtest stores nothing."""
    return {"storage.storage_type": "discard"} if api.upper() == "DUMMY" else {}


def split_at(text: str, *starts: re.Pattern[str]) -> list[str]:
    """The stretches that begin with each match of any of them."""
    places = sorted(match.start() for start in starts for match in start.finditer(text))
    return [text[begin:end] for begin, end in itertools.pairwise([*places, len(text)])]


def refuse_failed_calls(tool: str, complaint: re.Pattern[str], run: str) -> None:
    """IOR and mdtest only warn of a call that failed, and then print a rate that counts it."""
    if line := next((line for line in run.splitlines() if complaint.search(line) or _FAILED_CALL.search(line)), None):
        raise ValueError(f"{tool} reported: {line.strip()}")


def words_of(command: str) -> list[str]:
    """Some versions put each word in quotes."""
    return re.findall(r"[^\s'\"]+", command)


@contextmanager
def parsing(path: Path, refusal: Callable[[Path, object], InputError] = damaged) -> Iterator[None]:
    """Another tool's file has no schema to be held to, so what goes wrong in picking it apart is put down to it."""
    try:
        yield
    except KeyError as error:
        raise refusal(path, f"{error} is missing") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise refusal(path, error) from None


def positive(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-30 < value < 1e30:
        raise ValueError(f"expected a positive number, found {value!r:.40}")
    return value


def peer_summary(
    tool: Tool, command: str, began: datetime, ranks: int, hosts: int, settings: dict[str, object]
) -> Summary:
    """For IOR and mdtest. The caller adds the section."""
    message = (
        f"{tool.name} does not say whether its reads came from the client's cache. Run it again with dlio to find out."
    )
    return Summary(
        schema_version=SCHEMA_VERSION,
        tool=tool,
        command=redact_peer_command(command),
        start=began.isoformat(),
        end=began.isoformat(),
        num_accelerators=ranks,
        num_hosts=hosts,
        settings=settings,
        environment=Environment(),
        warnings=[ResultWarning("cache_unknown", message)],
    )
