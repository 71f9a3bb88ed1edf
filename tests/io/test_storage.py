"""One contract, for every back end that keeps data."""

import itertools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StorageSettings, StreamingSettings
from dlio_benchmark.errors import CorruptError, InputError, MissingError, StorageError
from dlio_benchmark.io.payload import Payload, Recipe
from dlio_benchmark.io.storage import open_storage
from dlio_benchmark.io.streaming import Regions, Streamer, Tuning, tune
from dlio_benchmark.measure.statscounter import Stopwatch
from dlio_benchmark.ownership.lease import LeaseLost

MIB = 2**20
PAYLOAD = Payload(Recipe("seed"), "file")
_names = itertools.count()


@pytest.fixture(params=["local_fs", "direct_fs", "s3"])
def storage(request):
    folder = request.getfixturevalue("bucket").url if request.param == "s3" else request.getfixturevalue("disk")
    return open_storage(StorageSettings(request.param), str(folder), Activity())


def write(storage, key, size, tuning=None):
    streamer = Streamer(tuning or tune(StreamingSettings(), storage.traits, 2), Activity())
    streamer.write(storage, key, size, PAYLOAD.fill, True, watch := Stopwatch(streamer.tuning.threads))
    return streamer, watch


@settings(max_examples=15)
@given(st.sampled_from([0, 1, 4095, 4096, 4097]) | st.integers(0, 12 * MIB), st.integers(1, 4))
def test_any_length_comes_back_whole(storage, size, threads):
    key = f"file{next(_names)}"
    streamer, watch = write(storage, key, size, tune(StreamingSettings(5 * MIB, threads), storage.traits, 1))
    wanted = np.empty(size, np.uint8)
    PAYLOAD.fill(wanted, 0)
    assert storage.size(key) == size == watch.tally(0, 0).size_bytes
    assert storage.get(key, size + 1) == wanted.tobytes()
    streamer.read(storage, key, size, PAYLOAD.first_difference, watch := Stopwatch(threads))
    assert watch.tally(0, 0).size_bytes == size
    streamer.close()
    storage.remove(key)


def test_names(storage):
    storage.make_folder("a b/é")
    write(storage, "a b/é/data", 10)
    storage.put("a b/note", b"old", True)
    storage.put("a b/note", b"newer", False)
    assert (list(storage.list()), sorted(storage.list("a b"))) == (["a b"], ["note", "é"])
    assert (storage.get("a b/note", 100), storage.get("a b/note", 3)) == (b"newer", b"new")
    storage.remove_folder("a b")
    assert storage.size("a b/note") == 5
    storage.remove("a b/note")
    storage.remove("a b/note")
    assert (storage.size("a b/note"), storage.get("a b/note", 9), list(storage.list("none"))) == (None, None, [])


def test_no_name_changes_once_the_lease_has_ended(storage):
    def fence():
        raise LeaseLost("ended")

    write(storage, "old", 10)
    (activity := Activity()).fences.append(fence)
    fenced = storage.reporting_to(activity)
    for change in (
        lambda: write(fenced, "new", 10),
        lambda: fenced.put("note", b"x", False),
        lambda: fenced.remove("old"),
    ):
        with pytest.raises(LeaseLost):
            change()
    assert list(storage.list()) == ["old"]


def test_missing_short_and_existing_files_are_errors(storage):
    write(storage, "file", 5000)
    with pytest.raises(MissingError, match="absent"):
        storage.open("absent", 1)
    with pytest.raises(CorruptError, match="ends at offset 5000"):
        storage.open("file", 5001)
    with pytest.raises(StorageError, match="file"):
        write(storage, "file", 10)
    assert storage.size("file") == 5000


@pytest.mark.parametrize("kind", ["local_fs", "direct_fs"])
def test_short_writes_and_reads_are_carried_on(kind, disk, monkeypatch):
    storage, pwrite, preadv = open_storage(StorageSettings(kind), str(disk), Activity()), os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: min(pwrite(fd, data[:8192], at), 5000))
    monkeypatch.setattr(os, "preadv", lambda fd, out, at: min(preadv(fd, [out[0][:8192]], at), 5000))
    streamer, _ = write(storage, "file", 100_001)
    streamer.read(storage, "file", 100_001, PAYLOAD.first_difference, watch := Stopwatch(4))
    assert watch.tally(0, 0).size_bytes == (disk / "file").stat().st_size == 100_001


def test_a_read_that_delivers_nothing_cannot_pass_on_the_buffers_old_content(tmp_path, monkeypatch):
    storage = open_storage(StorageSettings(), str(tmp_path), Activity())
    streamer, _ = write(storage, "file", 8192, Tuning(8192, 1, MIB))
    monkeypatch.setattr(os, "preadv", lambda fd, out, at: len(out[0]))
    with pytest.raises(CorruptError):
        streamer.read(storage, "file", 8192, PAYLOAD.first_sampled_difference, Stopwatch(1))


