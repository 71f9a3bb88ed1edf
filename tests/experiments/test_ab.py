import json
import signal

import pytest
from fixtures import ON_A_BUSY_DISK
from support import TINY, overrides, wait_until

SLOW_B = [{"call": "pwrite", "path": "/slow/", "sleep": 0.3}, {"call": "pwrite", "path": "states", "sleep": 1}]


@pytest.fixture
def ab(runner):
    def start(*flags, **options):
        keys = TINY | {"run.scale": 0.001, "checkpoint.checkpoint_folder": runner.data / "ck"}
        return runner.start("dlio", ["ab", "workload=llama3_8b", *overrides(keys), "--json", *flags], **options)

    return start


@pytest.fixture
def switches(tmp_path):
    """Flags for commands that add their side to a file, and a function that reads it."""
    log = tmp_path / "switched"
    flags = [word for side in "ab" for word in (f"--switch-{side}", f"sh -c 'printf {side} >> switched'")]
    return flags, lambda: log.read_text() if log.exists() else ""


@pytest.mark.slow
def test_a_slower_side_is_found_and_the_results_say_the_same(runner, ab, dlio):
    flags = ["--b", f"workload.checkpoint.checkpoint_folder={runner.data}/slow/ck", "--metric", "checkpoint_time"]
    done = ab(*flags, faults=SLOW_B, clock="simulated").finish()
    (metric,) = done.json["metrics"]
    assert (done.status, done.json["verdict"], metric["name"]) == (1, "regressed", "checkpoint.write.time")
    assert metric["change_percent"] == pytest.approx(30, abs=0.1) and done.json["pairs"] <= 8
    assert [change["name"] for change in done.json["changes"]] == ["checkpoint.checkpoint_folder"]
    assert len(list(done.results.glob("[ab]/*/summary.json"))) == 2 * done.json["pairs"]
    assert f"pair {done.json['pairs']}: checkpoint.write.time +30.0% (" in done.err

    again = dlio("compare", done.results / "a", done.results / "b", "--json", "--metric", "checkpoint_time")
    assert again.json["metrics"] == done.json["metrics"]
    assert dlio("report", done.results).status == 0
    assert f"after {done.json['pairs']} pairs: " in (runner.folder / "report.html").read_text()


@pytest.mark.slow
def test_nothing_changed_and_side_a_is_left_in_force(ab, switches):
    flags, switched = switches
    done = ab(*flags, "--metric", "write", *ON_A_BUSY_DISK, faults=SLOW_B, clock="simulated").finish()
    assert (done.status, done.json["verdict"]) == (0, "unchanged")
    assert switched() == "ab" * (len(switched()) // 2) + "a" and switched().count("b") >= 2
    assert [change["name"] for change in done.json["changes"]] == ["switch command"]
    (save,) = json.loads((done.results / "a/1/summary.json").read_text())["checkpointing"]["save"]["checkpoints"]
    assert save["duration_seconds"] < 2.1  # two writes, and no switch


@pytest.mark.slow
def test_the_budget_ends_it(ab):
    done = ab("--budget", "0.1s", ranks=2).finish()
    assert (done.status, done.json["verdict"], done.json["pairs"]) == (3, "inconclusive", 1)


@pytest.mark.slow
def test_a_switch_on_each_host(ab, switches, network):
    flags, switched = switches
    ab(*flags, "--switch-on-each-host", "--budget", "0.1s", launcher=network.launcher(alpha=2, beta=1)).finish()
    assert switched().startswith("aabb") and switched().endswith("aa")


@pytest.mark.parametrize("ending", ["error", "SIGINT", "SIGKILL"])
@pytest.mark.slow
def test_side_a_is_switched_back_whatever_ends_the_job(runner, ab, switches, ending):
    flags, switched = switches
    effect = {"errno": "EIO"} if ending == "error" else {"until": str(runner.folder / "never")}
    fault = {"call": "pwrite", "path": "/slow/.*states", "touch": str(runner.folder / "reached"), **effect}
    job = ab(*flags, "--b", f"workload.checkpoint.checkpoint_folder={runner.data}/slow/ck", faults=[fault])
    if ending != "error":
        wait_until((runner.folder / "reached").exists)
        job.process.send_signal(getattr(signal, ending))
    assert job.finish().status != 0 and switched() == "aba"


def test_one_switch_alone_is_refused(dlio):
    dlio("ab", "workload=llama3_8b", "--switch-a", "true").error(2, "both")


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--switch-a", "true", "--switch-b", "no-such-program"], 2, "no such program"),
        (["--switch-a", "true", "--switch-b", "sh -c 'echo no way; exit 4'"], 1, "status 4 (no way)"),
        (["--metric", "wirte"], 2, "checkpoint.write"),
        (["--b", "workload.streaming.threads=many"], 2, "streaming.threads"),
    ],
)
@pytest.mark.slow
def test_what_cannot_work(runner, ab, flags, status, words):
    ab(*flags).finish().error(status, words)
    assert status == 1 or not runner.data.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "workload=acceptance workload.run.scale=0.001 --b workload.bandwidth.transfer_size=64k",
        "workload=unet3d_b200 workload.workflow.generate_data=true workload.dataset.num_files_train=21 "
        "workload.dataset.record_length_bytes=9999 workload.dataset.record_length_bytes_stdev=0 "
        "workload.train.computation_time=0.001 --b workload.reader.odirect=true",
    ],
    ids=["probes", "training"],
)
def test_any_workload_gives_one_sample_a_run(runner, disk, words):
    done = runner.dlio("ab", *words.split(), "--budget", "0.1s", "--json")
    assert (done.status, done.json["pairs"]) == (3, 1) and len(done.json["metrics"]) >= 4


def test_sides_that_one_sample_cannot_tell_apart_are_refused(ab):
    ab("--b", "workload.checkpoint.time_between_checkpoints=9").finish().error(2, "time_between_checkpoints")


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "status"), [([], 3), (["--allow", "in_memory"], 0)])
def test_sides_that_never_reach_the_storage_pass_only_by_waiver(ab, tmpfs, flags, status):
    folders = [f"--{side}=workload.checkpoint.checkpoint_folder={tmpfs}" for side in "ab"]
    done = ab(*folders, "--metric", "write", *flags, faults=SLOW_B, clock="simulated").finish()
    (metric,) = done.json["metrics"]
    assert (done.status, metric["waived" if flags else "doubts"]) == (status, ["in_memory"])
    assert done.json["pairs"] <= 8 and "budget" not in done.out


def test_the_one_epoch_takes_the_checkpoint_that_a_later_one_would():
    from dlio_benchmark.cli.requests import read_request
    from dlio_benchmark.experiments.experiment import single_sample
    from dlio_benchmark.workloads.training.checkpoints import checkpoint_names

    assert checkpoint_names(single_sample(read_request("", ["workload=unet3d_v100"], None)).settings, steps=3)
