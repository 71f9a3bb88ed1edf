"""The rules that give a phase its trust. docs/trust.md states them for users."""

from collections.abc import Sequence
from dataclasses import dataclass

from dlio_benchmark.measure.statscounter import Tally
from dlio_benchmark.mpi.cluster import Cluster
from dlio_benchmark.notices import Notice
from dlio_benchmark.results.schema.phases import Phase
from dlio_benchmark.trust import symptoms
from dlio_benchmark.trust.accounting import ByteAccounting, account_for
from dlio_benchmark.trust.levels import TrustIssues
from dlio_benchmark.trust.limit import add_limit, other_work

_TOLERANCE = 0.05  # of the bytes, that may go unseen
_LEAST_SERVED_SHARE = 0.1  # of random reads, before their being served by read-ahead is reported


@dataclass(frozen=True)
class Transfer:
    """How a phase moved its data."""

    label: str  # such as "write"
    writes: bool
    keeps_data: bool
    is_reducible: bool
    doubt: Notice | None = None  # that a write was not synced, or that a read was not checked
    is_random_and_buffered: bool = False


def judge_transfer(phase: Phase, tallies: Sequence[Tally], cluster: Cluster, transfer: Transfer) -> TrustIssues:
    """It sets the phase's witness and its limit. The caller may add objections, and then calls `conclude`."""
    objections = TrustIssues()
    if not transfer.keeps_data:
        objections.refutations.append(symptoms.DISCARDED)
        add_limit(phase, tallies, cluster, reached_storage=False)
        return objections
    crossing = account_for(tallies, cluster)
    phase.witness = crossing.witness
    if transfer.doubt:
        objections.doubts.append(transfer.doubt)
    if transfer.writes:
        _judge_writes(objections, crossing, transfer)
    else:
        _judge_reads(objections, phase, crossing, transfer)
    add_limit(phase, tallies, cluster, not objections.refutations and crossing.missing_share <= _TOLERANCE)
    return objections


def conclude(
    phase: Phase, tallies: Sequence[Tally], cluster: Cluster, label: str, against: TrustIssues
) -> list[Notice]:
    """Set the phase's trust, and return its warnings."""
    phase.trust = against.trust
    return against.notices + other_work(label, tallies, cluster, phase.witness is not None and not against.refutations)


def in_memory(label: str) -> Notice:
    return Notice(
        "in_memory", f"The {label} went no further than the client's memory, which is where this folder lies."
    )


def _judge_writes(objections: TrustIssues, crossing: ByteAccounting, transfer: Transfer) -> None:
    if crossing.is_memory:
        objections.refutations.append(in_memory(transfer.label))
    elif _is_conclusive(objections, crossing, transfer):
        finding = f"{_shortfall(crossing, transfer)} had left the client when the clock stopped, though it was synced."
        objections.refutations.append(transfer.doubt or Notice("held_back", finding))


def _judge_reads(objections: TrustIssues, phase: Phase, crossing: ByteAccounting, transfer: Transfer) -> None:
    if transfer.is_random_and_buffered:
        _count_read_ahead(objections, phase, crossing, transfer.label)
    if isinstance(phase.cached_fraction, float) and phase.cached_fraction > symptoms.CACHED_LIMIT:
        objections.refutations += symptoms.cached(transfer.label, phase.cached_fraction)
    elif crossing.is_memory:
        objections.refutations.append(in_memory(transfer.label))
    elif _is_conclusive(objections, crossing, transfer):
        finding = f"{_shortfall(crossing, transfer)} reached the client. The rest came from a cache on the client."
        objections.refutations.append(Notice("hidden_cache", finding))
    elif phase.cached_fraction is None and crossing.missing_share > _TOLERANCE:
        objections.doubts += symptoms.cached(transfer.label, None)


def _count_read_ahead(objections: TrustIssues, phase: Phase, crossing: ByteAccounting, label: str) -> None:
    """Every byte may cross, and yet most calls be answered from memory. A call that was not made a request."""
    if crossing.read_requests is not None and not crossing.unavailable_reason:
        served = 1 - crossing.read_requests / max(1, phase.io_calls or 0)
        if served >= _LEAST_SERVED_SHARE:
            phase.cached_fraction = max(served, phase.cached_fraction or 0.0)
    elif not phase.cached_fraction:
        phase.cached_fraction = None
        finding = f"The counters cannot show how many calls of the {label} were answered by read-ahead."
        objections.doubts.append(Notice("cache_unknown", finding))


def _is_conclusive(objections: TrustIssues, crossing: ByteAccounting, transfer: Transfer) -> bool:
    """Whether there is a shortfall that refutes the figure. One that does not is added as a doubt."""
    if crossing.missing_share <= _TOLERANCE:
        return False
    seen = f"{_shortfall(crossing, transfer)} was seen to cross"
    if crossing.unexplained_share <= _TOLERANCE:
        reason = crossing.unavailable_reason or "the spans were too short for a network card's counters"
        objections.doubts.append(Notice("unwitnessed", f"{seen}, but {reason}."))
    elif transfer.is_reducible:
        objections.doubts.append(Notice("reducible_payload", f"{seen}, but the data can be reduced on its way."))
    else:
        return True
    return False


def _shortfall(crossing: ByteAccounting, transfer: Transfer) -> str:
    return f"Only {1 - crossing.missing_share:.0%} of the data in the {transfer.label} (least on {crossing.worst_host})"