@pytest.mark.parametrize(
    ("root", "folder", "location"),
    [
        ("./", "/abs/x", "/abs/x"),
        ("/mnt", "model", "/mnt/model"),
        ("/mnt", "", "/mnt"),
        ("/mnt", "/mnt/model", "/mnt/model"),
        ("rel", "rel/model", "{cwd}/rel/model"),
        ("./", "~/a b", "{home}/a b"),
    ],
)
def test_root_and_folder(root, folder, location):
    storage = open_storage(StorageSettings(storage_root=root), folder, Activity())
    assert storage.locate() == location.format(cwd=os.getcwd(), home=os.path.expanduser("~"))


@pytest.mark.parametrize(
    ("kind", "folder", "modules"),
    [("local_fs", ".", {"posix"}), ("discard", ".", {"discard"}), ("s3", "file:///", {"posix"})],
)
def test_only_the_back_end_in_use_is_imported(kind, folder, modules):
    script = f"""if True:
        import sys
        from dlio_benchmark.activity import Activity
        from dlio_benchmark.config.schema import StorageSettings
        from dlio_benchmark.io.storage import find_setup, open_storage
        settings = StorageSettings({kind!r})
        open_storage(settings, {folder!r}, Activity(), setup=find_setup(settings, {folder!r}))
        print(*sys.modules)"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    names = {name.rpartition(".")[2] for name in loaded if name.startswith("dlio_benchmark.io.storage.")}
    assert names & {"posix", "direct", "discard", "s3", "s3_client"} == modules


@pytest.mark.parametrize(("cache", "chunk_bytes"), [("512K", MIB), ("1280K", MIB // 2), ("2048K", MIB), (None, MIB)])
def test_a_chunk_for_tmpfs_suits_the_cores_cache(tmpfs, tmp_path, monkeypatch, cache, chunk_bytes):
    if cache:
        (tmp_path / "size").write_text(f"{cache}\n")
    monkeypatch.setattr("dlio_benchmark.io.storage.posix._CORE_CACHE_SIZE", tmp_path / "size")
    traits = open_storage(StorageSettings(), str(tmpfs), Activity()).traits
    assert tune(StreamingSettings(), traits, 1).chunk_bytes == chunk_bytes


def test_buffers_stay_within_the_limit(tmp_path):
    local, network, direct = (
        open_storage(StorageSettings(kind), str(tmp_path), Activity()).traits
        for kind in ("local_fs", "parallel_fs", "direct_fs")
    )
    assert [tune(StreamingSettings(), local, cpus).threads for cpus in (0.25, 2, 64)] == [1, 2, 4]
    assert tune(StreamingSettings(), network, 1).threads == 4
    for spares in (False, True):
        tuning = tune(StreamingSettings(memory_limit=MIB), direct, 1, spares=spares)
        assert tuning.threads * tuning.thread_bytes == MIB
    assert tune(StreamingSettings(MIB, 8, 3 * MIB), local, 1).threads == 3
    with pytest.raises(InputError, match="cannot hold one chunk"):
        tune(StreamingSettings(2 * MIB, None, MIB), local, 1)
    with pytest.raises(InputError, match="multiple of 4096"):
        tune(StreamingSettings(5000), direct, 1)


@given(st.integers(0, 40), st.integers(1, 6), st.randoms(use_true_random=False))
def test_threads_read_every_chunk_once(chunks, threads, random):
    regions = Regions(range(chunks), threads)
    running, taken = {thread: regions.offsets(thread) for thread in range(regions.count)}, []
    while running:
        thread = random.choice(list(running))
        if (offset := next(running[thread], None)) is None:
            del running[thread]
        else:
            taken.append(offset)
    assert sorted(taken) == list(range(chunks))


def test_each_thread_reads_a_region_through_its_own_descriptor(tmp_path, monkeypatch):
    storage, preadv, offsets = open_storage(StorageSettings(), str(tmp_path), Activity()), os.preadv, {}
    streamer, _ = write(storage, "file", 12 * 4096, Tuning(4096, 3, MIB))
    in_step = threading.Barrier(3)

    def noting(fd, out, offset):
        offsets.setdefault(fd, []).append(offset // 4096)
        in_step.wait(30)
        return preadv(fd, out, offset)

    monkeypatch.setattr(os, "preadv", noting)
    streamer.read(storage, "file", 12 * 4096, PAYLOAD.first_difference, Stopwatch(3))
    assert sorted(offsets.values()) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
