import random
from operator import add

import pytest
from simulated_mpi import Network, host_of, log_of, tally_of

from dlio_benchmark.io.streaming import Tuning
from dlio_benchmark.mpi.cluster import Cluster, merge_hosts
from dlio_benchmark.mpi.tree import FAN_OUT
from dlio_benchmark.results.figures import transfer_phase, transfer_span
from dlio_benchmark.results.schema.phases import TransferPhase, TransferSpan
from dlio_benchmark.trust import symptoms


def reduce_over(network, value_of, merge):
    """Children have higher ranks than their parent, so in this order no rank has to wait."""
    for group in reversed(network.groups):
        total = group.reduce(value_of(group.rank), merge)
    return total


@pytest.mark.parametrize("ranks", [1024, pytest.param(16384, marks=pytest.mark.slow)])
def test_a_span_is_gathered_through_the_collectives(ranks):
    network, hosts, slow, generator = Network(ranks), ranks // 8, ranks - 3, random.Random(1)
    cluster = Cluster(reduce_over(network, lambda rank: host_of(rank, rank % hosts), merge_hosts))
    assert {group.broadcast("run id" if group.is_root else None) for group in network.groups} == {"run id"}

    def own_tally(rank):
        return tally_of(rank, cluster.host_index[rank], 30 if rank == slow else generator.uniform(9, 10))

    network.received_bytes.clear()
    total = reduce_over(network, own_tally, add)
    assert max(map(len, network.senders)) == FAN_OUT + (ranks > FAN_OUT * 2)  # the children, and a parent
    assert network.received_bytes[0] < 90 * ranks + 100_000
    span, phase = (
        transfer_span(TransferSpan, total, cluster),
        transfer_phase(TransferPhase, log_of(total), cluster, Tuning(1, 1, 1)),
    )
    assert (phase.durations_seconds, phase.aggregate_gib_per_second) == ([30], ranks / 30)
    assert (span.slowest_rank, span.slowest_host) == (slow, f"h{slow % hosts}")
    assert [host.ranks for host in phase.hosts] == [8] * hosts
    assert f"h{slow % hosts} " in symptoms.slow_host("write", phase)[0].message
