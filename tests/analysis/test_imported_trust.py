"""A result with no witness passes, unless its own output shows it to be cached or unsynced."""

import json
import shutil

import pytest
from fixtures import IOR_TEXT, MDTEST_TEXT, dlio_run, our_run
from support import TESTS

from dlio_benchmark.analysis.changes import changes_between
from dlio_benchmark.analysis.discover import discover
from dlio_benchmark.analysis.doubts import Policy

UNSHIFTED = IOR_TEXT.replace("constant task offset", "no tasks offsets")
WITH_READS = MDTEST_TEXT.replace("0.000        0.000        0.000", "9.000 9.000 9.000")


def doubts_of(path):
    (run,) = discover([path]).runs
    found = {series.operation: Policy().doubts([(run, series)]).standing for series in run.series.values()}
    return {operation: " ".join(codes) for operation, codes in found.items() if codes}


def edit(folder, change):
    summary = json.loads((folder / "summary.json").read_text())
    change(summary)
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder


@pytest.mark.parametrize(
    ("text", "doubts"),
    [
        pytest.param(IOR_TEXT, {}, id="read on the other host"),
        pytest.param(UNSHIFTED, {"read": "cached_reads"}, id="read by the writer"),
        pytest.param(IOR_TEXT.replace("nodes               : 2", "nodes : 1"), {"read": "cached_reads"}, id="one host"),
        pytest.param(UNSHIFTED.replace("-C", "--posix.odirect"), {}, id="direct"),
        pytest.param(UNSHIFTED.replace("-C", "--aio.odirect"), {}, id="direct AIO"),
        pytest.param(UNSHIFTED.replace("-C", "-f script"), {}, id="flags in a script"),
        pytest.param(UNSHIFTED.replace("Options:", "Options:\napi : DFS"), {}, id="no page cache"),
        pytest.param(UNSHIFTED.replace("\nwrite", "\n#"), {}, id="written by another job"),
        pytest.param(IOR_TEXT.replace("nodes ", "task offset : 2\nnodes "), {"read": "cached_reads"}, id="full circle"),
        pytest.param(IOR_TEXT.replace("nodes ", "task offset : 3\nnodes "), {}, id="past the full circle"),
        pytest.param(MDTEST_TEXT, {}, id="stride"),
        pytest.param(MDTEST_TEXT.replace("'1'", "'2'"), {"file_stat": "cached_metadata"}, id="a stride of all hosts"),
        pytest.param(MDTEST_TEXT.replace("'1'", "'4'").replace("4.0.0", "1.9.3"), {}, id="a stride in ranks"),
        pytest.param(WITH_READS, {"file_read": "cached_metadata"}, id="a read goes two strides"),
        pytest.param(WITH_READS.replace("on 2 node", "on 4 node"), {}, id="two strides of four"),
        pytest.param(MDTEST_TEXT.replace("'-N' '1'", ""), {"file_stat": "cached_metadata"}, id="no stride"),
        pytest.param(MDTEST_TEXT.replace("on 2 node", "on 1 node"), {"file_stat": "cached_metadata"}, id="one node"),
        pytest.param(MDTEST_TEXT.replace("'-N'", "-w 1 -N"), {"file_create": "fsync_off"}, id="unsynced data"),
        pytest.param(MDTEST_TEXT.replace("'-N'", "-w 1 -y -N"), {}, id="each file synced"),
        pytest.param(MDTEST_TEXT.replace("'-N'", "-w 1 -Y -N"), {}, id="each phase synced"),
    ],
)
def test_iors_and_mdtests_output(tmp_path, text, doubts):
    (tmp_path / "job.out").write_text(text)
    assert doubts_of(tmp_path / "job.out") == doubts


@pytest.mark.parametrize(
    ("text", "flags", "status"),
    [
        (IOR_TEXT, "", 0),
        (IOR_TEXT, "--strict", 3),
        (IOR_TEXT, "--strict --allow unwitnessed", 0),
        (UNSHIFTED, "", 3),
        (UNSHIFTED, "--allow cached_reads", 0),
        (UNSHIFTED, "--allow cached_reads --strict", 3),
    ],
    ids=range(6),
)
def test_strict_holds_back_what_has_no_witness(dlio, tmp_path, text, flags, status):
    text = text.replace("Summary of all", text[text.index("write ") : text.index("Summary of all")] + "Summary of all")
    (tmp_path / "a.out").write_text(text)
    (tmp_path / "b.out").write_text(text.replace("Jan  5", "Jan  6"))
    (tmp_path / "spec.yaml").write_text("read: 500 MB/s")
    assert dlio("accept", "a.out", "--spec", "spec.yaml", *flags.split()).status == status
    assert dlio("compare", "a.out", "b.out", "--metric", "read", *flags.split()).status == status


def test_dlios_checkpoints_need_fsync(tmp_path):
    assert doubts_of(dlio_run(tmp_path / "run", ["save", "load"], fsync=False)) == {"write": "fsync_off"}


@pytest.mark.parametrize(
    ("checkpoint_gib", "codes"),
    [(19.99, {"cached_reads", "small_data"}), (20, {"small_data"}), (59.99, {"small_data"}), (60, set())],
)
def test_dlios_data_against_its_hosts_memory(tmp_path, checkpoint_gib, codes):
    """Each of two hosts has 100 GiB, and half of ten checkpoints."""

    def change(summary):
        summary["host_memory_GB"], summary["metric"]["checkpoint_size_GB"] = [100, 100], checkpoint_gib

    folder = edit(dlio_run(tmp_path / "run", ["save", "load"], ranks_kept=2), change)
    assert discover([folder]).runs[0].warning_codes == codes
    assert doubts_of(folder) == ({"read": "cached_reads"} if "cached_reads" in codes else {})


@pytest.mark.parametrize(("fraction", "doubts"), [(0.01, {}), (0.0101, {"read": "cached_reads"})])
def test_the_first_releases_cached_share(tmp_path, fraction, doubts):
    folder = our_run(tmp_path / "run", [1.0], [1.0], warnings=[{"code": "cached_reads", "message": "As found."}])
    edit(folder, lambda summary: summary["checkpointing"]["load"].update(cached_fraction=fraction))
    assert doubts_of(folder) == doubts


def test_the_first_releases_suite_is_judged_as_todays_whatever_its_warnings_say(tmp_path):
    def reword(summary):
        summary["warnings"] = [warning | {"message": "Reworded."} for warning in summary["warnings"]]

    folder = edit(shutil.copytree(TESTS / "golden/results/acceptance", tmp_path / "run"), reword)
    look_ups = dict.fromkeys(("file_stat", "file_list", "file_read"), "cached_metadata")
    assert doubts_of(folder) == {"file_create": "fsync_off", **look_ups}
    (old,) = discover([folder]).runs
    assert str(old.series["small_files.file_create"].trust) == "unproved (fsync_off)"
    assert {notice.message for notice in old.warnings} == {"Reworded."}
    synced = discover([edit(folder, lambda summary: summary["acceptance"]["small_files"].update(fsync=True))]).runs
    assert [(each.name, each.new) for each in changes_between([old], synced)] == [("small_files.fsync", "true")]
