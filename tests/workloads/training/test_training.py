import os
import re
import shutil
from collections import Counter

import mounts
import pytest
from fixtures import ON_A_BUSY_DISK
from support import PUBLISHED, files_in, overrides, strict_json, tracing, wait_until

from dlio_benchmark.cli.compose import workload_files
from dlio_benchmark.errors import InputError
from dlio_benchmark.waiting_cost import IntervalModel, StallModel

SHIPPED = [name for name in workload_files() if re.search(r"_(a100|h100|b200|mi355)$", name)]
CUT_DOWN = {
    "unet3d": {
        "dataset.num_files_train": 44,
        "dataset.record_length_bytes": 90000,
        "dataset.record_length_bytes_stdev": 30000,
    },
    "retinanet": {"dataset.num_files_train": 110, "dataset.record_length_bytes": 9000},
    "resnet50": {"dataset.num_files_train": 4, "dataset.record_length_bytes": 400},
    "cosmoflow": {"dataset.num_files_train": 7},
    "dlrm": {"dataset.num_files_train": 4, "dataset.num_samples_per_file": 15000},
    "flux": {"dataset.num_files_train": 4, "dataset.num_samples_per_file": 3, "reader.batch_size": 2},
}


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.slow
def test_each_shipped_workload_runs_cut_down_on_three_ranks(runner, name):
    settings = CUT_DOWN[name.split("_")[0]] | {
        "workflow.generate_data": True,
        "train.epochs": 1,
        "train.computation_time": 0.002,
    }
    summary = runner.benchmark(f"workload={name}", *overrides(settings), ranks=3).summary
    found, batch = summary["training"]["train"], summary["settings"]["reader.batch_size"]
    assert (
        3 * batch * found["steps"] + found["dropped_samples"]
        == summary["num_files_train"] * summary["num_samples_per_file"]
    )
    assert found["dropped_samples"] < 3 * batch and 0 < summary["metric"]["train_au_mean_percentage"] <= 100
    assert summary["training"]["verified"] and "stands in for PyTorch" in summary["training"]["loader"]


def read_order(runner, settings, ranks=0):
    for old in runner.folder.glob("trace.*"):
        old.unlink()
    launcher, trace = tracing(runner, "preadv,preadv2")
    done = runner.training(
        {"dataset.format": "npy", "reader.read_threads": 0} | settings, ranks=ranks, launcher=launcher
    )
    return done, [int(number) for number in re.findall(r"img_(\d+)_of", trace())]


@pytest.mark.slow
def test_each_sample_is_read_once_an_epoch_in_a_seeded_order(runner, disk):
    assert runner.training({"dataset.format": "npy", "dataset.num_files_train": 14}, generate=True).status == 0
    settings = {"dataset.num_files_train": 14, "reader.file_shuffle": "seed"}
    done, order = read_order(runner, settings | {"train.epochs": 2}, ranks=3)
    found = done.summary["training"]["train"]
    assert (len(order), max(Counter(order).values()), found["steps"], found["dropped_samples"]) == (24, 2, 2, 2)
    assert [epoch["bytes"] for epoch in found["epochs"]] == [12 * 90_128] * 2
    assert [epoch["cached_fraction"] for epoch in found["epochs"]] == [0, 0] and "few_steps" in done.warnings
    first, again, other = (read_order(runner, settings | {"train.seed": seed})[1] for seed in (1, 1, 2))
    assert first == again != other and sorted(first) == list(range(14)) != first


def test_a_cached_epoch_is_flagged(runner, tmpfs):
    assert "epoch 1" in runner.training({"dataset.data_folder": tmpfs}, generate=True).warnings["cached_reads"]


