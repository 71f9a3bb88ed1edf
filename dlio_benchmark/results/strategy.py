"""Any `checkpointing` section as a strategy: its name, and what one checkpoint cost."""

from statistics import fmean

from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.results.payoff import curves_of
from dlio_benchmark.units import format_seconds, format_size

PLAIN = "full"


def label_of(section: Json) -> str:
    """A `checkpointing` section's strategy, with the settings that decide what it stores."""
    name = str(section.get("strategy", PLAIN))
    if not (found := section.get("incremental")):
        return name
    changes = f"{100 * found['change_fraction']:g}% {found['pattern']}, full every {found['full_every']}"
    return f"{name} ({format_size(found['chunk_bytes'])} chunks, {changes})"


def means_of(section: Json) -> Json:
    """For one checkpoint of any `checkpointing` section, a plain one too."""
    saves, loads = (section.get(phase, {}).get("durations_seconds") for phase in ("save", "load"))
    means: Json = {"logical_bytes": section["size_bytes"]} | ({"restart_seconds": fmean(loads)} if loads else {})
    if loads:
        means["restart_sources"] = list(section.get("tiering", {}).get("restart_mean_seconds", ()))
    if saves and (totals := section.get("totals")):
        means |= {name: totals[name] / len(saves) for name in ("stored_bytes", "metadata_bytes")}
        means |= {f"{name}_seconds": totals[f"{name}_mean_seconds"] for name in ("hash", "write", "blocked", "durable")}
    elif saves:
        means |= {"stored_bytes": section["size_bytes"], "metadata_bytes": 0}
        means |= {f"{name}_seconds": fmean(saves) for name in ("write", "blocked", "durable")}
    return means


def cost_table(means_by_label: dict[str, Json]) -> list[list[str]]:
    rows = [
        ["", "logical", "stored", "metadata", "dedup ratio", "hash", "write", "blocked", "until durable", "restart"]
    ]
    for label, means in means_by_label.items():
        sizes = [means.get(f"{name}_bytes") for name in ("logical", "stored", "metadata")]
        times = [means.get(f"{name}_seconds") for name in ("hash", "write", "blocked", "durable", "restart")]
        moved_bytes = means.get("stored_bytes", 0) + means.get("metadata_bytes", 0)
        rows.append(
            [
                label,
                *("-" if size is None else format_size(size) for size in sizes),
                f"{means['logical_bytes'] / moved_bytes:.3g}" if moved_bytes else "-",
                *(format_seconds(seconds) if seconds else "-" for seconds in times),
            ]
        )
        rows[-1][-1] += f" ({', '.join(sources)})" if (sources := means.get("restart_sources")) else ""
    return rows


def check_figures(section: Json) -> None:
    """Raise now whatever a damaged section would raise in a report, while it is known whose it is."""
    if section["strategy"] == PLAIN:
        raise ValueError("its strategy and its figures disagree")
    cost_table({"": means_of(section)})
    for curve in curves_of([section]) if "save" in section else ():
        _ = curve.break_even
