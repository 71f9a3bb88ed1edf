"""Who reads and confirms whose files. Each simulated host has a folder of its own, which stands for its cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from simulated_mpi import Network, place_of

from dlio_benchmark.activity import Activity
from dlio_benchmark.io.storage.posix import PosixStorage
from dlio_benchmark.mpi.cluster import RankLayout
from dlio_benchmark.trust.other_host import OtherHosts, Tail


def on_hosts(host_of_rank, folder_of, work):
    def rank(group):
        storage = PosixStorage(str(folder_of(host_of_rank[group.rank])), Activity())
        return work(OtherHosts(group, place_of(group.rank, host_of_rank), storage), group.rank)

    with ThreadPoolExecutor(len(host_of_rank)) as pool:
        return list(pool.map(rank, Network(len(host_of_rank)).groups))


@pytest.mark.parametrize(
    ("host_of_rank", "fresh"), [([0, 0], 0), ([0, 1], 1), ([0, 0, 0, 1], 0), ([0, 1, 2, 0, 1, 2], 2), ([0, 1, 2, 3], 3)]
)
def test_each_host_but_the_writers_can_read_a_file_anew_once(tmp_path, host_of_rank, fresh):
    def work(hosts, rank):
        return [hosts.note_pass("data", hosts.shift(None, "data")) for _ in range(5)]

    assert on_hosts(host_of_rank, lambda _: tmp_path, work) == [[True] * fresh + [False] * (5 - fresh)] * len(
        host_of_rank
    )


def test_a_writer_that_is_not_in_the_job_may_have_had_the_readers_cache(tmp_path):
    written = RankLayout(("gone0", "gone1"), (0, 1))
    work = lambda hosts, _: hosts.note_pass("data", hosts.shift(None, "data", written), written)  # noqa: E731
    assert on_hosts([0, 1], lambda _: tmp_path, work) == [False] * 2


@pytest.mark.parametrize(
    ("seen", "is_confirmed"),
    [
        (lambda data: data, True),
        (lambda data: None, False),
        (lambda data: data[:-1], False),
        (lambda data: data[:-4096] + b"\0" + data[-4095:], False),
        (lambda data: data[:-4097] + b"\0" + data[-4096:], True),  # no more is read, as that would warm a cache
    ],
)
def test_another_host_must_see_the_last_bytes(tmp_path, seen, is_confirmed):
    for host in (0, 1):
        (tmp_path / str(host)).mkdir()
        for writer in (0, 1):
            data = b"ab"[writer : writer + 1] * 9000
            if (content := data if (host, writer) != (0, 1) else seen(data)) is not None:
                (tmp_path / f"{host}/{writer}").write_bytes(content)
    work = lambda hosts, _: hosts.confirm_writes(lambda rank: [Tail(str(rank))], 2**20)  # noqa: E731
    assert on_hosts([0, 1], lambda host: tmp_path / str(host), work) == [is_confirmed] * 2


@pytest.mark.parametrize(("file_bytes", "is_confirmed"), [(409_000, None), (410_000, True)])
def test_no_host_looks_at_more_than_a_hundredth_of_what_it_may_then_read(tmp_path, file_bytes, is_confirmed):
    (tmp_path / "file").write_bytes(bytes(file_bytes))
    work = lambda hosts, _: hosts.confirm_writes(lambda _: [Tail("file")], file_bytes)  # noqa: E731
    assert on_hosts([0, 1], lambda _: tmp_path, work) == [is_confirmed] * 2