def test_prefetch_is_bounded(runner):
    """On the simulated clock, the readers go as far as they may while the first step computes."""
    settings = {"dataset.format": "npy", "dataset.num_files_train": 40, "dataset.record_length_bytes": 100}
    settings |= {"reader.read_threads": 2, "reader.prefetch_size": 3, "train.computation_time": 0.04}
    done = runner.training(settings, generate=True, clock="simulated")
    (epoch,) = done.summary["training"]["train"]["epochs"]
    read_in_first_step = 40 - round(38 * epoch["counted_io_fraction"])
    assert read_in_first_step in (2 + 3 * 2, 2 + 3 * 2 + 1)  # the other thread may finish the sample in its hands


def test_a_signal_ends_a_long_step(runner):
    faults = [{"call": "preadv", "path": "img_", "after": 2, "touch": str(reading := runner.folder / "reading")}]
    job = runner.start_training({"train.computation_time": 600}, generate=True, faults=faults)
    wait_until(reading.exists)
    job.process.terminate()
    job.finish(30).error(1, "SIGTERM", "epoch 1")


@pytest.fixture(params=["local", pytest.param("shared", marks=pytest.mark.slow)])
def data_folder(request, runner):
    if request.param == "local":
        yield runner.data
    else:
        with mounts.two_hosts(runner.folder) as hosts:
            yield hosts.clients[0]


def names_used_by_rank_1(runner, settings):
    """The path in each of its system calls that takes one."""
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    script = '[ $OMPI_COMM_WORLD_RANK = 1 ] && exec strace -f --seccomp-bpf -o trace -e trace=%file "$@"; exec "$@"'
    launcher = ["mpirun", "-n", 2, "--bind-to", "none", "sh", "-c", script, "sh"]
    done = runner.training(settings, launcher=launcher)
    assert done.status == 0, done.err
    return re.findall(r'"([^"]+)"[^"\n]*$', (runner.folder / "trace").read_text(), re.MULTILINE)


def test_a_rank_that_leads_nothing_touches_only_its_own_files_and_seldom(runner, disk, data_folder):
    settings = {"dataset.data_folder": data_folder, "dataset.num_files_train": 40, "dataset.num_subfolders_train": 20}
    settings |= {"dataset.record_length_bytes": 100, "storage.storage_type": "direct_fs", "reader.file_shuffle": "off"}
    generating = {"workflow.generate_data": True, "workflow.train": False}
    for more, own in ((generating, range(1, 40, 2)), ({}, range(20, 40))):
        names = names_used_by_rank_1(runner, settings | more)
        inside = [name for name in names if name.startswith(f"{data_folder}/")]
        files = [re.search(r"img_(\d+)_of", name) for name in inside]
        assert all(files) and {int(file[1]) for file in files} == set(own), inside
        assert sum(name.startswith(str(data_folder)) for name in names) <= 8 * len(own)
        assert not [
            name
            for name in names
            if re.search(r"training/(__pycache__/)?(checkpoints|record)\.|workloads/checkpoint/", name)
        ]


@pytest.mark.parametrize(("threads", "expected"), [(0, 100 / 3), (2, 50), (4, 100)])
@pytest.mark.slow
def test_utilisation_follows_the_model(runner, threads, expected):
    """A batch takes four reads of 20 ms, shared among the threads."""
    settings = {
        "dataset.format": "npy",
        "dataset.num_files_train": 64,
        "dataset.record_length_bytes": 100,
        "reader.batch_size": 4,
    }
    settings |= {"train.computation_time": {0: 0.04, 2: 0.02, 4: 0.04}[threads], "reader.read_threads": threads}
    done = runner.training(settings, generate=True, faults=[{"call": "preadv", "sleep": 0.02}], clock="simulated")
    (epoch,) = done.summary["training"]["train"]["epochs"]
    assert epoch["au_percent"] == pytest.approx(expected, abs=0.1) == epoch["predicted_au_percent"]
    assert done.summary["metric"]["train_au_meet_expectation"] == ("success" if threads == 4 else "fail")
    told = runner.dlio("stall", done.results, "--json").json
    assert (
        told["io_seconds"] == epoch["io_seconds_per_step"]
        and told["measured_stall_fraction"] == 1 - epoch["au_percent"] / 100
    )


