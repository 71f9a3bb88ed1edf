"""The result folder: where it may be, and whose files in it may be touched."""

import errno
import json
import os
import shutil

import mounts
import pytest
from support import SAMPLES, TESTS, Running, wait_until

from dlio_benchmark.cli.requests import read_requests
from dlio_benchmark.errors import InputError
from dlio_benchmark.io.output_files import write_atomically
from dlio_benchmark.results.folder import ResultFolder

SMALL = {"run.scale": 0.01}
URL = "s3://bucket0/results"
CONFIG_FILES = dict.fromkeys((".hydra/config.yaml", ".hydra/overrides.yaml", ".hydra/hydra.yaml"), "[]\n")
LOOK_ALIKES = {
    "summary.json": '{"start": "2026-01-01T10:00:00", "end": "2026-01-01T11:00:00", "metric": {"loss": 1}}',
    "failure.json": '{"schema_version": 1, "tool": {"name": "trainer"}}',
    "unfinished.json": "[]",
    "0_output.json": '{"1": {"text": "hello"}}',
    "0_per_epoch_stats.json": '{"1": {"loss": 0.5}}',
    "dlio.log": "2026-01-01T10:00:00.000001 my own notes\n",
    ".hydra/config.yaml": "model:\n  name: mine\n",
    ".hydra/overrides.yaml": "- lr=0.1\n",
    ".hydra/hydra.yaml": "hydra:\n  run:\n    dir: outputs\n  job:\n    name: train\n",
    ".hydra": "a file",
}


def lay_out(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def content_of(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        f"hydra.run.dir={URL}",
        f"workload.streaming.threads=1,2 hydra.sweep.dir={URL}",
        f"workload.output.folder={URL}",
        f"workload.run.metrics_file={URL}",
    ],
)
def test_a_request_refuses_a_url(arguments):
    with pytest.raises(InputError, match=f"{URL}.*not a URL"):
        read_requests([], ["workload=llama3_8b", *arguments.split()], None, multirun="," in arguments)


@pytest.mark.parametrize("program", ["dlio_benchmark", "dlio tune"])
def test_a_run_that_refuses_a_url_leaves_nothing(runner, program):
    keys = ["workload.run.scale=0.00002", "workload.checkpoint.time_between_checkpoints=0"]
    words = [*program.split(), "workload=llama3_8b", f"hydra.run.dir={URL}", *keys]
    Running(words, runner.folder, {}, runner.folder).finish().error(2, URL, "not a URL")
    assert not list(runner.folder.iterdir())


@pytest.mark.parametrize(
    "command",
    [
        "ab --results ",
        "gate old --results ",
        "tune --results ",
        "ior --results ",
        "mdtest --results ",
        "ior -O saveRankPerformanceDetailsCSV=",
        "mdtest -n 1 -x ",
        "report run -o ",
        "baseline save name run --baselines ",
        "diff a b --trees ",
    ],
)
def test_a_command_refuses_a_url(dlio, tmp_path, command):
    dlio(*f"{command}{URL}".split()).error(2, URL, "not a URL")
    assert not list(tmp_path.iterdir())


def test_without_rename(runner):
    faults = [{"call": call, "path": "/bucket/", "errno": "ENOSYS"} for call in ("rename", "replace")]
    (results := runner.folder / "bucket").mkdir()
    keys = SMALL | {"run.metrics_file": results / "live.prom"}
    first = runner.checkpoints(1, 0, keys, results=results, faults=faults).summary
    full = {"call": "pwrite", "errno": "ENOSPC"}
    done = runner.checkpoints(1, 0, keys, results=results, faults=[*faults, full])
    assert "No space" in done.failure["error"]["message"] and not list(results.rglob("*.draft"))
    assert json.loads((results / "summary.json.earlier-1").read_text()) == first


def test_a_baseline_and_digests_are_kept_without_rename(dlio, tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "rename", refuse)
    for _ in range(2):
        assert dlio("baseline", "save", "old", SAMPLES / "result-v1", "--force").status == 0
    assert os.listdir("baselines") == ["old.baseline.json"] and dlio("baseline", "show", "old").status == 0
    lay_out(tmp_path, {"a": "one", "b": "two"})
    assert dlio("diff", "a", "b", "--trees", "trees").status == 1
    assert [path.suffix for path in (tmp_path / "trees").iterdir()] == [".tree", ".tree"]


@pytest.mark.slow
def test_on_a_buckets_mount_which_cannot_append_either(runner):
    with mounts.bucket_mount(runner.folder / "backing", runner.folder / "bucket") as point:
        for _ in range(2):
            done = runner.dlio(
                *("ior", "-o", runner.data / "f", "-O", f"saveRankPerformanceDetailsCSV={point}/ranks.csv"),
                results=point / "results",
            )
            assert done.summary["bandwidth"] and len((point / "ranks.csv").read_text().splitlines()) == 3
        assert "Results: " in (point / "results/dlio.log").read_text()
        assert (point / "results/0_per_epoch_stats.json.earlier-1").exists()
    with mounts.bucket_mount(runner.folder / "other", runner.folder / "keeps", "--no-delete") as point:
        runner.checkpoints(1, 0, SMALL, results=point / "results").error(2, "--allow-delete")


