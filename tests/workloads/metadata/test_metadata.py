import os
import re
from collections import Counter

import pytest
from support import files_in, flip_bit, tracing


@pytest.fixture
def mdtest(runner):
    def run(flags, **options):
        return runner.dlio("mdtest", "-d", runner.data, *flags.split(), **options)

    return run


@pytest.mark.slow
def test_the_calls_are_those_that_the_flags_ask_for(runner, mdtest):
    launcher, trace = tracing(runner, "%file,%stat")
    done = mdtest("-n 50 -i 3 -C -T -r", ranks=2, launcher=launcher)
    seen = re.findall(r'(open|mkdir|stat|unlink)\w*\(\d+<.*>, "(file|directory)\.\d\.\d+"', trace())
    wanted = [
        ("mkdir", "directory"),
        ("open", "file"),
        *((call, kind) for call in ("stat", "unlink") for kind in ("file", "directory")),
    ]
    assert Counter(seen) == dict.fromkeys(wanted, 300) and not runner.data.exists()
    operations = done.summary["metadata"]["operations"]
    assert list(operations) == [
        f"{kind}_{verb}" for kind in ("directory", "file") for verb in ("create", "stat", "remove")
    ]
    assert operations["file_stat"]["rates_per_second"] == [
        100 / seconds for seconds in operations["file_stat"]["durations_seconds"]
    ]
    assert "cached_metadata" in done.warnings


def test_the_rate_is_over_the_slowest_rank(mdtest):
    done = mdtest("-n 10 -F", ranks=2, faults=[{"call": "unlink", "path": r"file\.", "rank": 1, "sleep": 0.1}])
    assert done.summary["metadata"]["operations"]["file_remove"]["rate_mean_per_second"] < 20


@pytest.mark.slow
def test_a_tree_over_separate_jobs(runner, mdtest):
    shape = "-n 15 -F -u -z 2 -b 2 -N 1"
    assert mdtest(f"{shape} -C -w 3901", ranks=3).status == 0
    stored = files_in(runner.data)
    assert (len(stored), set(stored.values()), len({os.path.dirname(name) for name in stored})) == (42, {3901}, 21)
    assert len({(runner.data / name).read_bytes() for name in stored}) == 42
    mdtest(f"{shape} -r", ranks=2).error(2, "ranks was 3")
    victim = runner.data / next(name for name in stored if name.endswith("file.2.7"))
    flip_bit(victim, 3000)
    mdtest(f"{shape} -E -e 3901", ranks=3).error(1, "rank 0", "file.2.7", "offset 3000")
    flip_bit(victim, 3000)
    done = mdtest(f"{shape} -T -E -e 3500 -r", ranks=3)
    assert done.summary["metadata"]["operations"]["file_read"]["verified"] and not os.listdir(runner.data)


@pytest.mark.slow
def test_a_failure_leaves_a_tree_that_a_rerun_clears_around_other_files(runner, mdtest):
    faults = [{"call": "open", "path": r"file\.1\.5", "errno": "EDQUOT"}]
    mdtest("-n 20 -u -z 1", ranks=2, faults=faults).error(1, "rank 1", "file create 1 of 1", "file.1.5", "quota")
    mdtest("-n 20 -u -z 1 -r", ranks=2).error(1, "left unfinished")
    (runner.data / "metadata.tree/iteration.0/rank.1/notes").write_text("mine")
    assert mdtest("-n 5").status == 0
    assert list(files_in(runner.data)) == ["metadata.tree/iteration.0/rank.1/notes"]
    mdtest("-n 5").error(2, "did not make")


@pytest.mark.slow
def test_nothing_grows_with_the_number_of_files(runner, tmpfs):
    def peak_bytes(count):
        done = runner.dlio("mdtest", "-d", tmpfs, "-n", count, "-F", "-C", "-r")
        return done.summary["metadata"]["operations"]["file_remove"]["peak_rss_bytes"]

    assert peak_bytes(200_000) < peak_bytes(20_000) + 3 * 2**20


@pytest.mark.slow
def test_items_are_looked_up_from_another_host(runner, network):
    arguments = ["workload=small_files", "workload.run.scale=0.002", "workload.metadata.iterations=1"]
    done = runner.benchmark(*arguments, launcher=network.launcher(alpha=2, beta=2))
    assert "cached_metadata" in done.warnings  # these hosts are containers, with one cache
    assert "rank_shift_impossible" not in done.warnings and len(done.summary["metadata"]["operations"]) == 5
    runner.data.mkdir()
    arguments.append("workload.metadata.rank_shift=true")
    local = {"launcher": network.launcher(alpha=2, beta=1), "env": {"NODE_LOCAL": str(runner.data)}}
    done = runner.benchmark(
        *arguments, "workload.metadata.directory_per_rank=false", f"workload.run.folder={runner.data}", **local
    )
    assert "rank_shift_impossible" in done.warnings and not os.listdir(f"{runner.data}.beta")


def test_directories_cannot_be_read(mdtest):
    mdtest("-n 5 -D -E").error(2, "nothing to do")


@pytest.mark.parametrize(("storage_type", "status"), [("direct_fs", 0), ("discard", 2)])
def test_it_needs_a_file_system(runner, disk, storage_type, status):
    keys = ["workload.run.scale=0.001", f"workload.storage.storage_type={storage_type}"]
    assert runner.benchmark("workload=small_files", *keys).status == status


def test_an_item_that_has_gone_fails_its_stat(runner, mdtest):
    assert mdtest("-n 9 -F -C").status == 0
    (runner.data / "metadata.tree/iteration.0/shared/file.0.5").unlink()
    mdtest("-n 9 -F -T").error(1, "file.0.5", "stat failed: No such file")
