"""Runs of a set duration, their live figures, and what is left of one that is stopped."""

import json
import shutil
import signal
import subprocess

import pytest
from fixtures import is_proved_but_for_other_tests
from hypothesis import given
from hypothesis import strategies as st
from simulated_mpi import tally_of
from support import files_in, overrides, wait_until

from dlio_benchmark.measure.spanlog import SpanLog
from dlio_benchmark.runtime.soak import RateHistory

SMALL = {"run.scale": 0.0001}
FEW_LISTED = {"DLIO_CONSTANTS": json.dumps({"runtime.soak.SOAK_SPANS": 5})}


def a_checkpoint_takes(seconds, **more):
    return {"call": "fsync", "path": "optim_states", "sleep": seconds, **more}


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=400))
def test_what_is_not_listed_still_counts(durations):
    log, course, now = SpanLog(10), RateHistory("GiB/s"), 0
    for seconds in durations:
        log.add(tally_of(0, 0, seconds), seconds)
        course.add(1 / seconds, seconds, now := now + seconds)
    soak = course.as_soak()
    assert log.records[0] == durations[0] and len(log.tallies) <= 11 and len(soak.windows) <= 128
    for parts in (log.tallies, soak.windows):
        assert sum(part.seconds for part in parts) == pytest.approx(sum(durations))
    assert sum(tally.size_bytes for tally in log.tallies) == len(durations) * 2**30
    assert (soak.count, soak.slowest_seconds) == (len(durations), max(durations))
    assert soak.slowest <= soak.sustained * (1 + 1e-9) <= (1 + 1e-6) / min(durations)


@pytest.mark.slow
def test_the_sustained_rate_stands_apart_from_the_burst(runner, dlio, disk):
    faults = [a_checkpoint_takes(1), a_checkpoint_takes(3, after=20)]
    done = runner.checkpoints(3, 1, SMALL | {"run.duration": "100s"}, faults=faults, clock="simulated", env=FEW_LISTED)
    section, soak = done.summary["checkpointing"], done.summary["soak"]["checkpoint.write"]
    size = section["size_bytes"] / 2**30
    assert (soak["count"], section["save"]["count"], len(section["save"]["checkpoints"])) == (40, 40, 5)
    figures = soak["burst"], soak["sustained"], section["save"]["aggregate_gib_per_second"], soak["collapse_at_seconds"]
    assert figures == pytest.approx((size, size / 4, size / 2.5, 20), rel=1e-4)
    assert done.summary["metric"]["save_checkpoint_duration_mean_seconds"] == pytest.approx(2.5, rel=1e-4)
    assert "collapse" in done.warnings and is_proved_but_for_other_tests(done.summary["trust"])
    assert sorted(path.name for path in runner.data.glob("global*")) == [f"global_epoch1_step{n}" for n in (38, 39, 40)]

    lines = [f"write: {0.3 * size * 2**30:.0f} B/s", f"write: {0.2 * size * 2**30:.0f} B/s sustained for 100 s"]
    lines += [f"write: {0.3 * size * 2**30:.0f} B/s sustained", "write: 1 B/s sustained for 1 h"]
    (disk / "spec.yaml").write_text("".join(f"- {line}\n" for line in lines))
    checks = dlio("accept", done.results, "--spec", "spec.yaml", "--json").json["checks"]
    assert [check["met"] for check in checks] == [True, True, False, False]
    assert dlio("report", done.results).status == 0 and "opening burst" in (disk / "report.html").read_text()

    assert runner.checkpoints(3, 1, SMALL | {"run.duration": "1ms"}).status == 0
    assert {name.partition("/")[0] for name in files_in(runner.data)} == {"global_epoch1_step1"}


@pytest.mark.slow
def test_a_day_of_checkpoints_gives_a_small_result(runner):
    done = runner.checkpoints(2, 1, SMALL | {"run.duration": "1d"}, faults=[a_checkpoint_takes(300)], clock="simulated")
    assert done.summary["soak"]["checkpoint.write"]["count"] == 288
    assert sum(files_in(done.results).values()) < 500_000


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"incremental.method": "tree", "incremental.full_every": 3}, {"tiering.scratch_folder": "scratch"}]
)
def test_increments_and_tiers_soak_in_bounded_space(runner, settings):
    done = runner.checkpoints(2, 1, settings | {"run.scale": 0.01, "run.duration": 1}, ranks=2, env=FEW_LISTED)
    assert done.summary["checkpointing"]["load"]["verified"] and "checkpoint.effective" in done.summary["soak"]
    assert len(list(runner.data.glob("global*"))) <= 4


