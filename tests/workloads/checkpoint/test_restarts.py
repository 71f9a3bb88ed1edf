"""`run.restore` and `run.restore_access`, on real ranks and files."""

import pytest
from fixtures import ON_A_BUSY_DISK, is_proved_but_for_other_tests
from support import files_in, flip_bit, tracing

ZERO_1 = {"model.parallelism.zero_stage": 1}


def sizes(runner):
    files = files_in(runner.data)
    return [sum(size for name, size in files.items() if part in name) for part in ("model_states", "optim_states")]


@pytest.mark.parametrize("access", ["read", "mmap"])
def test_replicas_read_the_same_weights_cold_and_they_cross_once(runner, disk, access):
    done = runner.checkpoints(1, 1, ZERO_1 | {"run.restore": "restart", "run.restore_access": access}, ranks=3)
    section, (weights, optimizer) = done.summary["checkpointing"], sizes(runner)
    (span,), load = section["load"]["checkpoints"], section["load"]
    assert (span["bytes"], span["distinct_bytes"]) == (3 * weights + optimizer, weights + optimizer)
    assert (load["cached_fraction"], load["verified"], section["restore"]) == (0, True, "restart")
    assert is_proved_but_for_other_tests(load["trust"]) and load["witness"]["bytes"] >= span["distinct_bytes"]
    assert "until the last rank is ready" in done.out


@pytest.mark.parametrize("kind", ["local_fs", "direct_fs"])
@pytest.mark.slow
def test_a_job_of_another_size_reads_its_ranges_and_checks_them(runner, disk, kind):
    assert runner.checkpoints(1, 0, ranks=2).status == 0
    settings = {"run.restore": "restart", "storage.storage_type": kind}
    (span,) = runner.checkpoints(0, 1, settings, ranks=3).summary["checkpointing"]["load"]["checkpoints"]
    assert span["bytes"] == sum(sizes(runner))
    flip_bit(path := next(runner.data.glob("*/*rank_1_*optim*")), 512 * 1001)
    runner.checkpoints(0, 1, settings, ranks=3).error(1, "wrong data at offset 512512", path.name)


def test_without_the_key_another_size_is_refused_and_the_key_is_named(runner):
    runner.checkpoints(1, 0, ranks=2)
    runner.checkpoints(0, 1).error(2, "or set run.restore=restart")
    runner.checkpoints(0, 1, {"run.restore": "restart", "model.num_layers": 3}).error(2, "another model")


def test_a_mapped_load_makes_no_read_call_and_still_finds_a_wrong_byte(runner):
    runner.checkpoints(1, 0)
    launcher, trace = tracing(runner, "read,pread64,preadv,preadv2,mmap")
    assert (
        runner.checkpoints(0, 1, {"run.restore": "serve", "run.restore_access": "mmap"}, launcher=launcher).status == 0
    )
    calls = [line for line in trace().splitlines() if "_states.pt" in line]
    assert calls and all(line.startswith("mmap(") and "model_states" in line for line in calls)
    flip_bit(next(runner.data.glob("*/*model_states*")), 4096)
    runner.checkpoints(0, 1, {"run.restore_access": "mmap"}).error(1, "wrong data at offset 4096")


@pytest.mark.slow
def test_a_mapped_load_holds_no_more_memory_than_its_buffers(runner):
    large = {"model.num_layers": 30}  # 0.4 GB
    runner.checkpoints(1, 0, large)
    read, mapped = (
        runner.checkpoints(0, 1, large | {"run.restore_access": access}).summary["checkpointing"]["load"][
            "peak_rss_bytes"
        ]
        for access in ("read", "mmap")
    )
    assert mapped < read + 2**24


def test_specs_and_scores_tell_the_kinds_of_read_apart(runner, disk, accept, dlio):
    runs = {kind: runner.checkpoints(1, 1, {"run.restore": kind}).results for kind in ("own", "restart", "serve")}
    spec = "restore time: 1 h\nrestart time: 1 h\nmodel load time: 1 h\nread: 1 KB/s"
    for kind, wanted in {"own": [1, 0, 0, 1], "restart": [0, 1, 0, 0], "serve": [0, 0, 1, 0]}.items():
        checks = accept(spec, runs[kind], *ON_A_BUSY_DISK).json["checks"]
        assert [int(check["measured"] is not None) for check in checks] == wanted
    assert checks[1]["read_as"].endswith("it needs a run with run.restore=restart")
    assert checks[3]["read_as"].endswith("run.restore=own, as ranks that read the same files may share a cache")
    (row,) = dlio("score", runs["restart"], "--json").json
    assert (row["mode"], row["fills_mlperf_columns"]) == ("restart", False)
    dlio("compare", runs["own"], runs["serve"]).error(2, "restore is own against serve")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"run.restore": "restart", "incremental.method": "tree"}, "Leave out engines, increments and tiers"),
        ({"run.restore_access": "mmap", "storage.storage_type": "direct_fs"}, "needs the page cache"),
        ({"run.restore": "serve", "checkpoint.mode": "subset", "model.parallelism.data": 4}, "a subset lacks files"),
    ],
)
def test_what_cannot_be_restored_so_is_refused_before_any_write(runner, settings, words):
    runner.checkpoints(1, 1, settings).error(2, words)
    assert not runner.data.exists()


def test_replicas_need_a_shared_folder(runner, network):
    runner.data.mkdir()
    options = {"launcher": network.launcher(alpha=1, beta=1), "env": {"NODE_LOCAL": str(runner.data)}}
    runner.checkpoints(1, 1, ZERO_1 | {"run.restore": "restart"}, **options).error(2, "every host sees")


def test_a_restart_from_s3(runner, bucket):
    settings = {"storage.storage_type": "s3", "checkpoint.checkpoint_folder": bucket.url}
    size_bytes = runner.checkpoints(1, 0, settings).summary["checkpointing"]["size_bytes"]
    load = runner.checkpoints(0, 1, settings | {"run.restore": "restart"}, ranks=2).summary["checkpointing"]["load"]
    assert (load["checkpoints"][0]["bytes"], load["verified"]) == (size_bytes, True)
