"""A spec as a contract, and the page that is signed."""

import re
from xml.etree import ElementTree

import pytest
from browser import chromium, seen_in_browser
from fixtures import MDTEST_TEXT, ON_A_BUSY_DISK, our_run
from support import overrides

GIB = 2**30


@pytest.fixture
def checks(dlio, tmp_path):
    """Of checkpoints of 10 GiB that took 2, 2 and 5 s to write and 1 s to read, on 2 ranks and 1 host."""
    our_run(tmp_path / "run", [5.0, 5.0, 2.0], [10.0])

    def run(spec, *more):
        (tmp_path / "spec.yaml").write_text(spec)
        return dlio("accept", "run", *more, "--spec", "spec.yaml", "--json")

    return run


@pytest.mark.parametrize(
    ("spec", "measured", "met", "read_as"),
    [
        ("checkpoint time: under 4 s", 3, True, "time of the mean checkpoint, at most 4 s"),
        ("checkpoint: 4 s", 3, True, "time of the mean checkpoint"),
        ("slowest checkpoint: under 4 s", 5, False, "time of the slowest checkpoint"),
        ("checkpoint time max: 4 s", 5, False, "time of the slowest checkpoint"),
        ("restore time: within 2 min", 1, True, "at most 2 min"),
        ("slowest write: 3 GiB/s", 2 * GIB, False, "rate of the slowest checkpoint, at least 3 GiB/s"),
        ("read: 4 GiB/s per GPU", 5 * GIB, True, "aggregate rate, at least 4 GiB/s per rank"),
        ("write variation: under 10%", 100 * 2**0.5 / 4, False, "variation between checkpoints, at most 10 %"),
        ("aggregate read: 4 GiB/s per process", 5 * GIB, True, "per rank"),
        ("- {metric: read, statistic: aggregate, bound: 4 GiB/s, scope: rank}", 5 * GIB, True, "per rank"),
        ("total read: 4 GiB/s/GPU", 5 * GIB, True, "per rank"),
        ("GPU read: 4 GiB/s", 5 * GIB, True, "per rank"),
        ("total hosts: 1", 1, True, "at least 1 host"),
        ("hosts: at least 8", 1, False, "at least 8 hosts"),
        ("- {metric: checkpoint.write, statistic: mean, bound: '>= 1 GiB/s', scope: rank}", 2 * GIB, True, "mean rate"),
        (
            "requirements:\n- metric: checkpoint.write.time\n  statistic: slowest\n  bound: at most 6 s",
            5,
            True,
            "slowest",
        ),
    ],
)
def test_what_a_line_means(checks, spec, measured, met, read_as):
    (check,) = checks(spec).json["checks"]
    assert (check["measured"], check["met"]) == (pytest.approx(measured), met) and read_as in check["read_as"]


def test_max_is_one_call_and_says_so(checks):
    (check,) = checks("checkpoint write max: under 1 s").json["checks"]
    assert check["met"] and "one I/O call" in check["read_as"] and "checkpoint time" in check["read_as"]


def test_metadata_iops_are_held_against_each_operation(checks, tmp_path):
    (tmp_path / "mdtest.out").write_text(MDTEST_TEXT)
    found = checks("- 200K IOPS metadata", "mdtest.out").json["checks"]
    assert {check["metric"]: check["met"] for check in found} == {
        "metadata.file_create": False,
        "metadata.file_stat": True,
    }


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("- {metric: write, bonud: 2 GB/s}", "needs a metric and a bound"),
        ("write variation: over 10%", "only an upper one"),
        ("write variation: 2 GB/s", "percentage"),
        ("checkpoint time: 30", "needs its unit"),
        ("Aggregate client read bandwidth: 0.8 GB/s", "could mean each host or all of them"),
        ("Total read of the clients: 0.8 GB/s", "could mean each host or all of them"),
        ("read of the GPUs: 0.8 GB/s", "could mean each rank or all of them"),
        ("per host: 100", "say what is measured"),
    ],
)
def test_what_cannot_be_read(checks, spec, words):
    checks(spec).error(2, words)


def test_junit_agrees_with_the_status(dlio, checks):
    checks("read: 1 GB/s\nwrite: 1 TB/s")
    done = dlio("accept", "run", "--spec", "spec.yaml", "--junit")
    assert (done.status, *map(ElementTree.fromstring(done.out).get, ("tests", "failures"))) == (1, "2", "1")


@pytest.mark.slow
def test_from_the_suite_to_the_signed_page(runner, dlio, disk):
    keys = {"run.scale": 0.002, "bandwidth.iterations": 1, "metadata.iterations": 1}
    planned = dlio("plan", "workload=acceptance", *overrides(keys), "--ranks", 2, "--json").json
    done = runner.benchmark("workload=acceptance", *overrides(keys), ranks=2)
    for part in planned["parts"][:3]:
        assert part["size_bytes"] == 2 * done.summary["acceptance"][part["name"]]["block_bytes"]
    assert "fsync_off" not in done.warnings
    spec = "name: Rack <4>\nread: 1 MB/s\nwrite: 1 MB/s\nrandom_writes: 1 IOPS\nrandom_reads p99.9: 9 s\nwrite p99: 9 s"
    (disk / "spec.yaml").write_text(spec)
    held = [check["metric"] for check in dlio("accept", done.results, "--spec", "spec.yaml", "--json").json["checks"]]
    assert held == [
        "large_reads.read",
        "checkpoint_writes.write",
        "random_writes.write",
        "random_reads.read",
        "checkpoint_writes.write",
    ]

    assert dlio("report", done.results, "--spec", "spec.yaml", *ON_A_BUSY_DISK).status == 0
    text = seen_in_browser(disk / "report.html")["text"]
    assert re.match(r"Storage sign-off.*\d{4}-\d\d-\d\d\s+Rack <4>\s+PASS", text.strip())
    assert "IOPS" in text.partition("The evidence")[2] and "mpirun -n 2 --bind-to none dlio_benchmark" in text
    chromium(disk, f"--print-to-pdf={disk}/report.pdf", (disk / "report.html").as_uri())
    assert (disk / "report.pdf").stat().st_size > 10_000


def test_training_is_sized_too(dlio):
    planned = dlio("plan", "workload=unet3d_b200", "workload.dataset.num_files_train=700", "--ranks", 4, "--json").json
    assert planned["files"] == planned["parts"][0]["files"] + sum(part["files"] for part in planned["parts"][1:])
    assert planned["parts"][0]["size_bytes"] == 700 * 146600628 and "25 steps a pass" in planned["parts"][0]["note"]


@pytest.mark.parametrize("spec", ["checkpoint time p99: under 5 s", "checkpoint time: 5 s sustained for 1 h"])
def test_a_time_that_could_be_misread_is_refused(checks, spec):
    checks(spec).error(2, "say slowest checkpoint")


def test_a_scaled_time_and_a_short_soak_say_so(runner, dlio, disk):
    results = runner.checkpoints(settings={"run.scale": 0.01, "run.duration": 0.05}).results
    (disk / "spec.yaml").write_text("checkpoint time: under 1 h\nwrite: 1 KiB/s sustained for 1 h")
    timed, sustained = dlio("accept", results, "--spec", "spec.yaml", "--json").json["checks"]
    assert "scaled to 0.01" in timed["read_as"] and timed["met"] and not timed["passed"]
    assert (sustained["metric"], sustained["met"]) == ("checkpoint.write", False)
