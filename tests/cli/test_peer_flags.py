"""`dlio ior` and `dlio mdtest`, under the flags that IO500 and public guides give."""

import csv
import mmap
import os
import shutil
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SAMPLES, files_in, strict_json, tracing

from dlio_benchmark.trust.other_host import shifted_readers

SLOW_RANK_1 = [{"call": "pwrite", "path": "f.00000001", "sleep": 0.002}]


@pytest.fixture
def run(runner):
    return lambda line, **options: runner.dlio(*line.split(), **options)


def test_ior_wears_out_and_a_later_job_reads_that_much(run, tmp_path):
    line = "ior --dataPacketType=timestamp -C -Q 1 -gke -G -12 -o d/f -O stoneWallingStatusFile=wall -t 1MB -b 9000m -F"
    extra = "-O stoneWallingWearOut=1,saveRankPerformanceDetailsCSV=ranks.csv"
    wrote = run(f"{line} -w -D 0.05 {extra}", ranks=2, faults=SLOW_RANK_1)
    assert wrote.summary["bandwidth"]["transfer_bytes"] == 2**20 and "--results" in wrote.warnings["shared_file_system"]
    size = int((tmp_path / "wall").read_text()) * 2**20
    assert list(files_in(tmp_path / "d").values()) == [size, size] and size < 9000 * 2**20
    rows = csv.DictReader((tmp_path / "ranks.csv").read_text().splitlines())
    assert [(row["rank"], int(row["bytes"])) for row in rows] == [("0", size), ("1", size)]
    assert run(f"{line} -rR", ranks=2).summary["bandwidth"]["read"]["iterations"][0]["bytes"] == 2 * size


@pytest.mark.slow
def test_mdtest_wears_out_and_later_jobs_take_its_count(run, tmp_path):
    line = "mdtest -n 10000000 -F -P -N 1 -t -w 3901 -e 3901 -G=5 -d d -x wall"
    assert run(f"{line} -C -Y -W 0.05 --saveRankPerformanceDetails=ranks.csv", ranks=2).status == 0
    count = int((tmp_path / "wall").read_text())
    assert len(files_in(tmp_path / "d")) == 2 * count < 10**6
    assert run(f"{line} -T -R -E -X -r", ranks=2).summary["metadata"]["items"] == count
    assert not files_in(tmp_path / "d")


@pytest.mark.parametrize("flags", ["ior -w -O stoneWallingStatusFile=", "mdtest -n 1 --saveRankPerformanceDetails="])
def test_a_side_file_of_the_users_is_never_replaced(run, tmp_path, flags):
    (tmp_path / "mine").write_text("42\n")
    run(f"{flags}mine").error(2, "mine", "will not touch it")
    assert (tmp_path / "mine").read_text() == "42\n"


def test_an_existing_file_is_used_only_if_it_is_empty_or_ours(run, tmp_path):
    (file := tmp_path / "f").write_text("precious")
    run("ior -w -E -k -o f").error(2, "will not touch it")
    file.write_text("")
    with file.open("rb") as held:
        assert "same_data" in run("ior -w -R -E -k -i 2 -o f").warnings
        assert len(held.read()) == 2**20


def test_ior_waits_and_stops_repeating_in_time(run):
    done = run("ior -w -vv -i 9 -d 0.31 -T 0.01 -o f")
    assert len(done.summary["bandwidth"]["write"]["iterations"]) <= 2


def test_items_go_to_the_leaves_alone(run, tmp_path):
    assert run("mdtest -I 3 -L -z 2 -b 2 -FC -d d").summary["metadata"]["items"] == 12
    assert [name.count("/tree.") for name in files_in(tmp_path / "d")] == [2] * 12


def test_a_tree_of_version_2_still_opens(run, tmp_path):
    shutil.copytree(SAMPLES / "probes-v2", tmp_path / "d")
    assert run("mdtest -I 1 -L -z 1 -b 2 -w 64 -e 64 -FEr -d d").summary["metadata"]["items"] == 2
    assert not files_in(tmp_path / "d")


def test_trees_of_version_3_still_open(run, tmp_path):
    shutil.copytree(SAMPLES / "probes-v3", tmp_path / "d")
    assert run("mdtest -n 2 -I 1 -w 64 -e 64 -FEr -d d").summary["metadata"]["items"] == 2
    assert not files_in(tmp_path / "d")


def test_mdtest_runs_on_each_count_of_ranks(run, dlio):
    done = run("mdtest -n 5 -f 1 -l 8 -s 2 -d d", ranks=3)
    assert done.status == 0 and sorted(path.parent.name for path in done.results.glob("*/summary.json")) == ["1", "3"]


@pytest.mark.parametrize(
    ("line", "named"),
    [("ior -wu", "-u"), ("ior -O uniqueDir=1", "uniqueDir"), ("mdtest -S", "-S")],
)
def test_other_flags_are_refused_by_name(dlio, line, named):
    dlio(*line.split()).error(2, named, "not supported")


