"""Checkpoints through scratch, under MPI."""

import os
import random
import re
import shutil

import pytest
from support import files_in, processes_with, wait_for_calls, wait_until

GIB = 2**30
SLOW_SECONDS = 0.4  # for each of a rank's two files
SLOW_TIER = [{"call": "fsync", "path": r"/data/.*\.(pt|delta)$", "sleep": SLOW_SECONDS}]


def tiered(scratch, mode="async", **keys):
    return {"tiering.scratch_folder": scratch, "tiering.mode": mode} | {
        k.replace("__", "."): v for k, v in keys.items()
    }


def restarted(done):
    """The step and the tier of each read."""
    section = done.summary["checkpointing"]
    assert section["load"]["verified"]
    return [(int(load["name"].rpartition("step")[2]), load["source"]) for load in section["load"]["checkpoints"]]


def whole_steps(folder):
    manifests = folder.glob("*/.manifest.json")
    return sorted(int(path.parent.name.rpartition("step")[2]) for path in manifests if '"complete"' in path.read_text())


@pytest.mark.slow
def test_a_blocking_drain_is_blocked_time(runner, tmpfs):
    done = runner.checkpoints(3, 3, tiered(tmpfs, "sync"), ranks=2, faults=SLOW_TIER)
    section = done.summary["checkpointing"]
    for save in section["save"]["checkpoints"]:
        assert save["blocked_seconds"] == save["duration_seconds"] > save["drain_seconds"] > 2 * SLOW_SECONDS
        assert save["bytes"] == section["size_bytes"] == sum(files_in(runner.data / save["name"]).values())
    assert restarted(done) == [(3, "scratch"), (2, "scratch"), (1, "persistent")]
    assert section["tiering"]["peak_backlog_checkpoints"] == 0 and "2 of 3 reads" in done.warnings["scratch_reads"]
    assert runner.checkpoints(0, 3, ranks=2).summary["checkpointing"]["load"]["verified"]  # ordinary checkpoints


@pytest.mark.slow
def test_training_goes_on_while_the_drain_is_held_up(runner, tmpfs):
    faults = [{"call": "pwrite", "path": "/data/.*step1/", "rank": 1, "times": 1, "sleep": 6}]
    job = runner.start_checkpoints(4, 0, tiered(tmpfs), ranks=2, faults=faults)
    wait_until(lambda: whole_steps(tmpfs) == [1, 2])
    assert whole_steps(runner.data) == [] and len(list(tmpfs.glob("global_*"))) == 2
    done = job.finish()
    section, saves = done.summary["checkpointing"], done.summary["checkpointing"]["save"]["checkpoints"]
    assert saves[0]["duration_seconds"] > saves[0]["blocked_seconds"] + 6 and not saves[1]["drain_wait_seconds"]
    assert saves[2]["blocked_seconds"] > saves[2]["wait_seconds"] >= saves[2]["drain_wait_seconds"] > 0.5
    assert (saves[2]["backlog_checkpoints"], saves[2]["backlog_bytes"]) == (2, 2 * section["size_bytes"])
    rates = [section["size_bytes"] / GIB / save["duration_seconds"] for save in saves]
    assert done.summary["metric"]["save_checkpoint_io_mean_GB_per_second"] == pytest.approx(sum(rates) / 4)
    assert "drain_behind" in done.warnings and (whole_steps(tmpfs), whole_steps(runner.data)) == ([3, 4], [1, 2, 3, 4])


def test_a_drain_is_committed_while_the_next_save_is_held_up(runner, tmpfs):
    faults = [{"call": "fsync", "path": "^/dev/shm/.*step2/.*pt", "sleep": 600}, *SLOW_TIER]
    job = runner.start_checkpoints(2, 0, tiered(tmpfs), ranks=2, faults=faults)
    wait_until(lambda: whole_steps(runner.data) == [1])
    assert job.process.poll() is None


@pytest.mark.slow
def test_one_slow_ranks_backlog_is_not_counted_twice_in_the_drains_rate(runner, tmpfs):
    settings = tiered(tmpfs, tiering__scratch_versions=4, model__parallelism__zero_stage=0)
    saves = runner.checkpoints(4, 0, settings, ranks=2, faults=SLOW_TIER).summary["checkpointing"]["save"][
        "checkpoints"
    ]
    assert (
        sum(save["drain_seconds"] for save in saves)
        < sum(save["blocked_seconds"] for save in saves) + saves[-1]["duration_seconds"] + 1
    )


@pytest.mark.slow
def test_training_never_waits_for_the_slow_tiers_manifests(runner, tmpfs):
    settings = tiered(tmpfs, workflow__checkpoint=True, checkpoint__fsync=True, checkpoint__steps_between_checkpoints=2)
    settings |= {"checkpoint.checkpoint_folder": runner.folder / "saved", "tiering.scratch_versions": 3}
    faults = [{"call": "fsync", "path": "/saved/.*manifest", "sleep": 600}]
    runner.start_training(settings, generate=True, faults=faults)
    wait_until(lambda: whole_steps(tmpfs) == [2, 4, 6])


