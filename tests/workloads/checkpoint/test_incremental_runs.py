"""Incremental checkpoints under MPI, and what the other commands make of them."""

import csv
import io
import json
import shutil

import pytest
from browser import seen_in_browser
from fixtures import ON_A_BUSY_DISK
from support import SAMPLES, files_in, flip_bit, overrides, overwrite

GIB = 2**30


def incremental(method="tree", **keys):
    return {f"incremental.{key}": value for key, value in {"method": method, **keys}.items()}


def steps_in(folder):
    return sorted(int(path.name.rpartition("step")[2]) for path in folder.glob("global_*"))


@pytest.mark.parametrize(("method", "pattern"), [("basic", "moved"), ("list", "scattered"), ("tree", "moved")])
@pytest.mark.slow
def test_the_figures_are_of_what_is_really_stored(runner, method, pattern):
    done = runner.checkpoints(4, 4, incremental(method, pattern=pattern, change_fraction=0.25, full_every=3), ranks=2)
    section, metric = done.summary["checkpointing"], done.summary["metric"]
    saves, loads, size_bytes = section["save"]["checkpoints"], section["load"]["checkpoints"], section["size_bytes"]
    for save in saves:
        assert save["stored_bytes"] + save["metadata_bytes"] == sum(files_in(runner.data / save["name"]).values())
        assert save["bytes"] == save["stored_bytes"] + save["metadata_bytes"] and save["logical_bytes"] == size_bytes
        assert 0 < save["hash_seconds"] < save["duration_seconds"] == save["blocked_seconds"]
    share = 0 if method == "tree" else 0.25
    assert [save["stored_bytes"] / size_bytes for save in saves] == pytest.approx([1, share, share, 1], abs=0.01)
    assert section["totals"]["dedup_ratio"] == pytest.approx(4 / (2 + 2 * share), rel=0.02)
    rates = [save["bytes"] / GIB / save["duration_seconds"] for save in saves]
    assert metric["save_checkpoint_io_mean_GB_per_second"] == pytest.approx(sum(rates) / 4)
    assert metric["checkpoint_size_GB"] * GIB == pytest.approx(sum(files_in(runner.data).values()) / 4)
    assert [(load["name"][-1], load["chain_length"]) for load in loads] == [("4", 1), ("3", 3), ("2", 2), ("1", 1)]
    assert section["load"]["verified"] and "incremental" in done.warnings and "rate_step" not in done.warnings
    assert not next(rule["ok"] for rule in section["rules"] if rule["id"] == "4.6.3")


@pytest.mark.slow
def test_retention_keeps_what_a_kept_version_needs(runner, dlio):
    settings = incremental(full_every=3) | {"run.keep_checkpoints": 2}
    for writes, kept in ((4, [1, 2, 3, 4]), (6, [4, 5, 6])):
        loads = runner.checkpoints(writes, 3, settings).summary["checkpointing"]["load"]["checkpoints"]
        assert steps_in(runner.data) == kept and dlio("verify", runner.data).status == 0
        assert [int(load["name"][-1]) for load in loads] == [writes, writes - 1, writes]


@pytest.mark.slow
def test_a_later_job_restarts_and_damage_is_named(runner, dlio):
    assert runner.checkpoints(3, 0, incremental(chunk_size="4KiB", pattern="frozen_prefix"), ranks=2).status == 0
    section = runner.checkpoints(0, 1, incremental(), ranks=2).summary["checkpointing"]
    assert (section["incremental"]["pattern"], section["load"]["checkpoints"][0]["chain_length"]) == (
        "frozen_prefix",
        3,
    )
    runner.checkpoints(0, 1, ranks=2).error(2, "incremental.method=tree")
    assert dlio("verify", runner.data / "global_epoch1_step3").status == 0

    first, second = (runner.data / f"global_epoch1_step{step}/rank_1.delta" for step in (1, 2))
    flip_bit(first, 5000)
    assert [found["verdict"] for found in dlio("verify", runner.data, "--json").json] == ["corrupt"] * 3
    overwrite(first, 4096, bytes(4096))
    runner.checkpoints(0, 1, incremental(), ranks=2).error(1, first, "offset 4096", "rank 1")
    second.unlink()
    runner.checkpoints(0, 1, incremental(), ranks=2).error(1, second, "missing")
    (newest := runner.data / "global_epoch1_step3/.manifest.json").unlink()
    runner.checkpoints(0, 1, incremental(), ranks=2).error(1, newest, "missing")


