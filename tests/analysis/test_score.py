import csv
import io
import json
import re
import shutil
import sys

import pytest
from fixtures import dlio_run, our_run
from support import PUBLISHED, SAMPLES

from dlio_benchmark.analysis.discover import discover
from dlio_benchmark.analysis.score import score

TEN = [2.0] * 10


@pytest.mark.slow
def test_real_runs_are_paired_without_mpi(runner):
    write, read = runner.checkpoints(2, 0, ranks=2).summary, runner.checkpoints(0, 2, ranks=2).summary
    done = runner.dlio("score", runner.folder, "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    (row,) = done.json
    assert row["write"]["rate_mean_gib_per_second"] == write["metric"]["save_checkpoint_io_mean_GB_per_second"]
    assert row["read"]["aggregate_gib_per_second"] == read["metric"]["load_checkpoint_io_aggregate_GB_per_second"]
    assert (row["model"], row["write"]["timing"], row["rules"][0]["ok"]) == ("llama3-8b", "slowest_rank", False)
    assert "mpi4py" not in done.err and "numpy" not in done.err


def test_csv_has_mlpstorages_columns_with_the_aggregate_beside_them(dlio, tmp_path):
    our_run(
        tmp_path / "=cmd()/checkpointing/llama3-8b/1",
        [1.0, 9.0],
        [4.0, 4.0],
        section={"size_bytes": 112_424_148_992, "rules": []},
    )
    (row,) = csv.DictReader(io.StringIO(dlio("score", ".", "--csv").out))
    assert (row["8B - Write B/W (GiB/s)"], row["8B - Read B/W (GiB/s)"], row["1T - Read B/W (GiB/s)"]) == (
        "5.0",
        "4.0",
        "",
    )
    assert (float(row["Write Aggregate (GiB/s)"]), row["System"]) == (pytest.approx(1.8), "'=cmd()")
    assert "177.8%" in dlio("score", ".").out


def test_dlios_figure_is_called_rank_0s_unless_every_rank_can_be_counted(dlio, tmp_path):
    dlio_run(tmp_path / "a/write", ["save"])
    dlio_run(tmp_path / "a/read", ["load"], at=260)
    dlio_run(tmp_path / "b/both", ["save", "load"], ranks_kept=2)
    partial, whole = dlio("score", ".", "--json").json
    for phase in ("write", "read"):
        assert (partial[phase]["timing"], partial[phase]["rate_mean_gib_per_second"]) == ("rank0", 10)
        assert partial[phase]["all_rank_estimate_gib_per_second"] == 5
        assert (whole[phase]["timing"], whole[phase]["rate_mean_gib_per_second"]) == ("slowest_rank", 5)
    assert partial["gap_seconds"] == 10
    assert {rule["id"] for rule in partial["rules"] + whole["rules"] if not rule["ok"]} == {
        "4.3.3"
    }  # 100 GiB is no 70B
    assert "rank 0 only; all ranks: 5 (estimate)" in dlio("score", ".").out
    assert discover([tmp_path / "b"]).runs[0].environment["host_memory_gib"] == 256


def test_pairs_go_by_time_and_never_across_systems_folders_or_modes(dlio, tmp_path):
    for name, phase, at in (("w0", "save", 0), ("w1", "save", 1000), ("r1", "load", 1300), ("r2", "load", 2000)):
        dlio_run(tmp_path / "a" / name, [phase], at)
    dlio_run(tmp_path / "a/elsewhere", ["load"], 1260, checkpoint_folder="/other")
    dlio_run(tmp_path / "b/r", ["load"], 1255)
    our_run(tmp_path / "c/w", write=TEN, section={"mode": "subset"})
    our_run(tmp_path / "c/r", read=TEN, at=110, section={"mode": "scaled"})
    done = dlio("score", ".", "--json")
    assert [row["runs"] for row in done.json] == [["a/w1", "a/r1"]]
    assert sorted(re.findall(r"skipped (\S+): .*unpaired", done.err)) == [
        "a/elsewhere",
        "a/r2",
        "a/w0",
        "b/r",
        "c/r",
        "c/w",
    ]
    assert [rule["message"] for rule in done.json[0]["rules"] if not rule["ok"]] == [
        "At most 30 s may pass between the two runs; found 50.0 s.",
        "This checkpoint of 70B should be 911.2 GiB; this one is 100 GiB.",
    ]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:100],
        lambda text: "",
        lambda text: "[]",
        lambda text: "[" * 200_000,
        lambda text: " " * 65 * 2**20,
        lambda text: text.replace('"durations_seconds": [5.0', '"durations_seconds": [0'),
        lambda text: text.replace('"durations_seconds": [5.0', '"durations_seconds": [1e999'),
        lambda text: text.replace('"rate_mean_gib_per_second": 2.0', '"rate_mean_gib_per_second": "fast"'),
        lambda text: text.replace('"schema_version": 1', '"schema_version": 99'),
    ],
)
def test_a_damaged_summary_is_named_and_the_rest_is_scored(dlio, tmp_path, damage):
    our_run(tmp_path / "good", TEN, TEN)
    path = our_run(tmp_path / "bad", TEN, TEN) / "summary.json"
    path.write_text(damage(path.read_text()))
    done = dlio("score", ".", "--json")
    assert (done.status, [row["runs"] for row in done.json]) == (0, [["good"]]) and "bad/summary.json" in done.err
    path.unlink()


