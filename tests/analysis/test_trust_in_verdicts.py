"""What `accept`, `score`, `compare` and `report` make of a figure's trust."""

import json

import pytest
from fixtures import IOR_TEXT, dlio_run, our_run
from support import TESTS

from dlio_benchmark.results.schema.summary import to_json
from dlio_benchmark.runtime.soak import RateHistory

PROVED = {"level": "proved", "reasons": []}
UNPROVED = {"level": "unproved", "reasons": ["unverified"]}
REFUTED = {"level": "refuted", "reasons": ["hidden_cache"]}
UNWITNESSED = {"level": "unproved", "reasons": ["unwitnessed"]}
RATES = [10.0, 10.001, 9.999]


@pytest.fixture(autouse=True)
def blank_charts(monkeypatch):
    """These tests read a report's words, and laying out its charts would take most of their time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, file, **options: file.write("<svg></svg>"))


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
        (UNPROVED, "read: 1 GB/s", [], 3),
        (UNPROVED, "read: 1 GB/s", ["--allow", "unverified"], 0),
        (UNPROVED, "read: 1 TB/s", ["--allow", "unverified"], 1),
        (UNWITNESSED, "read: 1 GB/s", [], 3),
        ({"level": "unproved", "reasons": []}, "read: 1 GB/s", [], 3),
        (UNPROVED, "read: 1 GB/s", ["--strict"], 3),
        (PROVED, "read: 1 GB/s", ["--strict"], 0),
        (PROVED, "read: 1 GB/s", ["--allow", "hiden_cache"], 2),
    ],
)
def test_accept(dlio, tmp_path, read, spec, flags, status):
    (tmp_path / "spec.yaml").write_text(spec)
    assert dlio("accept", run_with(tmp_path / "run", PROVED, read), "--spec", "spec.yaml", *flags).status == status


def test_a_doubt_and_its_waiver_are_shown(dlio, accept, tmp_path):
    run = run_with(tmp_path / "run", PROVED, UNPROVED)
    assert accept("read: 1 GB/s", run).json["checks"][0]["doubts"] == ["unverified"]
    assert dlio("report", run, "--spec", "spec.yaml").status == 3
    assert 'class="verdict inconclusive">DOUBT<' in (tmp_path / "report.html").read_text()
    flags = ["--allow", "unverified,scaled"]
    found = accept("read: 1 GB/s", run, *flags).json
    assert found["waived"] == found["checks"][0]["waived"] == ["unverified"] and found["passed"]
    assert dlio("accept", run, "--spec", "spec.yaml", *flags).out.count("waived: unverified") == 2
    assert dlio("report", run, "--spec", "spec.yaml", *flags).status == 0
    assert (tmp_path / "report.html").read_text().count("waived: unverified") == 2


def test_waiving_the_worst_runs_reason_leaves_the_others(accept, tmp_path):
    runs = run_with(tmp_path / "a", PROVED, REFUTED), run_with(tmp_path / "b", PROVED, UNPROVED, at=200)
    (check,) = accept("read: 1 GB/s", *runs, "--allow", "hidden_cache").json["checks"]
    assert (check["doubts"], check["waived"], check["passed"]) == (["unverified"], ["hidden_cache"], False)


@pytest.mark.parametrize(
    ("code", "changes"),
    [
        ("scaled", {"section": {"scale": 0.0002}}),
        ("subset", {"section": {"scale": 1, "subset": True}, "warnings": [{"code": "subset", "message": "Only 2."}]}),
    ],
)
def test_the_time_of_a_part_does_not_answer_for_the_whole(accept, tmp_path, code, changes):
    run = run_with(tmp_path / "run", PROVED, PROVED, **changes)
    spec = "checkpoint time: under 5 s\nrestore time: under 5 s\nwrite: 1 GB/s\nwrite p99: under 5 s"
    done = accept(spec, run)
    assert (done.status, [check["doubts"] for check in done.json["checks"]]) == (3, [[code], [code], [], []])
    assert accept(spec, run, "--allow", code).status == 0


@pytest.mark.parametrize(("deadline", "doubts"), [("0.001", ["deadline"]), ("100", [])])
def test_a_time_that_a_deadline_cut_short_does_not_pass(runner, accept, dlio, deadline, doubts):
    runner.data.mkdir()
    flags = ["-o", runner.data / "f", "-w", "-e", "-b", "8m", "-t", "1k", "-D", deadline]
    results = runner.dlio("ior", *flags).results
    time, rate = accept("write time: under 1 h\nwrite: 1 KB/s", results).json["checks"]
    assert [[code for code in check["doubts"] if code == "deadline"] for check in (time, rate)] == [doubts, []]


def test_nor_does_that_of_a_stonewalled_ior(accept, tmp_path):
    text = IOR_TEXT.replace("Results:", "stonewallingTime : 1\nResults:").replace("0.0104", "1.0104")
    (tmp_path / "job.out").write_text(text)
    assert accept("read time: under 1 h", "job.out").json["checks"][0]["doubts"] == ["deadline"]


@pytest.mark.parametrize(("scale", "doubts"), [(0.5, []), (0.1, ["scaled"]), (1, ["scaled"])])
def test_times_are_compared_only_at_one_scale(dlio, tmp_path, scale, doubts):
    for number in range(1, 4):
        for at, (side, own) in enumerate([("a", 0.5), ("b", scale)]):
            pair = {"id": "job", "number": number, "side": side}
            folder = run_with(
                tmp_path / f"{side}/{number}", PROVED, PROVED, at=400 * number + 200 * at, section={"scale": own}
            )
            (path := folder / "summary.json").write_text(json.dumps(json.loads(path.read_text()) | {"pair": pair}))
    done = dlio("compare", "a", "b", "--metric", "checkpoint_time", "--metric", "write", "--json")
    assert [metric["doubts"] for metric in done.json["metrics"]] == [doubts, []]


@pytest.mark.parametrize(
    ("line", "is_measured"),
    [
        ("write: 1 MB/s sustained for 4 s", True),
        ("write: 1 MB/s sustained for 5 s", False),
        ("write: 1 MB/s sustained", True),
        ("read: 1 MB/s sustained", False),
    ],
)
def test_a_soak_answers_for_no_longer_than_it_lasted(accept, tmp_path, line, is_measured):
    writes, reads = RateHistory("GiB/s"), RateHistory("GiB/s")
    for number in (1, 2):
        writes.add(10, 1.9, now=1.9 * number)
        reads.add(10, 0.1, now=4 + 0.1 * number)
    path = run_with(tmp_path / "run", PROVED, PROVED, settings={"run.duration": 4}) / "summary.json"
    soaks = {"checkpoint.write": to_json(writes.as_soak()), "checkpoint.read": to_json(reads.as_soak())}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"soak": soaks}))
    assert (accept(line, "run").json["checks"][0]["measured"] is not None) == is_measured


def test_no_waiver_is_offered_beside_a_run_that_failed(accept, dlio, tmp_path):
    cached = IOR_TEXT.replace("constant task offset", "no tasks offsets")
    (tmp_path / "job.out").write_text(cached + cached.partition("Results:")[0].replace("Jan  5", "Jan  6"))
    assert accept("read: 1 GB/s", "job.out").json["checks"][0]["doubts"] == ["cached_reads"]
    done = dlio("accept", "job.out", "--spec", "spec.yaml")
    assert done.status == 1 and "did not finish" in done.out and "--allow" not in done.out


def test_the_time_of_a_scaled_probe_does_not_pass(accept):
    (check,) = accept("large_reads time: under 1 h", TESTS / "golden/results/acceptance").json["checks"]
    assert (check["met"], check["doubts"]) == (True, ["scaled"])


@pytest.mark.parametrize(
    ("pause_seconds", "gib_per_second", "flags", "status"),
    [(0, 9.9, [], 0), (4, 2.1, [], 3), (4, 1.9, [], 0), (4, 2.1, ["--allow", "idle"], 0), (4, 11, [], 1)],
)
def test_a_sustained_rate_counts_the_pauses(accept, tmp_path, pause_seconds, gib_per_second, flags, status):
    course = RateHistory("GiB/s")
    for number in range(30):
        course.add(10, 1, now=number * (1 + pause_seconds))
    summary = json.loads((path := run_with(tmp_path / "run", PROVED, PROVED) / "summary.json").read_text())
    path.write_text(json.dumps(summary | {"soak": {"checkpoint.write": to_json(course.as_soak())}}))
    done = accept(f"write: {gib_per_second} GiB/s sustained for 20 s", "run", *flags)
    assert done.status == status
    assert ("counting the pauses, it was 2 GiB/s" in done.json["checks"][0]["read_as"]) == bool(pause_seconds)


@pytest.mark.parametrize(("base", "new"), [(REFUTED, REFUTED), (UNPROVED, PROVED), (PROVED, UNPROVED)])
def test_a_comparison_passes_only_proved_figures(dlio, tmp_path, base, new):
    sides = run_with(tmp_path / "a", PROVED, base), run_with(tmp_path / "b", PROVED, new, at=200)
    (code,) = {*base["reasons"], *new["reasons"]}
    done = dlio("compare", *sides, "--json")
    assert [(each["verdict"], each["doubts"]) for each in done.json["metrics"]] == [
        ("unchanged", []),
        ("inconclusive", [code]),
    ]
    assert done.status == 3 and f"--allow {code}" in done.out and "dlio ab" not in done.out
    assert 'errors="1"' in dlio("compare", *sides, "--junit").out
    assert dlio("compare", *sides, "--metric", "write").status == 0
    waived = dlio("compare", *sides, "--allow", code, "--json")
    assert (waived.status, waived.json["waived"], waived.json["metrics"][1]["waived"]) == (0, [code], [code])
    assert dlio("compare", *sides, "--allow", code).out.count(f"waived: {code}") == 2


def test_a_reports_comparison_is_judged_alike(dlio, tmp_path):
    sides = run_with(tmp_path / "a", PROVED, REFUTED), run_with(tmp_path / "b/1", PROVED, REFUTED, at=200).parent

    def heading(*flags):
        dlio("report", *sides, *flags)
        return (tmp_path / "report.html").read_text().partition("Against the baseline")[2].partition("</h2>")[0]

    assert ">inconclusive<" in heading()
    assert ">unchanged</span>; waived: hidden_cache" in heading("--allow", "hidden_cache")
    (tmp_path / "b/2").mkdir()
    (tmp_path / "b/2/failure.json").write_text('{"error": {"message": "it broke"}}')
    assert ">inconclusive<" in heading("--allow", "hidden_cache")


def test_a_regression_is_one_even_in_doubt(dlio, tmp_path):
    fast = our_run(tmp_path / "a", [2 * rate for rate in RATES])
    assert dlio("compare", fast, run_with(tmp_path / "b", REFUTED, REFUTED, at=200)).status == 1


def test_a_baseline_in_doubt_says_so(dlio, tmp_path):
    assert "--allow unverified" in dlio("baseline", "save", "b", run_with(tmp_path / "b", PROVED, UNPROVED)).out
    assert "--allow" not in dlio("baseline", "save", "a", run_with(tmp_path / "a", PROVED, PROVED)).out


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
    run = our_run(
        tmp_path / "run",
        RATES,
        RATES,
        warnings=[{"code": code, "message": "As found."}],
        settings={"checkpoint.fsync": code != "fsync_off"},
    )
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