@pytest.mark.slow
def test_a_huge_dataset_costs_no_memory(runner):
    def run(files):
        settings = {"dataset.format": "synthetic", "dataset.num_files_train": files, "train.total_training_steps": 4000}
        return runner.training(settings | {"train.computation_time": 0.000375, "reader.file_shuffle": "seed"}).summary[
            "training"
        ]["train"]

    small, huge = run(10**4), run(10**7)
    assert huge["peak_rss_bytes"] < 1.05 * small["peak_rss_bytes"]


@pytest.mark.slow
def test_too_few_steps_never_print_zero(runner):
    runner.training({"reader.batch_size": 13}).error(2, "too few steps", "num_files_train to 13")
    done = runner.training({"reader.batch_size": 12}, generate=True)
    assert "warm-up included" in done.warnings["few_steps"]
    assert all(done.summary["metric"][key] > 0 for key in ("train_au_mean_percentage", "train_io_mean_MB_per_second"))
    idle = runner.training({"train.computation_time": 0})
    assert "no_compute" in idle.warnings and not any("_au_" in key for key in idle.summary["metric"])


@pytest.mark.slow
def test_evaluation_and_checkpoints_and_what_reads_the_result(runner, dlio, tmp_path):
    settings = {
        "workflow.evaluation": True,
        "dataset.num_files_eval": 6,
        "evaluation.eval_time": 0.001,
        "train.epochs": 3,
    }
    settings |= {"evaluation.eval_after_epoch": 2, "workflow.checkpoint": True, "model.model_size": 1_000_000}
    settings |= {"checkpoint.checkpoint_folder": tmp_path / "ckpt", "checkpoint.steps_between_checkpoints": 2}
    done = runner.training(settings, generate=True, ranks=2)
    metric = done.summary["metric"]
    assert files_in(tmp_path / "ckpt") == {
        f"global_epoch{epoch}_step2/model_states-0.pt": 1_000_000 for epoch in (1, 2, 3)
    }
    assert (len(metric["train_au_percentage"]), len(metric["eval_au_percentage"])) == (3, 2)
    assert metric["train_io_mean_MB_per_second"] == pytest.approx(
        metric["train_throughput_mean_samples_per_second"] * 90000 / 2**20
    )
    assert {"block1", "eval", "save_ckpt2"} < strict_json((done.results / "0_per_epoch_stats.json").read_text())[
        "2"
    ].keys()

    assert dlio("score", done.results, "--json").json[0]["au_percent"] == pytest.approx(
        metric["train_au_mean_percentage"]
    )
    assert "samples/s" in dlio("score", done.results).out and dlio("score", done.results, "--csv").status == 0
    assert "training.wall_samples" in dlio("compare", done.results, shutil.copytree(done.results, tmp_path / "b")).out
    (tmp_path / "spec.yaml").write_text("au: 0.1%\nsamples: 1 a second\n")
    assert dlio("accept", done.results, "--spec", "spec.yaml", "--allow", "io_uncounted", *ON_A_BUSY_DISK).status == 0
    assert dlio("report", done.results).status == 0
    assert all(
        words in (tmp_path / "report.html").read_text() for words in ("measured and predicted", "faster compute")
    )
    assert (
        dlio("stall", done.results, "--mtbf", "1d", "--json").json["write_seconds"]
        == metric["save_checkpoint_duration_mean_seconds"]
    )

    by_epoch = {"checkpoint.steps_between_checkpoints": -1, "checkpoint.checkpoint_after_epoch": 3}
    assert runner.training(settings | by_epoch).status == 0 and "global_epoch3_step7" in os.listdir(tmp_path / "ckpt")


