"""The rules that give a phase its trust, as one table. docs/trust.md states them for users."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dlio_benchmark.measure.statscounter import Tally
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.schema.phases import Phase, Trust
from dlio_benchmark.trust import symptoms
from dlio_benchmark.trust.accounting import TOLERANCE, ByteAccounting, account_for, saw_requests
from dlio_benchmark.trust.limit import add_limit, other_work

_LEAST_SERVED_SHARE = 0.1  # of random reads, before their being served by read-ahead counts
# Of the samples in training's counted steps, that were read within those steps:
_WHOLE_SHARE = 0.9
_LEAST_SHARE = 0.5
_MOST_READER_RATIO = 1.1  # of those steps' rate to what the readers could give
# These stand beside a refutation, so that a waiver of that does not hide them. The others only follow from it.
_OF_THE_RUN = ("fsync_off", "unverified", "scratch_reads")


@dataclass
class Evidence:
    """All that bears on one phase's trust. A workload gives the first part, and `judge` works out the rest."""

    label: str  # such as "write"
    kind: Literal["write", "read", "change", "look-up"]  # the last two are metadata's
    keeps_data: bool = True
    is_reducible: bool = False
    unsynced: str = ""  # these three are a warning's finding, if they are so
    unchecked: str = ""
    from_scratch: str = ""
    other_host: bool | None = None  # whether that proof held in every span. None if it was not tried
    on_makers_host: bool = False
    is_random_and_buffered: bool = False
    counted_share: float = 1
    reader_ratio: float = 0

    counters: ByteAccounting = field(default_factory=ByteAccounting)
    proofs: list[str] = field(default_factory=list)
    cached_share: float | None = 0  # None if that cannot be told
    hole_share: float = 0
    read_holes_on_disk: bool = False  # then a count that covers them is other work's

    @property
    def has_data(self) -> bool:
        return self.kind in ("write", "read")

    @property
    def is_short(self) -> bool:
        """Whether counters that count this storage's bytes missed some, with no innocent cause."""
        return self.counters.refutes and not self.is_reducible

    @property
    def shortfall(self) -> str:
        share, host = self.counters.seen_share, self.counters.worst_host
        return f"Only {share:.0%} of the data in the {self.label} (least on {host})"

    @property
    def uncounted(self) -> str:
        return f"Only {self.counted_share:.0%} of the counted steps' samples in the {self.label} were read within them"


class TrustRule(NamedTuple):
    level: Literal["refuted", "unproved"]
    code: str
    applies: Callable[[Evidence], object]
    finding: str  # formatted with the evidence as `e`


# The first rule that refutes decides. If none does, each that applies is a reason. If none applies, the figure is
# proved: the last rules see to it that it then has a proof.
# fmt: off
RULES = (
    TrustRule("refuted", "discard", lambda e: not e.keeps_data, symptoms.DISCARDED.finding),
    TrustRule("refuted", "cached_reads", lambda e: (e.cached_share or 0) > symptoms.CACHED_LIMIT,
              "{e.cached_share:.0%} of the data in the {e.label} was still in the client's memory."),
    TrustRule("refuted", "in_memory", lambda e: e.counters.is_memory,
              "The {e.label} went no further than the client's memory, which is where this folder lies."),
    TrustRule("refuted", "holes",
              lambda e: e.hole_share > TOLERANCE and (e.read_holes_on_disk or not e.counters.proves),
              "{e.hole_share:.0%} of the files in the {e.label} are holes, which were never written and cost no I/O."),
    TrustRule("refuted", "hidden_cache", lambda e: e.kind == "read" and e.is_short,
              "{e.shortfall} reached the client. The rest came from a cache on the client."),
    TrustRule("refuted", "fsync_off", lambda e: e.is_short and e.unsynced, "{e.unsynced}"),
    TrustRule("refuted", "held_back", lambda e: e.is_short,
              "{e.shortfall} had left the client when the clock stopped, though it was synced."),
    TrustRule("refuted", "io_uncounted",
              lambda e: e.counted_share < _WHOLE_SHARE and e.reader_ratio > _MOST_READER_RATIO,
              "{e.uncounted}. They ran {e.reader_ratio:.2g} times as fast as the readers could."),

    TrustRule("unproved", "fsync_off", lambda e: e.unsynced, "{e.unsynced}"),
    TrustRule("unproved", "unverified", lambda e: e.unchecked, "{e.unchecked}"),
    TrustRule("unproved", "scratch_reads", lambda e: e.from_scratch, "{e.from_scratch}"),
    TrustRule("unproved", "io_uncounted", lambda e: e.counted_share < _LEAST_SHARE,
              "{e.uncounted}, so the utilisation says little of the storage."),
    TrustRule("unproved", "cache_unknown", lambda e: e.is_random_and_buffered and e.cached_share is None,
              "The counters cannot show how many calls of the {e.label} were answered by read-ahead."),
    TrustRule("unproved", "cached_metadata", lambda e: e.on_makers_host, symptoms.CACHED_METADATA.finding),
    TrustRule("unproved", "held_back", lambda e: e.kind == "write" and e.other_host is False,
              "Straight after the {e.label}, another host did not see its last bytes, though they were synced."),
    TrustRule("unproved", "reducible_payload", lambda e: e.counters.refutes and e.is_reducible,
              "{e.shortfall} was seen to cross, but the data can be reduced on its way."),
    TrustRule("unproved", "other_traffic", lambda e: not e.proofs and e.has_data and not e.counters.falls_short,
         "The counters saw more than the job's own bytes in the {e.label}, so they cannot show that those crossed."),
    TrustRule("unproved", "unwitnessed", lambda e: not e.proofs and e.counters.falls_short and not e.counters.refutes,
              "The counters cannot show that the data in the {e.label} crossed: {e.counters.unavailable_reason}."),
    TrustRule("unproved", "cached_metadata", lambda e: not e.proofs and not e.has_data and not e.on_makers_host,
              "Neither another host nor a request for each item showed that the {e.label} reached the storage."),
)
# fmt: on


