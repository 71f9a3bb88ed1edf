import json
import os
import pty
import re
import subprocess
from datetime import datetime
from statistics import fmean

import pytest
import yaml
from support import TESTS, TINY, files_in, overrides, strict_json, tracing

GIB = 2**30
OPTIMIZER = "optim_states"


def traced(runner, calls, *arguments, **options):
    launcher, trace = tracing(runner, calls)
    return runner.checkpoints(*arguments, launcher=launcher, **options), trace()


def test_a_combined_run(runner):
    done = runner.checkpoints(3, 2, ranks=2, extra=["++hydra.output_subdir=dlio_config"])
    summary, section = done.summary, done.summary["checkpointing"]
    stored = files_in(runner.data)
    assert (section["size_bytes"] * 3, section["files"] * 3) == (sum(stored.values()), len(stored))
    assert sorted(os.listdir(runner.data)) == [f"global_epoch1_step{step}" for step in (1, 2, 3)]
    assert summary["metric"]["checkpoint_size_GB"] == section["size_bytes"] / GIB
    for phase, count in (("save", 3), ("load", 2)):
        durations, gib = section[phase]["durations_seconds"], section["size_bytes"] / GIB
        assert len(durations) == count
        mean = summary["metric"][f"{phase}_checkpoint_io_mean_GB_per_second"]
        assert mean == section[phase]["rate_mean_gib_per_second"] == pytest.approx(fmean(gib / d for d in durations))
        aggregate = summary["metric"][f"{phase}_checkpoint_io_aggregate_GB_per_second"]
        assert aggregate == pytest.approx(gib * count / sum(durations))
        latency, buffers = section[phase]["latency_seconds"], section[phase]["buffers"]
        assert 0 < latency["p50"] <= latency["p99"] <= latency["max"] <= max(durations)
        assert 0 < buffers["peak_bytes"] <= buffers["limit_bytes"]
        assert sum(section[phase]["checkpoints"][0]["timeline"]["bytes"]) == section["size_bytes"]
    assert section["load"]["verified"] and "4.3.4" in [rule["id"] for rule in section["rules"]]

    assert all(type(value) is float for value in summary["metric"].values())
    assert (summary["num_accelerators"], summary["num_hosts"], len(summary["host_memory_GB"])) == (2, 1, 1)
    assert (
        datetime.fromisoformat(summary["start"]).tzinfo
        is None
        is not datetime.fromisoformat(summary["ended_utc"]).tzinfo
    )
    assert set(files_in(done.results)) == {
        "summary.json", "dlio.log", "0_output.json", "0_per_epoch_stats.json",
        "dlio_config/config.yaml", "dlio_config/hydra.yaml", "dlio_config/overrides.yaml",
    }  # fmt: skip
    assert (
        yaml.safe_load((done.results / "dlio_config/config.yaml").read_text())["workload"]["model"]["num_layers"] == 2
    )
    recorded = yaml.safe_load((done.results / "dlio_config/overrides.yaml").read_text())
    assert recorded[0] == "workload=llama3_8b" and not any("hydra" in override for override in recorded)
    assert "aggregate" in done.out and str(done.results) in done.out and "save 1 of 3" not in done.out
    assert "memory:" in done.err and "\r" not in done.err and len(done.err.splitlines()) < 15


@pytest.mark.slow
def test_split_runs_in_different_time_zones(runner):
    write = runner.checkpoints(2, 0, ranks=2, env={"TZ": "UTC0"}).summary
    read = runner.checkpoints(0, 2, {"streaming.verify": "full"}, ranks=2, env={"TZ": "CST6"}).summary
    assert not any("load" in key for key in write["metric"]) and "load" not in write["checkpointing"]
    assert not any("save" in key for key in read["metric"]) and "save" not in read["checkpointing"]
    assert (
        read["checkpointing"]["load"]["verified"]
        and read["checkpointing"]["payload"] == write["checkpointing"]["payload"]
    )
    assert read["started_utc"] > write["ended_utc"] and read["start"] < write["end"]


