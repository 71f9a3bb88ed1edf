import json

import pytest
from fixtures import IOR_TEXT, MDTEST_TEXT, our_run
from support import PUBLISHED, overrides

from dlio_benchmark.analysis.discover import discover
from dlio_benchmark.analysis.sweeps import levelling_point

GIB = 2**30
SMALL = {"run.scale": 0.002, "bandwidth.iterations": 1, "metadata.iterations": 1, "bandwidth.direct": False}


@pytest.fixture
def peers(tmp_path):
    (tmp_path / "peers").mkdir()
    (tmp_path / "peers/ior.out").write_text(IOR_TEXT)
    (tmp_path / "peers/mdtest.out").write_text(MDTEST_TEXT)
    return tmp_path / "peers"


def codes(done):
    return {finding["code"] for finding in done.json["diagnosis"]} - {"client_cpu"}


@pytest.mark.parametrize(
    ("spec", "limit", "measured"),
    [
        ("read: 2 GB/s per host", 2e9, 2 * GIB),
        ("read_per_host: 2GiB/s", 2 * GIB, 2 * GIB),
        ("- 2 GB/s read per host", 2e9, 2 * GIB),
        ("name: Rack 4\nbandwidth:\n  Read:\n    per rank: '>= 500 MB/s'", 5e8, GIB / 2),
        ("write: at least 1.5 GBps", 1.5e9, 1.5 * GIB),
        ("read: 4000 IOPS", 4000, 4096),
        ("- 100K creates a second", 1e5, 120_000),
        ("metadata: {file_creates: '100,000/s'}", 1e5, 120_000),
        ("stats_per_second: 0.2M", 2e5, 400_000),
        ("directory creates: 50000", 5e4, 60_000),
    ],
)
def test_specs_as_people_write_them(accept, peers, spec, limit, measured):
    done = accept(spec, peers)
    (check,) = done.json["checks"]
    assert (done.status, check["limit"], check["measured"]) == (0, limit, pytest.approx(measured))
    assert check["margin_percent"] == pytest.approx(100 * (measured / limit - 1)) and not codes(done)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("read: 2 Gb/s", "bits or bytes"),
        ("read: 2 GB", "needs a time"),
        ("read: 2", "give a unit"),
        ("read: 1,5 GB/s", "no commas"),
        ("read: -2 GB/s", "above zero"),
        ("raed: 2 GB/s", "did you mean read"),
        ("read: under 2 GB/s", "only a lower bound"),
        ("read latency: 20 ms", "which latency"),
        ("read p99: 20", "needs a time"),
        ("read: 2 GB/s or 3 GB/s", "exactly one quantity"),
        ("read: 2 GB/s\nwrite:", "exactly one quantity"),
        ("name: nothing", "no requirement"),
    ],
)
def test_unclear_specs_are_refused(accept, peers, spec, words):
    accept(spec, peers).error(2, "spec.yaml", words)


@pytest.mark.parametrize(
    ("line", "read_as"),
    [
        ("1M sequential read: 3 GiB/s", "aggregate rate in transfers of 1 MiB, at least 3 GiB/s"),
        ("read, 1 MiB (MB/s): 700", "aggregate rate in transfers of 1 MiB, at least 700 MB/s"),
        ("- {metric: read, transfer_size: 1m, bound: 3 GB/s}", "aggregate rate in transfers of 1 MiB, at least 3 GB/s"),
        ("throughput [GiB/s]: {read: at least 1.5 per host}", "aggregate rate, at least 1.5 GiB/s per host"),
        ("read: 3 GBytes/sec", "aggregate rate, at least 3 GB/s"),
        ("Single-client read: 2 GBps", "aggregate rate, at least 2 GB/s per host"),
    ],
)
def test_a_data_sheets_wording_is_read(accept, peers, line, read_as):
    (check,) = accept(line, peers).json["checks"]
    assert check["passed"] and check["read_as"] == read_as


def test_a_line_with_a_size_is_held_against_no_other(accept, peers):
    assert accept("4K read: 1 MB/s", peers).json["checks"][0]["measured"] is None


@pytest.mark.parametrize("line", ["read (GB/s): 500 MB/s", "read (Gb/s): 5", "100K read: 5 GB/s", "read: up to 5 GB/s"])
def test_a_refusal_shows_an_exact_form_that_works(accept, peers, line):
    example = accept(line, peers).error(2, "exact form").split("`")[1]
    assert accept(example, peers).json["checks"]


