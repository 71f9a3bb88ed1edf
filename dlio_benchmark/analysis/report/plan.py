"""The chart of a plan: the time that is lost against the storage's bandwidth."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from dlio_benchmark.analysis.forecast import Forecast
from dlio_benchmark.analysis.report.charts import BLUE, GREEN, GREY, ORANGE, Chart, draw
from dlio_benchmark.units import GIB

_SPAN = 8  # times below and above the rates of interest


def loss_chart(forecast: Forecast, needed_rate: float) -> Chart:
    speeds = forecast.speeds
    known = [needed_rate, *([speeds.write.slowest.storage] if speeds else [])]
    rates = np.geomspace(min(known) / _SPAN, max(known) * _SPAN, 120)

    def plot(axes: Axes) -> None:
        def curve(with_hosts: bool) -> list[float]:
            return [100 * forecast.lost_at(rate, with_hosts) for rate in rates]

        if speeds and speeds.knows_host:
            axes.plot(rates / GIB, curve(True), color=BLUE, label="with these hosts")
        axes.plot(rates / GIB, curve(False), "--", color=GREY, label="if no host were a limit")
        axes.axhline(100 * forecast.lose_fraction, color=GREEN, label=f"goal: {100 * forecast.lose_fraction:g}%")
        if speeds:
            now = speeds.write.slowest.storage
            label = "this storage" + (", at least" if max(each.storage for each in speeds.write.fastest) > now else "")
            axes.plot(now / GIB, 100 * forecast.lost_at(now, True), "o", color=ORANGE, label=label)
        axes.set(xscale="log", yscale="log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
            axis.set_minor_formatter(NullFormatter())

    return draw("Time lost against bandwidth", "the storage's write rate, GiB/s", "% of the time lost", plot, 3.2)
