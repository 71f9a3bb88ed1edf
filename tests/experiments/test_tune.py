import json
import os

import pytest
from fixtures import ON_A_BUSY_DISK
from support import TINY, overrides

MIB = 2**20


@pytest.fixture
def tune(runner, disk):
    def run(*flags, keys=None, ceiling_mib=1000, **options):
        keys = TINY | {"run.scale": 0.1, "checkpoint.checkpoint_folder": runner.data} | (keys or {})
        device = {"DLIO_DEVICE": json.dumps([str(disk / "queue"), ceiling_mib * MIB])}
        options = {"clock": "real"} | options
        return runner.dlio("tune", "workload=llama3_8b", *overrides(keys), "--json", *flags, env=device, **options)

    return run


@pytest.mark.slow
def test_it_finds_the_best_setting_and_drops_the_losers_early(runner, tune, dlio):
    grid = ["--over", "streaming.threads=1,4,8", "--over", "workload.streaming.chunk_size=32KiB,128KiB"]
    done = tune(
        *grid, *ON_A_BUSY_DISK, keys={"streaming.threads": 1, "streaming.chunk_size": "128KiB"}, clock="simulated"
    )
    assert done.json["best"] == ["workload.streaming.threads=4", "workload.streaming.chunk_size=128KiB"]
    assert (done.status, done.json["confirmation"], done.json["saturates_at_ranks"]) == (0, "improved", None)
    assert sorted(point["runs"] for point in done.json["points"])[:4] == [1, 1, 1, 1]
    assert dlio("report", done.results).status == 0
    assert "with streaming.threads=4, streaming.chunk_size=128KiB" in (runner.folder / "report.html").read_text()


@pytest.mark.slow
def test_it_names_the_saturation_point_with_the_same_bytes_for_each_rank(runner, tune, dlio):
    keys = {"streaming.threads": 1, "streaming.chunk_size": "256KiB", "run.scale": 0.3}
    done = tune("--over", "streaming.threads=1", "--budget", "10s", keys=keys, ceiling_mib=5, ranks=5)
    assert [point["ranks"] for point in done.json["scaling"]] == [1, 2, 4, 5] and done.json["best"] == []
    rates = {point["ranks"]: point["gib_per_second"] for point in done.json["scaling"]}
    assert (best := max(rates.values())) <= 5 / 1024
    assert done.json["saturates_at_ranks"] == min(ranks for ranks, rate in rates.items() if rate >= 0.9 * best) < 5
    summaries = [json.loads(path.read_text()) for path in done.results.glob("scaling/*/summary.json")]
    assert len({each["checkpointing"]["size_bytes"] / each["num_accelerators"] for each in summaries}) == 1
    assert dlio("report", done.results).status == 0 and "ideal" in (runner.folder / "report.html").read_text()


@pytest.mark.slow
def test_it_never_picks_a_refuted_figure(runner, tune, tmpfs):
    keys = {"run.scale": 0.001}
    done = tune("--over", f"checkpoint.checkpoint_folder={tmpfs},{runner.data}", "--budget", "3s", keys=keys)
    assert not any(str(tmpfs) in override for override in done.json["best"])
    done = tune(
        "--over", "streaming.threads=1,2", "--budget", "1s", keys=keys | {"checkpoint.checkpoint_folder": tmpfs}
    )
    assert (done.status, done.json["best"]) == (3, [])


@pytest.mark.slow
def test_a_failure_among_fewer_ranks_ends_them_all(runner, tune):
    fault = {"call": "fsync", "path": "states", "rank": 0, "after": 8, "errno": "EIO"}
    tune("--over", "streaming.threads=1", "--budget", "0.1s", keys={"run.scale": 0.001}, ranks=3, faults=[fault]).error(
        1, "Input/output"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "keys"),
    [
        ("workload=acceptance workload.run.scale=0.002", "streaming.threads bandwidth.direct"),
        ("workload=small_files workload.run.scale=0.002", ""),
        (
            "workload=unet3d_b200 workload.workflow.generate_data=true workload.dataset.num_files_train=28 "
            "workload.dataset.record_length_bytes=9999 workload.dataset.record_length_bytes_stdev=0 "
            "workload.train.computation_time=0.001",
            "reader.read_threads reader.transfer_size reader.odirect",
        ),
    ],
    ids=["suite", "metadata", "training"],
)
def test_each_workload_has_its_own_keys(runner, disk, words, keys):
    found = runner.dlio("tune", *words.split(), "--budget", "3s", "--json", ranks=2).json
    assert [each.partition("=")[0] for each in found["points"][0]["overrides"]] == [
        f"workload.{key}" for key in keys.split()
    ]
    assert [point["ranks"] for point in found["scaling"]] == [1, 2]


needs_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one CPU is all that there is")
ON_ONE_CORE = ["taskset", "-c", min(os.sched_getaffinity(0))]


@needs_cores
def test_thread_counts_are_refused_on_one_core(runner, tune):
    tune("--over", "streaming.threads=1,4", launcher=ON_ONE_CORE).error(2, "bound to one core", "--bind-to none")
    assert not runner.data.exists()


@needs_cores
@pytest.mark.slow
def test_its_own_grid_leaves_threads_out_on_one_core(tune):
    found = tune("--budget", "0.1s", keys={"run.scale": 0.001}, launcher=ON_ONE_CORE).json
    assert [warning["code"] for warning in found["warnings"]] == ["bound_to_core"]
    keys = {override.partition("=")[0] for point in found["points"] for override in point["overrides"]}
    assert "workload.streaming.chunk_size" in keys and "workload.streaming.threads" not in keys


@pytest.mark.slow
def test_a_waived_figure_can_win(tune, tmpfs):
    keys = {"run.scale": 0.001, "checkpoint.checkpoint_folder": tmpfs}
    done = tune("--over", "streaming.chunk_size=64KiB", "--budget", "0.1s", "--allow", "in_memory", keys=keys)
    assert (done.status, done.json["waived"]) == (0, ["in_memory"])


def test_a_bad_value_is_refused_before_any_run(runner, tune):
    tune("--over", "streaming.threads=1,many").error(2, "streaming.threads")
    assert not runner.data.exists()


@pytest.mark.slow
def test_a_sweep_ends_with_its_table_and_can_skip_what_is_done(runner, disk):
    def sweep(values, *flags):
        extra = ["--multirun", f"workload.streaming.threads={values}", *flags]
        return runner.checkpoints(1, 0, {"run.scale": 0.01}, extra, results=disk / "sweep")

    assert "Best for checkpoint.write: streaming.threads=" in sweep("1,2").out
    done = sweep("1,3,4", "--skip-done")
    assert "1 of 3 runs are already done" in done.err and not list(disk.glob("sweep/0/*.earlier*"))
    assert [line.split()[0] for line in done.out.splitlines()[-6:-2]] == ["streaming.threads", "1", "3", "4"]
