"""Which experiments `dlio diagnose` chooses, and what it concludes, on simulated clusters."""

import random

import pytest
from simulated_storage import SimulatedStorage


def causes(diagnosis):
    return [(cause.code, sorted(cause.where)) for cause in diagnosis.causes]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("storage", [2000, 500, 100, 8])
@pytest.mark.slow
def test_three_slow_hosts_among_1024_take_at_most_40_experiments(storage, seed):
    draw = random.Random(seed)
    slow = {host: draw.uniform(0.2, 0.6) for host in draw.sample(range(1024), 3)}
    cluster = SimulatedStorage(1024, storage, slow, noise=0.03, seed=seed)
    found = dict(causes(cluster.diagnose()))
    assert found.pop("slow_host") == sorted(f"h{host}" for host in slow)
    assert found == ({"shared_limit": []} if storage < 1024 else {})
    assert cluster.experiments <= 40


@pytest.mark.parametrize("seed", range(40))
def test_a_healthy_cluster_blames_nobody_and_gives_its_limits(seed):
    draw = random.Random(seed)
    count = draw.choice([2, 3, 4, 9, 40])
    storage = draw.choice([0.5, 0.7 * count, 5 * count])
    diagnosis = SimulatedStorage(count, storage, noise=0.02, seed=seed).diagnose()
    assert (diagnosis.verdict, causes(diagnosis)) == (
        "healthy",
        [("shared_limit" if storage < count else "client_links", [])],
    )
    for operation in ("write", "read"):
        host, whole = (
            getattr(each, operation) for each in (diagnosis.host_gib_per_second, diagnosis.storage_gib_per_second)
        )
        assert host == (pytest.approx(9.5, rel=0.08) if storage > 1 else None)
        assert whole == (pytest.approx(9.5 * storage, rel=0.08) if storage < count else None)


@pytest.mark.parametrize("seed", range(40))
def test_much_noise_names_no_host(seed):
    diagnosis = SimulatedStorage(8, random.Random(seed).choice([3, 100]), noise=0.1, seed=seed).diagnose()
    assert not [cause for cause in diagnosis.causes if cause.where]


def test_full_links_end_the_search_early():
    cluster = SimulatedStorage(64, noise=0.01)
    assert causes(cluster.diagnose()) == [("client_links", [])] and cluster.experiments == 4


@pytest.mark.parametrize(
    ("slow", "order"), [(0.2, ["slow_host", "shared_limit"]), (0.6, ["shared_limit", "slow_host"])]
)
def test_of_two_causes_the_dearer_comes_first(slow, order):
    diagnosis = SimulatedStorage(8, 3, {5: slow}).diagnose()
    assert [cause.code for cause in diagnosis.causes] == order and diagnosis.verdict == "fault"


def test_a_slow_host_and_a_slow_server_at_once():
    diagnosis = SimulatedStorage(8, slow_hosts={2: 0.1}, slow_servers={"c": 0.3}).diagnose()
    assert causes(diagnosis) == [("slow_host", ["h2"]), ("slow_server", ["c"])]


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [("slow_hosts", "Its network is slow"), ("slow_readers", "Its network is slow"), ("slow_mounts", "mount options")],
)
def test_host_to_host_tells_the_network_from_the_mount(fault, remedy):
    diagnosis = SimulatedStorage(6, **{fault: {1: 0.4}}).diagnose()
    assert causes(diagnosis) == [("slow_host", ["h1"])] and remedy in diagnosis.causes[0].remedy


def test_half_the_hosts_may_be_slow():
    slow = dict.fromkeys(range(16), 0.5)
    assert causes(SimulatedStorage(32, slow_hosts=slow).diagnose()) == [("slow_host", sorted(f"h{n}" for n in slow))]


def test_a_host_whose_cpus_are_taken_is_busy_and_not_slow():
    diagnosis = SimulatedStorage(4, slow_mounts={3: 0.5}, busy_cpus=(1, 3)).diagnose()
    assert causes(diagnosis) == [("other_load", ["h3"])]