def test_a_script_runs_each_test_with_what_the_last_one_left(run, tmp_path):
    (tmp_path / "site.ior").write_text(
        "notes\nIOR START\n\tfilePerProc = 1  # one each\n blockSize=64k,useFileView=0\n memoryPerNode=80%\nRUN\n"
        " numTasks=1\n segmentCount=3\nrun\nIOR STOP\nblockSize=1g\n",
        encoding="utf-16",
    )
    done = run("ior -f site.ior -w -b 1m -t 32k -N 9 -o d/f", ranks=2)
    assert done.status == 0, done.err
    summaries = [strict_json(path.read_text()) for path in sorted(done.results.glob("*/summary.json"))]
    written = [(each["num_accelerators"], each["bandwidth"]["write"]["iterations"][0]["bytes"]) for each in summaries]
    assert written == [(2, 2 * 2**16), (1, 3 * 2**16)]
    assert "memoryPerNode has no effect" in str(summaries[0]["warnings"]) and "-N 9" in str(summaries[0]["warnings"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("blockSize=1m\nRUN", "no line IOR START"),
        ("IOR START\nblockSize=4 m\nRUN", "line 2 is not NAME=VALUE"),
        ("IOR START\nRUN\napi=MPIIO\nRUN", "line 3, api"),
        ("IOR START\nRUN\nrepetitions=x", "test 2: bandwidth.iterations"),
        ("IOR START\n" + "RUN\n" * 1001, "1,000 tests"),
    ],
    ids=range(5),
)
def test_a_bad_script_is_refused_before_its_first_test(run, tmp_path, script, words):
    (tmp_path / "site.ior").write_text(script)
    run("ior -f site.ior -k -o d/f").error(2, "site.ior", words)
    assert not (tmp_path / "d").exists()


@pytest.mark.slow
def test_each_iteration_can_keep_files_of_its_own(run, tmp_path):
    assert run("ior -w -m -i 2 -k -o d/f").status == 0 and files_in(tmp_path / "d") == {"f.0": 2**20, "f.1": 2**20}
    assert run("ior -R -m -i 2 -o d/f").status == 0 and not files_in(tmp_path / "d")


def test_each_write_can_be_synced(run, runner):
    launcher, trace = tracing(runner, "pwrite64,fsync")
    done = run("ior -w -Y -m -b 16k -t 4k -o d/data", launcher=launcher)
    calls = [line.partition("(")[0] for line in trace().splitlines() if "/d/data>" in line]
    assert calls[:8] == ["pwrite64", "fsync"] * 4 and "fsync_off" not in done.warnings


def takes_direct(folder, size):
    fd = os.open(folder / "trial", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    try:
        return os.pwrite(fd, memoryview(mmap.mmap(-1, 2 * size))[size:], size) == size
    except OSError:
        return False
    finally:
        os.close(fd)


@pytest.mark.parametrize(
    ("place", "size", "flags"),
    [
        ("disk", 1536, "-a AIO -z"),
        ("disk", 1001, ""),
        pytest.param("disk", 512, "-R -F", marks=pytest.mark.slow),
        pytest.param("tmpfs", 47008, "-R", marks=pytest.mark.slow),
        pytest.param("tmpfs", 1001, "-a AIO", marks=pytest.mark.slow),
    ],
)
def test_a_direct_transfer_is_refused_only_if_the_mount_refuses_it(run, request, place, size, flags):
    folder = request.getfixturevalue(place)
    try:
        is_taken = takes_direct(folder, size)
    except OSError:
        pytest.skip("this file system has no O_DIRECT")
    done = run(f"ior -w -r -B -k -t {size} -b {size} -s 33 -o {folder}/d/f {flags}")
    if is_taken:
        assert done.summary["bandwidth"]["read"]["verified"] and sum(files_in(folder / "d").values()) == 33 * size
    else:
        done.error(2, "this mount takes direct transfers only in multiples of")


def test_a_count_and_a_count_for_each_folder_make_several_trees(run, tmp_path):
    line = "mdtest -n=6 -I=2 -z=1 -b=2 -F -d d"
    assert run(f"{line} -C").summary["metadata"]["items"] == 18
    folders = Counter(name.rpartition("/")[0].partition("shared/")[2] for name in files_in(tmp_path / "d"))
    leaves = [f"tree.{root}/tree.{2 * root + child}" for root in (1, 2, 3) for child in (2, 3)]
    assert folders == dict.fromkeys(["tree.1", "tree.2", "tree.3", *leaves], 2)
    assert run(f"{line} -T -r").status == 0 and not list((tmp_path / "d").iterdir())


@pytest.mark.parametrize(("flags", "words"), [("-n 5 -I 2", "multiple of -I"), ("-n 4 -I 2 -u", "not both")])
def test_counts_that_mdtest_refuses_are_refused(dlio, flags, words):
    dlio("mdtest", *flags.split()).error(2, words)


@given(st.integers(2, 6), st.integers(1, 4), st.integers(1, 9), st.none() | st.text(min_size=1))
def test_no_shift_reads_on_the_writers_host(hosts, each, away, seed):
    placed = [rank // each for rank in range(hosts * each)]
    readers, _ = shifted_readers(placed, placed, away, seed)
    distances = {(placed[reader] - placed[writer]) % hosts for writer, reader in enumerate(readers)}
    assert sorted(readers) == list(range(len(placed))) and 0 not in distances
    assert seed or distances == {away % hosts or 1}
