"""`dlio diagnose` as a real job: its answers on one host, the user's files, and what it stores."""

import json
import shutil
import signal
import subprocess

import pytest
from browser import seen_in_browser
from simulated_storage import SimulatedStorage
from support import SAMPLES, TINY, overrides, strict_json, wait_for_calls

from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.workloads.load.streams import course_of
from dlio_benchmark.workloads.load.types import TimedFile

MIB = 2**20
HOSTILE = "<img src=x onerror=alert(1)></svg>$\\bad$"
UNHURRIED = {"call": "pwrite", "path": "/dlio-diagnose-", "sleep": 0.004}  # so that a test writes little


def start(runner, *words, folder=None, budget="6s", faults=(UNHURRIED,), **options):
    arguments = ["diagnose", folder or runner.data, *words, "--budget", budget, "--json"]
    return runner.start("dlio", arguments, faults=list(faults), **options)


def everything_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_it_leaves_only_the_users_files_and_keeps_each_diagnosis(runner):
    runner.data.mkdir()
    (runner.data / "0.0.0").write_text("mine")
    (results := runner.folder / "results").mkdir()
    (results / "diagnosis.json").write_text("mine too")
    done = start(runner, ranks=2, results=results).finish()
    assert done.status == {"healthy": 0, "fault": 1, "not settled": 3}[done.json["verdict"]], done.err
    assert "over time: " in done.err and done.json["hosts"][0]["write_gib_per_second"] > 0
    assert everything_in(runner.data) == ["0.0.0"] and (results / "diagnosis.json").read_text() == "mine too"
    assert strict_json((results / "diagnosis-2.json").read_text()) == done.json


@pytest.mark.slow
def test_on_one_host_it_finds_a_devices_known_ceiling(runner, tmpfs):
    device = {"DLIO_DEVICE": json.dumps([str(runner.folder / "queue"), 20 * MIB])}
    quiet = {"DLIO_CONSTANTS": json.dumps({"experiments.diagnose.search.CPU_LIMIT": 2})}  # other tests use the CPUs
    answer = start(runner, folder=tmpfs, budget="40s", faults=(), env=device | quiet).finish().json
    assert (answer["verdict"], answer["causes"][0]["code"]) == ("healthy", "shared_limit")
    assert answer["storage_gib_per_second"]["write"] == pytest.approx(20 / 1024, rel=0.15)
    assert answer["host_gib_per_second"]["write"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "settings", "call", "key"),
    [
        (
            "llama3_8b",
            TINY | {"streaming.chunk_size": "16KiB", "streaming.write_behind": False},
            "pwrite",
            "streaming.chunk_size",
        ),
        ("checkpoint_writes", {"bandwidth.transfer_size": "16KiB"}, "pwrite", "bandwidth.transfer_size"),
        (
            "unet3d_b200",
            {
                "dataset.record_length_bytes": 2**20,
                "dataset.record_length_bytes_stdev": 0,
                "reader.transfer_size": "16KiB",
            },
            "preadv",
            "reader.transfer_size",
        ),
    ],
    ids=["checkpoints", "probe", "training"],
)
def test_small_transfers_are_blamed_on_the_application(runner, workload, settings, call, key):
    faults = [UNHURRIED | {"sleep": 0.01}, *([UNHURRIED | {"call": call, "sleep": 0.01}] if call != "pwrite" else [])]
    done = start(runner, f"workload={workload}", *overrides(settings), budget="40s", faults=faults).finish()
    assert done.status == 1, done.err
    assert [cause["where"] for cause in done.json["causes"] if cause["code"] == "application"] == [[key]]
    assert not runner.data.exists()


