"""Which figures may pass. Every command that gives a verdict asks here."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from dlio_benchmark.analysis.run import Run
from dlio_benchmark.analysis.text import printable
from dlio_benchmark.results.schema.section import Series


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


def combined(every: Collection[Doubts]) -> Doubts:
    return Doubts(
        tuple(sorted({code for doubts in every for code in doubts.standing})),
        tuple(sorted({code for doubts in every for code in doubts.waived})),
    )


def allow_flags(codes: Iterable[str]) -> str:
    return " ".join(f"--allow {printable(code)}" for code in codes)


def with_waiver(text: str, doubts: Doubts) -> str:
    return f"{text}; waived: {printable(', '.join(doubts.waived))}" if doubts.waived else text
