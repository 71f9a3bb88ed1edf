"""The streaming writer beside the real ones: what the storage can do, what a framework gets, and whose the gap is."""

from collections.abc import Iterator
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes

from dlio_benchmark.analysis.report.canvas import BLUE, GREEN, Chart, draw
from dlio_benchmark.analysis.report.strategies import SideBySide
from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.text import number, printable
from dlio_benchmark.results.schema.section import Series
from dlio_benchmark.units import counted, format_seconds

_STREAM = "stream"
_PHASES = ("write", "read")
_NEAR = 0.9

ByEngine = dict[str, dict[str, Series]]  # and then by phase


def engines_side_by_side(runs: list[Run]) -> Iterator[SideBySide]:
    """The newest run of each engine counts."""
    groups: dict[str, ByEngine] = {}
    for run in runs:
        if (section := run.summary.checkpointing) and section.is_plain and not run.summary.training:
            where = run.environment.get("storage.mount_point") or run.environment.get("storage.endpoint")
            title = f"{section.model} at a scale of {section.scale:g}, {counted(run.ranks, 'rank')}, on {where}"
            phases = groups.setdefault(title, {}).setdefault(section.engine or _STREAM, {})
            phases |= {series.operation: series for series in run.series.values()}
    for title, engines in groups.items():
        if set(engines) != {_STREAM}:
            ordered = dict(sorted(engines.items(), key=lambda entry: (entry[0] != _STREAM, entry[0])))
            yield SideBySide(title, _rows(ordered), [_chart(ordered)], list(_gaps(ordered)))


def _rows(engines: ByEngine) -> list[list[str]]:
    rows = [["engine", "write GiB/s", "training is blocked", "read GiB/s", "trust"]]
    for engine, phases in engines.items():
        rates = [number(phases[name].aggregate if name in phases else None) for name in _PHASES]
        saves = phases["write"].phase.spans if "write" in phases else ()
        blocked = [getattr(save, "blocked_seconds", None) or save.duration_seconds for save in saves]
        trust = " and ".join(dict.fromkeys(str(series.trust) for series in phases.values()))
        rows.append([printable(engine), rates[0], format_seconds(fmean(blocked)) if blocked else "-", rates[1], trust])
    return rows


def _gaps(engines: ByEngine) -> Iterator[str]:
    if not (stream := engines.get(_STREAM)):
        yield "To see whose the limit is, add the same run with run.engine=stream."
        return
    for engine, phases in list(engines.items())[1:]:
        for name in (name for name in _PHASES if name in phases and name in stream):
            share = phases[name].aggregate / stream[name].aggregate
            whose = f"it is not held back by the library; the limit is {stream[name].phase.limit or 'unknown'}"
            whose = whose if share >= _NEAR else "the gap is the library's, since the storage can do more"
            yield f"{engine} {name}s at {share:.0%} of the streaming rate: {whose}."


def _chart(engines: ByEngine) -> Chart:
    def plot(axes: Axes) -> None:
        rows = np.arange(len(engines))
        for shift, name, colour in zip((-0.2, 0.2), _PHASES, (BLUE, GREEN), strict=True):
            rates = [phases[name].aggregate if name in phases else 0 for phases in engines.values()]
            axes.barh(rows + shift, rates, 0.4, color=colour, label=name)
        axes.set_yticks(rows, [printable(engine)[:20] for engine in engines])
        axes.invert_yaxis()

    return draw("Rate by engine", "GiB/s", "", plot)