def test_a_users_file_in_the_way_is_refused_before_any_io(runner):
    mine = {"project/summary.json": '{"my": "summary"}', "project/2024_sales_output.json": '{"my": "sales"}'}
    lay_out(runner.folder, mine)
    faults = [{"call": "mkdir", "path": str(runner.folder), "touch": str(runner.folder / "made something")}]
    done = runner.checkpoints(1, 0, SMALL, results=runner.folder / "project", ranks=2, faults=faults)
    assert done.status == 2 and "project/summary.json: " in done.err and "hydra.run.dir" in done.err
    assert content_of(runner.folder) == mine


def test_a_sweep_is_refused_before_its_first_run(runner):
    lay_out(runner.folder, mine := {"sweep/1/dlio.log": "mine"})
    sweep = ["-m", "workload.streaming.threads=1,2"]
    runner.checkpoints(1, 0, SMALL, sweep, results=runner.folder / "sweep").error(2, "sweep/1/dlio.log")
    assert content_of(runner.folder) == mine


@pytest.mark.parametrize("name", LOOK_ALIKES)
@pytest.mark.parametrize("kind", ["look-alike", "empty", "link"])
def test_a_name_proves_nothing(tmp_path, name, kind):
    lay_out(tmp_path, {name: LOOK_ALIKES[name] if kind == "look-alike" else ""})
    if kind == "link":
        (tmp_path / name).unlink()
        (tmp_path / name).symlink_to(SAMPLES / "result-v1/summary.json")
    before, folder = content_of(tmp_path), ResultFolder(str(tmp_path), "", CONFIG_FILES)
    assert folder.obstacle() == tmp_path / name
    with pytest.raises(OSError, match="in the way"):
        folder.open(lambda _: None)
    assert content_of(tmp_path) == before


def test_a_users_other_files_keep_their_names_through_reruns(runner):
    names = ["2024_sales_output.json", "1_output.json", "7_per_epoch_stats.json", "summary.json.earlier-1"]
    names += [".hydra.earlier-2", ".hydra/notes", "collector-staging/hosts", "checkpointing_run.stdout.log"]
    lay_out(results := runner.folder / "project", mine := dict.fromkeys(names, '{"my": 1}'))
    summary = runner.checkpoints(1, 0, SMALL, results=results).summary
    ResultFolder(str(results), "", CONFIG_FILES).open(lambda _: None)  # as the next run does
    assert mine.items() <= content_of(results).items()
    assert json.loads((results / "summary.json.earlier-3").read_text()) == summary


def test_a_file_that_comes_during_the_run_is_not_replaced(runner):
    written = runner.folder / "written"
    job = runner.start_checkpoints(1, 0, SMALL, faults=[{"call": "fsync", "path": "optim", "until": str(written)}])
    wait_until((job.results / "unfinished.json").exists)
    (job.results / "summary.json").write_text("mine")
    written.touch()
    done = job.finish()
    assert (done.status, (job.results / "summary.json").read_text()) == (1, "mine")
    assert "summary.json is in the way" in done.failure["error"]["message"] and done.failure["checkpointing"]["save"]


def test_a_rank_on_another_host_reports_over_nobodys_files(tmp_path):
    lay_out(tmp_path, mine := {name: LOOK_ALIKES[name] for name in ("summary.json", "failure.json", "unfinished.json")})
    with pytest.raises(OSError, match="in the way"):
        ResultFolder(str(tmp_path), "", {}).fail({"error": {"rank": 0}})
    assert content_of(tmp_path) == mine


def test_no_draft_takes_a_name_that_can_be_foreseen(tmp_path):
    lay_out(tmp_path, mine := dict.fromkeys((f".a.{os.getpid()}.draft", ".a.draft", "a.draft"), "mine"))
    write_atomically(tmp_path / "a", b"new")
    assert content_of(tmp_path) == mine | {"a": "new"}


_DLIO = {
    "summary.json": '{\n    "start": "2026-07-08T07:05:58.287931",\n    "num_accelerators": 2,\n    "metric": {'
    '\n        "train_au_percentage": [97.6]}}',
    "0_output.json": '{\n    "host_memory_GB": 23.5}',
    "1_output.json": '{\n    "1": {\n        "load": {}}}',
    "1_per_epoch_stats.json": '{\n    "1": {\n        "start": "2026-07-08T07:06:04.177059"}}',
    "dlio.log": "[OUTPUT] 2026-07-08T07:05:58.287931 Running DLIO [Training] with 2 process(es)\n",
    ".hydra/config.yaml": "workload:\n  model:\n    name: unet3d\n  framework: pytorch\n",
    ".hydra/overrides.yaml": "- workload=unet3d_b200\n",
    ".hydra/hydra.yaml": "hydra:\n  run:\n    dir: out\n  help:\n    app_name: dlio_benchmark\n",
}
_UNMARKED = {
    "dlio.log": "2026-12-25T14:54:21.380934 llama_8b\n2026-12-25T14:54:21.380935 Results: /r/summary.json (on vm)\n",
    ".hydra/hydra.yaml": "hydra:\n  run:\n    dir: /r\n  output_subdir: .hydra\n",
}


@pytest.mark.parametrize("writer", ["DLIO", "an earlier release"])
def test_an_earlier_run_is_moved_aside_whole(tmp_path, writer):
    if writer != "DLIO":
        shutil.copytree(TESTS / "golden/results/full", tmp_path, dirs_exist_ok=True)
    lay_out(tmp_path, _DLIO if writer == "DLIO" else _UNMARKED)
    before, folder = content_of(tmp_path), ResultFolder(str(tmp_path), "", CONFIG_FILES)
    folder.open(lambda _: None)
    aside = {name.replace(".earlier-1", ""): text for name, text in content_of(tmp_path).items() if "earlier" in name}
    assert aside == before