@pytest.mark.slow
def test_a_job_killed_in_a_save_restarts_from_the_last_whole_version(runner):
    settings = incremental(full_every=2) | {"run.keep_checkpoints": 1}
    faults = [{"call": "pwrite", "rank": 1, "path": "step3/", "after": 2, "signal": "SIGKILL"}]
    assert runner.checkpoints(4, 0, settings, ranks=2, faults=faults).status != 0
    done = runner.checkpoints(0, 1, settings, ranks=2)
    assert done.summary["checkpointing"]["load"]["checkpoints"][0]["name"] == "global_epoch1_step2"
    assert "step3 is not whole" in done.warnings["restart_skipped"]


@pytest.mark.slow
def test_a_rerun_replaces_either_kind_with_what_builds_on_it(runner):
    assert runner.checkpoints(2, 0).status == 0
    (mine := runner.data / "global_epoch1_step1/rank_7.delta").write_text("mine")
    assert runner.checkpoints(3, 0, incremental()).status == 0
    assert not list(runner.data.rglob("*.pt"))
    loads = runner.checkpoints(2, 3, incremental() | {"run.keep_checkpoints": 5}).summary["checkpointing"]["load"]
    assert [load["name"][-1] for load in loads["checkpoints"]] == ["2", "1", "2"]
    assert steps_in(runner.data) == [1, 2]  # the third built on two that are gone
    runner.checkpoints(0, 3, incremental()).error(2, "holds 2 checkpoints")
    assert runner.checkpoints(3, 0).status == 0
    assert list(runner.data.rglob("*.delta")) == [mine]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (incremental("trie"), "basic, list, tree"),
        (incremental(change_fraction=10), "at most 1"),
        (incremental(chunk_size=1001), "multiple of 8"),
        (incremental(chunk_size=32) | {"model.transformer.hidden_size": 65536}, "Raise incremental.chunk_size to"),
        (incremental() | {"storage.storage_type": "discard"}, "nothing to restart from"),
    ],
)
def test_refusals(runner, settings, words):
    runner.checkpoints(settings=settings).error(2, words)
    assert not runner.data.exists()


def test_plan_sizes_chains_scratch_and_digests(dlio):
    settings = incremental(change_fraction=0.05) | {"tiering.scratch_folder": "/scratch"}
    told = dlio("plan", "workload=llama3_8b", *overrides(settings), "--hosts", 2, "--json").json
    assert told["space_needed_bytes"] == pytest.approx(1.45 * told["size_bytes"], rel=1e-3)
    assert told["per_host"]["scratch_bytes"] == told["space_needed_bytes"] / 2 and told["files"] == 8
    assert told["per_rank"]["digest_bytes"] == pytest.approx(296 * told["size_bytes"] / 8 / 65536, rel=1e-3)
    tiers = {"tiering.scratch_folder": "/scratch", "tiering.scratch_versions": 4, "run.keep_checkpoints": 1}
    told = dlio("plan", "workload=llama3_8b", *overrides(tiers), "--json").json
    assert (told["space_needed_bytes"], told["per_host"]["scratch_bytes"]) == (
        2 * told["size_bytes"],
        4 * told["size_bytes"],
    )
    tiny_chunks = overrides(incremental(chunk_size=64))
    dlio("plan", "workload=llama3_8b", *tiny_chunks, "--host-memory", "64GiB").error(2, "bytes a chunk")


@pytest.mark.slow
def test_ranks_with_no_state_and_checkpoints_during_training(runner, tmpfs):
    settings = incremental() | {"workflow.checkpoint": True, "checkpoint.checkpoint_folder": runner.folder / "saved"}
    settings |= {"model.model_size_bytes": "1MiB", "train.epochs": 3, "checkpoint.checkpoint_after_epoch": 1}
    summary = runner.training(settings | {"tiering.scratch_folder": tmpfs}, generate=True, ranks=2).summary
    saves = summary["checkpointing"]["save"]["checkpoints"]
    assert [save["stored_bytes"] for save in saves] == [2**20, 2**17, 2**17]
    assert len(files_in(runner.folder / "saved")) == 3 and runner.dlio("verify", runner.folder / "saved").status == 0