def test_a_checkpoint_lasts_until_the_slowest_rank_is_done(runner):
    done = runner.checkpoints(1, 0, ranks=2, faults=[{"call": "pwrite", "rank": 1, "sleep": 2, "times": 1}])
    save = done.summary["checkpointing"]["save"]
    assert done.summary["metric"]["save_checkpoint_duration_mean_seconds"] >= 2
    assert save["checkpoints"][0]["slowest_rank"] == 1 and save["latency_seconds"]["max"] >= 2
    assert save["rank0_rate_mean_gib_per_second"] > save["rate_mean_gib_per_second"]
    assert "client_cpu" not in done.warnings


@pytest.mark.parametrize(
    ("call", "part"), [("open", "open_seconds"), ("fsync", "sync_seconds"), ("close", "close_seconds")]
)
def test_open_sync_and_close_are_timed(runner, call, part):
    done = runner.checkpoints(1, 0, faults=[{"call": call, "path": OPTIMIZER, "sleep": 50}], clock="simulated")
    timed = done.summary["checkpointing"]["save"]["checkpoints"][0]
    assert timed["duration_seconds"] == pytest.approx(50, abs=0.01) == timed[part]


def test_manifests_removals_and_eviction_are_not_timed(runner):
    untimed = [("unlink", OPTIMIZER), ("replace", "manifest"), ("mkdir", "global_"), ("posix_fadvise", OPTIMIZER)]
    faults = [{"call": call, "path": path, "sleep": 100} for call, path in untimed]
    settings = {"run.keep_checkpoints": 1, "run.scale": 0.01}
    section = runner.checkpoints(2, 1, settings, faults=faults, clock="simulated").summary["checkpointing"]
    assert max(section["save"]["durations_seconds"] + section["load"]["durations_seconds"]) < 0.01


@pytest.mark.slow
def test_the_pause_lies_between_checkpoints(runner):
    settings = {"checkpoint.time_between_checkpoints": 1, "run.keep_checkpoints": 1, "run.scale": 0.01}
    done = runner.checkpoints(2, 1, settings, faults=[{"call": "unlink", "path": OPTIMIZER, "sleep": 1}])
    stats = strict_json((done.results / "0_per_epoch_stats.json").read_text())["1"]
    spans = [
        [datetime.fromisoformat(stats[key][end]) for end in ("start", "end")]
        for key in ("save_ckpt1", "save_ckpt2", "load_ckpt1")
    ]
    assert (spans[1][0] - spans[0][1]).total_seconds() >= 2 and (spans[2][0] - spans[1][1]).total_seconds() >= 1
    assert (spans[2][1] - spans[2][0]).total_seconds() == pytest.approx(stats["load_ckpt1"]["duration"], abs=1e-5)
    assert done.summary["checkpointing"]["load"]["durations_seconds"] == [stats["load_ckpt1"]["duration"]]


@pytest.mark.parametrize("fsync", [True, False])
def test_fsync_is_obeyed(runner, fsync):
    done, trace = traced(runner, "fsync,fdatasync,syncfs,sync", 2, 1, {"checkpoint.fsync": fsync})
    assert len(re.findall(r"sync\(\d+<.*\.pt>", trace)) == 4 * fsync
    assert ("sync(" in trace) == fsync == ("fsync_off" not in done.warnings)


def test_direct_io_is_used(runner, disk):
    done, trace = traced(runner, "openat,pwrite64", 1, 1, {"storage.storage_type": "direct_fs", "run.scale": 0.333})
    assert (
        len(re.findall(r'\.pt", O_WRONLY.*O_DIRECT', trace))
        == len(re.findall(r'\.pt", O_RDONLY.*O_DIRECT', trace))
        == 2
    )
    assert sum(files_in(runner.data).values()) == done.summary["checkpointing"]["size_bytes"]
    assert done.summary["environment"]["storage"]["io_mode"] == "direct"


