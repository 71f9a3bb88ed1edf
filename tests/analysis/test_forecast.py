"""What `dlio plan` says of a checkpoint's times, and whether a storage is enough."""

import json
import math
import re

import pytest
from browser import seen_in_browser
from fixtures import GIB, our_run
from simulated_storage import SimulatedStorage

from dlio_benchmark.results.schema.summary import to_json

ZERO = "workload.model.parallelism.zero_stage={}"
SIZE_GIB = 104.7  # llama3_8b's, a seventh of which is weights


@pytest.fixture
def plan(dlio):
    def run(*words, zero=3, hosts=4, ranks=8):
        return dlio(
            "plan", "workload=llama3_8b", ZERO.format(zero), "--ranks", ranks, "--hosts", hosts, *words, "--json"
        ).json

    return run


def about(*seconds):
    return pytest.approx(seconds if len(seconds) > 1 else seconds[0], rel=0.002)


def test_what_checkpoints_cost_and_the_bandwidth_to_buy(dlio):
    def planned(bandwidth):
        return dlio(
            "plan", "workload=llama3_70b", "--bandwidth", bandwidth, "--mtbf", "6h", "--lose", "3%", "--json"
        ).json

    answer = planned("10GiB/s")
    seconds, interval = answer["size_bytes"] / GIB / 10, answer["best_interval_seconds"]
    assert (answer["write_seconds"], answer["read_seconds"]) == pytest.approx((seconds, seconds))
    assert interval == pytest.approx(math.sqrt(2 * seconds * (21600 + seconds)))
    assert answer["lost_fraction"] == pytest.approx(seconds / interval + (interval / 2 + seconds) / 21600)
    assert answer["lost_accelerator_hours_per_day"] == pytest.approx(64 * 24 * answer["lost_fraction"])
    assert planned(f"{answer['needed_gib_per_second']}GiB/s")["lost_fraction"] == pytest.approx(0.03)
    dlio("plan", "workload=llama3_70b", "--bandwidth", "10Gb/s").error(2, "GB/s")


@pytest.mark.parametrize(
    ("zero", "write_share", "read_share", "copies"),
    [(0, 1, 1, 4), (1, 1 / 7 + 6 / 7 / 4, 1 / 7 + 6 / 7 / 4, 1 + 3 / 7), (3, 1 / 4, 1 / 4, 1)],
)
def test_the_slower_of_the_storage_and_the_busiest_host_counts(plan, zero, write_share, read_share, copies):
    by_host = plan("--bandwidth", "100GiB/s", "--host-bandwidth", "1GiB/s", zero=zero)
    assert (by_host["write_seconds"], by_host["read_seconds"]) == about(SIZE_GIB * write_share, SIZE_GIB * read_share)
    by_storage = plan("--bandwidth", "1GiB/s", "--host-bandwidth", "10GiB/s", zero=zero)
    assert (by_storage["write_seconds"], by_storage["read_seconds"]) == about(SIZE_GIB, SIZE_GIB * copies)
    assert [set(each["bound_by"].values()) for each in (by_host, by_storage)] == [{"host"}, {"storage"}]
    assert by_host["write_seconds_range"] is by_storage["read_seconds_range"] is None


def test_with_no_page_cache_each_replica_fetches_its_own_copy(plan):
    answer = plan("workload.storage.storage_type=direct_fs", "--bandwidth", "1GiB/s", zero=0)
    assert answer["read_seconds"] == about(8 * SIZE_GIB)


@pytest.mark.parametrize(
    ("rates", "zero", "enough", "words", "not_words"),
    [
        (["100GiB/s", "--host-bandwidth", "25GiB/s"], 3, True, "Enough to lose at most 2%.", "must"),
        (["1GiB/s", "--host-bandwidth", "25GiB/s"], 3, False, "Get more bandwidth", "Spread"),
        (["100GiB/s", "--host-bandwidth", "5GiB/s"], 0, False, "Spread the checkpoint", "more bandwidth"),
        (["100GiB/s"], 3, None, "--host-bandwidth", "Enough"),
        (["1GiB/s"], 3, False, "Get more bandwidth", "Spread"),
    ],
)
def test_the_answer_says_what_to_change(plan, rates, zero, enough, words, not_words):
    answer = plan("--bandwidth", *rates, "--mtbf", "12h", zero=zero)
    assert answer["enough"] is enough and words in answer["answer"] and not_words not in answer["answer"]


def test_the_rates_that_it_asks_for_are_just_enough(plan):
    asked = plan("--mtbf", "12h", "--bandwidth", "1GiB/s", "--host-bandwidth", "1GiB/s", zero=1)

    def enough(factor):
        storage, host = (
            f"{factor * asked[key]}GiB/s" for key in ("needed_gib_per_second", "needed_host_gib_per_second")
        )
        return plan("--mtbf", "12h", "--bandwidth", storage, "--host-bandwidth", host, zero=1)["enough"]

    assert (enough(1.05), enough(0.95)) == (True, False)


def measured(tmp_path, limit, **more):
    """Two hosts, each of which moved 1 GiB a second."""
    run = our_run(tmp_path / "run", [2.0], [2.0], num_hosts=2, num_accelerators=4)
    summary = json.loads((run / "summary.json").read_text())
    for phase in (summary["checkpointing"]["save"], summary["checkpointing"]["load"]):
        phase |= {"limit": limit, "hosts": [phase["hosts"][0] | {"host": name, "ranks": 2} for name in "ab"], **more}
    (run / "summary.json").write_text(json.dumps(summary))
    return run