@pytest.mark.slow
def test_a_slow_removal_does_not_keep_a_durable_checkpoint_in_the_backlog(runner, tmpfs):
    settings = tiered(tmpfs, run__keep_checkpoints=1, tiering__scratch_versions=1)
    runner.start_checkpoints(3, 0, settings, faults=[{"call": "unlink", "path": "/data/.*pt$", "sleep": 600}])
    wait_until(lambda: (tmpfs / "global_epoch1_step3").exists())


@pytest.mark.slow
def test_a_file_cut_short_in_scratch_is_not_drained_as_whole(runner, tmpfs):
    job = runner.start_checkpoints(2, 0, tiered(tmpfs), faults=[SLOW_TIER[0] | {"sleep": 4, "times": 1}])
    wait_until(lambda: whole_steps(tmpfs) == [1, 2])
    os.truncate(cut := next(tmpfs.glob("*step2/*optim*")), 1000)
    job.finish().error(1, cut, "ends at offset 1000")
    assert whole_steps(runner.data) == [1]


@pytest.mark.slow
def test_scratch_counts_only_if_it_is_sound_and_this_folders(runner, tmpfs):
    assert runner.checkpoints(4, 0, tiered(tmpfs)).status == runner.checkpoints(2, 0, tiered(tmpfs)).status == 0
    assert whole_steps(tmpfs) == [1, 2]
    (tmpfs / "global_epoch1_step2/.manifest.json").write_text("")
    done = runner.checkpoints(0, 2, tiered(tmpfs))
    assert restarted(done) == [(2, "persistent"), (1, "scratch")] and "damaged" in done.warnings["restart_skipped"]
    assert runner.checkpoints(1, 0, tiered(tmpfs, checkpoint__checkpoint_folder=runner.data / "other")).status == 0
    done = runner.checkpoints(0, 1, tiered(tmpfs))
    assert restarted(done) == [(2, "persistent")] and "written for" in done.warnings["restart_skipped"]
    (link := runner.folder / "link").symlink_to(runner.data / "other")
    assert restarted(runner.checkpoints(0, 1, tiered(tmpfs, checkpoint__checkpoint_folder=link))) == [(1, "scratch")]


@pytest.mark.parametrize("method", ["full", "list"])
@pytest.mark.slow
def test_a_job_killed_in_a_drain_restarts_from_scratch_or_else_from_the_last_drained(runner, tmpfs, method):
    settings = tiered(tmpfs, incremental__method=method, run__keep_checkpoints=1, tiering__scratch_versions=1)
    faults = [{"call": "pwrite", "path": "/data/.*step3/", "rank": 1, "after": 1, "signal": "SIGKILL"}]
    assert runner.checkpoints(4, 0, settings, ranks=2, faults=faults).status != 0
    assert restarted(runner.checkpoints(0, 1, settings, ranks=2)) == [(3, "scratch")]
    shutil.rmtree(tmpfs / "global_epoch1_step3")
    if method == "list":
        (tmpfs / "global_epoch1_step1/rank_0.delta").unlink()
    done = runner.checkpoints(0, 1, settings, ranks=2)
    assert (
        restarted(done) == [(2, "mixed" if method == "list" else "persistent")] and "restart_skipped" in done.warnings
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"call": "pwrite", "path": "/data/", "errno": "ENOSPC"}, ["drain of global_epoch1_step1 failed", "No space"]),
        ({"call": "preadv", "path": "^/dev/shm/.*pt", "errno": "EIO"}, ["drain of", "/dev/shm/", "Input/output"]),
    ],
)
def test_a_failed_drain_fails_the_run_without_waiting_for_the_pause(runner, tmpfs, fault, words):
    settings = tiered(tmpfs, checkpoint__time_between_checkpoints=600)
    runner.checkpoints(2, 0, settings, ranks=2, faults=[fault | {"rank": 1}]).error(1, "rank 1", *words)
    assert whole_steps(runner.data) == []


@pytest.mark.slow
def test_slow_manifests_are_not_called_stuck(runner, tmpfs):
    faults = [{"call": "fsync", "path": "/data/.*manifest", "after": 3, "sleep": 2}]
    settings = tiered(tmpfs, "sync", run__stall_timeout=3, run__keep_checkpoints=1)
    assert runner.checkpoints(2, 0, settings, faults=faults).status == 0 and whole_steps(runner.data) == [2]


@pytest.mark.parametrize(
    ("writes", "call", "path"),
    [(1, "fsync", "/data/.*optim"), (2, "fsync", "/data/.*manifest"), (2, "preadv", "/dev/shm/")],
)
@pytest.mark.slow
def test_a_stuck_drain_is_named_even_in_a_pause(runner, tmpfs, writes, call, path):
    settings = tiered(tmpfs, run__stall_timeout=3, checkpoint__time_between_checkpoints=600)
    done = runner.checkpoints(
        writes, 0, settings, ranks=2, faults=[{"call": call, "path": path, "rank": 0, "sleep": 600}]
    )
    assert re.search(path, done.error(1, "rank 0", "the drain of global_epoch1_step1", "stuck"))
    shutil.rmtree(tmpfs / "global_epoch1_step1")
    runner.checkpoints(0, 1, tiered(tmpfs), ranks=2).error(0, "no checkpoint")


