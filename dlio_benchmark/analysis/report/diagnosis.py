"""A diagnosis on the page: its causes, and charts of the hosts, the servers, the scaling and the long write."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from dlio_benchmark.analysis.diagnosis_text import headline, limit_rows, title
from dlio_benchmark.analysis.report.charts import BLUE, GREY, ORANGE, Chart, draw
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.results.schema.diagnosis import Course, Diagnosis, ScalingStep
from dlio_benchmark.units import GIB, MIB, format_rate, format_seconds, format_size

_MOST_BARS = 16
_NAME_CHARACTERS = 24

Rows = list[list[str]]


@dataclass(frozen=True)
class DiagnosisView:
    diagnosis: Diagnosis
    headline: str
    titles: list[str]  # of the causes
    limits: Rows
    charts: list[Chart]
    tables: dict[str, Rows]


def diagnosis_view(diagnosis: Diagnosis) -> DiagnosisView:
    servers = [
        [
            each.address,
            format_size(each.bytes),
            format_seconds(each.round_trip_seconds),
            f"{each.retransmitted_fraction:.2%}",
        ]
        for each in diagnosis.servers
    ]
    nfs = [
        [each.name, f"{each.calls:,}", format_seconds(each.queue_seconds), format_seconds(each.server_seconds)]
        for each in diagnosis.nfs
    ]
    steps = [
        [
            each.purpose,
            each.operation or "",
            f"{each.hosts or ''}",
            format_rate(each.gib_per_second * GIB) if each.gib_per_second else "",
        ]
        for each in diagnosis.experiments
    ]
    tables = {
        "The servers' connections": [["server", "written", "round trip under load", "sent again"], *servers],
        "NFS's operations": [["operation", "calls", "in the client's queue", "at the server"], *nfs],
        "The experiments": [["purpose", "operation", "hosts", "rate"], *steps],
    }
    return DiagnosisView(
        diagnosis,
        headline(diagnosis),
        list(map(title, diagnosis.causes)),
        limit_rows(diagnosis),
        list(_charts(diagnosis)),
        {name: rows for name, rows in tables.items() if len(rows) > 1},
    )


def _charts(diagnosis: Diagnosis) -> Iterator[Chart]:
    blamed = {place for cause in diagnosis.causes for place in cause.where}
    hosts = [(host.name, host.write_gib_per_second) for host in diagnosis.hosts]
    unit = ("GiB/s", 1.0) if max((rate for _, rate in hosts), default=0) >= 1 else ("MiB/s", GIB / MIB)
    if hosts:
        yield _bars("The best write rate of each host", hosts, blamed, unit)
    if servers := [(each.address, each.file_gib_per_second) for each in diagnosis.servers if each.file_gib_per_second]:
        yield _bars("The rate of one file on each server", servers, blamed, unit)
    if len(diagnosis.scaling) > 1:
        yield _scaling(diagnosis.scaling, unit)
    if diagnosis.course and diagnosis.course.gib_per_second:
        yield _course(diagnosis.course, unit)


def _bars(heading: str, rates: list[tuple[str, float]], blamed: set[str], unit: tuple[str, float]) -> Chart:
    """Of very many, the slowest stand for the rest."""
    shown = sorted(rates, key=lambda each: (each[0] not in blamed, each[1]))[:_MOST_BARS]

    def plot(axes: Axes) -> None:
        axes.barh(
            range(len(shown)),
            [rate * unit[1] for _, rate in shown],
            color=[ORANGE if name in blamed else BLUE for name, _ in shown],
            alpha=0.8,
            tick_label=[printable(name)[-_NAME_CHARACTERS:] for name, _ in shown],
        )
        if len(shown) < len(rates):
            middle = float(np.median([rate for _, rate in rates])) * unit[1]
            axes.axvline(middle, color="black", linestyle="--", label=f"median of all {len(rates):,}")
        axes.invert_yaxis()

    return draw(heading, unit[0], "", plot, height_inches=max(2.7, 0.7 + 0.19 * len(shown)))


def _scaling(steps: list[ScalingStep], unit: tuple[str, float]) -> Chart:
    hosts, rates = [step.hosts for step in steps], [step.gib_per_second * unit[1] for step in steps]

    def plot(axes: Axes) -> None:
        axes.plot(hosts, [rates[0] * count / hosts[0] for count in hosts], "--", color=GREY, label="ideal")
        axes.plot(hosts, rates, "o-", color=BLUE, markersize=4, label="measured")
        axes.set_xscale("log", base=2)
        axes.set_xticks(hosts, [f"{count:,}" for count in hosts])
        axes.set_ylim(0, 1.6 * max(rates) or 1)

    return draw("Writes, by the number of hosts", "hosts", unit[0], plot)


def _course(course: Course, unit: tuple[str, float]) -> Chart:
    def plot(axes: Axes) -> None:
        rates = np.array(course.gib_per_second) * unit[1]
        axes.stairs(rates, np.arange(len(rates) + 1) * course.slice_seconds, color=BLUE, fill=True, alpha=0.75)

    return draw("All hosts' writes over time", "seconds", unit[0], plot)
