"""Which figures may pass. Every command that gives a verdict asks here."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import chain

from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.results.schema.checkpointing import CheckpointSection
from dlio_benchmark.results.schema.phases import Section, Series
from dlio_benchmark.results.schema.probes import BandwidthSection, MetadataSection


@dataclass(frozen=True)
class Doubts:
    """The codes of the reasons against a figure."""

    standing: tuple[str, ...] = ()  # with any, it does not pass
    waived: tuple[str, ...] = ()


@dataclass(frozen=True)
class Policy:
    """What --allow and --strict say."""

    allowed: Collection[str] = ()
    strict: bool = False

    def doubts(self, figures: Iterable[tuple[Run, Series]], more_reasons: Iterable[str] = ()) -> Doubts:
        """Each run's reasons count, so that waiving the worst run's does not waive another's."""
        reasons = sorted({*more_reasons, *(code for run, series in figures for code in self._reasons(run, series))})
        return Doubts(
            tuple(code for code in reasons if code not in self.allowed),
            tuple(code for code in reasons if code in self.allowed),
        )

    def _reasons(self, run: Run, series: Series) -> set[str]:
        reasons = set(series.trust.reasons)
        if not run.has_witness:  # it could never be proved, so only what its own output shows counts
            return reasons | {"unwitnessed"} if self.strict else reasons - {"unwitnessed"}
        return set() if series.trust.level == "proved" else reasons or {"unwitnessed"}


def partial_time(run: Run, series: Series) -> dict[str, str]:
    """Why the time of one of its spans is not that of the whole work, by code. A rate may hold all the same."""
    section, found = series.section, {}
    scale = section.scale if isinstance(section, CheckpointSection) else run.settings.get("run.scale", 1)
    if isinstance(scale, int | float) and scale != 1:
        found["scaled"] = f"it was scaled to {scale:.6g} of its size"
    if isinstance(section, CheckpointSection) and "subset" in run.warning_codes:
        found["subset"] = "only some of the job's ranks ran"
    if deadline := _deadline_seconds(run, section):
        durations = (each.durations_seconds for each in run.series.values() if each.section is section)
        if any(seconds >= deadline for seconds in chain.from_iterable(durations)):
            found["deadline"] = "a deadline cut its work short"
    return found


def _deadline_seconds(run: Run, section: Section) -> float | None:
    if isinstance(section, BandwidthSection):
        return section.deadline_seconds or run.settings.get("bandwidth.deadline")
    return run.settings.get("metadata.deadline") if isinstance(section, MetadataSection) else None


def combined(every: Collection[Doubts]) -> Doubts:
    return Doubts(
        tuple(sorted({code for doubts in every for code in doubts.standing})),
        tuple(sorted({code for doubts in every for code in doubts.waived})),
    )


def allow_flags(codes: Iterable[str]) -> str:
    return " ".join(f"--allow {printable(code)}" for code in codes)


def with_waiver(text: str, doubts: Doubts) -> str:
    return f"{text}; waived: {printable(', '.join(doubts.waived))}" if doubts.waived else text
