"""How every chart is drawn, and the charts of one run. Each is drawn only if the run recorded what it needs."""

import io
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median

import matplotlib
import numpy as np
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from dlio_benchmark.analysis.checks import Check
from dlio_benchmark.analysis.spec import PERCENTILES
from dlio_benchmark.analysis.text import number, printable
from dlio_benchmark.results.schema.phases import HostTransfers, Latency, Series, Soak, TransferPhase
from dlio_benchmark.results.schema.probes import OperationPhase
from dlio_benchmark.results.schema.training import Passes
from dlio_benchmark.trust import symptoms
from dlio_benchmark.units import GIB, format_seconds

BLUE, ORANGE, GREEN, PURPLE, GREY = "#2166ac", "#d6600f", "#1b7f5c", "#7b4ea3", "#8a9099"
COLOURS = (BLUE, ORANGE, GREEN, PURPLE, "#b2182b", "#6b5b00")

_LEGEND_CHARACTERS = 76
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a host or a path may hold a dollar sign
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],  # the list is repeated in each label
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8eaed",
    "axes.prop_cycle": cycler(color=COLOURS),
}

_NAMED_HOSTS = 12
_MOST_BARS = 200
_LINES_A_CHART = 6


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str


def draw(title: str, x_label: str, y_label: str, plot: Callable[[Axes], None], height_inches: float = 2.7) -> Chart:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type, unused-ignore]
        warnings.simplefilter("ignore")  # about glyphs that matplotlib's font lacks; the browser sets the text
        figure = Figure(figsize=(5.2, height_inches), layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel=x_label, ylabel=y_label)
        plot(axes)
        if labels := axes.get_legend_handles_labels()[1]:
            columns = max(1, _LEGEND_CHARACTERS // (sum(map(len, labels)) // len(labels) + 6))
            figure.legend(loc="outside upper left", ncols=columns, frameon=False, fontsize=8, columnspacing=1.2)
        figure.savefig(
            out := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return Chart(title, out.getvalue()[out.getvalue().index("<svg") :])


def charts_of(series: Series, ranks: int) -> Iterator[Chart]:
    phase, transfers = series.phase, series.phase.transfers
    are_stand_ins = isinstance(phase, OperationPhase) and phase.samples_reconstructed
    if series.soak:
        yield _soak(series.soak)
    elif (len(series.samples) > 1 or not phase.spans) and not are_stand_ins:
        yield _samples(series)
    if transfers and transfers[0].timeline and not series.soak:
        yield _timeline(series)
    if transfers and transfers[0].fastest_rank_seconds is not None and ranks > 1:
        yield _ranks(series, ranks)
    if len(hosts := [host for host in phase.hosts or () if isinstance(host, HostTransfers)]) > 1:
        yield _hosts(hosts)


def symptom_charts(series: Series) -> Iterator[Chart]:
    """Those that show what a warning speaks of."""
    phase = series.phase
    hosts = [host for host in phase.hosts or () if isinstance(host, HostTransfers)]
    if hosts and symptoms.slow_host(series.name, phase):
        yield _hosts(hosts)
    if series.soak and series.soak.collapse_at_seconds is not None:
        yield _soak(series.soak)
    elif symptoms.rate_step(series.name, phase):
        yield _timeline(series) if phase.transfers[0].timeline else _samples(series)


def check_chart(check: Check) -> Chart | None:
    """What was measured against what was asked, in the line's own unit."""
    requirement, series, measured = check.requirement, check.series, check.measured
    if not series or measured is None:
        return None
    (unit, worth), latency = requirement.unit, series.phase.latency_seconds
    names: list[str] = []
    if requirement.statistic in PERCENTILES and latency:
        names = [name for name in PERCENTILES[: PERCENTILES.index(requirement.statistic) + 1] if latency.at(name)]
        values, x_label = [(latency.at(name) or 0) / worth for name in names], "percentile of one I/O call"
    elif isinstance(series.phase, OperationPhase) and series.phase.samples_reconstructed:
        return None
    else:
        values, x_label = check.samples, "window of the soak" if series.soak else series.sample_name
    is_of_spread = requirement.statistic == "variation"  # its limit is no height among the rates
    if is_of_spread:
        values, unit = [100 * rate / series.mean for rate in series.samples], "% of the mean"

    def plot(axes: Axes) -> None:
        _bars_or_line(axes, values, names)
        if not is_of_spread:
            limit, bound = requirement.limit / worth, "most" if requirement.is_upper_bound else "least"
            axes.axhline(measured / worth, color="black", linestyle="--", label=f"measured: {check.shown}")
            axes.axhline(limit, color=ORANGE, linewidth=2, label=f"asked: at {bound} {number(limit)}")
        axes.set_ylim(bottom=0)

    return draw(series.name, x_label, printable(unit), plot, height_inches=1.9)


def time_chart(every: list[Series]) -> Iterator[Chart]:
    """Where the average thread's time went."""
    shares = {}
    for series in every:
        if isinstance(series.phase, TransferPhase) and (buffers := series.phase.buffers):
            sync = min(buffers.wait_seconds, sum(span.sync_seconds or 0 for span in series.phase.spans))
            parts = np.array([buffers.fill_seconds, buffers.io_seconds, sync, buffers.wait_seconds - sync])
            shares[printable(series.name)] = 100 * parts / (parts.sum() or 1)

    def plot(axes: Axes) -> None:
        left, columns = np.zeros(len(shares)), np.transpose(list(shares.values()))
        labels = ("fill or check", "I/O calls", "sync", "open, close, waiting")
        for column, label, colour in zip(columns, labels, (GREEN, BLUE, PURPLE, GREY), strict=True):
            axes.barh(list(shares), column, 0.6, left, color=colour, label=label)
            left = left + column
        axes.set_xlim(0, 100)
        axes.invert_yaxis()

    if shares:
        yield draw("Where the time went", "% of the timed span, for the average thread", "", plot)


def latency_chart(every: list[Series]) -> Iterator[Chart]:
    timed = [(series.name, latency) for series in every if (latency := series.phase.latency_seconds) and latency.max]

    def plot(shown: list[tuple[str, Latency]], axes: Axes) -> None:
        percentiles = ("p50", "p90", "p99", "max")
        for name, latency in shown:
            axes.plot(
                percentiles, [latency.at(percentile) or 0 for percentile in percentiles], "o-", label=printable(name)
            )
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.set_ylim(10 ** np.floor(np.log10(low)), 10 ** np.ceil(np.log10(high)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: format_seconds(seconds)))
        axes.yaxis.set_minor_formatter(NullFormatter())

    for first in range(0, len(timed), _LINES_A_CHART):
        yield draw("Latency of one call", "percentile", "", partial(plot, timed[first : first + _LINES_A_CHART]))


def stall_charts(passes: Passes) -> Iterator[Chart]:
    model, epochs = passes.stall_model, passes.epochs[:_MOST_BARS]
    if not model or not model.compute_seconds:
        return

    def utilisation(axes: Axes) -> None:
        numbers = np.array(_numbered(axes, len(epochs)))
        measured = [epoch.au_percent or 0 for epoch in epochs]
        predicted = [epoch.predicted_au_percent or 0 for epoch in epochs]
        axes.bar(numbers - 0.18, measured, 0.36, color=BLUE, label="measured")
        axes.bar(numbers + 0.18, predicted, 0.36, color=GREY, label="predicted")
        axes.set_ylim(0, 100)

    def gain(axes: Axes) -> None:
        plateau = model.plateau or 1
        speedups = np.linspace(0.5, max(4, 1.5 * min(plateau, 100)), 200)
        axes.plot(speedups, list(map(model.relative_throughput, speedups)), color=BLUE)
        if plateau <= 100:
            axes.axhline(plateau, color=ORANGE, linestyle="--", label=f"I/O is the limit at {plateau:.3g}x")
        axes.set_ylim(bottom=0)

    yield draw("Accelerator utilisation, measured and predicted", "epoch", "%", utilisation)
    yield draw("The gain from faster compute", "compute speed-up", "throughput gain", gain)


def _numbered(axes: Axes, count: int) -> range:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlim(0.4, count + 0.6)
    return range(1, count + 1)


def _bars_or_line(axes: Axes, values: list[float], names: list[str] | None = None) -> None:
    numbers = _numbered(axes, len(values))
    if len(numbers) > _MOST_BARS:
        axes.plot(numbers, values, color=BLUE, linewidth=0.8)
    else:
        axes.bar(numbers, values, color=BLUE, alpha=0.75, width=0.7, tick_label=names or None)


def _samples(series: Series) -> Chart:
    def plot(axes: Axes) -> None:
        _bars_or_line(axes, series.samples)
        axes.axhline(series.mean, color=ORANGE, label=f"mean of rates: {number(series.mean)}")
        axes.axhline(series.aggregate, color="black", linestyle="--", label=f"aggregate: {number(series.aggregate)}")
        axes.set_ylim(bottom=0)

    return draw(f"Each {series.sample_name}", series.sample_name, series.unit, plot)


def _soak(soak: Soak) -> Chart:
    unit, unit_seconds = "seconds", 1
    if soak.duration_seconds > 7200:
        unit, unit_seconds = "hours", 3600
    elif soak.duration_seconds > 180:
        unit, unit_seconds = "minutes", 60
    edges = [0, *(window.end_seconds / unit_seconds for window in soak.windows)]

    def plot(axes: Axes) -> None:
        axes.stairs([window.rate for window in soak.windows], edges, color=BLUE, fill=True, alpha=0.75)
        axes.axhline(soak.burst, color=GREY, linestyle=":", label=f"opening burst: {number(soak.burst)}")
        axes.axhline(soak.sustained, color="black", linestyle="--", label=f"sustained: {number(soak.sustained)}")
        if soak.collapse_at_seconds is not None:
            axes.axvline(soak.collapse_at_seconds / unit_seconds, color=ORANGE, label="collapse")
        axes.set_ylim(bottom=0)

    return draw("Over the soak", unit, soak.unit, plot)


def _timeline(series: Series) -> Chart:
    """What crossed between the hosts and the storage. The calls' own timeline shows a page cache filling."""
    is_witnessed = bool(series.phase.transfers[0].witness_timeline)

    def plot(axes: Axes) -> None:
        start = 0.0
        for span in series.phase.transfers:
            if not (timeline := span.witness_timeline if is_witnessed else span.timeline):
                break
            moved, seconds = np.array(timeline.bytes, float), span.duration_seconds
            # Up to the span's own end, so that a closing fsync shows as the pause that it is.
            edges = np.linspace(0, seconds, 1 + min(16, max(1, len(moved) // 2)))
            done = np.interp(edges, np.arange(len(moved) + 1) * timeline.bin_seconds, [0, *np.cumsum(moved)])
            done[-1] = moved.sum()
            axes.stairs(np.diff(done) / np.diff(edges) / GIB, start + edges, color=BLUE, fill=True, alpha=0.75)
            axes.axvline(start := start + seconds, color="white", linewidth=1)
        axes.set_xlim(0, start)

    unit = "GiB/s, by the hosts' counters" if is_witnessed else "GiB/s, by the calls"
    return draw("Throughput over time", "timed seconds, with pauses left out", unit, plot)


def _ranks(series: Series, ranks: int) -> Chart:
    def plot(axes: Axes) -> None:
        spans = series.phase.spans[:_MOST_BARS]
        numbers = _numbered(axes, len(spans))
        fastest = [span.fastest_rank_seconds or 0 for span in spans]
        middle = [span.median_rank_seconds or 0 for span in spans]
        slowest = [span.duration_seconds for span in spans]
        axes.vlines(numbers, fastest, slowest, color=GREY)
        for values, marker, colour, label in (
            (slowest, "v", ORANGE, "slowest"),
            (middle, "_", "black", "median"),
            (fastest, "^", BLUE, "fastest"),
        ):
            axes.plot(numbers, values, marker, color=colour, label=f"{label} rank", markersize=5)
        axes.set_ylim(0, 1.1 * max(slowest))

    return draw(f"Spread across {ranks:,} ranks", series.sample_name, "seconds", plot)


def _hosts(hosts: list[HostTransfers]) -> Chart:
    hosts = sorted(hosts, key=lambda host: host.gib_per_second)
    names, rates = [printable(host.host)[:24] for host in hosts], [host.gib_per_second for host in hosts]
    title = f"Spread across {len(hosts):,} hosts"

    def named(axes: Axes) -> None:
        axes.barh(range(len(hosts)), rates, color=BLUE, alpha=0.75, tick_label=names)
        axes.invert_yaxis()

    def ranked(axes: Axes) -> None:
        axes.stairs(rates, np.arange(len(rates) + 1) + 0.5, color=BLUE, fill=True, alpha=0.75)
        axes.plot(1, rates[0], "o", color=ORANGE, label=f"slowest: {names[0]}, {number(rates[0])}")
        axes.axhline(median(rates), color="black", linestyle="--", label=f"median: {number(median(rates))}")

    if len(hosts) <= _NAMED_HOSTS:
        return draw(title, "GiB/s", "", named)
    return draw(title, "hosts, slowest first", "GiB/s", ranked)