def test_a_stored_chain_still_opens(dlio, tmp_path):
    shutil.copytree(SAMPLES / "incremental-v1", tmp_path / "chain")
    assert [found["verdict"] for found in dlio("verify", "chain", "--json").json] == ["ok"] * 3
    path = tmp_path / "chain/global_epoch1_step3/.manifest.json"
    document = json.loads(path.read_text())
    document["incremental"]["earlier"][0] = "../elsewhere"
    path.write_text(json.dumps(document))
    assert "the manifest is damaged" in dlio("verify", "chain").out


@pytest.mark.slow
def test_score_accept_compare_and_report(runner, dlio, tmpfs):
    runs = runner.folder / "runs"
    tried = {"full": {}, "tree": incremental(), "tiered": {"tiering.scratch_folder": tmpfs}}
    summaries = {name: runner.checkpoints(3, 1, keys, results=runs / name).summary for name, keys in tried.items()}

    for name, summary in summaries.items():  # as if at the model's real size
        section = summary["checkpointing"] | {"size_bytes": 112_424_148_992, "rules": []}
        (copy := runner.folder / "real" / name).mkdir(parents=True)
        (copy / "summary.json").write_text(json.dumps(summary | {"checkpointing": section}))
    rows = {row["Mode"]: row for row in csv.DictReader(io.StringIO(dlio("score", "real", "--csv").out))}
    assert {mode: bool(row["8B - Write B/W (GiB/s)"] + row["8B - Read B/W (GiB/s)"]) for mode, row in rows.items()} == {
        "full": True, "incremental tree": False, "tiered async": False,
    }  # fmt: skip
    (runner.folder / "spec.yaml").write_text("- read at least 1 KiB/s\n")
    verdicts = [dlio("accept", runs / name, "--spec", "spec.yaml", *ON_A_BUSY_DISK) for name in tried]
    assert [verdict.status == 0 for verdict in verdicts] == [True, False, False]
    assert "Left out: 2 runs" in dlio("accept", runs, "--spec", "spec.yaml").out
    dlio("compare", runs / "full", runs / "tree").error(2, "strategy is full against incremental tree")
    assert "checkpoint.effective" in dlio("compare", runs / "tree", runs / "tree").out

    # Scan 1 s and 4 s more for everything, against a full save of 3 s: they meet at a half.
    summaries["full"]["checkpointing"]["save"]["durations_seconds"] = [3, 3, 3]
    for save in summaries["tree"]["checkpointing"]["save"]["checkpoints"]:
        save |= {"hash_seconds": 1, "write_seconds": 4 * save["stored_bytes"] / save["logical_bytes"]}
    for name in ("full", "tree"):
        (runs / name / "summary.json").write_text(json.dumps(summaries[name]))
    assert dlio("report", runs / "tree").status == 0
    assert "stops paying when 75% of the chunks have new content" in (runner.folder / "report.html").read_text()
    for name in ("unsynced", "damaged"):  # later runs, which must not count
        other = json.loads(json.dumps(summaries["full" if name == "unsynced" else "tree"])) | {
            "started_utc": "2100-01-01"
        }
        other["checkpointing"]["save"]["durations_seconds"] = [0.1] * 3
        other["settings"]["checkpoint.fsync"] = name != "unsynced"
        other["checkpointing"].get("totals", {}).pop("stored_bytes", None)
        (runs / name).mkdir()
        (runs / name / "summary.json").write_text(json.dumps(other))
    assert dlio("report", runs).status == 0
    seen = seen_in_browser(runner.folder / "report.html")
    assert "stops paying when 50% of the chunks have new content. A full save takes 3 s (measured)" in seen["text"]
    assert {"Time for one checkpoint", "Where increments stop paying"} <= {title for title, _ in seen["charts"]}
    assert "tiered async" in seen["text"] and "damaged/summary.json" in seen["text"] and not seen["overflow"]
