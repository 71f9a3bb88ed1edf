import os
import re
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SAMPLES, files_in, flip_bit, overwrite, tracing

from dlio_benchmark.io.payload import Payload, Recipe
from dlio_benchmark.permutation import Permutation
from dlio_benchmark.workloads.bandwidth.pattern import Pattern

KIB, MIB = 2**10, 2**20


@pytest.fixture
def ior(runner):
    def run(flags, **options):
        return runner.dlio("ior", "-o", runner.data / "f", *flags.split(), **options)

    return run


def calls(trace, name):
    """The (file, bytes, offset) of each call, in order."""
    pattern = rf"{name}\w*\(\d+<[^>]*/(f[.\d]*)>, .*?(?:iov_len=|\.\.\., )(\d+)(?:}}\], 1)?, (\d+)"
    return [(file, int(size), int(offset)) for file, size, offset in re.findall(pattern, trace)]


@given(st.integers(1, 5000), st.integers(0, 9))
def test_a_shuffle_is_a_true_permutation(count, seed):
    order = Permutation(count, seed).apply(np.arange(count))
    assert sorted(order) == list(range(count)) == list(Permutation(count, seed).invert(order))
    assert count < 1000 or (
        abs(np.corrcoef(order, np.arange(count))[0, 1]) < 0.15 and np.mean(np.diff(order) == 1) < 0.02
    )


