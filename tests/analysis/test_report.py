import json
import re

import pytest
from browser import chromium, seen_in_browser
from fixtures import dlio_run, our_run

HOSTILE = "<img src=x onerror=alert(1)></svg>$\\bad$"
STEADY = [10.0, 10.1, 9.9, 10.05]


@pytest.mark.slow
def test_a_large_run_in_the_browser(dlio, tmp_path):
    warnings = [{"code": "slow_host", "message": f"Host {HOSTILE} was slow."}]
    run = our_run(
        tmp_path / "run", STEADY, STEADY, num_accelerators=1024, num_hosts=128, command=HOSTILE, warnings=warnings
    )
    summary = json.loads((run / "summary.json").read_text())
    summary["checkpointing"]["model"] = HOSTILE
    summary["checkpointing"]["save"]["hosts"] = [
        summary["checkpointing"]["save"]["hosts"][0] | {"host": f"{HOSTILE}{n}", "gib_per_second": 1 + n}
        for n in range(128)
    ]
    (run / "summary.json").write_text(json.dumps(summary))
    assert dlio("report", run, "-o", "report.html").status == 0

    seen = seen_in_browser(tmp_path / "report.html")
    assert (seen["active"], seen["fetched"], seen["overflow"]) == (0, 0, 0)
    assert {title.rpartition(": ")[2] for title, height in seen["charts"] if 150 < height < 400} == {
        "Each checkpoint", "Throughput over time", "Spread across 1,024 ranks", "Spread across 128 hosts",
        "Where the time went", "Latency of one call",
    }  # fmt: skip
    assert all(words in seen["text"] for words in ("10.01", f"Host {HOSTILE} was slow.", f"mpirun -n 1024 {HOSTILE}"))
    assert (tmp_path / "report.html").stat().st_size < 500_000
    chromium(tmp_path, f"--print-to-pdf={tmp_path}/report.pdf", (tmp_path / "report.html").as_uri())
    assert 1 <= len(re.findall(rb"/Type /Page\b", (tmp_path / "report.pdf").read_bytes())) <= 3


def test_a_history_against_a_baseline_and_a_comparison(dlio, tmp_path):
    for index, factor in enumerate((1, 1.01, 0.7)):
        our_run(tmp_path / f"runs/{index}", [factor * rate for rate in STEADY], at=200 * index)
    dlio("baseline", "save", "first", "runs/0")
    assert dlio("report", "runs", "--baseline", "first").status == 0
    page = (tmp_path / "report.html").read_text()
    assert all(words in page for words in (">regressed<", "-30.0%", "baseline: 10.01", ">10.01 GiB/s", "All runs"))
    assert dlio("report", "runs/0", "runs/1").status == 0 and ">unchanged<" in (tmp_path / "report.html").read_text()


def test_dlios_runs_and_a_damaged_one(dlio, tmp_path):
    dlio_run(tmp_path / "runs/a", ["save", "load"])
    (our_run(tmp_path / "runs/b", STEADY) / "summary.json").write_text("{")
    assert dlio("report", "runs").status == 0
    assert all(words in (tmp_path / "report.html").read_text() for words in ("timed by rank 0 only", "b/summary.json"))


def test_another_file_is_not_overwritten(dlio, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    dlio("report", our_run(tmp_path / "run", STEADY)).error(2, "not a report")
    assert (tmp_path / "report.html").read_text() == "mine"


def test_a_missing_extra_gets_the_install_command(dlio, monkeypatch):
    monkeypatch.setattr("dlio_benchmark.extras.find_spec", lambda module: None)
    dlio("report", ".").error(2, 'pip install ".[report]"')