def test_failed_and_cut_off_runs_are_named(dlio, tmp_path):
    (dlio_run(tmp_path / "cut", ["save"]) / "summary.json").rename(tmp_path / "cut/dlio.log")
    (tmp_path / "failed").mkdir()
    (tmp_path / "failed/failure.json").write_text(json.dumps({"error": {"message": "disk full"}}))
    (tmp_path / "loop").symlink_to(tmp_path)
    done = dlio("score", ".")
    assert (
        done.status == 1 and "cut: the run was cut off" in done.err and "failed: the run failed: disk full" in done.err
    )
    dlio("score", "nowhere").error(2, "nowhere")


@pytest.mark.slow
def test_the_work_grows_in_line_with_the_number_of_runs(tmp_path):
    def calls_to_score(count):
        for index in range(count // 2):
            our_run(tmp_path / f"{count}/w{index}", write=TEN, at=300 * index, seed=str(index))
            our_run(tmp_path / f"{count}/r{index}", read=TEN, at=300 * index + 110, seed=str(index))
        calls = 0

        def count_call(*_):
            nonlocal calls
            calls += 1

        sys.setprofile(count_call)
        rows, skipped = score(discover([tmp_path / str(count)]).runs)
        sys.setprofile(None)
        assert (len(rows), skipped) == (count // 2, [])
        shutil.rmtree(tmp_path / str(count))
        return calls

    assert calls_to_score(1000) < 10.5 * calls_to_score(100)


def test_a_version_1_result_still_opens(dlio):
    (row,) = dlio("score", SAMPLES / "result-v1", "--json").json
    metric = json.loads((SAMPLES / "result-v1/summary.json").read_text())["metric"]
    assert row["read"]["rate_mean_gib_per_second"] == metric["load_checkpoint_io_mean_GB_per_second"]


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="no published results lie beside this checkout")
def test_published_runs_score_as_their_sources_say(dlio):
    rows = {row["system"]: row for row in dlio("score", PUBLISHED, "--json").json if row["write"]}
    lines = [
        line.split("|")[1:-1] for line in (PUBLISHED / "SOURCES.md").read_text().splitlines() if "| llama3-" in line
    ]
    assert len(lines) == 2 * len(rows) > 0
    for run, model, ranks, hosts, mode, _, phase, *figures in ([cell.strip() for cell in line] for line in lines):
        row = rows[run.split("/")[0]]
        assert (row["model"], row["ranks"], row["hosts"], row["mode"]) == (model, int(ranks), int(hosts), mode)
        keys = (
            "rate_mean_gib_per_second",
            "aggregate_gib_per_second",
            "gap_percent",
            "all_rank_estimate_gib_per_second",
        )
        assert [f"{row[phase][key]:.2f}" for key in keys] == figures[:4]
