"""One answer for each figure: is it proved to be the storage's, known not to be, or neither?"""

from collections.abc import Iterable, Mapping

from dlio_benchmark.results.schema.phases import Phase, Trust
from dlio_benchmark.units import format_table

_LEVELS = ("proved", "unproved", "refuted")  # best first
_SHOWN_DEVICES = 3
_CHECKS = {"checksums": "checksums only", "sampled": "sampled"}


def worst(trusts: Iterable[Trust]) -> Trust:
    """The reasons are those of the figures at the worst level."""
    every = list(trusts)
    level = max((trust.level for trust in every), key=_LEVELS.index)
    return Trust(level, sorted({reason for trust in every if trust.level == level for reason in trust.reasons}))


def trust_table(phases: Mapping[str, Phase], fsync: bool) -> str:
    """For the terminal: each phase's trust and limit, with a few words of evidence."""
    rows = [[name, str(phase.trust), str(phase.limit), _evidence(phase, fsync)] for name, phase in phases.items()]
    return format_table([["", "trust", "limit", "evidence"], *rows])


def _evidence(phase: Phase, fsync: bool) -> str:
    if phase.verified is None:
        words = ["fsync" if fsync else "no fsync"]
    else:
        words = [_CHECKS.get(phase.verification or "", "verified") if phase.verified else "unverified"]
        if cached := cache_text(phase):
            words.append(cached)
    if phase.trust and "other_host" in (phase.trust.proofs or ()):
        words.append("seen by another host" if phase.verified is None else "on another host")
    if (witness := phase.witness) and (witness.bytes or not phase.trust or phase.trust.level == "refuted"):
        where = f" on {', '.join(witness.devices[:_SHOWN_DEVICES])}" if witness.devices else ""
        words.append(f"{witness.fraction:.0%} seen{where}")
    elif witness:
        words.append("no count")
    return ", ".join(words)


def cache_text(phase: Phase) -> str:
    """What the page cache held says nothing where the counters show another cache."""
    if phase.trust and "hidden_cache" in phase.trust.reasons:
        return ""
    return f"{phase.cached_fraction:.0%} cached" if isinstance(phase.cached_fraction, float) else "cache unknown"