@pytest.mark.parametrize(
    ("waits", "first"), [((0.022, 0.003), "other_load"), ((0.001, 0.022, *[0.001] * 9), "shared_limit")]
)
def test_a_neighbour_must_show_twice_but_may_pause(waits, first):
    assert causes(SimulatedStorage(4, 2, idle_waits=waits).diagnose()) == [(first, [])]


@pytest.mark.parametrize("layout", ["files", "striped", "mounts"])
def test_a_slow_server_is_named_however_the_files_lie(layout):
    assert causes(SimulatedStorage(8, slow_servers={"b": 0.3}, layout=layout).diagnose()) == [("slow_server", ["b"])]


def test_one_host_with_a_server_of_its_own_is_not_settled():
    diagnosis = SimulatedStorage(4, slow_servers={"b": 0.3}, layout="mounts").diagnose()
    assert (diagnosis.verdict, diagnosis.causes) == ("not settled", []) and "Only it uses b" in diagnosis.notes[0]


def test_with_hidden_connections_slow_files_are_listed():
    (cause,) = SimulatedStorage(4, slow_servers={"b": 0.3}, shows_connections=False).diagnose().causes
    listed = cause.evidence.rstrip(".").partition("Among them were ")[2].split(", ")
    assert (cause.code, cause.where) == ("slow_server", [])
    assert [random.Random(path).choice("abcd") for path in listed] == ["b"] * 3


def test_too_few_streams_do_not_pass_for_a_limit():
    diagnosis = SimulatedStorage(4, stream_rate=0.05).diagnose()
    assert causes(diagnosis) == [("client_links", [])]
    assert diagnosis.host_gib_per_second.write == pytest.approx(9.5, rel=0.05)


def test_the_networks_ceiling_stands_in_for_a_line_rate():
    assert causes(SimulatedStorage(4, shows_line_rate=False).diagnose()) == [("client_links", [])]


def test_a_limit_on_each_mount_is_not_guessed_at():
    diagnosis = SimulatedStorage(4, slow_mounts=dict.fromkeys(range(4), 0.3)).diagnose()
    assert diagnosis.verdict == "not settled" and "nconnect" in diagnosis.notes[0]
    assert diagnosis.host_gib_per_second.write == pytest.approx(0.3 * 9.5, rel=0.05)


def test_writes_that_stay_on_the_client_give_no_rate():
    diagnosis = SimulatedStorage(4, seen_share=0.1).diagnose()
    assert diagnosis.verdict == "not settled" and diagnosis.host_gib_per_second.write is None


def test_wherever_the_budget_ends_a_fault_is_never_called_healthy():
    whole = SimulatedStorage(8, 3, {5: 0.6})
    whole.diagnose()
    verdicts = [
        SimulatedStorage(8, 3, {5: 0.6}, most_experiments=most).diagnose().verdict for most in range(whole.experiments)
    ]
    assert verdicts == sorted(verdicts, reverse=True) and set(verdicts) == {"not settled", "fault"}


def test_the_answer_for_the_writes_stands_if_the_budget_ends_in_the_reads():
    whole = SimulatedStorage(4, 2)
    whole.diagnose()
    diagnosis = SimulatedStorage(4, 2, most_experiments=whole.experiments - 1).diagnose()
    assert [(cause.code, cause.operation) for cause in diagnosis.causes] == [("shared_limit", "write")]
    assert diagnosis.storage_gib_per_second.read is None and "--budget 4min" in diagnosis.notes[0]


def test_one_host_with_an_unknown_link_gives_no_limit_of_the_storage():
    diagnosis = SimulatedStorage(1, shows_line_rate=False).diagnose()
    assert diagnosis.storage_gib_per_second.write is None and "a second host" in diagnosis.notes[0]