@pytest.mark.slow
def test_a_suite_shares_the_duration_and_training_soaks_too(runner, disk):
    keys = {"run.scale": 0.0005, "run.duration": "3s", "run.folder": runner.data, "bandwidth.transfer_size": "64k"}
    done = runner.benchmark("workload=acceptance", *overrides(keys), env=FEW_LISTED)
    assert {name.partition(".")[0] for name in done.summary["soak"]} == set(done.summary["acceptance"])
    assert not files_in(runner.data) and "fsync_off" not in done.warnings
    assert done.summary["acceptance"]["reads_during_writes"]["background_write_gib_per_second"] > 0

    keys = {"run.duration": 30, "train.computation_time": 0, "reader.preprocess_time": 0.25, "reader.read_threads": 0}
    keys |= {"workflow.checkpoint": True, "checkpoint.checkpoint_folder": disk / "ck", "run.keep_checkpoints": 2}
    done = runner.training(keys | {"model.model_size": 1000}, generate=True, clock="simulated", env=FEW_LISTED)
    assert (done.summary["epochs"], len(done.summary["training"]["train"]["epochs"])) == (10, 5)
    assert done.summary["soak"]["training.samples"]["sustained"] == pytest.approx(4, rel=1e-3)
    assert sorted(files_in(disk / "ck")) == [f"global_epoch{n}_step7/model_states-0.pt" for n in (10, 9)]


def test_a_run_that_is_going_or_was_stopped_is_shown_as_partial(runner, dlio, disk):
    metrics = disk / "dlio.prom"
    keys = SMALL | {"run.duration": "1h", "run.metrics_file": metrics, "run.label": "'a \"b\"'"}
    job = runner.start_checkpoints(2, 1, keys)
    wait_until(lambda: metrics.exists() and "dlio_last_bytes_per_second" in metrics.read_text())
    assert 'dlio_running{workload="llama_8b",label="a \\"b\\""} 1' in metrics.read_text()
    if shutil.which("promtool"):
        subprocess.run(["promtool", "check", "metrics"], input=metrics.read_bytes(), check=True)
    assert "still going" in dlio("score", job.results, "--json").json[0]["partial"]
    job.process.send_signal(signal.SIGTERM)
    job.finish()
    assert '"} 1\n# HELP dlio_updated' in metrics.read_text()  # failed

    (row,) = dlio("score", job.results, "--json").json
    assert (row["mode"], row["read"], row["fills_mlperf_columns"]) == ("partial", None, False)
    (disk / "spec.yaml").write_text("write: 1 B/s")
    assert dlio("accept", job.results, "--spec", "spec.yaml").status == 1
    assert dlio("compare", job.results, job.results).status != 0
    report = dlio("report", job.results, "--spec", "spec.yaml")
    assert "FAIL" in report.out and "skipped" not in report.err + dlio("score", job.results).err
    assert "Partial result:</b> the run was stopped" in (disk / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["training", "suite"])
def test_every_workload_leaves_a_partial_result(runner, dlio, kind):
    if kind == "training":
        fault = {"call": "preadv", "path": "img_00_", "after": 12, "errno": "EIO"}
        done = runner.training({"train.epochs": 19}, generate=True, faults=[fault])
        assert dlio("score", done.results, "--json").json[0]["mode"] == "partial training"
    else:
        fault = {"call": "pwrite", "path": "random_writes", "errno": "ENOSPC"}
        done = runner.benchmark(
            "workload=acceptance",
            "workload.run.scale=0.0002",
            "workload.bandwidth.transfer_size=64k",
            "workload.bandwidth.queue_depth=1",
            faults=[fault],
        )
    assert done.status == 1 and dlio("report", done.results).status == 0
    assert "Partial result:</b> the run failed" in (runner.folder / "report.html").read_text()