@pytest.mark.slow
def test_refusals_and_warnings(runner, tmpfs):
    runner.checkpoints(settings=tiered(f"{runner.data}/.")).error(2, "is the checkpoint folder")
    (tmpfs / "file").touch()
    runner.checkpoints(settings=tiered(tmpfs / "file")).error(2, tmpfs / "file")
    runner.checkpoints(settings=tiered("s3://bucket/scratch")).error(2, "tiering.scratch_folder")
    huge = {"storage.storage_type": "discard", "model.transformer.hidden_size": 2**19}
    runner.checkpoints(1, 0, tiered(tmpfs) | huge).error(2, tmpfs, "tiering.scratch_versions")
    assert not runner.data.exists()
    assert "scratch_not_apart" in runner.checkpoints(1, 0, tiered(runner.data / "scratch")).warnings
    assert "tiering" in runner.checkpoints(1, 0, {"tiering.mode": "sync"}).warnings["ignored_key"]


@pytest.mark.parametrize("method", ["full", "tree"])
@pytest.mark.slow
def test_a_drain_to_s3(runner, tmpfs, bucket, method):
    settings = tiered(tmpfs, incremental__method=method, storage__storage_type="s3")
    settings["checkpoint.checkpoint_folder"] = bucket.url
    assert runner.checkpoints(3, 0, settings).status == 0
    done = runner.checkpoints(0, 2, settings | {"tiering.scratch_folder": tmpfs / "new"})
    assert restarted(done) == [(3, "persistent"), (2, "persistent")]


def test_a_drain_with_o_direct(runner, disk, tmpfs):
    settings = tiered(
        tmpfs, storage__storage_type="direct_fs", tiering__scratch_versions=1, incremental__method="basic"
    )
    done = runner.checkpoints(3, 3, settings | {"incremental.full_every": 2, "streaming.verify": "full"})
    assert restarted(done) == [(3, "scratch"), (2, "persistent"), (1, "persistent")]


@pytest.mark.slow
def test_a_host_whose_scratch_is_gone_restarts_from_the_persistent_tier(runner, network):
    (scratch := runner.folder / "scratch").mkdir()
    options = {"launcher": network.launcher(alpha=2, beta=1, gamma=1), "env": {"NODE_LOCAL": str(scratch)}}
    settings = tiered(scratch, incremental__method="tree")
    assert restarted(runner.checkpoints(3, 1, settings, **options)) == [(3, "scratch")]
    shifted = runner.checkpoints(0, 1, settings | {"checkpoint.recovery_rank_shift": True}, **options)
    assert restarted(shifted) == [(3, "persistent")] and "container" in shifted.warnings["rank_shift_impossible"]
    shutil.rmtree(f"{scratch}.beta")
    load = runner.checkpoints(0, 1, settings, **options).summary["checkpointing"]["load"]["checkpoints"][0]
    assert (load["name"], load["source"], load["ranks_from_scratch"]) == ("global_epoch1_step3", "mixed", 3)
    manifest = runner.data / "global_epoch1_step3/.manifest.json"
    manifest.write_text(manifest.read_text().replace("complete", "writing"))
    assert restarted(runner.checkpoints(0, 1, settings, **options)) == [(2, "mixed")]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_job_killed_at_a_random_moment_restarts_from_its_newest_whole_version(runner, tmpfs, seed):
    chance = random.Random(seed)
    settings = {"incremental.method": ["tree", "full"][seed % 4 == 3], "incremental.full_every": 3}
    settings |= {"run.keep_checkpoints": chance.choice([1, 2]), "streaming.verify": "full"}
    if seed % 4:
        settings |= tiered(tmpfs, chance.choice(["sync", "async"]), tiering__scratch_versions=chance.choice([1, 2]))
    mark = runner.folder / "calls"
    faults = [{"call": call, "path": "global_epoch", "touch": str(mark)} for call in ("fsync", "unlink", "replace")]
    job = runner.start_checkpoints(500, 0, settings, ranks=2, faults=faults)
    log = job.results / "dlio.log"
    wait_until(lambda: log.exists() and "slowest" in log.read_text())
    wait_for_calls(mark, mark.stat().st_size + chance.randint(1, 80))
    job.kill()
    job.finish()
    wait_until(lambda: not processes_with(job.token))
    durable = max(map(int, re.findall(r"save (\d+) of .*slowest", log.read_text())))
    newest = max(whole_steps(tmpfs) + whole_steps(runner.data))
    assert restarted(runner.checkpoints(0, 1, settings, ranks=2))[0][0] == newest >= durable
    if seed % 4:
        done = runner.checkpoints(0, 1, settings | {"tiering.scratch_folder": tmpfs / "new"}, ranks=2)
        assert restarted(done) == [(max(whole_steps(runner.data)), "persistent")] and restarted(done)[0][0] >= durable