def test_direct_io_is_tried_before_anything_is_removed(runner):
    assert runner.checkpoints(1, 0).status == 0
    faults = [{"call": "pwritev", "path": "dlio-trial", "errno": "EINVAL", "after": 2}]
    runner.checkpoints(1, 0, {"storage.storage_type": "direct_fs"}, faults=faults).error(2, "refuses O_DIRECT")
    assert runner.dlio("verify", runner.data).status == 0


def test_direct_io_never_falls_back(runner):
    faults = [{"call": "open", "path": r"\.pt$", "errno": "EINVAL", "times": 1}]
    runner.checkpoints(1, 0, {"storage.storage_type": "direct_fs"}, faults=faults).error(1, "refuses O_DIRECT")


@pytest.mark.slow
def test_a_long_buffered_write_is_pushed_out_as_it_goes(runner, disk):
    settings = {"model.num_layers": 40, "checkpoint.fsync": False, "streaming.threads": 1}
    done, trace = traced(runner, "pwrite64,sync_file_range", 1, 0, settings)
    written = clean = dirtiest = 0
    for line in re.findall(f".*{OPTIMIZER}.*", trace):
        if match := re.search(r"pwrite64\(.*, (\d+), (\d+)", line):
            written = int(match[1]) + int(match[2])
        elif match := re.search(r", (\d+), (\d+), \S*WAIT", line):
            clean = max(clean, int(match[1]) + int(match[2]))
        dirtiest = max(dirtiest, written - clean)
    assert done.status == 0 and written > 400e6 and dirtiest <= 257 * 2**20


def test_reads_from_disk_are_cold(runner, disk):
    done = runner.checkpoints(1, 2, {"checkpoint.fsync": False, "run.keep_checkpoints": 1}, ranks=2)
    assert done.summary["checkpointing"]["load"]["cached_fraction"] < 0.01 and "cached_reads" not in done.warnings
    assert {"small_data", "shared_file_system"} <= done.warnings.keys() and done.summary["potential_caching"] == [1]


def test_a_failed_eviction_shows(runner, disk):
    done = runner.checkpoints(faults=[{"call": "posix_fadvise", "skip": True}])
    assert done.summary["checkpointing"]["load"]["cached_fraction"] > 0.9 and "cached_reads" in done.warnings


def test_reads_from_memory_are_flagged(runner, disk, tmpfs):
    done = runner.checkpoints(settings={"checkpoint.checkpoint_folder": tmpfs})
    assert done.summary["checkpointing"]["load"]["cached_fraction"] == 1
    assert "cached_reads" in done.warnings and "shared_file_system" not in done.warnings


@pytest.mark.slow
def test_a_step_in_the_rate_is_flagged(runner):
    faults = [{"call": "fsync", "path": OPTIMIZER, "after": 3, "sleep": 1}]
    assert "dlio diagnose" in runner.checkpoints(6, 0, {"run.scale": 0.01}, faults=faults).warnings["rate_step"]


def test_discard_stores_nothing_and_says_so(runner):
    done = runner.checkpoints(2, 2, {"storage.storage_type": "discard"}, ranks=2)
    assert "discard" in done.warnings and not done.summary["checkpointing"]["load"]["verified"]
    assert not runner.data.exists()


@pytest.mark.slow
def test_reads_go_round_the_kept_checkpoints(runner):
    settings = {"run.keep_checkpoints": 2, "run.scale": 0.1}
    done = runner.checkpoints(4, 3, settings, ranks=2)
    names = [span["name"][-1] for span in done.summary["checkpointing"]["load"]["checkpoints"]]
    assert names == ["3", "4", "3"] and sorted(os.listdir(runner.data)) == [
        "global_epoch1_step3",
        "global_epoch1_step4",
    ]
    assert done.summary["checkpointing"]["mode"] == "scaled" and "scaled" in done.warnings
    assert "scaled" in done.out and "scaled" in done.err
    assert len(runner.checkpoints(0, 5, settings, ranks=2).summary["checkpointing"]["load"]["checkpoints"]) == 5


