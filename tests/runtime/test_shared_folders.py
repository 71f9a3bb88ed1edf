"""Every workload on two hosts that do not see each other's changes at once.

Here they are two bindfs mounts. `make test-cluster` runs the same tests on NFS and on MooseFS.
"""

import json
import os
import shutil

import mounts
import pytest
from support import files_in, overrides

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.io.storage import open_storage

SMALL = {"run.scale": 0.05, "checkpoint.recovery_rank_shift": True}


@pytest.fixture
def hosts(runner):
    with mounts.two_hosts(runner.folder) as hosts:
        runner.data = hosts.folder
        yield hosts


def assert_shifted_and_checked(done):
    load = done.summary["checkpointing"]["load"]
    assert done.summary["num_hosts"] == 2 and load["rank_shifted"] and load["verified"]


def test_one_host_sees_what_the_other_has_just_changed(hosts):
    writer, reader = (open_storage(StorageSettings(), str(client), Activity()) for client in hosts.clients)
    for content in (b"first", b"a longer one", b"less"):
        assert (reader.size("a/file"), reader.get("a/file", 99), list(reader.list("a"))) == (None, None, [])
        writer.make_folder("a")
        for each in (content, content * 2):
            writer.put("a/file", each, True)
            assert (reader.get("a/file", 99), reader.size("a/file")) == (each, len(each))
            assert list(reader.list("a")) == ["file"]
        shutil.rmtree(hosts.clients[0])


@pytest.mark.slow
def test_checkpoints_a_rerun_and_a_later_read(runner, hosts):
    assert_shifted_and_checked(runner.checkpoints(2, 2, SMALL, **hosts.options()))
    smaller = SMALL | {"run.scale": 0.03, "run.keep_checkpoints": 2}
    assert_shifted_and_checked(done := runner.checkpoints(3, 2, smaller, **hosts.options(4)))
    assert_shifted_and_checked(runner.checkpoints(0, 2, smaller, **hosts.options(4)))
    assert sorted(os.listdir(hosts.stored)) == ["global_epoch1_step2", "global_epoch1_step3"]
    assert sum(files_in(hosts.stored).values()) == 2 * done.summary["checkpointing"]["size_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("tiered", [False, True])
def test_increments_and_tiers(runner, hosts, tiered):
    settings = SMALL | {"incremental.method": "tree", "incremental.chunk_size": "4KiB", "incremental.full_every": 2}
    if tiered:  # a shared scratch folder, so that its names go stale too
        settings |= {"tiering.scratch_folder": hosts.folder / "scratch", "run.keep_checkpoints": 2}
    for writes in (3, 3, 0):
        assert_shifted_and_checked(runner.checkpoints(writes, 2, settings, **hosts.options()))


@pytest.mark.slow
def test_generating_training_and_removing_a_dataset(runner, hosts):
    settings = {"dataset.num_subfolders_train": 3, "workflow.checkpoint": True, "reader.file_shuffle": "seed"}
    settings["checkpoint.checkpoint_folder"] = hosts.folder / "checkpoints"
    settings["model.model_size_bytes"] = 5000
    smaller = settings | {"dataset.record_length_bytes": 10_000}
    assert runner.training(settings, generate=True, **hosts.options()).summary["training"]["verified"]
    assert runner.training(smaller, generate=True, **hosts.options(3)).summary["training"]["verified"]
    done = runner.training(smaller | {"dataset.keep_files": False}, **hosts.options())
    assert done.summary["training"]["verified"] and "foreign_files" not in done.warnings
    assert not files_in(hosts.stored / "train")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["-F", "-s 2"])
def test_the_bandwidth_probe(runner, hosts, layout):
    for flags in ("-w -r -k -i 2 -b 128k", "-w -k -b 256k", "-R -b 256k"):
        words = f"{flags} {layout} -C -e -t 64k".split()
        section = runner.dlio("ior", "-o", hosts.folder / "f", *words, **hosts.options()).summary["bandwidth"]
    assert section["read"]["rank_shifted"] and section["read"]["verified"] and not os.listdir(hosts.stored)


@pytest.mark.slow
@pytest.mark.parametrize("write", [True, False], ids=["timed", "prepared"])
def test_the_bandwidth_probe_sees_the_end_of_a_shared_file_that_another_host_wrote_last(runner, hosts, write):
    settings = {"run.folder": hosts.folder, "bandwidth.file_name": "f", "bandwidth.file_per_process": False}
    settings |= {"bandwidth.block_size": "1MiB", "bandwidth.transfer_size": "1MiB", "bandwidth.iterations": 1}
    settings |= {"bandwidth.write": write, "bandwidth.prepare": not write, "bandwidth.direct": False}
    settings["bandwidth.keep_files"] = True
    faults = [{"call": "pwrite", "rank": 1, "path": "/f$", "sleep": 0.1}]
    done = runner.benchmark("workload=large_reads", *overrides(settings), faults=faults, **hosts.options())
    section = done.summary["bandwidth"]
    assert section["read"]["verified"]
    assert json.loads((hosts.stored / ".f.manifest.json").read_text())["file_bytes"] == [2 * 2**20]
    if write and "LAB_MOUNTS" in os.environ:  # two bindfs mounts share the cache of the folder under them
        assert "other_host" in section["write"]["trust"]["proofs"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["-u", "-z 1 -b 2"])
def test_the_metadata_probe(runner, hosts, layout):
    for flags in ("-C -T", "-C -T -E -e 100", "-T -E -e 100 -r"):
        words = f"{flags} {layout} -n 6 -w 100 -N 1 -i 2".split()
        section = runner.dlio("mdtest", "-d", hosts.folder, *words, **hosts.options()).summary["metadata"]
    assert section["operations"]["file_read"]["verified"] and not os.listdir(hosts.stored)


@pytest.mark.slow
def test_the_acceptance_run(runner, hosts):
    settings = {"run.folder": hosts.folder, "run.scale": 0.0003, "bandwidth.iterations": 2, "metadata.iterations": 2}
    settings |= {"bandwidth.transfer_size": "64KiB", "bandwidth.direct": False}
    done = runner.benchmark("workload=acceptance", *overrides(settings), **hosts.options())
    assert len(done.summary["acceptance"]) == 7 and "rank_shift_impossible" not in done.warnings
    assert not files_in(hosts.stored)


@pytest.mark.slow
def test_a_file_that_another_host_has_just_replaced_is_not_taken_for_ours(runner, hosts):
    assert runner.checkpoints(1, 1, SMALL, **hosts.options()).status == 0
    name = "global_epoch1_step1/zero_pp_rank_1_mp_rank_0_model_states.pt"
    (hosts.clients[0] / name).write_text("REAL WEIGHTS")  # host-b wrote it, and remembers it as it was
    runner.checkpoints(1, 1, SMALL, **hosts.options()).error(2, name, "host-b", "run.replace_unmarked")
    assert (hosts.stored / name).read_text() == "REAL WEIGHTS"


@pytest.mark.parametrize("call", ["unlink", "rmdir"])
def test_a_stale_handle_while_tidying_up_does_not_lose_the_run(runner, call):
    settings = {"run.scale": 0.01, "run.keep_checkpoints": 1}
    faults = [{"call": call, "path": "dlio-lease|step1", "errno": "ESTALE"}]
    assert runner.checkpoints(2, 1, settings, faults=faults).summary["checkpointing"]["load"]["verified"]