def test_what_one_run_did_not_measure_is_a_range(plan, dlio, tmp_path):
    run = measured(tmp_path, "storage", link_gib_per_second=4)
    as_measured = plan("--measured", run, hosts=2, ranks=4)
    assert (as_measured["write_seconds"], as_measured["write_seconds_range"]) == (about(SIZE_GIB / 2), None)
    more_hosts, one_writer = plan("--measured", run), plan("--measured", run, zero=0)
    assert tuple(more_hosts["write_seconds_range"]) == about(SIZE_GIB / 4 / 1.05, SIZE_GIB / 2 * 1.05)
    assert tuple(one_writer["write_seconds_range"]) == about(SIZE_GIB / 2 / 1.05, SIZE_GIB * 1.05)
    assert more_hosts["write_seconds"] == more_hosts["write_seconds_range"][1]
    text = dlio("plan", "workload=llama3_1t", "--ranks", 1024, "--hosts", 128, "--measured", run, "--mtbf", "12h").out
    assert re.search(r"time lost +[\d.]+% to [\d.]+%", text) and "never get ahead" not in text


def test_a_full_link_is_a_hosts_limit(plan, tmp_path):
    answer = plan("--measured", measured(tmp_path, "client_link"), zero=0, hosts=2)
    assert (answer["write_seconds"], answer["read_seconds"]) == about(SIZE_GIB, SIZE_GIB)
    assert (answer["write_seconds_range"], answer["bound_by"]) == (None, {"write": "host", "read": "host"})


def test_a_diagnosis_gives_both_rates(plan, tmp_path):
    (tmp_path / "diagnosis.json").write_text(json.dumps(to_json(SimulatedStorage(4, 2, noise=0).diagnose())))
    spread, on_one = (plan("--measured", tmp_path, zero=zero, hosts=16, ranks=16) for zero in (3, 0))
    assert (spread["write_seconds"], on_one["write_seconds"]) == about(SIZE_GIB / 19, SIZE_GIB / 9.5)
    assert on_one["read_seconds"] == about(16 * SIZE_GIB / 19) and on_one["read_seconds_range"] is None


@pytest.mark.parametrize(
    "words", [["--host-bandwidth", "1GB/s"], ["--bandwidth", "1GB/s", "--host-bandwidth", "1GB/s"], ["-o", "a.html"]]
)
def test_a_flag_without_its_partner_is_refused(dlio, words):
    dlio("plan", "workload=llama3_8b", *words).error(2, words[-2])


@pytest.mark.slow
def test_the_page_has_the_answer_and_the_chart(dlio, tmp_path):
    rates = ["--bandwidth", "1GiB/s", "--host-bandwidth", "1GiB/s", "--hosts", 2]
    text = dlio("plan", "workload=llama3_8b", *rates, "--mtbf", "12h", "-o", "plan.html").out
    seen = seen_in_browser(tmp_path / "plan.html")
    assert text.splitlines()[-1].startswith("Not enough") and text.splitlines()[-1] in seen["text"]
    assert [title for title, _ in seen["charts"]] == ["Time lost against bandwidth"] and not seen["overflow"]


def test_an_asynchronous_tier_costs_its_blocked_time(runner, dlio):
    keys = {"run.scale": 0.01, "tiering.scratch_folder": runner.folder / "scratch", "tiering.mode": "async"}
    done = runner.checkpoints(1, 0, keys, faults=[{"call": "pwrite", "path": "/data/.*states", "sleep": 0.3}])
    answer = dlio("plan", "workload=llama3_8b", "--measured", done.results, "--ranks", 1, "--json").json
    section = done.summary["checkpointing"]
    blocked_seconds = (
        section["save"]["checkpoints"][0]["blocked_seconds"] * answer["size_bytes"] / section["size_bytes"]
    )
    assert answer["write_seconds"] == pytest.approx(blocked_seconds) and answer["durable_seconds"] > blocked_seconds


def test_the_rates_that_it_asks_for_are_enough(plan):
    asked = plan("--bandwidth", "1GiB/s", "--mtbf", "12h")
    storage, host = re.findall(r"must write ([\d.]+ \w+/s)", asked["answer"])
    assert asked["enough"] is False
    assert plan("--bandwidth", storage, "--host-bandwidth", host, "--mtbf", "12h")["enough"] is True


def test_a_refuted_measurement_is_never_enough(plan, runner, tmpfs):
    results = runner.checkpoints(settings={"checkpoint.checkpoint_folder": tmpfs}).results
    found = plan("--measured", results, "--mtbf", "100000h")
    assert (found["enough"], found["is_lower_bound"]) == (None, True) and "in doubt" in found["answer"]


def test_it_says_that_given_rates_leave_tiers_out(plan):
    warnings = plan("--bandwidth", "1GiB/s", "workload.tiering.scratch_folder=/scratch")["warnings"]
    assert any("full checkpoints" in warning["message"] for warning in warnings)


def test_a_stall_in_the_measurement_gives_a_range(plan, tmp_path):
    run = our_run(tmp_path / "run", [2.0, 2.0, 1.0], [2.0] * 3)
    found = plan("--measured", run, hosts=1, ranks=2)
    assert found["write_seconds_range"] == about(SIZE_GIB / 2 / 1.05, SIZE_GIB / 1.5 * 1.05)
    assert found["read_seconds_range"] is None