@pytest.mark.slow
def test_a_stuck_read_is_named(runner):
    faults = [{"call": "preadv", "rank": 1, "sleep": 600}]
    runner.training({"run.stall_timeout": 3}, generate=True, ranks=2, faults=faults).error(
        1, "rank 1", "stuck", "_of_12.npz"
    )


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="no published results lie beside this checkout")
def test_dlios_training_run_is_scored(dlio):
    (row,) = (row for row in dlio("score", PUBLISHED, "--json").json if row["mode"] == "training")
    assert (round(row["au_percent"], 2), row["rules"][0]["ok"]) == (97.59, True)
    assert dlio("report", row["runs"][0]).status == 0
    against_itself = dlio("compare", *row["runs"] * 2, "--json").json
    assert {metric["change_percent"] for metric in against_itself["metrics"]} == {0}
    assert against_itself["verdict"] == "inconclusive"


# The values are those of mlsysim 0.3.0.
@pytest.mark.parametrize(
    ("compute", "io", "sequential", "overlapped", "plateau", "gains"),
    [
        (0.2, 0.25, (0.45, 0.5555555555555556), (0.25, 0.2), 1.0, (0.625, 1.0, 1.0)),
        (0.012, 0.25, (0.262, 0.9541984732824428), (0.25, 0.952), 1.0, (1.0, 1.0, 1.0)),
        (0.2, 0.05, (0.25, 0.2), (0.2, 0.0), 4.0, (0.5, 2.0, 4.0)),
        (1.0, 1.0, (2.0, 0.5), (1.0, 0.0), 1.0, (0.5, 1.0, 1.0)),
        (1800.0, 90.0, (1890.0, 0.047619047619047616), (1800.0, 0.0), 20.0, (0.5, 2.0, 10.0)),
        (0.2, 0.0, (0.2, 0.0), (0.2, 0.0), None, (0.5, 2.0, 10.0)),
        (0.0, 0.25, (0.25, 1.0), (0.25, 1.0), 1.0, (1.0, 1.0, 1.0)),
    ],
)
def test_the_stall_model(compute, io, sequential, overlapped, plateau, gains):
    model = StallModel(compute, io)
    for mode, expected in ((False, sequential), (True, overlapped)):
        assert (model.step_seconds(mode), model.stall_fraction(mode)) == pytest.approx(expected, rel=1e-9, abs=1e-12)
    assert list(map(model.relative_throughput, (0.5, 2, 10))) == pytest.approx(gains, rel=1e-9)
    assert model.plateau == (plateau and pytest.approx(plateau, rel=1e-9))


@pytest.mark.parametrize(
    ("write", "mtbf", "interval", "lost"),
    [
        (60, 86400, 3219.937887599697, 0.037267799624996496),
        (30, 10800, 804.9844718999243, 0.07453559924999299),
        (2, 3600, 120.0, 0.03333333333333333),
        (300, 1800, 1039.2304845413264, 0.5773502691896257),
        (7200, 3600, 7200.0, 2.0),
    ],
)
def test_the_checkpoint_interval(write, mtbf, interval, lost):
    model = IntervalModel(write, mtbf)
    assert (model.best_interval_seconds, model.lost_fraction(interval)) == pytest.approx((interval, lost), rel=1e-9)
    assert model.holds == (write < 2 * mtbf)


def test_dlio_stall(dlio):
    told = dlio("stall", "--compute", "200ms", "--io", "0.05", "--speedup", "10x", "--json").json
    assert [
        told[key] for key in ("sequential_step_seconds", "overlapped_step_seconds", "plateau", "relative_throughput")
    ] == [0.25, 0.2, 4, 4]
    assert dlio("stall", "--write", "1min", "--mtbf", "24h", "--interval", "10min", "--json").json[
        "lost_fraction"
    ] == pytest.approx(0.10347222222222223)
    assert "no I/O" in dlio("stall", "--compute", "1", "--io", "0").out
    for arguments in (
        "--compute 0 --io 0",
        "--compute 1 --io=-1",
        "--compute 1 --io 1 --speedup 0",
        "--write 0 --mtbf 1h",
        "--io 1",
    ):
        dlio("stall", *arguments.split()).error(2)
    with pytest.raises(InputError):
        StallModel(1, -0.05)