def test_a_miss_and_a_line_with_no_measurement_fail(accept, peers):
    done = accept("read: 2.1 GiB/s per host\ncreate: 1M/s\np99: under 20 ms\nwrite: 1 GB/s", peers)
    assert [check["passed"] for check in done.json["checks"]] == [False, False, False, True]
    assert (done.status, done.json["checks"][2]["measured"]) == (1, None)
    assert codes(done) == {"slow_large_reads", "slow_metadata"}
    assert done.json["diagnosis"][0]["advice"].endswith("dlio diagnose FOLDER")


def test_the_worst_run_counts_and_a_discarded_one_does_not_pass(accept, tmp_path):
    our_run(tmp_path / "runs/fast", [9.0])
    our_run(tmp_path / "runs/slow", [1.0, 9.0], at=200)
    assert accept("write: 2 GiB/s", "runs").json["checks"][0]["measured"] == pytest.approx(1.8 * GIB)
    assert (
        accept("write: 2 GiB/s", our_run(tmp_path / "void", [9.0], settings={"storage.storage_type": "discard"})).status
        == 3
    )


@pytest.mark.slow
def test_acceptance_runs_every_preset_into_one_healthy_result(runner, accept, dlio, tmpfs):
    settings = SMALL | {"run.training_ranks": 64, "run.folder": tmpfs, "metadata.items": 10**6}
    done = runner.benchmark("workload=acceptance", *overrides(settings), ranks=2)
    assert list(done.summary["acceptance"]) == [
        "checkpoint_writes",
        "large_reads",
        "random_reads",
        "small_files",
        "shared_directory",
        "random_writes",
        "reads_during_writes",
    ]
    assert "few_ranks" in done.warnings and not list(tmpfs.iterdir())
    held = accept("read: 1 MB/s per host\nread iops: 10\nrandom_reads:\n  p99: 10 s", done.results)
    assert [check["metric"] for check in held.json["checks"]] == [
        "large_reads.read",
        "random_reads.read",
        "random_reads.read",
    ]
    assert held.status == 3 and all(check["met"] for check in held.json["checks"])  # tmpfs is no storage
    assert not codes(held) - {"shared_directory"}  # one small sample of a shared directory may lose
    assert dlio("report", done.results).status == 0


@pytest.mark.parametrize(
    ("code", "workload", "settings", "fault"),
    [
        ("slow_large_reads", "large_reads", {}, {"call": "preadv", "sleep": 2}),
        ("slow_metadata", "small_files", {}, {"call": "open", "path": r"file\.", "sleep": 0.1}),
        (
            "shared_directory",
            "acceptance",
            {"run.probes": "[small_files,shared_directory]"},
            {"call": "unlink", "path": "shared/file", "sleep": 0.05},
        ),
        ("rate_step", "checkpoint_writes", {"bandwidth.iterations": 6}, {"call": "pwrite", "after": 3, "sleep": 0.6}),
        (
            "long_tail",
            "random_reads",
            {"run.scale": 0.0002},
            {"call": "preadv", "after": 50, "times": 10, "sleep": 0.05},
        ),
    ],
)
@pytest.mark.slow
def test_an_injected_fault_is_diagnosed(runner, accept, tmpfs, code, workload, settings, fault):
    arguments = overrides(SMALL | {"run.folder": tmpfs} | settings)
    how = {"ranks": 2} if code == "shared_directory" else {"clock": "simulated"}
    done = runner.benchmark(f"workload={workload}", *arguments, faults=[fault], **how)
    assert code in codes(accept("read: 20 MB/s\ncreate: 50/s", done.results))


def test_diagnoses_from_healthy_and_unhealthy_figures(accept, tmp_path):
    def diagnosis(name, seconds=1.0, cpu_fraction=0.2, shared_rate=90_000):
        usual = {"ranks": 1, "bytes": GIB, "seconds": 1.0, "gib_per_second": 1.0, "cpu_fraction": cpu_fraction}
        hosts = [usual | {"host": f"h{n}"} for n in range(4)]
        hosts[2] |= {"seconds": seconds, "gib_per_second": 1 / seconds}
        summary = json.loads((path := our_run(tmp_path / name, [2.0]) / "summary.json").read_text())
        summary["checkpointing"]["save"] |= {
            "hosts": hosts,
            "latency_seconds": {"p50": 0.004, "p90": 0.01, "p99": 0.03, "max": 0.03},
        }
        path.write_text(json.dumps(summary))
        (tmp_path / name / "apart.txt").write_text(MDTEST_TEXT.replace("'-n'", "'-u' '-n'"))
        (tmp_path / name / "shared.txt").write_text(MDTEST_TEXT.replace("120000.000", f"{shared_rate}.000"))
        return {found["code"]: found["evidence"] for found in accept("write: 1 GB/s", name).json["diagnosis"]}

    assert diagnosis("healthy") == {}
    assert "h2 was slowest" in diagnosis("host", seconds=3.0)["slow_host"]
    assert list(diagnosis("cpu", cpu_fraction=0.99)) == ["client_cpu"]
    assert (
        "20,000 a second in a shared directory, and 120,000"
        in diagnosis("shared", shared_rate=20_000)["shared_directory"]
    )


