"""Matplotlib, set up to draw small SVG charts that go straight into the page."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import matplotlib
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, PURPLE, GREY = "#2166ac", "#d6600f", "#1b7f5c", "#7b4ea3", "#8a9099"
COLOURS = (BLUE, ORANGE, GREEN, PURPLE, "#b2182b", "#6b5b00")

_LEGEND_CHARACTERS = 76
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a host or a path may hold a dollar sign
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8eaed",
    "axes.prop_cycle": cycler(color=COLOURS),
}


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
