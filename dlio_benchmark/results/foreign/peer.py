"""What the translations of IOR's and mdtest's output share."""

from datetime import datetime

from dlio_benchmark.config.redact import redact
from dlio_benchmark.results.folder import SCHEMA_VERSION
from dlio_benchmark.results.jsonfile import Json


def peer_summary(tool: tuple[str, str], command: str, began: datetime, ranks: int, hosts: int, settings: Json) -> Json:
    message = (
        f"{tool[0]} does not say whether its reads came from the client's cache. Run it again with dlio to find out."
    )
    return {
        "schema_version": SCHEMA_VERSION,
        "tool": {"name": tool[0], "version": tool[1]},
        "command": redact(command),
        "start": began.isoformat(),
        "end": began.isoformat(),
        "num_accelerators": ranks,
        "num_hosts": hosts,
        "settings": settings,
        "environment": {},
        "warnings": [{"code": "cache_unknown", "message": message}],
    }
