"""A diagnosis in a few plain lines."""

from dlio_benchmark.analysis.text import printable
from dlio_benchmark.results.schema.diagnosis import HEALTHY, Cause, Diagnosis
from dlio_benchmark.units import GIB, format_rate, format_table

_NAMED = 8
_TITLES = {
    "client_links": "The limit is the hosts' own links",
    "client_cpu": "The limit is the hosts' CPUs",
    "shared_limit": "The limit is the storage, or the way to it",
    "slow_host": "A slow host",
    "slow_server": "A slow server",
    "packet_loss": "Packet loss",
    "other_load": "Other work takes a share",
    "cache": "A cache fills",
    "application": "The workload's own settings",
}


def headline(diagnosis: Diagnosis) -> str:
    faults = sum(cause.code not in HEALTHY for cause in diagnosis.causes)
    found = "One fault was found." if faults == 1 else f"{faults} faults were found."
    return {"healthy": "Healthy: nothing is at fault.", "fault": found, "not settled": "Not settled."}[
        diagnosis.verdict
    ]


def title(cause: Cause) -> str:
    more = f" and {len(cause.where) - _NAMED:,} more" if len(cause.where) > _NAMED else ""
    where = f": {', '.join(cause.where[:_NAMED])}{more}" if cause.where else ""
    return f"{_TITLES.get(cause.code, cause.code)}{f', for {cause.operation}s' if cause.operation else ''}{where}"


def limit_rows(diagnosis: Diagnosis) -> list[list[str]]:
    missing = "not known" if diagnosis.notes else "not reached"
    both = {"one host": diagnosis.host_gib_per_second, "the storage": diagnosis.storage_gib_per_second}
    return [
        ["the limit of", "write", "read"],
        *(
            [name, *(format_rate(rate * GIB) if rate else missing for rate in (rates.write, rates.read))]
            for name, rates in both.items()
        ),
    ]


def as_text(diagnosis: Diagnosis) -> str:
    causes = [
        [f"{title(cause)} [{cause.code}]", f"  {cause.evidence}", f"  {cause.remedy}"] for cause in diagnosis.causes
    ]
    paragraphs = [[headline(diagnosis)], *causes, diagnosis.notes]
    texts = ["\n".join(map(printable, lines)) for lines in paragraphs if lines]
    return "\n\n".join([*texts, format_table(limit_rows(diagnosis))])
