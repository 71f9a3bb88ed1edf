"""The page that is signed: its first sheet is the whole answer, and the evidence is short."""

import html
import json
import re

import pytest
from browser import printed, seen_in_browser
from fixtures import IOR_TEXT, our_run
from support import overrides

from dlio_benchmark import __version__
from dlio_benchmark.analysis.acceptance import accept
from dlio_benchmark.analysis.discover import discover
from dlio_benchmark.analysis.doubts import Policy
from dlio_benchmark.analysis.report.sheet import MEANINGS
from dlio_benchmark.trust.rules import RULES

MOST_SHEETS = 6
PROVED = {"level": "proved", "reasons": [], "proofs": ["other_host", "counters"]}
NAME = "Scratch storage of the second machine room, racks 14 to 22, <b>second</b> delivery after the controller recall"
FOLDER = "/mnt/scratch_of_the_second_machine_room/projects/foundation_models/acceptance/second_delivery/checkpoints"
HOSTS = [f"gpu{number:04}.compute.second.cluster.example" for number in range(128)]
TWELVE = [
    "hosts: at least 256",
    "checkpoint write: 1 KB/s per host",
    "checkpoint read aggregate bandwidth: at least 900 TB/s per accelerator",
    "slowest checkpoint write time: under 10 min",
    "restore time: under 30 min",
    "checkpoint write: 100 MB/s sustained for 8 h",
    "checkpoint write max: under 100 s",
    "read: 1 KB/s per host",
    "random_reads: 0.001K IOPS per host",
    "reads_during_writes p99.9: under 90 s",
    "shared_directory stat: 1 a second",
    "metadata: 1 IOPS",
]


def judged_run(folder, write, read, **changes):
    """`write` and `read` are the phases' trusts."""
    run = our_run(folder, [5.0, 5.0, 2.0], [10.0, 9.0], **changes)
    summary = json.loads((run / "summary.json").read_text())
    summary["trust"] = summary["checkpointing"]["load"]["trust"] = read
    summary["checkpointing"]["save"]["trust"] = write
    (run / "summary.json").write_text(json.dumps(summary))


def unproved(*reasons):
    return {"level": "unproved", "reasons": list(reasons)}


def words(text):
    """A path may wrap after a slash, and any word after its own hyphen."""
    return " ".join(re.sub(r"(?<=[/-])\s+", "", text).split())


@pytest.fixture
def sign_off(dlio, tmp_path):
    """Gives the text of the first sheet's rows, of the whole first sheet, and of the evidence that is printed."""

    def run(spec, *flags):
        (tmp_path / "spec.yaml").write_text(spec)
        dlio("report", "runs", "--spec", "spec.yaml", *flags)
        page = (tmp_path / "report.html").read_text().partition("<body>")[2].partition("<details")[0]
        sheet, _, evidence = page.partition("The evidence")
        parts = [*sheet.partition("</table>")[0].split("<tr>")[2:], sheet, evidence]
        *rows, sheet, evidence = (words(re.sub("<[^>]*>", " ", part)) for part in parts)
        return rows, sheet, evidence

    return run


@pytest.mark.slow
def test_twelve_hard_lines_fit_on_the_first_sheet(runner, dlio, disk):
    keys = {"run.scale": 0.0005, "bandwidth.iterations": 2, "metadata.iterations": 2}
    suite = runner.benchmark("workload=acceptance", *overrides(keys), ranks=2)
    reasons = ["fsync_off", "held_back", "reducible_payload"]
    warnings = [
        {"code": code, "message": f"What was seen of {code}, told at length. " * 3}
        for code in [*reasons, "unverified", "slow_host", "client_cpu", "other_cpu_load", "few_ranks"]
    ]
    environment = {
        "hosts": [{"name": name, "ranks": 8, "usable_cpus": 64, "memory_bytes": 2**40} for name in HOSTS],
        "storage": {"location": FOLDER, "file_system": "lustre", "mount_point": FOLDER.partition("/projects")[0]},
    }
    facts = {"num_hosts": 128, "num_accelerators": 1024, "environment": environment, "section": {"scale": 0.125}}
    judged_run(disk / "runs/a", unproved(*reasons), unproved("unverified"), warnings=warnings, **facts)
    (disk / "runs/b").mkdir()
    (disk / "runs/b/failure.json").write_text('{"error": {"message": "the mount went away"}}')
    (disk / "spec.yaml").write_text(json.dumps({"name": NAME, "requirements": TWELVE}))
    arguments = ["runs", suite.results, "--spec", "spec.yaml", "--allow", ",".join([*reasons, "scaled"])]
    checks = dlio("accept", *arguments, "--json").json["checks"]
    assert dlio("report", *arguments).status == 1

    page = html.unescape((disk / "report.html").read_text().partition("<body>")[2].partition("The evidence")[0])
    texts = list(dict.fromkeys(check["requirement"] for check in checks))
    assert len(texts) == 12 < len(checks)
    seen = seen_in_browser(disk / "report.html", width=360)
    for paper in ("A4", "Letter"):
        first, *evidence = map(words, printed(disk / "report.html", paper))
        wanted = [NAME, FOLDER, "lustre", "to 1,024 ranks", "128 hosts", HOSTS[0], "checkpoints of 10 GiB", "7 probes"]
        wanted += ["scaled to 0.125", "2026-01-05", __version__, "FAIL", "1 run did not finish"]
        wanted += ["waived: scaled", "waived: fsync_off", "doubt: unverified", "Accepted by Signature Date"]
        assert [text for text in wanted if text not in first] == []
        for number, text in enumerate(texts, start=1):
            margins = [check["margin_percent"] for check in checks if check["requirement"] == text]
            margin = "-" if None in margins else re.escape(f"{min(margins):+.1f}%")
            if None not in margins and min(margins) >= 1000:
                margin = f"{1 + min(margins) / 100:,.0f} \N{MULTIPLICATION SIGN}"
            row = rf"{number} (pass\*?|DOUBT|FAIL) {re.escape(text)} .*? {margin}"
            row += " ?(proved|unproved|refuted|counted|-)"
            assert re.search(row, first), row
        assert _pieces(first) - _pieces(page) == {"Sheet"}, "these are parts of broken words"
        assert 1 + len(evidence) <= MOST_SHEETS
        for text in ["the mount went away", *(warning["message"] for warning in warnings), *suite.warnings]:
            assert words(text) in " ".join(evidence)
    assert (seen["active"], seen["fetched"], seen["overflow"]) == (0, 0, 0)


