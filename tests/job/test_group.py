"""The collectives on real MPI: mpirun -n 3 python -m pytest --only-mpi"""

import threading
import time
from operator import add

import pytest

from dlio_benchmark.mpi import tree
from dlio_benchmark.mpi.cluster import survey
from dlio_benchmark.mpi.group import Group

pytestmark = pytest.mark.mpi(min_size=3)


@pytest.fixture(scope="module")
def group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tree, "FAN_OUT", 1)  # a chain, so that three ranks make a tree with a middle
        yield Group()


def test_values_go_up_and_down_the_tree(group):
    assert group.combine([group.rank], add) == list(range(group.size))
    assert group.from_root(lambda: bytes([group.rank]) * 1_000_000) == bytes(1_000_000)


def test_each_rank_gets_its_own_share(group):
    assert (
        group.scatter(lambda rank: rank**2 if group.is_root else pytest.fail("only rank 0 is asked")) == group.rank**2
    )


@pytest.mark.parametrize("ranks", [(0, 1, 2), (0, 2), (1, 2)])
def test_the_first_of_some_ranks_works_for_them(group, ranks):
    if group.rank in ranks:
        found = group.from_first(ranks, lambda: [group.rank, "and more"], lambda whole: whole[:1])
        assert found == ([ranks[0], "and more"] if group.rank == ranks[0] else [ranks[0]])
    group.barrier()


def test_one_entry_for_the_one_host(group):
    place = survey(group)
    assert (place.host.ranks, place.host_count, place.leads_host) == (tuple(range(group.size)), 1, group.is_root)


def test_a_waiting_rank_sleeps(group):
    group.barrier()
    wall, cpu = time.monotonic(), time.process_time()
    if group.rank == 2:
        group.run(lambda: time.sleep(1))
    group.barrier()
    assert time.process_time() - cpu < 0.25 * (time.monotonic() - wall)


def test_background_threads_keep_in_step_while_the_main_threads_do_other_things(group):
    side, passed = group.open_background_barrier(), []

    def work():
        for turn in range(2 * group.size):
            time.sleep(0.05 * (turn % group.size == group.rank))
            arrived = time.monotonic()
            side.barrier()
            passed.append((arrived, time.monotonic()))

    (thread := threading.Thread(target=work, daemon=True)).start()
    while group.combine(thread.is_alive(), max):
        group.sleep(0.001)
    for turn in zip(*group.combine([passed], add), strict=True):
        assert max(arrived for arrived, _ in turn) < min(left for _, left in turn)


def test_each_rank_gets_the_entries_that_it_asks_for(group):
    table = "abcd" if group.is_root else ""
    assert group.look_up([group.rank, 3], table) == {group.rank: "abc"[group.rank], 3: "d"}