@given(st.integers(1, 5), st.integers(1, 7), st.integers(1, 3), st.booleans())
def test_ranks_cover_a_shared_file_exactly(ranks, transfers, segments, random):
    pattern = Pattern(ranks, 10 * transfers, 10, segments, False, random)
    offsets = [pattern.offsets(rank, pattern.positions(rank, 0, pattern.transfers)) for rank in range(ranks)]
    assert sorted(np.concatenate(offsets)) == list(range(0, ranks * pattern.rank_bytes, 10))
    assert all(set(own // pattern.block_bytes % ranks) == {rank} for rank, own in enumerate(offsets))


@given(
    st.lists(st.integers(0, 2**21), min_size=1, max_size=5),
    st.sampled_from([1.0, 2.0, 4096 / 1027]),
    st.sampled_from([1.0, 2.5]),
)
def test_scattered_sector_words_are_the_streams(blocks, compress_ratio, dedup_ratio):
    payload, block = Payload(Recipe("s", compress_ratio, dedup_ratio), "f"), np.empty(4096, np.uint8)
    rows = payload.sector_words(4096 * np.array([0] * 1022 + blocks))[1022:]
    for number, words in zip(blocks, rows, strict=True):
        payload.fill(block, 4096 * number)
        assert block.view("<u8")[::64].tolist() == words.tolist()


@pytest.mark.parametrize("order", ["", "-z"], ids=["sequential", "random"])
def test_a_zeroed_sector_is_found(runner, ior, order):
    assert ior("-w -k -b 256k -t 8k").status == 0
    overwrite(runner.data / "f", 203 * 512, bytes(512))
    ior(f"-r -k -b 256k -t 8k {order}").error(1, "wrong data at offset 1039", "zeros")


@pytest.mark.slow
def test_the_calls_are_those_that_the_flags_ask_for(runner, ior):
    launcher, trace = tracing(runner, "pwrite64,preadv,preadv2,fsync")
    done = ior("-a POSIX -w -r -b 32m -t 16m -F -e -g -i 2", ranks=2, launcher=launcher)
    wanted = Counter({(f"f.0000000{rank}", 16 * MIB, at * MIB): 2 for rank in (0, 1) for at in (0, 16)})
    assert Counter(calls(trace(), "pwrite")) == Counter(calls(trace(), "pread")) == wanted
    assert len(re.findall(r"fsync\(\d+<.*/f\.\d+>", trace())) == 4 and not runner.data.exists()
    for phase in (done.summary["bandwidth"][name] for name in ("write", "read")):
        assert [span["bytes"] for span in phase["iterations"]] == [64 * MIB] * 2
        assert phase["iops"] == pytest.approx(8 / sum(phase["durations_seconds"]))
        assert all(
            span["duration_seconds"] > span["transfer_seconds"] > 0 < span["open_seconds"]
            for span in phase["iterations"]
        )


def test_a_shared_file_in_random_order_with_direct_io(runner, ior, disk):
    launcher, trace = tracing(runner, "pwrite64,preadv,preadv2,fsync,openat")
    done = ior("-w -W -R -z -k -s 3 -b 64k -t 4k --posix.odirect", ranks=2, launcher=launcher)
    offsets = [offset for _, _, offset in calls(trace(), "pwrite")]
    assert sorted(offsets) == list(range(0, 384 * KIB, 4 * KIB)) and offsets[:48] != sorted(offsets[:48])
    assert (
        len(calls(trace(), "pread")) == 2 * 96
        and "fsync(" not in trace()
        and re.search(r'/f", O_WRONLY.*O_DIRECT', trace())
    )
    assert files_in(runner.data) == {"f": 384 * KIB} and done.summary["bandwidth"]["read"]["verification"] == "full"


@pytest.mark.parametrize(
    ("written", "read"), [("-t 64k", "-t 4k -z"), ("-t 16k -z", "-t 4k"), ("-t 1000 -z", "-t 1000 -z")]
)
@pytest.mark.slow
def test_separate_jobs_check_what_they_read(runner, ior, written, read):
    shape = "-F -b 16000k"
    assert ior(f"-w -k {shape} {written}", ranks=2).status == 0
    assert ior(f"-r -k {shape} {read}", ranks=2).summary["bandwidth"]["read"]["verified"]
    overwrite(runner.data / "f.00000001", 8192, bytes(4096))
    message = ior(f"-r {shape} {read}", ranks=2).error(1, "rank 1", "f.00000001")
    assert int(re.search(r"wrong data at offset (\d+)", message)[1]) // 4096 == 2
    assert len(files_in(runner.data)) == 2


def test_a_later_job_finds_one_bit_or_cleans_up(runner, ior):
    assert ior("-w -k").status == 0
    ior("-r -b 2m").error(2, "block_bytes was 1048576")
    flip_bit(runner.data / "f", 5001)
    ior("-R").error(1, "offset 5001")
    flip_bit(runner.data / "f", 5001)
    assert ior("-R").status == 0 and not os.listdir(runner.data)
    ior("-r").error(2, "nothing to read")


@pytest.mark.slow
def test_a_deadline_counts_stragglers_and_each_phase_its_own_bytes(ior):
    faults = [{"call": "pwrite", "sleep": 0.02}, {"call": "pwrite", "rank": 1, "after": 3, "times": 1, "sleep": 2}]
    section = ior("-w -r -F -D 1 -b 100g -t 64k", ranks=2, faults=faults).summary["bandwidth"]
    (write,), (read,) = section["write"]["iterations"], section["read"]["iterations"]
    assert write["duration_seconds"] > 2 and write["slowest_rank"] == 1 and write["fastest_rank_seconds"] >= 1
    assert read["bytes"] == write["bytes"] == section["write"]["io_calls"] * 64 * KIB < 56 * 64 * KIB


@pytest.mark.slow
def test_barriers_hold_every_rank_for_the_slowest_open(ior):
    faults = [{"call": "open", "path": r"f\.\d+$", "rank": 1, "sleep": 1}]
    (span,) = ior("-w -F -g", ranks=2, faults=faults).summary["bandwidth"]["write"]["iterations"]
    assert span["fastest_rank_seconds"] > 0.9


def test_another_tools_file_is_read_but_never_replaced_or_removed(runner, ior):
    runner.data.mkdir()
    (runner.data / "f").write_bytes(b"x" * MIB)
    ior("-w").error(2, "will not touch it")
    ior("-R").error(2, "no manifest")
    assert {"unverified", "foreign_files"} <= ior("-r").warnings.keys()
    assert (runner.data / "f").read_bytes() == b"x" * MIB and os.listdir(runner.data) == ["f"]
    (runner.data / "f").unlink()
    assert ior("-w -k").status == 0
    (runner.data / "f").write_bytes(b"x" * MIB)  # the manifest is still there, and the size is the same
    ior("-w").error(2, "will not touch it")


@pytest.mark.slow
def test_a_failed_write_is_not_read_and_a_rerun_replaces_it(runner, ior):
    faults = [{"call": "pwrite", "rank": 1, "after": 6, "errno": "ENOSPC"}]
    done = ior("-w -F -i 2", ranks=2, faults=faults)
    done.error(1, "rank 1", "write 2 of 2", "f.00000001", "offset 524288", "No space")
    assert len(done.failure["bandwidth"]["write"]) == 1
    ior("-r -F", ranks=2).error(1, "cut off")
    assert ior("-w -r").status == 0 and not os.listdir(runner.data)


@pytest.mark.slow
def test_reads_move_to_another_host_but_containers_share_their_cache(runner, ior, network):
    done = ior("-w -r -C -s 2", launcher=network.launcher(alpha=2, beta=1, gamma=1))
    assert done.summary["bandwidth"]["read"]["verified"] and done.summary["num_hosts"] == 3
    assert (
        not done.summary["bandwidth"]["read"]["rank_shifted"] and "container" in done.warnings["rank_shift_impossible"]
    )
    runner.data.mkdir()
    ior("-w", launcher=network.launcher(alpha=1, beta=1), env={"NODE_LOCAL": str(runner.data)}).error(
        2, "every host sees"
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("ior -J 1", "flag -J is not supported"),
        ("ior -wru", "flag -u is not supported"),
        ("ior --posix.nofill", "flag --posix.nofill is not supported"),
        ("ior -a MPIIO", "MPIIO"),
        ("ior -b 1q", "a size such as"),
        ("mdtest -n 10 -c", "flag -c is not supported"),
        ("mdtest", "-n"),
    ],
)
def test_flags_are_refused_by_name(dlio, arguments, words):
    dlio(*arguments.split()).error(2, words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [("-b 3k -t 2k", "multiple"), ("-b 900t", "too little free space")],
)
def test_bad_shapes_leave_nothing(runner, ior, flags, words):
    ior(flags).error(2, words)
    assert not list(runner.folder.iterdir())


def test_version_1_files_still_open(runner, ior):
    shutil.copytree(SAMPLES / "probes-v1", runner.data)
    assert ior("-R -z -b 8k -t 1k").status == 0
    assert runner.dlio("mdtest", "-d", runner.data, "-n", "2", "-F", "-E", "-e", "10", "-r").status == 0
    assert not os.listdir(runner.data)
