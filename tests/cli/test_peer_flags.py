"""`dlio ior` and `dlio mdtest`, under the flags that IO500 and public guides give."""

import csv
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SAMPLES, files_in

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


def test_mdtest_runs_on_each_count_of_ranks(run, dlio):
    done = run("mdtest -n 5 -f 1 -l 8 -s 2 -d d", ranks=3)
    assert done.status == 0 and sorted(path.parent.name for path in done.results.glob("*/summary.json")) == ["1", "3"]


@pytest.mark.parametrize(
    ("line", "named"),
    [("ior -wc", "-c"), ("ior -N 4", "-N "), ("ior -O collective=1", "collective"), ("mdtest -S", "-S")],
)
def test_other_flags_are_refused_by_name(dlio, line, named):
    dlio(*line.split()).error(2, named, "not supported")


@given(st.integers(2, 6), st.integers(1, 4), st.integers(1, 9), st.none() | st.text(min_size=1))
def test_no_shift_reads_on_the_writers_host(hosts, each, away, seed):
    placed = [rank // each for rank in range(hosts * each)]
    readers, _ = shifted_readers(placed, placed, away, seed)
    distances = {(placed[reader] - placed[writer]) % hosts for writer, reader in enumerate(readers)}
    assert sorted(readers) == list(range(len(placed))) and 0 not in distances
    assert seed or distances == {away % hosts or 1}