@pytest.mark.slow
def test_a_workload_that_is_as_fast_is_not_blamed(runner):
    settings = TINY | {"streaming.threads": 4}
    faults = [UNHURRIED | {"sleep": 0.02}, UNHURRIED | {"call": "preadv", "sleep": 0.02}]
    answer = start(runner, "workload=llama3_8b", *overrides(settings), budget="30s", faults=faults).finish().json
    assert "application" not in [cause["code"] for cause in answer["causes"]]
    assert any(note.startswith("The workload is not to blame") for note in answer["notes"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["workload=small_files"], "moves no data"),
        (["++workload=small_files"], "moves no data"),
        (["workload.run.engine=torch"], "Add workload=NAME"),
        (["workload.storage.storage_type=s3"], "Write s3://BUCKET/PREFIX"),
        (["workload.run.folder=/elsewhere"], "has no place here"),
        (["workload.storage.storage_type=discard"], "nothing to diagnose"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_diagnosed_is_refused(runner, words, message):
    start(runner, *words).finish().error(2, message)
    assert not runner.data.exists()


def test_the_folder_comes_first(runner):
    runner.dlio("diagnose", "workload=llama3_8b").error(2, "the folder comes first")


def test_a_users_file_under_the_manifests_name_is_refused(runner):
    runner.data.mkdir()
    (runner.data / ".dlio-diagnose.json").write_text("mine")
    start(runner).finish().error(2, "will not touch it")
    assert (runner.data / ".dlio-diagnose.json").read_text() == "mine"


def test_a_second_job_is_refused_and_what_a_stopped_one_left_is_cleaned(runner, dlio):
    mark = runner.folder / "mark"
    first = start(runner, budget="5min", faults=[UNHURRIED | {"touch": str(mark), "sleep": 0.05}])
    wait_for_calls(mark, 4)
    start(runner).finish().error(2, "another job")
    first.process.send_signal(signal.SIGINT)
    assert first.finish().failure["error"]["message"].startswith("ended by SIGINT")
    (host_folder,) = runner.data.glob("dlio-diagnose-*/0")
    assert list(host_folder.iterdir())
    (mine := host_folder / "9.9.9").write_text("a user's file, under a name like ours")
    assert f"not ours: {mine}" in dlio("clean", runner.data, "--yes").out
    assert [path for path in runner.data.rglob("*") if path.is_file()] == [mine]


@pytest.mark.slow
def test_what_the_first_release_left_is_replaced(runner):
    shutil.copytree(SAMPLES / "diagnose-v1/left", runner.data)
    assert start(runner).finish().json["hosts"] and everything_in(runner.data) == []


@pytest.mark.slow
def test_a_small_disk_is_never_filled(runner):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("no mount can be made here")
    runner.data.mkdir()
    script = f"""mount -t tmpfs -o size=256m lab {runner.data}
    while :; do stat -fc %a {runner.data}; sleep 0.01; done > {runner.folder}/free & "$@"; kill $!"""
    done = start(runner, launcher=["unshare", "--mount", "bash", "-c", script, "bash"], faults=()).finish()
    free = list(map(int, (runner.folder / "free").read_text().split()))
    assert "to leave space free" in done.json["notes"][0] and 0.45 * max(free) < min(free) < 0.9 * max(free)


@pytest.mark.slow
def test_on_s3_nothing_is_left_and_the_server_is_seen(runner, bucket, s3_server):
    answer = start(runner, folder=bucket.url, budget="15s", faults=()).finish().json
    assert f"127.0.0.1:{s3_server.port}" in [server["address"] for server in answer["servers"]]
    assert (bucket.objects(), bucket.open_uploads()) == ({}, [])


@pytest.mark.slow
def test_hosts_with_folders_of_their_own(runner, network, tmpfs):
    options = {"launcher": network.launcher(alpha=2, beta=1), "env": {"NODE_LOCAL": str(tmpfs / "data")}}
    (tmpfs / "data").mkdir()
    faults = [UNHURRIED | {"sleep": 0.01}, UNHURRIED | {"rank": 2, "sleep": 0.1}]
    answer = start(runner, folder=tmpfs / "data", budget="40s", faults=faults, **options).finish().json
    assert [cause["where"] for cause in answer["causes"] if cause["where"]] == [["beta"]]
    assert [everything_in(tmpfs / f"data.{host}") for host in ("alpha", "beta")] == [[], []]


def test_the_first_releases_diagnosis_opens(dlio, tmp_path):
    assert dlio("report", SAMPLES / "diagnose-v1/results").status == 0
    assert "A slow server: 10.77.0.3:9422" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "a newer release"), ({"hosts": 3}, "`hosts`"), ({"format": "x"}, "not a diagnosis")],
)
def test_a_diagnosis_that_cannot_be_read_is_refused(dlio, tmp_path, change, message):
    stored = json.loads((SAMPLES / "diagnose-v1/results/diagnosis.json").read_text())
    (tmp_path / "diagnosis.json").write_text(json.dumps(stored | change))
    dlio("report", "diagnosis.json").error(2, message)


@pytest.mark.slow
def test_the_page_draws_the_hosts_the_servers_and_the_scaling(dlio, tmp_path):
    cluster = SimulatedStorage(64, 8, {5: 0.05}, slow_servers={"b": 0.3})
    cluster.hosts[5] = HOSTILE
    (tmp_path / "diagnosis.json").write_text(json.dumps(to_json(cluster.diagnose())))
    assert dlio("report", ".").status == 0
    seen = seen_in_browser(tmp_path / "report.html")
    assert (seen["active"], seen["fetched"], seen["overflow"]) == (0, 0, 0) and f"A slow host: {HOSTILE}" in seen[
        "text"
    ]
    assert [title for title, height in seen["charts"] if height > 150] == [
        "The best write rate of each host",
        "The rate of one file on each server",
        "Writes, by the number of hosts",
        "All hosts' writes over time",
    ]


def test_files_that_wait_their_turn_never_give_more_than_the_link_carried():
    """64 streams start together, and a link of 1 MiB a second serves one after another."""
    files = [(0, TimedFile("", MIB, seconds)) for seconds in range(1, 65)]
    assert course_of(files, 4)[-1] == pytest.approx(4 * MIB)
    stalled = [(second, TimedFile("", MIB, 1)) for second in range(4)] + [(0, TimedFile("", 1000, 60))]
    assert course_of(stalled, 4)[-1] == pytest.approx(4 * MIB)
