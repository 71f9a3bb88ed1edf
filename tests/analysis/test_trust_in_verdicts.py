"""What `accept`, `score`, `compare` and `report` make of a figure's trust."""

import json

import pytest
from fixtures import IOR_TEXT, dlio_run, our_run

PROVED = {"level": "proved", "reasons": []}
UNPROVED = {"level": "unproved", "reasons": ["unverified"]}
REFUTED = {"level": "refuted", "reasons": ["hidden_cache"]}
RATES = [10.0, 10.1, 9.9]


def run_with(folder, write, read, **changes):
    summary = json.loads((our_run(folder, RATES, RATES, **changes) / "summary.json").read_text())
    summary["trust"], section = read, summary["checkpointing"]
    section["save"]["trust"], section["load"]["trust"] = write, read
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder


@pytest.mark.parametrize(
    ("read", "spec", "flags", "status"),
    [
        (REFUTED, "read: 1 GB/s", [], 3),
        (REFUTED, "read: 1 GB/s", ["--allow", "cached_reads"], 3),
        (REFUTED, "read: 1 GB/s", ["--allow", "hidden_cache"], 0),
        (REFUTED, "read: 1 GB/s\nwrite: 1 TB/s", [], 1),
        (REFUTED, "write: 1 GB/s", ["--strict"], 0),
        (UNPROVED, "read: 1 GB/s", [], 0),
        (UNPROVED, "read: 1 GB/s", ["--strict"], 3),
        (PROVED, "read: 1 GB/s", ["--strict"], 0),
        (PROVED, "read: 1 GB/s", ["--allow", "hiden_cache"], 2),
    ],
)
def test_accept(dlio, tmp_path, read, spec, flags, status):
    (tmp_path / "spec.yaml").write_text(spec)
    assert dlio("accept", run_with(tmp_path / "run", PROVED, read), "--spec", "spec.yaml", *flags).status == status


def test_trust_is_shown_everywhere(dlio, tmp_path):
    base, new = run_with(tmp_path / "base", PROVED, PROVED), run_with(tmp_path / "new", PROVED, REFUTED, at=200)
    assert "refuted" in dlio("score", new).out and dlio("score", new, "--json").json[0]["trust"] == REFUTED
    assert "proved to refuted" in dlio("compare", base, new).out
    assert dlio("report", new).status == 0
    page = (tmp_path / "report.html").read_text().partition("<body")[2]
    assert page.index("hidden_cache") < page.index("<svg")


@pytest.mark.parametrize(
    ("code", "write", "read"),
    [("fsync_off", "refuted", "unproved"), ("discard", "refuted", "refuted"), ("small_data", "unproved", "unproved")],
)
def test_older_results_are_judged_by_their_warnings(dlio, tmp_path, code, write, read):
    run = our_run(tmp_path / "run", RATES, RATES, warnings=[{"code": code, "message": "As found."}])
    (row,) = dlio("score", run, "--json").json
    assert (row["write"]["trust"]["level"], row["read"]["trust"]["level"]) == (write, read)


@pytest.mark.parametrize(("command", "status"), [("ior -w -r -F -e", 0), ("ior -w -r -F", 3)])
def test_iors_writes_need_fsync(dlio, tmp_path, command, status):
    (tmp_path / "ior.out").write_text(IOR_TEXT.replace("ior -w -r -F -e", command))
    (tmp_path / "spec.yaml").write_text("write: 1 GB/s")
    assert dlio("accept", "ior.out", "--spec", "spec.yaml").status == status


def test_an_imported_run_is_warned_of_a_step_in_its_rate(dlio, tmp_path):
    run = dlio_run(tmp_path / "run", ["save", "load"], ranks_kept=2)
    stats = json.loads((run / "1_per_epoch_stats.json").read_text())
    for number in range(6, 11):
        stats["1"][f"save_ckpt{number}"]["duration"] = 100.0
    (run / "1_per_epoch_stats.json").write_text(json.dumps(stats))
    assert "rate_step" in dlio("score", run, "--json").json[0]["warnings"]


def test_a_toy_model_stays_out_of_mlperfs_columns(runner, dlio):
    done = runner.checkpoints(settings={"checkpoint.fsync": False})
    (row,) = dlio("score", done.results, "--json").json
    assert {"4.3.2", "4.3.3"} <= {rule["id"] for rule in row["rules"] if not rule["ok"]}
    headings, cells = (line.split(",") for line in dlio("score", done.results, "--csv").out.splitlines())
    assert not any(cell for heading, cell in zip(headings, cells, strict=False) if heading.startswith("8B"))
    assert row["write"]["rate_mean_gib_per_second"] > 0
