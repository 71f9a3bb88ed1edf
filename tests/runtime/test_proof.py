"""Each part of the rule for many files, of which only some are read."""

import os
import time

import pytest

from dlio_benchmark.activity import Activity
from dlio_benchmark.config.schema import StorageSettings
from dlio_benchmark.io.storage import open_storage
from dlio_benchmark.runtime.ownership import proof
from dlio_benchmark.runtime.ownership.proof import Coverage, CoveredFile, Examiner, NotOurs

COUNT, OURS = 200, b"ours"


class Files:
    """A glance sees the first two bytes of a file, and a thorough look all of them."""

    def __init__(self, folder):
        self.folder, self.read = folder, set()
        self.key_of = str
        for number in range(COUNT):
            (folder / str(number)).write_bytes(OURS)

    def finish(self):
        """Write the manifest, later than every file and earlier than any change to come."""
        time.sleep(0.02)
        (self.folder / "manifest").touch()
        time.sleep(0.02)

    def is_in(self, storage, key, status, thorough):
        self.read.add(key)
        return (self.folder / key).read_bytes().startswith(OURS if thorough else OURS[:2])

    def examine(self, finished=True):
        coverage = Coverage(
            "manifest", finished, COUNT, lambda number: CoveredFile(self.key_of(number), 4, lambda: self)
        )
        storage = open_storage(StorageSettings(), str(self.folder), Activity())
        return Examiner(storage, coverage, Activity()).require_ours(coverage.files(), "")


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def no_sample(monkeypatch):
    monkeypatch.setattr(proof, "_SAMPLED_FILES", 0)


def test_only_a_sample_of_unchanged_files_is_read(files):
    files.finish()
    assert files.examine().files == COUNT and 16 < len(files.read) <= 33


def test_a_file_that_changed_after_the_manifest_is_read_thoroughly(files, no_sample):
    files.finish()
    (files.folder / "100").write_bytes(b"ouch")
    os.utime(files.folder / "100", (0, 0))
    with pytest.raises(NotOurs, match="100"):
        files.examine()


def test_a_file_of_another_size_is_read(files, no_sample):
    (files.folder / "100").write_bytes(b"theirs")
    files.finish()
    with pytest.raises(NotOurs, match="100"):
        files.examine()


def test_a_link_is_never_ours(files):
    (files.folder / "100").unlink()
    (files.folder / "100").symlink_to("./99")
    files.finish()
    with pytest.raises(NotOurs, match="100"):
        files.examine()


def test_after_a_crash_the_newest_files_are_read_thoroughly(files):
    files.finish()
    (files.folder / "100").write_bytes(b"ouch")
    with pytest.raises(NotOurs, match="100"):
        files.examine(finished=False)


def test_a_folder_that_was_moved_in_is_found_though_its_files_are_old(files, no_sample):
    (files.folder / "theirs").mkdir()
    (files.folder / "theirs/150").write_bytes(b"REAL")
    files.key_of = lambda number: f"theirs/{number}" if number == 150 else str(number)
    files.finish()
    with pytest.raises(NotOurs, match="theirs"):
        files.examine()
