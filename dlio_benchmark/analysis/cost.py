"""What checkpoints of a model will cost on a storage system, and the bandwidth that would make that small enough."""

from dataclasses import dataclass, field
from statistics import fmean

from dlio_benchmark.analysis.run import Run
from dlio_benchmark.errors import InputError
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.jsonfile import Json
from dlio_benchmark.units import GIB, counted, format_size
from dlio_benchmark.waiting_cost import IntervalModel, longest_write_seconds


@dataclass(frozen=True)
class Speeds:
    """Bytes of state a second."""

    blocking: float  # while training waits
    durable: float
    restore: float | None
    notices: list[Notice] = field(default_factory=list)


def measured_speeds(runs: list[Run], size_bytes: int, hosts: int | None, ranks: int) -> Speeds:
    """Of the newest run that wrote checkpoints, and the newest that read them."""
    sections = [(run, section) for run in reversed(runs) if (section := run.summary.checkpointing) and run.stores_data]
    writer, section = next((entry for entry in sections if entry[1].save), (None, None))
    if not writer or not section or not section.save:
        raise InputError("--measured holds no run that stored checkpoints. Give one, or give --bandwidth.")
    blocked = [save.blocked_seconds for save in section.saves if save.blocked_seconds]
    durable = section.size_bytes / section.save.mean_seconds
    restore = next((each.size_bytes / each.load.mean_seconds for _, each in sections if each.load), None)
    notices = []
    writers = [run for run, each in sections if each.save]
    engine = writer.settings.get("run.engine") or "stream"
    way = (
        f"run.engine={engine}"
        if writer.series["checkpoint.write"].is_plain or engine != "stream"
        else "increments or tiers"
    )
    if len(writers) > 1 or way != "run.engine=stream":
        finding = f"The rates are those of {writer.path}, the newest run that wrote checkpoints. It used {way}."
        notices.append(Notice("extrapolated", finding, "Give --measured another run's folder to use that one."))
    if section.size_bytes < 0.95 * size_bytes:
        sizes = f"{format_size(section.size_bytes)}, and this model's are {format_size(size_bytes)}"
        notices.append(Notice("extrapolated", f"The measured checkpoints were {sizes}. The same rate is assumed."))
    if writer.hosts < (hosts or 0) or writer.ranks < ranks:
        job = f"{counted(writer.ranks, 'rank')} on {counted(writer.hosts, 'host')}"
        notices.append(
            Notice("extrapolated", f"The measured run had only {job}. More are assumed to get the same total rate.")
        )
    doubtful = {
        code for series in writer.series.values() if series.trust.level == "refuted" for code in series.trust.reasons
    }
    if doubtful or section.save.timing == "rank0":
        reason = ", ".join(sorted(doubtful)) or "only rank 0 was timed"
        notices.append(Notice("doubtful_measurement", f"The measured rate is not the storage's ({reason})."))
    return Speeds(section.size_bytes / fmean(blocked) if blocked else durable, durable, restore, notices)


def cost_of(size_bytes: int, ranks: int, speeds: Speeds | None, mtbf_seconds: float | None, lose: float) -> Json:
    """A figure is null if what it needs was not given. `lose` is a fraction."""
    write = size_bytes / speeds.blocking if speeds else None
    read = size_bytes / speeds.restore if speeds and speeds.restore else None
    answer: Json = {
        "write_seconds": write,
        "durable_seconds": speeds and size_bytes / speeds.durable,
        "read_seconds": read,
    }
    answer |= dict.fromkeys(
        ("best_interval_seconds", "lost_fraction", "lost_accelerator_hours_per_day", "needed_gib_per_second")
    )
    if mtbf_seconds and write:
        model = IntervalModel(write, mtbf_seconds, read or 0)
        interval = max(model.best_interval_seconds, answer["durable_seconds"])  # a drain must keep up
        lost = min(1.0, model.lost_fraction(interval))
        answer |= {
            "best_interval_seconds": interval,
            "lost_fraction": lost,
            "lost_accelerator_hours_per_day": 24 * ranks * lost,
        }
    if mtbf_seconds:
        restart_ratio = (read or 0) / write if write else 1
        answer["needed_gib_per_second"] = size_bytes / GIB / longest_write_seconds(mtbf_seconds, restart_ratio, lose)
    return answer