def test_a_client_that_is_the_limit_is_diagnosed(runner, accept):
    done = runner.checkpoints(1, 0, {"storage.storage_type": "discard", "model.num_layers": 40, "streaming.threads": 1})
    host = done.summary["checkpointing"]["save"]["hosts"][0]  # other tests may be taking the CPU from this one
    found = {finding["code"] for finding in accept("write: 1 GB/s", done.results).json["diagnosis"]}
    assert host["cpu_fraction"] > 0.1 and ("client_cpu" in found) == (host["cpu_fraction"] >= 0.85)


@pytest.mark.slow
def test_a_sweep_is_plotted_with_its_levelling_point(runner, dlio, tmp_path):
    settings = {
        "bandwidth.block_size": "32k",
        "bandwidth.transfer_size": "4k",
        "bandwidth.iterations": 1,
        "streaming.threads": "8,1,4,16",
    }
    slow = [{"call": "preadv", "sleep": 0.3}]
    done = runner.benchmark("workload=large_reads", "--multirun", *overrides(settings), faults=slow, clock="simulated")
    assert dlio("report", done.results).status == 0
    page = (tmp_path / "report.html").read_text()
    assert "large_reads.read by streaming.threads" in page and "levels off at 8" in page
    assert (levelling_point([1, 2, 4]), levelling_point([1, 3.8, 4, 3])) == (None, 1)


@pytest.mark.slow
def test_iors_and_mdtests_output_serve_as_baselines(runner, dlio, peers):
    assert dlio("baseline", "save", "old", peers).status == dlio("report", "old").status == 0
    ours = runner.dlio("ior", "-w", "-r", "-F", "-e", "-b", "2m", "-t", "1m", "-i", "3", ranks=8)
    judged = dlio("compare", peers / "ior.out", ours.results, "--json").json
    assert [metric["name"] for metric in judged["metrics"]] == ["bandwidth.write", "bandwidth.read"]
    (peers / "cut.out").write_text(IOR_TEXT.partition("\nread")[0])
    dlio("compare", "old", peers / "cut.out").error(2, "cut.out", "did not finish")


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="no peer output lies beside this checkout")
def test_real_peer_output():
    series = {run.path.name: run.series for run in discover([PUBLISHED.parent / "peer-output"]).runs}
    assert series["ior.txt"]["bandwidth.read"].mean * 1024 == pytest.approx(5844.94, rel=1e-4)
    assert series["ior.json"]["bandwidth.write"].mean * 1024 == pytest.approx(2708.0129, rel=1e-6)
    assert series["mdtest.txt"]["metadata.file_stat"].mean == pytest.approx(654275.345)


def test_no_run_is_passed_over(accept, dlio, tmp_path):
    (tmp_path / "both.txt").write_text(IOR_TEXT.replace("read   4096 ", "read   100 ") + IOR_TEXT)
    assert accept("read: 2 GB/s", "both.txt").status == 1
    our_run(tmp_path / "runs/good", [5.0] * 3)
    (tmp_path / "runs/bad").mkdir()
    (tmp_path / "runs/bad/failure.json").write_text(json.dumps({"error": {"message": "wrong data"}}))
    done = accept("write: 1 GB/s", "runs")
    assert done.status == 1 and "wrong data" in done.json["failed_runs"][0]
    other = our_run(tmp_path / "other", [5.0] * 3, at=200)
    assert (dlio("compare", other, "runs").status, dlio("compare", "runs", other).status) == (3, 0)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (IOR_TEXT.replace("a line of the log", "Incorrect data on read (4 errors found)."), "Incorrect data"),
        (MDTEST_TEXT.replace("SUMMARY rate", "SUMMARY time"), "times and no rates"),
    ],
    ids=["ior", "mdtest"],
)
def test_peer_output_that_is_no_rate_is_refused(accept, tmp_path, text, words):
    (tmp_path / "peer.txt").write_text(text)
    accept("read: 1 GB/s", "peer.txt").error(2, words)


def test_a_scaled_run_gives_no_checkpoint_interval(dlio, tmp_path):
    dlio("stall", our_run(tmp_path / "run", [1.0], section={"mode": "scaled"}), "--mtbf", "1d").error(2, "Give --write")