def judge(phase: Phase, tallies: Sequence[Tally], cluster: Cluster, evidence: Evidence) -> list[Notice]:
    """Set the phase's witness, trust and limit, and return the warnings that go with them."""
    if evidence.keeps_data:
        _gather(evidence, phase, tallies, cluster)
    phase.trust, notices = apply_rules(evidence)
    is_refuted = phase.trust.level == "refuted"
    add_limit(phase, tallies, cluster, reached_storage=bool(phase.trust.proofs))
    others = other_work(evidence.label, tallies, cluster, evidence.has_data and not is_refuted)
    return notices + [notice for notice in others if notice.code not in phase.trust.reasons]


def apply_rules(evidence: Evidence) -> tuple[Trust, list[Notice]]:
    rules = [rule for rule in RULES if rule.applies(evidence)]
    if rules and rules[0].level == "refuted":
        beside = set(_OF_THE_RUN if evidence.keeps_data else ()) - {rules[0].code}
        rules = rules[:1] + [rule for rule in rules if rule.level == "unproved" and rule.code in beside]
        trust = Trust("refuted", [rule.code for rule in rules], [])
    else:
        trust = Trust("unproved" if rules else "proved", sorted({rule.code for rule in rules}), evidence.proofs)
    figures = {"cached_fraction": evidence.cached_share, "hole_fraction": evidence.hole_share}
    shown = {name: share for name, share in figures.items() if share}
    if evidence.has_data and evidence.keeps_data:
        shown["witness_fraction"] = evidence.counters.witness.fraction
    return trust, [Notice(rule.code, rule.finding.format(e=evidence), figures=shown) for rule in rules]


def _gather(evidence: Evidence, phase: Phase, tallies: Sequence[Tally], cluster: Cluster) -> None:
    if evidence.has_data:
        evidence.counters = counters = account_for(tallies, cluster)
        counters.unavailable_reason = counters.unavailable_reason or "the spans were too short for the card's counters"
        phase.witness, are_counted = counters.witness, counters.proves
    else:
        samples = [sample for tally in tallies for sample in tally.counter_samples.values()]
        evidence.counters.is_memory, are_counted = any(sample.is_memory for sample in samples), saw_requests(tallies)
    evidence.proofs = [name for name, held in (("other_host", evidence.other_host), ("counters", are_counted)) if held]
    if evidence.is_random_and_buffered:
        _count_read_ahead(phase, evidence.counters)
    if phase.cached_fraction is None or isinstance(phase.cached_fraction, float):
        evidence.cached_share = phase.cached_fraction
    _count_holes(evidence, tallies)


def _count_holes(evidence: Evidence, tallies: Sequence[Tally]) -> None:
    """Holes are known for whole files, so as many as fit are taken to lie outside what was read."""
    probed_bytes, hole_bytes = (sum(tally.totals[name] for tally in tallies) for name in ("probed_bytes", "hole_bytes"))
    evidence.hole_share = hole_bytes / max(1, probed_bytes)
    if all(sample.is_disk for tally in tallies for sample in tally.counter_samples.values()):
        read_bytes = evidence.counters.expected_bytes
        evidence.read_holes_on_disk = hole_bytes - max(0, probed_bytes - read_bytes) > TOLERANCE * read_bytes


def _count_read_ahead(phase: Phase, counters: ByteAccounting) -> None:
    """Every byte may cross, and yet most calls be answered from memory: those for which no request was made."""
    if counters.read_requests is None:
        phase.cached_fraction = phase.cached_fraction or None
    elif (served := 1 - counters.read_requests / max(1, phase.io_calls or 0)) >= _LEAST_SERVED_SHARE:
        phase.cached_fraction = max(served, phase.cached_fraction or 0.0)
