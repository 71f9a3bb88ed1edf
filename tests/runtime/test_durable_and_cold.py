"""The system calls that make a write durable and a read cold."""

import os
import re

import pytest
from support import tracing

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.io.storage import open_storage

OWN = "zero_pp_rank_0_mp_rank_0"


def test_a_manifest_is_synced_then_renamed_then_its_folders_are_synced(tmp_path, monkeypatch):
    calls, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append(os.readlink(f"/proc/self/fd/{fd}")) or fsync(fd))
    monkeypatch.setattr(os, "replace", lambda *paths: calls.append("rename") or replace(*paths))
    storage = open_storage(StorageSettings(), str(tmp_path), Activity())
    storage.make_folder("step")
    storage.put("step/manifest", b"whole", durable=True)
    assert calls == [f"{tmp_path}/step/manifest.draft", "rename", f"{tmp_path}/step", str(tmp_path)]


def test_a_checkpoints_data_is_durable_before_its_manifest_says_so(runner, disk):
    launcher, trace = tracing(runner, "fsync")
    assert runner.checkpoints(1, 0, {"run.scale": 0.01, "streaming.threads": 1}, launcher=launcher).status == 0
    synced = re.findall(r"fsync\(\d+<.*(manifest|_states)", trace())
    assert synced == ["manifest", "_states", "_states", "manifest"]


def test_a_dataset_is_synced_before_its_manifest_says_that_it_is_complete(runner, disk):
    mark = runner.folder / "completing"
    launcher, trace = tracing(runner, "syncfs")
    faults = [{"call": "replace", "path": r"\.train\.", "after": 1, "touch": str(mark), "errno": "EIO"}]
    runner.training({"workflow.train": False}, generate=True, launcher=launcher, faults=faults).error(1)
    assert mark.exists() and f"<{runner.data}>" in trace()


@pytest.mark.slow
def test_files_past_the_first_few_are_evicted_as_they_are_opened(runner, disk):
    assert runner.training({"workflow.train": False}, generate=True).status == 0
    launcher, trace = tracing(runner, "fadvise64")
    few = {"DLIO_CONSTANTS": '{"workloads.training.epoch._EVICTED_FILES": 3}'}
    assert runner.training(launcher=launcher, env=few, clock="simulated").status == 0
    assert set(map(int, re.findall(r"img_(\d+)_of.*DONTNEED", trace()))) == set(range(12))


def test_a_job_that_only_writes_leaves_nothing_in_the_cache_for_a_later_one(runner, disk):
    launcher, trace = tracing(runner, "fadvise64")
    assert runner.checkpoints(1, 0, {"run.scale": 0.01}, launcher=launcher).status == 0
    assert set(re.findall(r"(\w+)_states.pt.*DONTNEED", trace())) == {f"{OWN}_model", f"{OWN}_optim"}


@pytest.mark.parametrize(
    ("command", "files"),
    [("ior -o f -w -r -F", {"f.00000000"}), ("mdtest -n 2 -F -w 9 -e 9", {"file.0.0", "file.0.1"})],
)
def test_a_probe_evicts_its_files_before_it_reads_them(runner, disk, command, files):
    launcher, trace = tracing(runner, "fadvise64")
    assert runner.dlio(*command.split(), launcher=launcher).summary["environment"]["storage"]["write_behind"] is False
    assert set(re.findall(r"([^/]+)>.*DONTNEED", trace())) == files


def counting_flush(runner):
    """The setting, and a function that tells how often the command has run."""
    log, script = runner.folder / "flushes", runner.folder / "flush"
    script.write_text(f"#!/bin/sh\necho >> {log}\n")
    script.chmod(0o755)
    return {"run.flush_command": script}, lambda: len(log.read_text())


def test_the_flush_command_runs_once_on_a_host_before_each_epoch(runner):
    setting, count = counting_flush(runner)
    assert runner.training(setting | {"train.epochs": 3}, generate=True, ranks=2).status == 0 and count() == 3


def test_the_flush_command_runs_before_each_read_of_a_probe(runner):
    setting, count = counting_flush(runner)
    keys = [f"run.flush_command={setting['run.flush_command']}", "bandwidth.iterations=2", "bandwidth.block_size=16MiB"]
    assert runner.benchmark("workload=large_reads", *(f"workload.{key}" for key in keys)).status == 0 and count() == 2