def _pieces(text):
    return set(re.findall(r"[^\W\d]\w*", text))


def test_a_line_shows_its_lowest_figure_and_every_doubt(sign_off, tmp_path):
    judged_run(tmp_path / "runs/a", PROVED, unproved("unverified"))
    (row,), sheet, evidence = sign_off("checkpoint p50: under 1 h")
    assert row.startswith("1 DOUBT") and "worst of 2" in row and row.endswith("unproved doubt: unverified")
    assert "0 of 1 requirement passed" in sheet and "checkpoint.write" in evidence and "checkpoint.read" in evidence


def test_only_a_proof_that_held_in_every_run_is_named(sign_off, tmp_path):
    judged_run(tmp_path / "runs/a", PROVED, PROVED)
    judged_run(tmp_path / "runs/b", PROVED | {"proofs": ["counters"]}, PROVED, at=200)
    (write, read), sheet, _ = sign_off("write: 1 GB/s\nread: 1 GB/s")
    assert write.endswith("proved counters") and read.endswith("proved another host, counters")
    assert "Nothing was waived" in sheet and "*" not in sheet


def test_a_waived_pass_does_not_look_like_a_proved_one(sign_off, tmp_path):
    judged_run(tmp_path / "runs/a", PROVED, unproved("unverified"))
    (write, read), sheet, _ = sign_off("write: 1 GB/s\nread: 1 GB/s", "--allow", "unverified")
    assert write.startswith("1 pass ") and read.startswith("2 pass* ")
    assert "PASS with waivers" in sheet and "was not checked (no. 2)" in sheet and "Nothing was waived" not in sheet


def test_nor_does_another_tools_word(sign_off, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/ior.out").write_text(IOR_TEXT)
    (row,), sheet, _ = sign_off("write: 1 GB/s")
    assert row.startswith("1 pass* ") and "PASS not proved" in sheet and "File system not recorded" in sheet


def test_a_warning_that_recurs_is_counted_and_another_host_is_named(sign_off, tmp_path):
    for index, (host, rate) in enumerate([("node1", 3), ("node1", 4), ("node2", 5)]):
        warnings = [{"code": "slow_host", "message": f"{host} was slowest, at {rate} MiB/s."}]
        judged_run(tmp_path / f"runs/{index}", PROVED, PROVED, at=200 * index, warnings=warnings)
    _, sheet, evidence = sign_off("write: 1 GB/s")
    assert "slow_host" in sheet and "node2 was slowest" in evidence
    assert evidence.count("node1 was slowest") == 1 and "And 1 more" in evidence


def test_a_soak_that_was_too_short_is_neither_proved_nor_called_slow(sign_off, tmp_path):
    rates = dict.fromkeys(("burst", "sustained", "slowest", "slowest_seconds", "variation_percent"), 5)
    window = {"end_seconds": 5, "count": 1, "seconds": 5, "rate": 5}
    soak = {"unit": "GiB/s", "count": 1, "duration_seconds": 5, "windows": [window], **rates}
    judged_run(tmp_path / "runs/a", PROVED, PROVED)
    path = tmp_path / "runs/a/summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"soak": {"checkpoint.write": soak}}))
    (row,), _, evidence = sign_off("write: 1 GB/s sustained for 1 h")
    assert "checkpoint.write" in row and row.endswith("not measured --") and "under the spec" not in evidence


def test_a_password_in_a_folders_url_stays_off_the_page(sign_off, tmp_path):
    storage = {"location": "https://user:hunter2@store.example/bucket"}
    judged_run(tmp_path / "runs/a", PROVED, PROVED, environment={"storage": storage})
    _, sheet, evidence = sign_off("write: 1 GB/s")
    assert "store.example" in sheet and "hunter2" not in sheet + evidence


def test_a_charts_samples_are_in_the_lines_own_unit(tmp_path):
    judged_run(tmp_path / "run", PROVED, PROVED)
    (tmp_path / "spec.yaml").write_text("write: 1 MiB/s per rank\nslowest checkpoint: under 9 ms")
    rate, time = accept(discover([tmp_path / "run"]), tmp_path / "spec.yaml", Policy()).checks
    assert rate.samples == [2560, 2560, 1024] and time.samples == pytest.approx([2000, 2000, 5000])


def test_every_reason_for_doubt_is_put_in_plain_words():
    assert {rule.code for rule in RULES} <= MEANINGS.keys()