def test_ranks_with_nothing_to_write(runner):
    done = runner.checkpoints(settings={"model.parallelism.zero_stage": 0}, ranks=3)
    assert sum(files_in(runner.data).values()) == done.summary["checkpointing"]["size_bytes"]


@pytest.mark.slow
def test_no_block_repeats_across_ranks_checkpoints_and_runs(runner):
    blocks = []
    for _ in range(2):
        assert runner.checkpoints(2, 0, {"run.scale": 0.1}, ranks=2).status == 0
        for content in (path.read_bytes() for path in runner.data.glob("*/*.pt")):
            blocks += [content[at : at + 4096] for at in range(0, len(content) - 4096, 4096)]
    assert len(set(blocks)) == len(blocks) > 2000


def test_threads_follow_the_affinity_mask(runner):
    done = runner.checkpoints(launcher=["taskset", "-c", min(os.sched_getaffinity(0))])
    assert done.summary["checkpointing"]["save"]["buffers"]["count"] == 1


@pytest.mark.slow
def test_the_flush_command_runs_without_a_shell(runner):
    assert runner.checkpoints(settings={"run.flush_command": "touch 'a;b' $HOME"}, ranks=2).status == 0
    assert (runner.folder / "a;b").exists() and (runner.folder / "$HOME").exists()
    runner.checkpoints(settings={"run.flush_command": "false"}).error(1, "run.flush_command exited with status 1")


def test_no_secret_reaches_a_file_or_a_stream(runner):
    settings = {
        "storage.storage_options.secret_access_key": "hunter2",
        "storage.storage_options.x": "${oc.env:MY_TOKEN}",
    }
    done = runner.checkpoints(settings=settings, env={"MY_TOKEN": "hunter2hunter2"})
    texts = [path.read_text() for path in done.results.rglob("*") if path.is_file()]
    assert done.status == 0 and not any("hunter2" in text for text in [*texts, done.out, done.err])


@pytest.mark.slow
def test_a_sweep_gives_each_run_its_own_folder(runner):
    done = runner.checkpoints(settings={"streaming.threads": "1,3"}, extra=["--multirun"], ranks=2)
    summaries = [json.loads((done.results / f"{number}/summary.json").read_text()) for number in (0, 1)]
    assert [summary["checkpointing"]["save"]["buffers"]["count"] for summary in summaries] == [1, 3]


def test_help_version_and_cfg(runner):
    assert runner.benchmark("--help", ranks=2).out.count("llama3_405b") == 1
    assert re.fullmatch(r"dlio_benchmark \d+\.\d+\.\d+\n", runner.benchmark("--version").out)
    shown = runner.benchmark("workload=llama3_1t", "--cfg", "job", "workload.run.scale=0.5").out
    assert yaml.safe_load(shown)["workload"]["run"] == {"scale": 0.5}


def test_a_terminal_gets_a_bar_even_through_mpirun(runner):
    ours, theirs = pty.openpty()
    counts = {"checkpoint.num_checkpoints_write": 1, "checkpoint.num_checkpoints_read": 0}
    command = [
        "mpirun",
        "-n",
        "2",
        "python",
        TESTS / "inject.py",
        "dlio_benchmark",
        "workload=llama3_8b",
    ]
    environment = os.environ | {"DLIO_INJECT": json.dumps([{"call": "pwrite", "sleep": 0.05}])}
    subprocess.run([*command, *overrides(TINY | counts)], cwd=runner.folder, env=environment, stderr=theirs, check=True)
    assert re.search(r"save 1 of 1 \[#+\.*\] +\d+% .*iB/s .* left", os.read(ours, 65536).decode())
    assert len(list(runner.folder.glob("hydra_log/llama_8b/*/summary.json"))) == 1


def test_a_sweep_is_checked_before_its_first_run(runner):
    runner.checkpoints(settings={"model.parallelism.tensor": "1,3"}, extra=["--multirun"]).error(2, "multiple of 3")
    assert not list(runner.folder.iterdir())
