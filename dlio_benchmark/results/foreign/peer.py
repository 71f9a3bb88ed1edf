"""What the readers of other tools' results share."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from dlio_benchmark.config.redact import redact
from dlio_benchmark.results.jsonfile import damaged
from dlio_benchmark.results.schema.summary import SCHEMA_VERSION, Environment, ResultWarning, Summary, Tool


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Another tool's file has no schema to be held to, so what goes wrong in picking it apart is put down to it."""
    try:
        yield
    except KeyError as error:
        raise damaged(path, f"{error} is missing") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise damaged(path, error) from None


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
        command=redact(command),
        start=began.isoformat(),
        end=began.isoformat(),
        num_accelerators=ranks,
        num_hosts=hosts,
        settings=settings,
        environment=Environment(),
        warnings=[ResultWarning("cache_unknown", message)],
    )
